"""The similarity of vectors, and exact search, in blocks of queries and of documents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.data.packing import power_of_two

_QUERIES, _DOCUMENTS = 512, 16_384

# For each query, the indices of its best documents, the best first, and their scores. Where they
# run out, the score is -inf.
Hits = tuple[np.ndarray, np.ndarray]


def normalized(x: jax.Array) -> jax.Array:
    """A vector of zeros, as in an empty slot, stays one, and has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def similarity(kind: str, a: Any, b: Any) -> jax.Array:
    """Of each vector with its counterpart. A distance is negative, so that higher is nearer."""
    if kind in ("cosine", "dot"):
        return jnp.sum(normalized(a) * normalized(b) if kind == "cosine" else a * b, -1)
    if kind == "manhattan":
        return -jnp.abs(a - b).sum(-1)
    return -jnp.sqrt(jnp.maximum(jnp.square(a - b).sum(-1), 1e-24))


def similarities(kind: str, queries_QxD: jax.Array, documents_NxD: jax.Array) -> jax.Array:
    """[Q, N]: of each query with each document."""
    if kind == "cosine":
        queries_QxD, documents_NxD = normalized(queries_QxD), normalized(documents_NxD)
    elif kind != "dot":
        one = jax.checkpoint(lambda query_D: similarity(kind, query_D, documents_NxD))
        return jax.lax.map(one, queries_QxD)
    return jnp.einsum("qd,nd->qn", queries_QxD, documents_NxD, precision="highest")


def nearest(
    queries: np.ndarray,
    documents: np.ndarray,
    count: int,
    kind: str,
    below: np.ndarray | None = None,
    barred: np.ndarray | None = None,
) -> Hits:
    """`documents` may be mapped from a file, and is read once. A tie goes to the earlier one.

    With `below`, a query gets only documents that score less. None gets one that `barred` flags.
    """
    count, total = min(count, len(documents)), len(queries)
    if not (count and total):
        return np.zeros((total, count), np.int32), np.zeros((total, count), np.float32)
    height, size = _block(total, _QUERIES), _block(len(documents), _DOCUMENTS)
    below = np.full(total, np.inf) if below is None else below
    allowed = np.ones(len(documents), bool) if barred is None else ~barred
    starts = range(0, total, height)
    blocks = [jax.device_put([_cut(x, at, height) for x in (queries, below)]) for at in starts]
    best = [(jnp.zeros((height, count), jnp.int32), jnp.full((height, count), -jnp.inf))]
    best *= len(blocks)
    for start in range(0, len(documents), size):
        some = jax.device_put([_cut(x, start, size) for x in (documents, allowed)])
        for i, block in enumerate(blocks):
            best[i] = _merged(kind, *best[i], *block, *some, start)
        jax.block_until_ready(best)  # Or the blocks that wait would pile up on the device.
    indices, scores = (np.concatenate(each)[:total] for each in zip(*best, strict=True))
    return indices, scores


def _block(count: int, most: int) -> int:
    """A power of two, so that few shapes are compiled."""
    return min(most, power_of_two(count))


def _cut(values: np.ndarray, start: int, size: int) -> np.ndarray:
    part = np.asarray(values[start : start + size], np.float32)
    return np.pad(part, [(0, size - len(part))] + [(0, 0)] * (part.ndim - 1))


@functools.partial(jax.jit, static_argnums=0)
def _merged(
    kind: str,
    indices_QxK: jax.Array,
    best_QxK: jax.Array,
    queries_QxD: jax.Array,
    below_Q: jax.Array,
    documents_NxD: jax.Array,
    allowed_N: jax.Array,
    start: int,
) -> tuple[jax.Array, jax.Array]:
    scores_QxN = similarities(kind, queries_QxD, documents_NxD)
    scores_QxN = jnp.where((allowed_N > 0) & (scores_QxN < below_Q[:, None]), scores_QxN, -jnp.inf)
    new, at = jax.lax.top_k(scores_QxN, min(best_QxK.shape[1], len(documents_NxD)))
    best_QxK, picks = jax.lax.top_k(jnp.hstack([best_QxK, new]), best_QxK.shape[1])
    return jnp.take_along_axis(jnp.hstack([indices_QxK, start + at]), picks, 1), best_QxK
