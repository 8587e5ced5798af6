"""Attention for long rows: in chunks of queries, or in blocks that skip work.

It also has Longformer's global tokens and BigBird's blocks. All forms end in `attention.attend`,
and give the result that one call of it would, with the same dropout.

Shapes: B rows, L keys, Q queries, H heads, K width of a head, N blocks or chunks, S keys that a
block meets, G global tokens, R random blocks.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model import kernels, patterns
from bert_jax.model.attention import Attention, Layout, attend, attention_mask, distances
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, fold
from bert_jax.model.layers import gather
from bert_jax.model.positions import score_bias
from bert_jax.model.tuning import on_cpu

# Queries in a block of local attention, and in a chunk of global attention.
_BLOCK, _CHUNK = 64, 256
_MOST_DENSE_PAIRS = 1024**2


class Tokens(NamedTuple):
    """The queries or the keys. In blocks, each has an axis N after B."""

    vectors: jax.Array
    segments: jax.Array
    positions: jax.Array
    # Keys only: whether it is seen from outside the window.
    is_global: jax.Array | None = None
    # Block-sparse queries only: the length of its example, and [B, Q, R] random blocks.
    lengths: jax.Array | None = None
    picks: jax.Array | None = None

    def at(self, places: jax.Array | None) -> "Tokens":
        """The tokens at [B or 1, ...] indices. Those outside the row belong to no segment."""
        if places is None:
            return self
        flat = places.reshape(len(places), -1)
        picked = jax.tree.map(
            lambda x: gather(x, flat).reshape(len(x), *places.shape[1:], *x.shape[2:]), self
        )
        inside = (places >= 0) & (places < self.segments.shape[1])
        return picked._replace(segments=jnp.where(inside, picked.segments, -1))


class Context(NamedTuple):
    config: EncoderConfig
    kind: LayerKind
    layout: Layout
    seeds: Seeds
    # The numbers of the heads whose vectors are given.
    heads: jax.Array


def is_needed(kind: LayerKind, length: int) -> bool:
    is_sparse = kind.global_weights or kind.block or keys_in_blocks(kind, length)
    return bool(is_sparse) or is_large(length, length)


class LongAttention(Attention):
    @nn.nowrap
    def attend_by_head(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        c, kind, length = self.config, self.kind, x_BxLxD.shape[1]
        layout = layout if kind.global_weights else layout._replace(global_places=None)
        globals_BxG = layout.global_places
        if kind.global_weights and globals_BxG is None and self.is_initializing():
            self.project(x_BxLxD, layout, None, "global_")  # Later heads will use them.
        is_inspected = self.is_mutable_collection("intermediates")
        in_blocks = not is_inspected and keys_in_blocks(
            kind,
            length,
            length if layout.starts is None else layout.starts.shape[1],
            0 if globals_BxG is None else globals_BxG.shape[1],
        )
        # Blocks and global tokens go by a query's place, so there all queries are computed.
        by_place = in_blocks or globals_BxG is not None
        computed, picked = (None, places_BxQ) if by_place else (places_BxQ, None)

        is_fused = computed is None and self.is_fused(layout, seeds)
        if is_fused and (not in_blocks or kernels.KERNELS[c.kernel].skips_outside_window):
            return gather(super().attend_by_head(x_BxLxD, layout, None, seeds), picked)

        context = Context(c, kind, layout, seeds, jnp.arange(c.heads))
        queries, keys, v_BxLxHxK = self._tokens(x_BxLxD, layout, computed)
        if kind.block and length > kind.dense_length:
            lengths_BxL = patterns.example_lengths(layout.segments, layout.positions)
            picks = patterns.random_blocks(kind, layout.positions, lengths_BxL, fold(seeds, 0))
            lengths_BxQ, picks = gather(lengths_BxL, computed), gather(picks, computed)
            queries = queries._replace(lengths=lengths_BxQ, picks=picks)
        if globals_BxG is not None:
            nowhere_BxL = jnp.zeros(layout.segments.shape, bool)
            keys = keys._replace(is_global=replaced(nowhere_BxL, globals_BxG, jnp.bool(True)))

        if in_blocks:
            y = over_heads(block_sparse if kind.block else local, context, queries, keys, v_BxLxHxK)
        elif is_large(queries.segments.shape[1], length) and not is_inspected:
            y = over_heads(chunked, context, queries, keys, v_BxLxHxK)
        else:
            y, weights = dense(context, queries, keys, v_BxLxHxK)
            self.sow("intermediates", "weights", weights)

        if globals_BxG is not None:
            whole = dataclasses.replace(kind, window=0, global_weights=False)
            context = context._replace(kind=whole, seeds=fold(seeds, 1))
            y_global = chunked(context, *self._tokens(x_BxLxD, layout, globals_BxG, "global_"))
            y = replaced(y, globals_BxG, y_global)
        return gather(y, picked)

    @nn.nowrap
    def _tokens(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, prefix: str = ""
    ) -> tuple[Tokens, Tokens, jax.Array]:
        q, k, v = self.project(x_BxLxD, layout, places_BxQ, prefix)
        at = layout.at(places_BxQ)
        return Tokens(q, at.segments, at.positions), Tokens(k, layout.segments, layout.positions), v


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
    context: Context,
    queries: Tokens,
    keys: Tokens,
    v_BxLxHxK: jax.Array,
    index: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Gives [B, Q, H, K], and the weights. `index` is dropout's, for a part of the pairs."""
    c, kind = context.config, context.kind
    mask = attention_mask(c, kind, queries, keys)
    bias = score_bias(c, kind, context.layout.tables, distances(queries, keys), context.heads)
    if keys.is_global is not None:
        same_example = attention_mask(c, LayerKind(), queries, keys)
        mask |= same_example & keys.is_global[..., None, None, :]
    if queries.picks is not None:
        counts = _block_reads(kind, queries, keys)
        repeats = jnp.log(jnp.maximum(counts, 1))
        mask, bias = mask & (counts > 0), repeats if bias is None else bias + repeats
    return attend(c, queries.vectors, keys.vectors, v_BxLxHxK, mask, bias, context.seeds, index)


