"""How an export holds a classifier that reads the mean of the states.

Most of transformers' classes read only the first token. So the export has one more layer, which
puts the mean there. Where no layer can do that, the head becomes sentence-transformers' modules.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.heads import classifier
from bert_jax.heads.choices import MULTIPLE_CHOICE
from bert_jax.heads.head import Head, Pooling
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.storage.source import Source

# The added layer's residual sum is x + 2^18 mean(x), in which x is lost. That factor is shared out
# so that no value leaves the range of float16.
_SHRINK, _GAIN = 2.0**-7, 2.0**9
_ACTIVATIONS = {"tanh": "Tanh", "relu": "ReLU", "gelu": "GELU"}


def summary_for(config: EncoderConfig) -> str:
    """The `EncoderConfig.summary` for a mean. That of an added layer ends in its LayerNorm."""
    is_plain = all(
        kind.norm == "post" and not (kind.window or kind.block) for kind in config.layer_kinds
    )
    has_score_bias = config.relative_buckets or "alibi" in config.attention_positions
    can_add_layer = is_plain and not (has_score_bias or config.shared_layers or config.rms_norm)
    return "normed_mean" if can_add_layer else "mean"


def is_needed(config: EncoderConfig) -> bool:
    return config.summary != "cls" and "summary" not in family_of(config).fields


def in_stock_form(source: Source, parts: Collection[str]) -> tuple[Source, bool]:
    """The same model in terms that its family has, and whether its head has become modules.

    `parts` are those that the export has beside the encoder.
    """
    config = dataclasses.replace(source.config, summary="cls")
    if not {classifier.NAME, MULTIPLE_CHOICE.name} & set(parts):
        return dataclasses.replace(source, config=config), False
    if source.config.summary == "normed_mean":
        changes: dict[str, Any] = {
            "config": dataclasses.replace(config, layers=config.layers + 1),
            "read_params": lambda: _with_mean_layer(source.read_params(), config),
            "head": dataclasses.replace(source.head, pooling=Pooling()),
        }
        return dataclasses.replace(source, **changes), False
    if classifier.NAME not in parts:
        raise UserError(f"transformers cannot choose by the mean, as {source.name} does.")

    def read_params() -> Params:
        found = source.read_params()
        last = classifier.KIND.converted(found[classifier.NAME], source.head, Head())
        layers = {"0": found["pooler"], "1": last}
        return {"encoder": found["encoder"], "pooler": found["pooler"], "projection": layers}

    steps = _ACTIVATIONS[config.classifier_pooler or config.pooler], "Identity"
    head = dataclasses.replace(source.head, pooling=Pooling(steps=steps))
    return dataclasses.replace(source, config=config, read_params=read_params, head=head), True


def from_modules(source: Source) -> Source:
    """The classifier again, from an export that has its head as modules."""

    def read_params() -> Params:
        found = source.read_params()
        pooler, last = found["projection"]["0"], found["projection"]["1"]
        return {"encoder": found["encoder"], "pooler": pooler, classifier.NAME: last}

    return dataclasses.replace(
        source,
        config=dataclasses.replace(source.config, summary="mean"),
        read_params=read_params,
        head=dataclasses.replace(source.head, pooling=Pooling()),
        given=dataclasses.replace(source.given, config={}, files={}),
    )


def _with_mean_layer(params: Params, config: EncoderConfig) -> Params:
    """Queries and keys of zero attend evenly, and an MLP of zeros adds nothing."""
    encoder, below = dict(params["encoder"]), f"layer_{config.layers - 1}"
    layer = jax.tree.map(np.zeros_like, encoder[below])
    for name in "value", "output":
        layer["attention"][name]["kernel"] += _GAIN * np.eye(config.width, dtype=np.float32)
    for name in "attention_norm", "mlp_norm":
        layer[name]["scale"] += 1
    shrunk = jax.tree.map(lambda weights: weights * _SHRINK, encoder[below]["mlp_norm"])
    encoder |= {below: encoder[below] | {"mlp_norm": shrunk}, f"layer_{config.layers}": layer}
    return params | {"encoder": encoder}
