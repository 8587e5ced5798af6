"""The model that a run starts from: what `init` names, or random weights."""

import dataclasses
import logging
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.families import FAMILIES, preset
from bert_jax.heads import classifier
from bert_jax.heads.kinds import HEADS
from bert_jax.model.encoder import Params
from bert_jax.runner import settings
from bert_jax.runner.lengthen import lengthened
from bert_jax.runner.new_tokens import with_tokens, with_vocabulary
from bert_jax.runner.student import student_of, with_teacher
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source, layer_numbers, take_params
from bert_jax.text.files import has_tokenizer
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training import kernel_check
from bert_jax.training.step import abstract_params, initial_params
from bert_jax.training.task import Task

_SHAPE_KEYS = (
    *("layers", "width", "heads", "mlp_width", "max_positions", "positions", "gelu"),
    *("family", "embedding_width", "direction"),
)

_log = logging.getLogger(__name__)


def initial_source(config: ConfigDict, fallback: Tokenizer | None = None) -> Source:
    """Random weights get the `fallback` tokenizer where the config leads to none."""
    for key in "rope_theta", "window":
        if config.model.get(key) and not config.model.lengthen:
            raise UserError(f"model.{key} goes with model.lengthen. Use the longer config.")
    if config.model.get("replace_vocab") and not (config.init and config.vocab):
        raise UserError("model.replace_vocab gives init the tokenizer of vocab. Set both.")
    if not (name := config.get("objective", {}).get("teacher")):
        return _named_or_random(config, fallback)
    teacher = open_source(name, config.lowercase)
    if config.init:
        return with_teacher(_named_or_random(config, fallback), teacher)
    if config.model.lengthen:
        raise UserError("A student has its teacher's positions. Remove model.lengthen.")
    if config.model.add_tokens:
        raise UserError("A student has its teacher's vocabulary. Remove model.add_tokens.")
    return with_teacher(student_of(teacher, config.model.layers), teacher)


def _shape(config: ConfigDict) -> dict[str, Any]:
    return {key: config.model[key] for key in _SHAPE_KEYS if config.model[key] is not None}


def warn_of_unused(draft: Draft, source: Source, has_learnt_vocabulary: bool) -> None:
    giver = "init" if draft["init"] else "the teacher" if draft["objective.teacher"] else ""
    for key in _SHAPE_KEYS if giver else ():
        value = draft.given.get(f"model.{key}")
        if value not in (None, getattr(source.config, key)):
            _log.warning("model.%s=%s is not used: %s brings the model's shape.", key, value, giver)
    is_asked = draft.given.get("data.vocab_size") and draft["mode"] == "train"
    if is_asked and not has_learnt_vocabulary:
        _log.warning("data.vocab_size is not used: init, vocab or the records bring their own.")


def _named_or_random(config: ConfigDict, fallback: Tokenizer | None) -> Source:
    model = config.model
    if config.init:
        source = open_source(config.init, config.lowercase)
        if model.get("replace_vocab"):
            source = with_vocabulary(source, open_tokenizer(config.vocab, config.lowercase))
        elif config.vocab and open_tokenizer(config.vocab).vocab != source.tokenizer.vocab:
            raise UserError(
                f"vocab differs from the vocabulary of {config.init}. Remove vocab, or to go on "
                "pre-training with it, set model.replace_vocab=true."
            )
        is_done = config.mode != "train" and source.objective.earlier_limit
        if model.get("lengthen") and not is_done:
            source = lengthened(source, config.data.max_length, model.rope_theta, model.window)
        return with_tokens(source, model.get("add_tokens", ""), config.data.encoding)
    if model.get("lengthen"):
        raise UserError("There is no model to make longer. Set init.")
    if config.model.get("add_tokens"):
        raise UserError("model.add_tokens adds to the vocabulary of init. Set init.")
    if config.mode != "train":
        raise UserError(f"mode={config.mode} needs weights. Set init, or name a trained --workdir.")

    beside_data = paths.absolute(config.data.dir or ".")
    if config.vocab or (config.data.dir and has_tokenizer(beside_data)):
        tokenizer = open_tokenizer(config.vocab or beside_data, config.lowercase)
    elif fallback:
        tokenizer = fallback
    elif config.data.dir and not config.data.get("raw_text", True):
        raise UserError(
            f"The run has no model, and {beside_data} brings no vocabulary. If it is text, make "
            "records of it with bert-jax prepare. If it is records, set vocab or init."
        )
    else:
        raise UserError(
            "The run has no model. Set init (--config.init=google-bert/bert-base-uncased), or for "
            "random weights set vocab to a model or a vocab.txt."
        )
    shape = _shape(config)
    shape["position_offset"] = FAMILIES[config.model.family].position_offset(tokenizer.pad_id)
    try:
        encoder = preset(config.model.size, vocab_size=len(tokenizer), **shape)
    except ValueError as error:
        raise UserError(f"model: {error}. Change model.width or model.heads.") from None
    return Source("random weights", encoder, tokenizer)