def _block_reads(kind: LayerKind, queries: Tokens, keys: Tokens) -> jax.Array:
    """[B, 1, Q, L]: how often a query of a block-sparse layer reads a key."""
    assert queries.lengths is not None and queries.picks is not None
    own, block = queries.positions // kind.block, (keys.positions // kind.block)[..., None, :]
    last = (queries.lengths - 1) // kind.block
    count = (block == 0) | (block == last[..., None]) | (abs(block - own[..., None]) <= 1)
    for pick in jnp.unstack(queries.picks, axis=-1):
        count += (block == pick[..., None]).astype(jnp.int32)
    reads_all = (own == 0) | (own == last) | (queries.lengths <= kind.dense_length)
    return jnp.where(reads_all[..., None], 1, count)[..., None, :, :]


def over_heads(
    form: Callable[..., jax.Array],
    context: Context,
    queries: Tokens,
    keys: Tokens,
    v_BxLxHxK: jax.Array,
) -> jax.Array:
    """A CPU takes a long row one head at a time, since one head's scores stay in its cache."""
    if not (on_cpu(context.config) and is_large(queries.segments.shape[1], keys.segments.shape[1])):
        return form(context, queries, keys, v_BxLxHxK)

    # The results replace the queries. XLA would allocate all layers' new arrays at the start.
    def one(x_BxQxHxK: jax.Array, head: jax.Array) -> tuple[jax.Array, None]:
        all_heads = x_BxQxHxK, keys.vectors, v_BxLxHxK
        q, k, v = (jax.lax.dynamic_index_in_dim(x, head, 2) for x in all_heads)
        sides = queries._replace(vectors=q), keys._replace(vectors=k)
        # Or JAX would see that all heads have one mask, and store the whole of it for the gradient.
        own_queries, own_keys = jax.lax.optimization_barrier(sides)
        y_BxQx1xK = form(context._replace(heads=head[None]), own_queries, own_keys, v)
        return jax.lax.dynamic_update_index_in_dim(x_BxQxHxK, y_BxQx1xK, head, 2), None

    return jax.lax.scan(one, queries.vectors, context.heads)[0]


def chunked(
    context: Context,
    queries: Tokens,
    keys: Tokens,
    v_BxLxHxK: jax.Array,
    at_BxQ: jax.Array | None = None,
) -> jax.Array:
    """Holds the scores of one chunk of queries at a time, forwards and backwards.

    With `at_BxQ`, it computes only the queries at those indices.
    """
    count, length = queries.segments.shape[1], keys.segments.shape[1]
    at_BxQ = jnp.arange(count)[None] if at_BxQ is None else at_BxQ
    # Or each chunk would transpose them.
    turned_BxHxKxL = [jnp.moveaxis(x, 1, -1) for x in (keys.vectors, v_BxLxHxK)]

    def chunk(at_BxQ: jax.Array) -> jax.Array:
        index = _pair_index(context, at_BxQ, jnp.arange(length)[None], count, length)
        k, v = (jnp.moveaxis(x, -1, 1) for x in turned_BxHxKxL)
        return dense(context, queries.at(at_BxQ), keys._replace(vectors=k), v, index)[0]

    if not is_large(size := at_BxQ.shape[1], length):
        return chunk(at_BxQ)
    at_NxBxQ = at_BxQ[:, _in_runs(size, _CHUNK)].swapaxes(0, 1)
    return _joined(jax.lax.map(jax.checkpoint(chunk), at_NxBxQ).swapaxes(0, 1))[:, :size]


