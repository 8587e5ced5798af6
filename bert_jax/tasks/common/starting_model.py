"""The model that a run starts from: what `init` names, or random weights."""

import dataclasses
import itertools
import logging
from typing import Any

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.families import FAMILIES, preset
from bert_jax.heads.head import Head, Thresholds
from bert_jax.model.encoder import Params
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import HfExtras, Source
from bert_jax.text.files import has_tokenizer
from bert_jax.text.tokenizer import Tokenizer

_SHAPE_KEYS = (
    *("layers", "width", "heads", "mlp_width", "max_positions", "positions", "gelu"),
    *("family", "embedding_width", "direction"),
)

_log = logging.getLogger(__name__)


def named_or_random(draft: Draft, fallback: Tokenizer | None = None) -> Source:
    """Random weights get the `fallback` tokenizer where the config leads to none."""
    config = draft.locked()
    if config.init:
        source = open_source(config.init, config.lowercase)
        if config.vocab and open_tokenizer(config.vocab).vocab != source.tokenizer.vocab:
            raise UserError(
                f"vocab differs from the vocabulary of {config.init}. Remove vocab, or to go on "
                "pre-training with it, set model.replace_vocab=true."
            )
        count = draft["model.keep_layers"]
        return _lowest_layers(source, count) if count and config.mode == "train" else source
    if draft["model.keep_layers"]:
        raise UserError("model.keep_layers keeps layers of init. Set init, or set model.layers.")
    if config.mode != "train":
        raise UserError(f"mode={config.mode} needs weights. Set init, or name a trained --workdir.")

    beside_data = paths.listed(config.data.dir or ".")[0]
    if config.vocab or (config.data.dir and has_tokenizer(beside_data)):
        tokenizer = open_tokenizer(config.vocab or beside_data, config.lowercase)
    elif fallback:
        tokenizer = fallback
    elif config.data.dir and draft["data.raw_text"] is False:
        raise UserError(
            f"The run has no model, and {beside_data} brings no vocabulary. If it is text, make "
            "records of it with bert-jax prepare. If it is records, set vocab or init."
        )
    else:
        raise UserError(
            "The run has no model. Set init (--config.init=google-bert/bert-base-uncased), or for "
            "random weights set vocab to a model or a vocab.txt."
        )
    if config.model.family not in FAMILIES:
        names = ", ".join(FAMILIES)
        raise UserError(f"model.family is {config.model.family!r}. It must be one of: {names}.")
    shape = {key: config.model[key] for key in _SHAPE_KEYS if config.model[key] is not None}
    shape["position_offset"] = FAMILIES[config.model.family].position_offset(tokenizer.pad_id)
    try:
        encoder = preset(config.model.size, vocab_size=len(tokenizer), **shape)
    except ValueError as error:
        raise UserError(f"model: {error}. Change model.width or model.heads.") from None
    return Source("random weights", encoder, tokenizer)


def _lowest_layers(source: Source, count: int) -> Source:
    """Its head and its vectors were those of the last layer, so they go too."""
    whole = source.config
    if count > whole.layers:
        raise UserError(
            f"model.keep_layers is {count}, and {source.name} has {whole.layers}. Lower it."
        )
    if count == whole.layers:
        return source
    config = dataclasses.replace(whole, layers=count, read_layers=())
    gone = set(itertools.chain(*whole.stacks.values())).difference(*config.stacks.values())

    def read_params() -> Params:
        found = source.read_params()
        encoder = {name: part for name, part in found["encoder"].items() if name not in gone}
        return {name: found[name] for name in found.keys() & {"pooler", "mlm"}} | {
            "encoder": encoder
        }

    changes: dict[str, Any] = {"head": Head(), "thresholds": Thresholds(), "given": HfExtras()}
    return dataclasses.replace(source, config=config, read_params=read_params, **changes)


def warn_of_unused(draft: Draft, source: Source, has_learnt_vocabulary: bool) -> None:
    is_student = draft["objective.teacher"] and not source.is_random
    giver = "init" if draft["init"] else "the teacher" if is_student else ""
    for key in _SHAPE_KEYS if giver else ():
        value = draft.given.get(f"model.{key}")
        if value not in (None, getattr(source.config, key)):
            _log.warning("model.%s=%s is not used: %s brings the model's shape.", key, value, giver)
    is_asked = draft.given.get("data.vocab_size") and draft["mode"] == "train"
    if is_asked and not has_learnt_vocabulary:
        _log.warning("data.vocab_size is not used: init, vocab or the records bring their own.")
