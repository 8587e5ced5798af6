"""Attention without a fused kernel: dense, in chunks of queries, or in blocks along a window.

All three give the same result, with the same dropout.

Shapes: B rows, L keys, Q queries, H heads, K width of a head, N blocks or chunks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bert_jax.model import kernels
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.layers import KEPT, precision

# Queries in a block of local attention, and in a chunk of global attention.
_BLOCK, _CHUNK = 64, 256
_MOST_DENSE_PAIRS = 1024**2
# From this distance on, all keys on one side share a bias.
_MOST_RELATIVE_DISTANCE = 128


class Side(NamedTuple):
    """The queries, which come scaled, or the keys. In blocks, each has an axis N after B."""

    vectors: jax.Array
    segments: jax.Array
    positions: jax.Array


class Rules(NamedTuple):
    config: EncoderConfig
    kind: LayerKind
    # [buckets, H], or None.
    bias_table: jax.Array | None
    seeds: Seeds


def skips_work(window: int, length: int) -> bool:
    """Whether blocks would compute at most half of the pairs."""
    return bool(window) and 2 * (_BLOCK + 2 * window) <= length


def is_large(queries: int, keys: int) -> bool:
    return queries > _CHUNK and queries * keys > _MOST_DENSE_PAIRS


def _ahead(queries: Side, keys: Side) -> jax.Array:
    return keys.positions[..., None, None, :] - queries.positions[..., None, :, None]


def visible(rules: Rules, queries: Side, keys: Side) -> jax.Array:
    """[B, 1, Q, L]. Padding is a segment like any other, so no query lacks a key or gives NaN."""
    same = queries.segments[..., None, :, None] == keys.segments[..., None, None, :]
    return same & kernels.in_sight(rules.config.direction, rules.kind.window, _ahead(queries, keys))


def dense(
    rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array, index: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Gives [B, Q, H, K], and the weights. `index` is dropout's, for a part of the pairs."""
    c = rules.config
    scores_BxHxQxL = jnp.einsum(
        "...qhk,...lhk->...hql",
        queries.vectors,
        keys.vectors,
        precision=precision(c),
        preferred_element_type=jnp.float32,
    )
    if (rules.kind.positions or c.positions) == "alibi":
        scores_BxHxQxL -= _alibi_slopes(c.heads)[:, None, None] * jnp.abs(_ahead(queries, keys))
    if rules.bias_table is not None:
        scores_BxHxQxL += _relative_bias(rules.bias_table, _ahead(queries, keys)[..., 0, :, :])
    scores_BxHxQxL = jnp.where(visible(rules, queries, keys), scores_BxHxQxL, -1e30)
    top_BxHxQ = checkpoint_name(jax.lax.stop_gradient(scores_BxHxQxL).max(-1), KEPT)
    # The TPU compiler (libtpu 0.0.42) can crash where it fuses that matmul with the next one.
    scores_BxHxQxL = jax.lax.platform_dependent(
        scores_BxHxQxL, tpu=jax.lax.optimization_barrier, default=lambda x: x
    )

    # The softmax divides last, after the values are summed. Its gradient then sums over
    # [Q, K], and needs no pass of its own over [Q, L].
    exp_BxHxQxL = jnp.exp(scores_BxHxQxL - top_BxHxQ[..., None])
    total_BxHxQx1 = checkpoint_name(exp_BxHxQxL.sum(-1), KEPT)[..., None]
    kept_BxHxQxL = dropout(exp_BxHxQxL, c.attention_dropout, rules.seeds, index).astype(c.dtype)
    y_BxQxHxK = jnp.einsum("...hql,...lhk->...qhk", kept_BxHxQxL, v_BxLxHxK, precision=precision(c))
    y_BxQxHxK = checkpoint_name(y_BxQxHxK, KEPT) / total_BxHxQx1.swapaxes(-3, -2)
    return y_BxQxHxK.astype(c.dtype), exp_BxHxQxL / total_BxHxQx1


def chunked(rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array) -> jax.Array:
    """Holds the scores of one chunk of queries at a time, forwards and backwards."""
    count, length = queries.segments.shape[1], keys.segments.shape[1]
    at_NxQ = _in_runs(count, _CHUNK)

    @jax.checkpoint
    def chunk(at_Q: jax.Array) -> jax.Array:
        own = Side(*(x[:, at_Q] for x in queries))
        index = _pair_index(rules, at_Q, jnp.arange(length), count, length)
        return dense(rules, own, keys, v_BxLxHxK, index)[0]

    return _joined(jax.lax.map(chunk, at_NxQ).swapaxes(0, 1), count)


def local(rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array) -> jax.Array:
    """Each block of queries meets only the keys within its window, so the work is linear in L."""
    window, length = rules.kind.window, keys.segments.shape[1]
    at_NxQ = _in_runs(length, _BLOCK)
    near_NxL = at_NxQ[:, :1] + np.arange(-window, _BLOCK + window)
    # Keys past the row's ends are of no segment.
    segments = jnp.where(
        (near_NxL >= 0) & (near_NxL < length), keys.segments[:, near_NxL % length], -1
    )
    near_NxL %= length
    near = Side(keys.vectors[:, near_NxL], segments, keys.positions[:, near_NxL])
    own = Side(*(x[:, at_NxQ] for x in queries))
    index = _pair_index(rules, jnp.asarray(at_NxQ), jnp.asarray(near_NxL), length, length)
    return _joined(dense(rules, own, near, v_BxLxHxK[:, near_NxL], index)[0], length)


def _in_runs(count: int, size: int) -> np.ndarray:
    """[N, size] indices up to `count`. The last one is repeated to fill the last run."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def _joined(y_BxNxQxHxK: jax.Array, count: int) -> jax.Array:
    return y_BxNxQxHxK.reshape(len(y_BxNxQxHxK), -1, *y_BxNxQxHxK.shape[3:])[:, :count]


def _pair_index(
    rules: Rules, at_Q: jax.Array, at_L: jax.Array, queries: int, keys: int
) -> jax.Array:
    """Where these pairs lie in the dense [H, Q, L] scores, modulo 2^32."""
    head, at_Q, at_L = (x.astype(jnp.uint32) for x in (jnp.arange(rules.config.heads), at_Q, at_L))
    return (head[:, None, None] * queries + at_Q[..., None, :, None]) * keys + at_L[
        ..., None, None, :
    ]


def _relative_bias(table: jax.Array, ahead_BxQxL: jax.Array) -> jax.Array:
    """As in T5: for each side, a bucket for each near distance and wider ones for the far."""
    half, most = len(table) // 2, _MOST_RELATIVE_DISTANCE
    ahead, near = np.arange(-most, most + 1), half // 2
    steps = np.log2(np.maximum(abs(ahead), near) / near) / np.log2(most / near) * (half - near)
    bucket = np.where(abs(ahead) < near, abs(ahead), np.minimum(near + steps.astype(int), half - 1))
    by_distance = table[bucket + half * (ahead > 0)]
    return jnp.moveaxis(by_distance[jnp.clip(ahead_BxQxL, -most, most) + most], -1, -3)


def _alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's geometric slopes (Press et al. 2021), from 1 down.

    The published series gives two heads 1/16 and 1/256, too flat to point at a neighbour.
    """
    return (max(2 ** (-8 / heads), 0.25) ** np.arange(heads)).astype(np.float32)