def local(context: Context, queries: Tokens, keys: Tokens, v_BxLxHxK: jax.Array) -> jax.Array:
    """Each block of queries meets only the keys within its window, and the global ones."""
    window, length = context.kind.window, keys.segments.shape[1]
    at_BxNxQ = jnp.asarray(_in_runs(length, _BLOCK))[None]
    near_BxNxS = at_BxNxQ[..., :1] + np.arange(-window, _BLOCK + window)
    if (far_BxG := context.layout.global_places) is not None:
        far_BxNxG = jnp.repeat(far_BxG[:, None], at_BxNxQ.shape[1], 1)
        # A global key counts once.
        is_global_BxNxS = keys.at(near_BxNxS).is_global
        assert is_global_BxNxS is not None
        near_BxNxS = jnp.where(is_global_BxNxS, length, near_BxNxS)
        near_BxNxS = jnp.concatenate([near_BxNxS, far_BxNxG], -1)
    return _in_blocks(context, queries, keys, v_BxLxHxK, at_BxNxQ, near_BxNxS)[:, :length]


def block_sparse(
    context: Context, queries: Tokens, keys: Tokens, v_BxLxHxK: jax.Array
) -> jax.Array:
    """Each block of an example meets a few of its blocks. Its first and last meet all of them."""
    kind, size, (_, length) = context.kind, context.kind.block, keys.segments.shape
    assert context.layout.starts is not None and queries.lengths is not None
    slots, offsets_BxL = context.layout.starts.shape[1], queries.positions % size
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
    # `_block_reads` counts a block that is there twice.
    repeats = jnp.tril(met_BxNxM[..., None] == met_BxNxM[..., None, :], -1).any(-1)
    met_BxNxM = jnp.where(repeats, length, begins_BxN[..., None] + (met_BxNxM - own) * size)
    met_BxNxS = (met_BxNxM[..., None] + np.arange(size)).reshape(*begins_BxN.shape, -1)
    y = _in_blocks(
        context, queries, keys, v_BxLxHxK, begins_BxN[..., None] + np.arange(size), met_BxNxS
    )
    y_BxLxHxK = gather(y, (jnp.cumsum(begins_BxL, 1) - 1) * size + offsets_BxL)

    own_BxL, last_BxL = queries.positions // size, (queries.lengths - 1) // size
    outer_BxL = ((own_BxL == 0) | (own_BxL == last_BxL)) & (queries.lengths > kind.dense_length)
    outer_BxG = patterns.places_of(outer_BxL, 2 * size * min(slots, length // kind.dense_length))
    return replaced(y_BxLxHxK, outer_BxG, chunked(context, queries, keys, v_BxLxHxK, outer_BxG))


def replaced(y_BxLxZ: jax.Array, places_BxG: jax.Array, by_BxGxZ: jax.Array) -> jax.Array:
    """An index past the row replaces nothing."""
    return y_BxLxZ.at[jnp.arange(len(y_BxLxZ))[:, None], places_BxG].set(by_BxGxZ, mode="drop")


def _block_count(kind: LayerKind, length: int, slots: int) -> int:
    """Every example but the last may leave one partly filled."""
    return -(-length // kind.block) + slots - 1


def _in_blocks(
    context: Context,
    queries: Tokens,
    keys: Tokens,
    v_BxLxHxK: jax.Array,
    at_BxNxQ: jax.Array,
    met_BxNxS: jax.Array,
) -> jax.Array:
    length = keys.segments.shape[1]
    index = _pair_index(context, at_BxNxQ, met_BxNxS, length, length)
    values = keys._replace(vectors=v_BxLxHxK).at(met_BxNxS).vectors
    return _joined(dense(context, queries.at(at_BxNxQ), keys.at(met_BxNxS), values, index)[0])


def _in_runs(count: int, size: int) -> np.ndarray:
    """[N, size] indices up to `count`. The last one is repeated to fill the last run."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def _joined(y_BxNxQxHxK: jax.Array) -> jax.Array:
    return y_BxNxQxHxK.reshape(len(y_BxNxQxHxK), -1, *y_BxNxQxHxK.shape[3:])


def _pair_index(
    context: Context, at_BxQ: jax.Array, at_BxL: jax.Array, queries: int, keys: int
) -> jax.Array:
    """Where these pairs lie in a row's dense [H, Q, L] scores, modulo 2^32."""
    head = context.heads.astype(jnp.uint32)[:, None, None]
    row = head * queries + at_BxQ.astype(jnp.uint32)[..., None, :, None]
    return row * keys + at_BxL.astype(jnp.uint32)[..., None, None, :]
