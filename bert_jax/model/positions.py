"""The ways in which attention itself knows positions: by rotation, or by a bias on its scores."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.patterns import example_lengths

# From this distance on, all keys on one side share a bias.
_MOST_RELATIVE_DISTANCE = 128


def rotary_frequencies(config: EncoderConfig, kind: LayerKind) -> np.ndarray:
    half = config.width // config.heads // 2
    # Rounded as transformers does, since a position in the thousands magnifies the last bit.
    frequencies = 1 / (kind.rope_theta ** (np.arange(half) / half)).astype(np.float32)
    return frequencies / np.float32(kind.rope_scale)


def rotary_angles(
    config: EncoderConfig, kind: LayerKind, segments_BxL: jax.Array, positions_BxL: jax.Array
) -> jax.Array:
    """[B, L, K / 2]: how far each pair of a head's numbers is turned (Su et al. 2021)."""
    half = len(frequencies := rotary_frequencies(config, kind))
    angles = positions_BxL[..., None] * frequencies
    if kind.rope_growth and positions_BxL.shape[1] > kind.rope_length:
        excess = jnp.maximum(example_lengths(segments_BxL, positions_BxL) / kind.rope_length - 1, 0)
        angles /= (1 + kind.rope_growth * excess[..., None]) ** (np.arange(half) / (half - 1))
    return angles


def rotated(x_BxLxHxK: jax.Array, angles_BxLxK: jax.Array) -> jax.Array:
    """Rotary positions, pairing each head's first half with its second."""
    half, angles = angles_BxLxK.shape[-1], angles_BxLxK[:, :, None]
    waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
    # No compiler fuses across this product. A CPU's would compute the waves anew for each head.
    cos, sin = jnp.split(
        jnp.matmul(waves, np.eye(2 * half, dtype="f4"), precision="highest"), 2, -1
    )
    a, b = jnp.split(x_BxLxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x_BxLxHxK.dtype)


def score_bias(
    config: EncoderConfig,
    kind: LayerKind,
    tables: Mapping[str, jax.Array] | None,
    distances_Bx1xQxL: jax.Array,
    heads: jax.Array,
) -> jax.Array | None:
    """[B, H, Q, L], for the heads of these numbers. BERT has none."""
    terms = []
    if (kind.positions or config.positions) == "alibi":
        slopes_H = jnp.asarray(_alibi_slopes(config.heads))[heads]
        terms.append(-slopes_H[:, None, None] * jnp.abs(distances_Bx1xQxL))
    if tables and config.relative_buckets:
        table = tables["relative_bias"][:, heads]
        terms.append(_relative_bias(table, distances_Bx1xQxL[..., 0, :, :]))
    return sum(terms[1:], terms[0]) if terms else None


def _relative_bias(table: jax.Array, distances_BxQxL: jax.Array) -> jax.Array:
    by_distance, most = table[relative_buckets(len(table))], _MOST_RELATIVE_DISTANCE
    return jnp.moveaxis(by_distance[jnp.clip(distances_BxQxL, -most, most) + most], -1, -3)


def relative_buckets(count: int) -> np.ndarray:
    """As in T5: for each side, a bucket for each near distance and wider ones for the far.

    The middle one is that of a distance of 0.
    """
    half, most = count // 2, _MOST_RELATIVE_DISTANCE
    ahead, near = np.arange(-most, most + 1), half // 2
    steps = np.log2(np.maximum(abs(ahead), near) / near) / np.log2(most / near) * (half - near)
    bucket = np.where(abs(ahead) < near, abs(ahead), np.minimum(near + steps.astype(int), half - 1))
    return bucket + half * (ahead > 0)


def _alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's geometric slopes (Press et al. 2021), from 1 down.

    The published series gives two heads 1/16 and 1/256, too flat to point at a neighbour.
    """
    return (max(2 ** (-8 / heads), 0.25) ** np.arange(heads)).astype(np.float32)
