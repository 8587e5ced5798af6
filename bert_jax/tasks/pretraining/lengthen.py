"""Gives a model more positions, for pre-training on longer rows."""

import dataclasses
import logging
from typing import Any

import numpy as np

from bert_jax.errors import UserError
from bert_jax.families.longformer import LONGFORMER
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.encoder import Params
from bert_jax.storage.huggingface_config import hf_config_of
from bert_jax.storage.source import Source

# ModernBERT's theta rose 16 times for rows that were 8 times as long.
_THETA_POWER = 4 / 3

_log = logging.getLogger(__name__)


def lengthened(source: Source, length: int, theta: float | None, window: int) -> Source:
    """Repeats a position table, and raises the theta of rotary layers that have no window.

    With `window`, every layer gets one of that many tokens on either side, as in Longformer.
    """
    old = source.config
    if length <= old.max_positions:
        raise UserError(
            f"data.max_length is {length}, and {source.name} has {old.max_positions} positions "
            "already. Raise it, or use the adapt config."
        )

    def is_raised(kind: LayerKind) -> bool:
        return (kind.positions or old.positions) == "rotary" and not kind.window

    if theta and not any(map(is_raised, old.layer_kinds)):
        raise UserError(f"{source.name} has no global rotary layer. Remove model.rope_theta.")
    factor = (length / old.max_positions) ** _THETA_POWER
    kinds = tuple(
        dataclasses.replace(k, rope_theta=theta or float(round(k.rope_theta * factor)))
        if is_raised(k)
        else k
        for k in old.layer_kinds
    )
    new = dataclasses.replace(old, max_positions=length, layer_kinds=kinds)
    if window:
        new = _as_longformer(source, new, window)
    changes = [f"theta is {k.rope_theta:,.0f}" for k in new.layer_kinds if is_raised(k)][:1]
    changes += ["the position table is repeated"] * old.position_table
    _log.info(f"From {old.max_positions:,} to {length:,} positions: {', '.join(changes)}.")

    def read_params() -> Params:
        params = source.read_params()
        encoder = params["encoder"]
        if old.position_table:
            rows = np.arange(-new.position_offset, length)
            rows = np.where(rows < 0, rows, rows % old.max_positions) + old.position_offset
            encoder["positions"] = {"embedding": encoder["positions"]["embedding"][rows.clip(0)]}
        if window:
            encoder.setdefault("types", {"embedding": np.zeros((1, old.width), np.float32)})
            for name in new.stacks["both"]:
                own = encoder[name]["attention"]
                own |= {f"global_{x}": dict(own[x]) for x in ("query", "key", "value")}
        return params

    return dataclasses.replace(
        source,
        config=new,
        read_params=read_params,
        head=dataclasses.replace(source.head, max_length=None),
        objective=dataclasses.replace(source.objective, earlier_limit=old.max_positions),
    )


def needs_window(config: EncoderConfig) -> bool:
    """With a repeated table and no window, a token cannot tell its neighbours from far tokens."""
    return config.position_table and not any(k.window or k.block for k in config.layer_kinds)


def can_take_window(source: Source) -> bool:
    try:
        return bool(_as_longformer(source, source.config, 1))
    except UserError:
        return False


def _as_longformer(source: Source, config: EncoderConfig, window: int) -> EncoderConfig:
    """It is the one class of transformers that has both BERT's layers and windows."""
    changes: dict[str, Any] = {
        "family": LONGFORMER.name,
        "layer_kinds": (LayerKind(window=window, global_weights=True),),
        "position_offset": LONGFORMER.position_offset(source.tokenizer.pad_id),
        "type_count": config.type_count or 1,
        "pooler": "tanh",
    }
    try:
        if set(config.layer_kinds) == {LayerKind()}:
            hf_config_of(new := dataclasses.replace(config, **changes))
            return new
    except (UserError, ValueError):
        pass
    raise UserError(
        f"model.window makes a Longformer, whose layers are BERT's, and those of {source.name} "
        "are not. Remove it."
    )
