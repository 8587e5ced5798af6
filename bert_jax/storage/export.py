"""Writes a source as a Hugging Face folder."""

import dataclasses
import logging
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.families.family import Exported
from bert_jax.heads import embedding
from bert_jax.heads.head import ANSWER_LENGTHS, LONG_TEXTS, Head, Pooling
from bert_jax.heads.registry import HEADS
from bert_jax.io import output
from bert_jax.model.config import EncoderConfig
from bert_jax.model.roles import TEACHER
from bert_jax.storage import huggingface, mean_classifier, model_card, sentence_transformers
from bert_jax.storage.huggingface_config import hf_config_of
from bert_jax.storage.locations import WEIGHTS_FILE
from bert_jax.storage.source import Source, checked_params
from bert_jax.storage.tensor_names import Names
from bert_jax.text.settings import REWRITTEN
from bert_jax.text.subwords import JSON_FILE, SPECIAL, Subwords
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

_NOTES = ("max_length", "context", "text_columns")
# Keys under `data` that belong to the files of one machine.
_FILES = (
    *("dir", "train", "dev", "test", "unlabelled", "label_names", "first_stage", "group"),
    *("sheet", "usual_vocab"),
)
# Keys of another library's files that do so.
_LOCAL = re.compile(r"name_or_path$|_file$")
# Parts that only help pre-training along.
_FOR_PRETRAINING = {TEACHER, "generator", "generator_mlm", "boundary", "boundary_mlm", "nsp"}

_log = logging.getLogger(__name__)


def export(source: Source, place: paths.PathLike, encoder_only: bool = False) -> str:
    """Gives the name of the class in transformers that it is for."""
    with output.folder(place, last="config.json") as folder:
        return write(source, folder, encoder_only)


def write(source: Source, folder: epath.Path, encoder_only: bool) -> str:
    """The same, into an empty local folder."""
    trained, family, has_head_in_modules = source, family_of(source.config), False
    if mean_classifier.is_needed(source.config):
        parts = class_for(source, checked_params(source), encoder_only)[1]
        source, has_head_in_modules = mean_classifier.in_stock_form(source, parts)
    config, length = source.config, _trained_length(source)
    if not config.position_table:
        config = dataclasses.replace(config, max_positions=length)
    theirs, found = hf_config_of(config), checked_params(source)
    kind, parts = class_for(source, found, encoder_only)
    _check(source, config, kind, encoder_only)

    params = {part: found[part] for part in ("encoder", *parts)}
    for name in params.keys() & HEADS.keys():  # transformers has none of a head's settings.
        params[name] = HEADS[name].converted(params[name], source.head, Head())
    tensors = Names(family, parts).theirs(params, prefixed=kind != "Model")
    if kind in family.idle_poolers:  # Without it, transformers would report missing weights.
        idle = {"kernel": np.eye(config.width), "bias": np.zeros(config.width)}
        tensors |= Names(family, ()).theirs({"pooler": idle}, prefixed=True)
    (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))

    has_pooling = source.head.pooling != Pooling() or source.head.kind == embedding.NAME
    # Other libraries cut a text where the tokenizer's settings say.
    read = min(source.head.max_length or length, length)
    is_bare = encoder_only and not source.is_embedding_model
    _write_tokenizer(source, folder, "tagger" in parts, length if is_bare else read)
    for name, file in source.given.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(file.read_bytes())
    if source.given.files:
        sentence_transformers.write_prompts(folder, source.head.pooling)
    elif source.head.prompt and kind != "Model":
        sentence_transformers.write_cross_encoder(folder, source.head.prompt)
    elif source.head.pooling.refusal:
        _log.warning("The export is no embedding model. %s", source.head.pooling.refusal)
    elif has_pooling:
        layers = found.get("projection", {})
        sentence_transformers.write(folder, source.head.pooling, layers, config.width, read)
    model_card.write(folder, trained, family.class_name + kind, kind)
    paths.write_json(folder / "config.json", _described(source, theirs, kind, has_head_in_modules))
    if has_head_in_modules:
        _log.warning(
            f"{family.class_name} in transformers cannot classify by the mean. In "
            "sentence-transformers, this folder's encode gives the logits."
        )
    elif kind == "Model" and (kind, parts) not in family.classes and not has_pooling:
        _log.warning("It has no pooler. In transformers, load it with add_pooling_layer=False.")
    return family.class_name + kind


