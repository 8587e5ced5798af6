"""Attention without a fused kernel: dense, in chunks of queries, or in blocks that skip work.

All forms give the dense one's result, with the same dropout.

Shapes: B rows, L keys, Q queries, H heads, K width of a head, N blocks or chunks, S keys that a
block meets.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bert_jax.model import patterns
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.layers import KEPT, gather, on_cpu, precision
from bert_jax.model.patterns import Layout, Side

# Queries in a block of local attention, and in a chunk of global attention.
_BLOCK, _CHUNK = 64, 256
_MOST_DENSE_PAIRS = 1024**2
# From this distance on, all keys on one side share a bias.
_MOST_RELATIVE_DISTANCE = 128
_HIDDEN = np.float32(-1e30)


class Rules(NamedTuple):
    config: EncoderConfig
    kind: LayerKind
    layout: Layout
    seeds: Seeds
    # The numbers of the heads whose vectors are given.
    heads: jax.Array


Form = Callable[[Rules, Side, Side, jax.Array], jax.Array]


def keys_in_blocks(kind: LayerKind, length: int, slots: int = 1, global_tokens: int = 0) -> int:
    """The keys that blocks compute for each token, or 0 if that is over half of all keys."""
    keys = _BLOCK + 2 * kind.window + global_tokens if kind.window else 0
    if kind.block:
        keys = _block_count(kind, length, slots) * kind.block * kind.dense_length // length
    return keys if 2 * keys <= length else 0


def keys_held(kind: LayerKind, length: int) -> int:
    """For each token of a row, the scores that a layer holds at one time."""
    return keys_in_blocks(kind, length) or (_CHUNK if is_large(length, length) else length)


def is_large(queries: int, keys: int) -> bool:
    return queries > _CHUNK and queries * keys > _MOST_DENSE_PAIRS


def dense(
    rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array, index: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Gives [B, Q, H, K], and the weights. `index` is dropout's, for a part of the pairs."""
    c, ahead_Bx1xQxL = rules.config, patterns.ahead(queries, keys)
    k_BxHxKxL, v_BxHxKxL = (jnp.moveaxis(x, -3, -1) for x in (keys.vectors, v_BxLxHxK))
    if on_cpu(c):  # Or their gradients would be taken from a transposed copy of all the weights.
        k_BxHxKxL, v_BxHxKxL = map(jax.lax.optimization_barrier, (k_BxHxKxL, v_BxHxKxL))
    scores_BxHxQxL = jnp.matmul(
        queries.vectors.swapaxes(-3, -2),
        k_BxHxKxL,
        precision=precision(c),
        preferred_element_type=jnp.float32,
    )
    if (rules.kind.positions or c.positions) == "alibi":
        slopes_H = jnp.asarray(_alibi_slopes(c.heads))[rules.heads]
        scores_BxHxQxL -= slopes_H[:, None, None] * jnp.abs(ahead_Bx1xQxL)
    if (table := rules.layout.bias_table) is not None:
        scores_BxHxQxL += _relative_bias(table[:, rules.heads], ahead_Bx1xQxL[..., 0, :, :])
    readings_Bx1xQxL = patterns.readings(c.direction, rules.kind, queries, keys)
    if queries.picks is not None:
        scores_BxHxQxL += jnp.log(jnp.maximum(readings_Bx1xQxL, 1))
    if on_cpu(c):  # A sum with a whole array joins the kernel of the softmax, and `where` does not.
        scores_BxHxQxL += jax.lax.optimization_barrier(jnp.where(readings_Bx1xQxL, 0, _HIDDEN))
    else:
        scores_BxHxQxL = jnp.where(readings_Bx1xQxL, scores_BxHxQxL, _HIDDEN)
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
    # An einsum straight to [B, Q, H, K] would put the values first, and transpose all the weights.
    y_BxHxQxK = jnp.einsum("...ql,...kl->...qk", kept_BxHxQxL, v_BxHxKxL, precision=precision(c))
    y_BxHxQxK = checkpoint_name(y_BxHxQxK, KEPT) / total_BxHxQx1
    return y_BxHxQxK.swapaxes(-3, -2).astype(c.dtype), exp_BxHxQxL / total_BxHxQx1


