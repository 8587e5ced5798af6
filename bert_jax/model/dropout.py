"""Dropout from a counter-based hash.

Every row of a batch has a seed of two 32-bit words, and an element's bits are a hash of that seed
and its index in the row. So a mask depends on the run's seed, the step and the row's place in the
global batch, and never on the mesh or on accumulation. Each chip hashes its own rows only, in a
few integer operations that XLA fuses into the neighbouring ones.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

# [rows, 2] uint32, or None for no dropout.
Seeds = jax.Array | None

# The multipliers of the "lowbias32" integer hash, and 2^32 over the golden ratio.
_FIRST, _SECOND, _GOLDEN = np.uint32(0x7FEB352D), np.uint32(0x846CA68B), 0x9E3779B9


def row_seeds(seed: int, step: jax.Array | int, rows: int) -> jax.Array:
    """The seeds of a step's rows. Adding rows leaves the earlier ones as they were."""
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    words = jax.random.bits(key, (2,), jnp.uint32)
    return _mix(_mix(jnp.arange(rows, dtype=jnp.uint32)[:, None] + words) ^ words[::-1])


def fold(seeds: Seeds, site: int) -> Seeds:
    """Independent seeds for one of several layers or dropout sites."""
    return None if seeds is None else _mix(seeds + np.uint32((site + 1) * _GOLDEN % 2**32))


def dropout(x: jax.Array, rate: float, seeds: Seeds, index: jax.Array | None = None) -> jax.Array:
    """Zeroes each element of `x`, whose first axis is the rows, with probability `rate`.

    If `x` is a part of a larger array, `index` has each element's index in its row of that one.
    """
    if seeds is None or rate == 0:
        return x
    keep = _bits(seeds, x.shape[1:], index) >= np.uint32(rate * 2**32)
    # bfloat16 would round 1/0.9 by 0.16%, which would bias every activation.
    return jnp.where(keep, x.astype(jnp.float32) * (1 / (1 - rate)), 0).astype(x.dtype)


def uniform(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For each row, numbers of this shape that lie strictly between 0 and 1."""
    return ((_bits(seeds, shape) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def _bits(seeds: jax.Array, shape: tuple[int, ...], index: jax.Array | None = None) -> jax.Array:
    """Read only the high bits: they need no last shift to be well mixed."""
    if index is None:
        index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(1, *shape)
    first, second = (seeds[:, i].reshape((-1,) + (1,) * len(shape)) for i in range(2))
    bits = index + first
    bits = (bits ^ (bits >> 16)) * _FIRST
    return (bits ^ (bits >> 15) ^ second) * _SECOND


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)
