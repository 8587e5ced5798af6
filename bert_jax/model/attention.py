"""Self-attention within the examples that share a row.

Shapes: B rows, L row length, Q queries (L, or the places that a head reads), D width, H heads,
K width of a head.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.layers import dense, gather, precision


class Attention(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(
        self,
        x_BxLxD: jax.Array,
        segments_BxL: jax.Array,
        positions_BxL: jax.Array,
        places_BxQ: jax.Array | None,
        seeds: Seeds,
    ) -> jax.Array:
        c = self.config

        def project(name: str, x: jax.Array) -> jax.Array:
            return dense(c, c.width, name)(x).reshape(*x.shape[:2], c.heads, -1)

        q_BxQxHxK = project("query", gather(x_BxLxD, places_BxQ))
        k_BxLxHxK = project("key", x_BxLxD)
        v_BxLxHxK = project("value", x_BxLxD)
        positions_BxQ = gather(positions_BxL, places_BxQ)
        if c.positions == "rotary":
            q_BxQxHxK = _rotate(q_BxQxHxK, positions_BxQ)
            k_BxLxHxK = _rotate(k_BxLxHxK, positions_BxL)

        scores_BxHxQxL = jnp.einsum(
            "bqhk,blhk->bhql",
            q_BxQxHxK * (c.width // c.heads) ** -0.5,
            k_BxLxHxK,
            precision=precision(c),
            preferred_element_type=jnp.float32,
        )
        # The TPU compiler (libtpu 0.0.42) can crash where it fuses this product with the next one.
        scores_BxHxQxL = jax.lax.platform_dependent(
            scores_BxHxQxL, tpu=jax.lax.optimization_barrier, default=lambda x: x
        )
        if c.positions == "alibi":
            distance_Bx1xQxL = jnp.abs(
                positions_BxQ[:, None, :, None] - positions_BxL[:, None, None]
            )
            scores_BxHxQxL -= _alibi_slopes(c.heads)[:, None, None] * distance_Bx1xQxL

        # Padding is a segment like any other, so every query has a key and no row gives NaN.
        segments_BxQ = gather(segments_BxL, places_BxQ)
        visible_Bx1xQxL = segments_BxQ[:, None, :, None] == segments_BxL[:, None, None]
        weights_BxHxQxL = jax.nn.softmax(jnp.where(visible_Bx1xQxL, scores_BxHxQxL, -1e30))
        self.sow("intermediates", "weights", weights_BxHxQxL)  # Only where a caller asks for it.
        weights_BxHxQxL = dropout(weights_BxHxQxL, c.attention_dropout, seeds).astype(c.dtype)
        y_BxQxHxK = jnp.einsum(
            "bhql,blhk->bqhk", weights_BxHxQxL, v_BxLxHxK, precision=precision(c)
        )
        return dense(c, c.width, "output")(y_BxQxHxK.reshape(*segments_BxQ.shape, c.width))


def _rotate(x_BxLxHxK: jax.Array, positions_BxL: jax.Array) -> jax.Array:
    """Rotary positions (Su et al. 2021), pairing each head's first half with its second."""
    half = x_BxLxHxK.shape[-1] // 2
    frequencies = (10_000 ** -(np.arange(half) / half)).astype(np.float32)
    angles = positions_BxL[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BxLxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x_BxLxHxK.dtype)


def _alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's geometric slopes (Press et al. 2021), from 1 down.

    The published series gives two heads 1/16 and 1/256, too flat to point at a neighbour.
    """
    return (max(2 ** (-8 / heads), 0.25) ** np.arange(heads)).astype(np.float32)