def over_heads(
    form: Form, rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array
) -> jax.Array:
    """A CPU takes a long row one head at a time, since one head's scores stay in its cache."""
    if not (on_cpu(rules.config) and is_large(queries.segments.shape[1], keys.segments.shape[1])):
        return form(rules, queries, keys, v_BxLxHxK)

    # The results replace the queries. XLA would allocate all layers' new arrays at the start.
    def one(x_BxQxHxK: jax.Array, head: jax.Array) -> tuple[jax.Array, None]:
        all_heads = x_BxQxHxK, keys.vectors, v_BxLxHxK
        q, k, v = (jax.lax.dynamic_index_in_dim(x, head, 2) for x in all_heads)
        sides = queries._replace(vectors=q), keys._replace(vectors=k)
        # Or JAX would see that all heads have one mask, and store the whole of it for the gradient.
        own_queries, own_keys = jax.lax.optimization_barrier(sides)
        y_BxQx1xK = form(rules._replace(heads=head[None]), own_queries, own_keys, v)
        return jax.lax.dynamic_update_index_in_dim(x_BxQxHxK, y_BxQx1xK, head, 2), None

    return jax.lax.scan(one, queries.vectors, rules.heads)[0]


def chunked(
    rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array, at_BxQ: jax.Array | None = None
) -> jax.Array:
    """Holds the scores of one chunk of queries at a time, forwards and backwards.

    With `at_BxQ`, it computes only the queries at those indices.
    """
    count, length = queries.segments.shape[1], keys.segments.shape[1]
    at_BxQ = jnp.arange(count)[None] if at_BxQ is None else at_BxQ
    # Or each chunk would transpose them.
    turned_BxHxKxL = [jnp.moveaxis(x, 1, -1) for x in (keys.vectors, v_BxLxHxK)]

    def chunk(at_BxQ: jax.Array) -> jax.Array:
        index = _pair_index(rules, at_BxQ, jnp.arange(length)[None], count, length)
        k, v = (jnp.moveaxis(x, -1, 1) for x in turned_BxHxKxL)
        return dense(rules, queries.at(at_BxQ), keys._replace(vectors=k), v, index)[0]

    if not is_large(size := at_BxQ.shape[1], length):
        return chunk(at_BxQ)
    at_NxBxQ = at_BxQ[:, _in_runs(size, _CHUNK)].swapaxes(0, 1)
    return _joined(jax.lax.map(jax.checkpoint(chunk), at_NxBxQ).swapaxes(0, 1))[:, :size]


def local(rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array) -> jax.Array:
    """Each block of queries meets only the keys within its window, and the global ones."""
    window, length = rules.kind.window, keys.segments.shape[1]
    at_BxNxQ = jnp.asarray(_in_runs(length, _BLOCK))[None]
    near_BxNxS = at_BxNxQ[..., :1] + np.arange(-window, _BLOCK + window)
    if (far_BxG := rules.layout.global_places) is not None:
        far_BxNxG = jnp.repeat(far_BxG[:, None], at_BxNxQ.shape[1], 1)
        # A global key counts once.
        is_global_BxNxS = keys.at(near_BxNxS).is_global
        assert is_global_BxNxS is not None
        near_BxNxS = jnp.where(is_global_BxNxS, length, near_BxNxS)
        near_BxNxS = jnp.concatenate([near_BxNxS, far_BxNxG], -1)
    return _in_blocks(rules, queries, keys, v_BxLxHxK, at_BxNxQ, near_BxNxS)[:, :length]


