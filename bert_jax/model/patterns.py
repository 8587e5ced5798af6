"""Which tokens of a row are global (Longformer), and which blocks are drawn at random (BigBird).

Shapes: B rows, L row length, R random blocks.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, uniform
from bert_jax.model.layers import gather


def example_lengths(segments_BxL: jax.Array, positions_BxL: jax.Array) -> jax.Array:
    """For each token, that of its example."""
    length = segments_BxL.shape[1]
    ends_BxL = jnp.diff(segments_BxL, axis=1, append=-1) != 0
    last_BxL = jax.lax.cummin(jnp.where(ends_BxL, jnp.arange(length), length), 1, reverse=True)
    return gather(positions_BxL, last_BxL) + 1


def random_blocks(
    kind: LayerKind, positions_BxL: jax.Array, lengths_BxL: jax.Array, seeds: Seeds
) -> jax.Array:
    """[B, L, R]. Without seeds each is the first block, as in transformers' evaluation.

    In training a block draws among those that it does not read anyway.
    """
    rows, length = positions_BxL.shape
    if seeds is None:
        return jnp.zeros((rows, length, kind.random_blocks), jnp.int32)
    draws = uniform(seeds, (length, kind.random_blocks))
    draws = gather(draws, jnp.arange(length) - positions_BxL % kind.block)
    own, last = (x[..., None] // kind.block for x in (positions_BxL, lengths_BxL - 1))
    before, after = jnp.maximum(own - 2, 0), jnp.maximum(last - own - 2, 0)
    pick = (draws * (before + after)).astype(jnp.int32)
    return jnp.where(pick < before, 1 + pick, own + 2 + pick - before)


def places_of(flags_BxL: jax.Array, most: int) -> jax.Array:
    """[B, most]: the indices of each row's flags, and then L."""
    length = flags_BxL.shape[1]
    return jax.vmap(lambda x: jnp.flatnonzero(x, size=min(most, length), fill_value=length))(
        flags_BxL
    )


def past_first_text(batch: Mapping[str, Any]) -> jax.Array:
    """[B, L]: how far each token lies after its example's first [SEP], which itself has 0."""
    ids, segments, positions = (batch[k] for k in ("token_ids", "segment_ids", "positions"))
    length = ids.shape[1]
    starts = jnp.arange(length) - positions
    # Every example ends with [SEP]. Token types would not do, since RoBERTa has only one.
    is_sep = ids == gather(ids, starts + example_lengths(segments, positions) - 1)
    next_sep = jax.lax.cummin(jnp.where(is_sep, jnp.arange(length), length), 1, reverse=True)
    return jnp.arange(length) - gather(next_sep, starts)


def with_global_tokens(
    config: EncoderConfig, batch: Mapping[str, Any], which: str, most: int = 0
) -> Mapping[str, Any]:
    """For an encoder with such tokens: each example's "first" token, "question" or "second" text.

    An example has `most` of them at most, or with 0 any number. A batch's own choice stays.
    """
    if "global_places" in batch or not any(kind.global_weights for kind in config.layer_kinds):
        return batch
    if which == "first":
        flags = batch["positions"] == 0
    elif which == "question":
        flags = past_first_text(batch) < 0
    else:  # A second separator, which some tokenizers have, is not part of the text.
        ids, past = batch["token_ids"], past_first_text(batch)
        flags = past > (ids == jnp.roll(ids, 1, axis=1))
    most = most * batch["cls_places"].shape[1] or flags.shape[1]
    return {**batch, "global_places": places_of(flags & (batch["segment_ids"] > 0), most)}
