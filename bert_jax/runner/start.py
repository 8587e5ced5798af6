"""Gives the model that a run starts from its settings, and its weights on the devices."""

import dataclasses
import logging

from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import kernel_check
from bert_jax.errors import UserError
from bert_jax.heads.registry import HEADS
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.runner import settings
from bert_jax.storage.source import Source, checked_params, layer_numbers, take_params
from bert_jax.training.step import abstract_params, initial_params
from bert_jax.training.task import Task

_log = logging.getLogger(__name__)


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
    ).with_compute(**settings.compute(config, platform))
    _check_frozen_layers(encoder)
    kernel = kernel_check.kernel_for(encoder) if config.train.fused_attention else ""
    encoder = dataclasses.replace(encoder, kernel=kernel)
    encoder = encoder if platform else kernel_check.checked(encoder)
    if read_layers == stored.read_layers or source.is_random:
        return dataclasses.replace(source, config=encoder)

    def encoder_alone() -> Params:  # The source's heads were trained on other layers.
        return {"encoder": source.read_params().get("encoder", {})}

    return dataclasses.replace(source, config=encoder, read_params=encoder_alone)


def _check_frozen_layers(encoder: EncoderConfig) -> None:
    count, layers = encoder.frozen_layers or 0, encoder.layers
    if count > layers:
        raise UserError(f"train.freeze_layers is {count}, and the model has {layers}. Lower it.")
    if encoder.shared_layers and 0 < count < layers:
        raise UserError(
            f"train.freeze_layers is {count}, and all layers of this model have the same weights. "
            f"Set it to 0 or {layers}."
        )


def starting_params(
    config: ConfigDict, source: Source, task: Task, mesh: Mesh, shapes: Params | None = None
) -> tuple[Params, list[str]]:
    """On the mesh: what the source has, and fresh draws for the rest, which it also names."""
    expected = shapes or abstract_params(task)
    fitted, given = task.fitted() if task.fitted else {}, Params()
    expected = {name: part for name, part in expected.items() if name not in fitted}
    absent = list(expected)
    if not source.is_random:
        has_new_blocks = task.encoder.blocks.name != source.config.blocks.name
        given, absent = given_params(
            source, expected, task.head.labels, config.mode, has_new_blocks
        )
    for name in given.keys() & HEADS.keys():
        given[name] = HEADS[name].converted(given[name], source.head, task.head)
    return initial_params(task, given | fitted, absent, config.seed, mesh), absent


def given_params(
    source: Source,
    expected: Params,
    labels: tuple[str, ...],
    mode: str,
    has_new_blocks: bool = False,
) -> tuple[Params, list[str]]:
    """The source's weights for a task, and the heads to draw. Only training may draw any."""
    found = checked_params(source) if has_new_blocks else source.read_params()
    if source.config.pooler == "transform" and "mlm" in found and "pooler" not in found:
        found["pooler"] = {name: found["mlm"][name] for name in ("transform", "norm")}
    for head in [name for name in expected if name in found and _is_labelled(name)]:
        numbered = source.head.labels == tuple(
            map(str, range(len(labels)))
        )  # So a source has no names.
        if source.head.labels != labels and numbered and len(labels) > 1:
            _log.warning(
                f"The outputs of {source.name} have no names, so they are taken for "
                f"{', '.join(labels[:10])}, in that order. If it has another, write id2label in "
                "its config.json."
            )
        elif source.head.labels != labels and not numbered:
            other = f"The {head} of {source.name} is for the labels {list(source.head.labels[:10])}"
            if mode != "train":
                raise UserError(
                    f"{other}, not {list(labels[:10])}. Fine-tune it on this task first."
                )
            _log.info("%s, and is left out.", other)
            del found[head]
    given, absent = take_params(source, found, expected, may_lack=has_new_blocks)
    lacking = list(absent)
    if has_new_blocks:
        before, kept = (flatten_dict(x["encoder"], sep="/") for x in (found, given))
        if lost := before.keys() - kept.keys():
            _log.warning(
                f"The new blocks have no place for {len(lost)} weights of {source.name}, such as "
                f"{min(lost)}, so what those had learnt is lost."
            )
        absent += given
        lacking.append("any weights that the blocks add")
    if absent and mode != "train":
        raise UserError(
            f"{source.name} has no weights for: {', '.join(lacking)}. mode={mode} needs a model "
            "that was trained on this task."
        )
    if "mlm" in absent and "detector" in found:
        _log.warning("%s is an ELECTRA. objective.name=electra trains it its own way.", source.name)
    if absent:
        _log.info("Newly initialised, since %s lacks them: %s.", source.name, ", ".join(lacking))
    return given, absent


def _is_labelled(part: str) -> bool:
    return part in HEADS and HEADS[part].labelled