def block_sparse(rules: Rules, queries: Side, keys: Side, v_BxLxHxK: jax.Array) -> jax.Array:
    """Each block of an example meets a few of its blocks. Its first and last meet all of them."""
    kind, size, (_, length) = rules.kind, rules.kind.block, keys.segments.shape
    assert rules.layout.starts is not None and queries.lengths is not None
    slots, offsets_BxL = rules.layout.starts.shape[1], queries.positions % size
    begins_BxL = (offsets_BxL == 0) & (queries.segments > 0)
    begins_BxN = patterns.places_of(begins_BxL, _block_count(kind, length, slots))

    first = queries.at(begins_BxN)
    assert first.lengths is not None and first.picks is not None
    own, last = (x[..., None] // size for x in (first.positions, first.lengths - 1))
    # An example that is too short to be sparse has at most as many blocks as there are places.
    all_M = np.arange(kind.dense_length // size)
    met_BxNxM = jnp.concatenate([0 * own, last, own + np.arange(-1, 2), first.picks], -1)
    met_BxNxM = jnp.pad(met_BxNxM, [(0, 0), (0, 0), (0, len(all_M) - met_BxNxM.shape[2])])
    met_BxNxM = jnp.where(first.lengths[..., None] > kind.dense_length, met_BxNxM, all_M)
    # `readings` counts a block that is there twice.
    repeats = jnp.tril(met_BxNxM[..., None] == met_BxNxM[..., None, :], -1).any(-1)
    met_BxNxM = jnp.where(repeats, length, begins_BxN[..., None] + (met_BxNxM - own) * size)
    met_BxNxS = (met_BxNxM[..., None] + np.arange(size)).reshape(*begins_BxN.shape, -1)
    y = _in_blocks(
        rules, queries, keys, v_BxLxHxK, begins_BxN[..., None] + np.arange(size), met_BxNxS
    )
    y_BxLxHxK = gather(y, (jnp.cumsum(begins_BxL, 1) - 1) * size + offsets_BxL)

    own_BxL, last_BxL = queries.positions // size, (queries.lengths - 1) // size
    outer_BxL = ((own_BxL == 0) | (own_BxL == last_BxL)) & (queries.lengths > kind.dense_length)
    outer_BxG = patterns.places_of(outer_BxL, 2 * size * min(slots, length // kind.dense_length))
    return replaced(y_BxLxHxK, outer_BxG, chunked(rules, queries, keys, v_BxLxHxK, outer_BxG))


def replaced(y_BxLxZ: jax.Array, places_BxG: jax.Array, by_BxGxZ: jax.Array) -> jax.Array:
    """An index past the row replaces nothing."""
    return y_BxLxZ.at[jnp.arange(len(y_BxLxZ))[:, None], places_BxG].set(by_BxGxZ, mode="drop")


def _block_count(kind: LayerKind, length: int, slots: int) -> int:
    """Every example but the last may leave one partly filled."""
    return -(-length // kind.block) + slots - 1


def _in_blocks(
    rules: Rules,
    queries: Side,
    keys: Side,
    v_BxLxHxK: jax.Array,
    at_BxNxQ: jax.Array,
    met_BxNxS: jax.Array,
) -> jax.Array:
    length = keys.segments.shape[1]
    index = _pair_index(rules, at_BxNxQ, met_BxNxS, length, length)
    values = keys._replace(vectors=v_BxLxHxK).at(met_BxNxS).vectors
    return _joined(dense(rules, queries.at(at_BxNxQ), keys.at(met_BxNxS), values, index)[0])


def _in_runs(count: int, size: int) -> np.ndarray:
    """[N, size] indices up to `count`. The last one is repeated to fill the last run."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def _joined(y_BxNxQxHxK: jax.Array) -> jax.Array:
    return y_BxNxQxHxK.reshape(len(y_BxNxQxHxK), -1, *y_BxNxQxHxK.shape[3:])


def _pair_index(
    rules: Rules, at_BxQ: jax.Array, at_BxL: jax.Array, queries: int, keys: int
) -> jax.Array:
    """Where these pairs lie in a row's dense [H, Q, L] scores, modulo 2^32."""
    head = rules.heads.astype(jnp.uint32)[:, None, None]
    row = head * queries + at_BxQ.astype(jnp.uint32)[..., None, :, None]
    return row * keys + at_BxL.astype(jnp.uint32)[..., None, None, :]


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