def with_run_settings(source: Source, config: ConfigDict, platform: str = "") -> Source:
    """The source's shape, with this run's dropout, precision and choice of layers.

    `platform` is for compiling a run without its devices.
    """
    model, stored = config.model, source.config
    read_layers = stored.read_layers if "read_layers" in model else ()
    if chosen := model.get("read_layers"):
        read_layers = layer_numbers(stored, chosen, "model.read_layers")
        read_layers = () if read_layers == (stored.layers,) else read_layers
    encoder = dataclasses.replace(
        stored,
        dropout=model.dropout,
        attention_dropout=model.dropout
        if model.attention_dropout is None
        else model.attention_dropout,
        read_layers=read_layers,
    ).with_compute(settings.compute(config, platform))
    kernel = kernel_check.kernel_for(encoder) if config.train.fused_attention else ""
    encoder = dataclasses.replace(encoder, kernel=kernel)
    encoder = encoder if platform else kernel_check.checked(encoder)
    if read_layers == stored.read_layers or source.read_params is dict:
        return dataclasses.replace(source, config=encoder)

    def encoder_alone() -> Params:  # The source's heads were trained on other layers.
        return {"encoder": source.read_params().get("encoder", {})}

    return dataclasses.replace(source, config=encoder, read_params=encoder_alone)


def starting_params(
    config: ConfigDict, source: Source, task: Task, mesh: Mesh, shapes: Params | None = None
) -> tuple[Params, list[str]]:
    """On the mesh: what the source has, and fresh draws for the rest, which it also names."""
    expected = shapes or abstract_params(task)
    given: Params = {}
    absent = list(expected)
    if source.read_params is not dict:
        given, absent = given_params(source, expected, task.labels, config.mode)
    if "classifier" in given and source.head.target == task.head.target == "number":
        given["classifier"] = classifier.in_units(given["classifier"], source.head, task.head)
    return initial_params(task, given, absent, config.seed, mesh), absent


def given_params(
    source: Source, expected: Params, labels: tuple[str, ...], mode: str
) -> tuple[Params, list[str]]:
    """The source's weights for a task, and the heads to draw. Only training may draw any."""
    found = source.read_params()
    if source.config.pooler == "transform" and "mlm" in found and "pooler" not in found:
        found["pooler"] = {name: found["mlm"][name] for name in ("transform", "norm")}
    for head in [name for name in expected if name in found and _is_labelled(name)]:
        numbered = source.labels == tuple(map(str, range(len(labels))))  # So a source has no names.
        if source.labels != labels and numbered and len(labels) > 1:
            _log.warning(
                f"The outputs of {source.name} have no names, so they are taken for "
                f"{', '.join(labels[:10])}, in that order. If it has another, write id2label in "
                "its config.json."
            )
        elif source.labels != labels and not numbered:
            other = f"The {head} of {source.name} is for the labels {list(source.labels[:10])}"
            if mode != "train":
                raise UserError(
                    f"{other}, not {list(labels[:10])}. Fine-tune it on this task first."
                )
            _log.info("%s, and is left out.", other)
            del found[head]
    given, absent = take_params(source, found, expected)
    if absent and mode != "train":
        raise UserError(
            f"{source.name} has no weights for: {', '.join(absent)}. mode={mode} needs a model "
            "that was trained on this task."
        )
    if "mlm" in absent and "detector" in found:
        _log.warning("%s is an ELECTRA. objective.name=electra trains it its own way.", source.name)
    if absent:
        _log.info("Newly initialised, since %s lacks them: %s.", source.name, ", ".join(absent))
    return given, absent


def _is_labelled(part: str) -> bool:
    return part in HEADS and HEADS[part].labelled