def _check(source: Source, config: EncoderConfig, kind: str, encoder_only: bool) -> None:
    """Refuses what the export would lose, and says where transformers will differ."""
    if source.given.unused and not encoder_only:
        raise UserError(
            f"{source.name} has a head that bert_jax lacks ({source.given.unused[0]}), which an "
            "export would lose. Export with --encoder-only."
        )
    if config.read_layers and kind != "Model":
        raise UserError(
            f"The head of {source.name} reads the layers {config.read_layers} (model.read_layers), "
            "and those of transformers read only the last. Export with --encoder-only."
        )
    if source.head.long_texts != "head" and kind != "Model":
        _log.warning(
            "It was trained with data.long_texts=%s. bert_jax follows that in the export too, and "
            "transformers only truncates.",
            source.head.long_texts,
        )
    tokenizer = source.tokenizer
    exported = Exported(config, kind, tokenizer.pad_id, len(tokenizer.frame(2).between))
    if caveat := family_of(config).caveat(exported):
        _log.warning(caveat)


def _write_tokenizer(source: Source, folder: epath.Path, tags_words: bool, length: int) -> None:
    tokenizer, given = source.tokenizer, source.given.tokenizer_settings
    settings = {k: v for k, v in given.items() if k not in REWRITTEN and not _LOCAL.search(k)}
    settings["model_max_length"] = length
    if source.config.type_count < 2:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(tokenizer, WordPiece):
        paths.write_text(folder / JSON_FILE, tokenizer.as_json())
        roles = zip(SPECIAL, SPECIAL_TOKENS, strict=True)
        settings |= {f"{role}_token": x for role, x in roles if x in tokenizer.vocab}
    if tags_words and isinstance(tokenizer, Subwords) and not source.given.config:
        tokenizer = tokenizer.for_words(at_punctuation=source.head.tags_pieces)
    tokenizer.save(folder, **{**settings, **family_of(source.config).tokenizer_settings})


def _trained_length(source: Source) -> int:
    """All of its positions, unless it was pre-trained here on shorter texts."""
    most = source.config.max_positions
    reach = max((reach for _, reach in source.objective.reaches), default=most)
    return min(max(reach, source.head.max_length or 0), most)


def class_for(
    source: Source, names: Collection[str], encoder_only: bool = False
) -> tuple[str, tuple[str, ...]]:
    """The end of the class's name, and its parts among these. It refuses to lose a trained head."""
    family = family_of(source.config)
    fitting = (
        (end, parts)
        for end, parts in family.classes
        if set(parts) <= set(names) and (end == "Model" or not encoder_only)
    )
    kind, parts = next(fitting, ("Model", ()))
    lost = set(names) - {"encoder", "pooler", "projection", *parts} - _FOR_PRETRAINING
    if lost and not encoder_only:
        raise UserError(
            f"{family.class_name + kind} has no place for the head {min(lost)}, so an export would "
            "lose it. Use the workdir, or bert-jax export with --encoder-only."
        )
    return kind, parts


def _described(
    source: Source, theirs: dict[str, Any], kind: str, has_head_in_modules: bool
) -> dict[str, Any]:
    """What the source's own config.json had stays, unless the export changes it."""
    head, given = source.head, dict(source.given.config)
    for key in "torch_dtype", "tokenizer_class", "_name_or_path":
        given.pop(key, None)
    own = {key: value for key, value in theirs.items() if value is not None or key not in given}
    ids = {"pad_token_id": source.tokenizer.pad_id}
    if (family := family_of(source.config)).needs_sep_id:
        ids["sep_token_id"] = source.tokenizer.sep_id
    described = {**ids, **given, **own, "dtype": "float32"}
    described["architectures"] = [family.class_name + kind]
    if (kind.endswith("Classification") or has_head_in_modules) and head.labels and not given:
        described["id2label"] = dict(enumerate(source.head.labels))
        described["label2id"] = {label: i for i, label in enumerate(source.head.labels)}
        if head.target != "class":
            described["problem_type"] = {v: k for k, v in huggingface.TARGETS.items()}[head.target]
    ours: dict[str, Any] = {"format_version": huggingface.FORMAT_VERSION, "notes": {}}
    ours |= {"head_in_modules": True} if has_head_in_modules else {}
    if kind != "Model" or has_head_in_modules:
        notes = {key: value for key in _NOTES if (value := getattr(head, key)) not in (None, ())}
        settings = {k: v for k, v in source.data.settings.items() if k not in _FILES}
        ours["notes"] = notes | source.thresholds.as_scores()
        ours["head"] = {
            k: getattr(head, k)
            for k in ("text_columns", "label_columns", "tags_pieces", *LONG_TEXTS)
        }
        ours["data"] = {"task": source.data.task, "settings": settings}
    elif head.widths:
        ours["head"] = {"widths": head.widths}
    if source.limit < source.config.max_positions:
        ours["longest_row"] = source.limit
    if source.data.task == "reranker":  # Or CrossEncoder would give the logit's sigmoid.
        described["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
    if kind == "ForQuestionAnswering":
        ours["windows"] = {key: getattr(head, key) for key in ANSWER_LENGTHS}
    return described | {"bert_jax": ours}
