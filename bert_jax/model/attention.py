"""Self-attention within the examples that share a row.

Shapes: B rows, L row length, Q queries (L, or the places that a head reads), D width, H heads,
K width of a head.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bert_jax.model import kernels
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.layers import KEPT, dense, gather, precision


class Attention(nn.Module):
    config: EncoderConfig
    kind: LayerKind = LayerKind()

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
        if (self.kind.positions or c.positions) == "rotary":
            q_BxQxHxK = _rotate(q_BxQxHxK, positions_BxQ)
            k_BxLxHxK = _rotate(k_BxLxHxK, positions_BxL)
        q_BxQxHxK *= (c.width // c.heads) ** -0.5

        # Padding is a segment like any other, so every query has a key and no row gives NaN.
        segments_BxQ = gather(segments_BxL, places_BxQ)
        visible_Bx1xQxL = segments_BxQ[:, None, :, None] == segments_BxL[:, None, None]
        ahead_Bx1xQxL = positions_BxL[:, None, None] - positions_BxQ[:, None, :, None]
        visible_Bx1xQxL &= kernels.in_sight(c.direction, self.kind.window, ahead_Bx1xQxL)

        inputs = q_BxQxHxK, k_BxLxHxK, v_BxLxHxK
        if places_BxQ is None and kernels.apply_to(c, x_BxLxD.shape[1], seeds is not None):
            y_BxQxHxK = kernels.attend(c, *inputs, segments_BxL, visible_Bx1xQxL, self.kind.window)
        else:
            y_BxQxHxK = self._plain(*inputs, visible_Bx1xQxL, ahead_Bx1xQxL, seeds)
        return dense(c, c.width, "output")(y_BxQxHxK.reshape(*segments_BxQ.shape, c.width))

    @nn.nowrap
    def _plain(
        self,
        q_BxQxHxK: jax.Array,
        k_BxLxHxK: jax.Array,
        v_BxLxHxK: jax.Array,
        visible_Bx1xQxL: jax.Array,
        ahead_Bx1xQxL: jax.Array,
        seeds: Seeds,
    ) -> jax.Array:
        c = self.config
        scores_BxHxQxL = jnp.einsum(
            "bqhk,blhk->bhql",
            q_BxQxHxK,
            k_BxLxHxK,
            precision=precision(c),
            preferred_element_type=jnp.float32,
        )
        if (self.kind.positions or c.positions) == "alibi":
            scores_BxHxQxL -= _alibi_slopes(c.heads)[:, None, None] * jnp.abs(ahead_Bx1xQxL)
        scores_BxHxQxL = jnp.where(visible_Bx1xQxL, scores_BxHxQxL, -1e30)
        top_BxHxQ = checkpoint_name(jax.lax.stop_gradient(scores_BxHxQxL).max(-1), KEPT)
        # The TPU compiler (libtpu 0.0.42) can crash where it fuses that matmul with the next one.
        scores_BxHxQxL = jax.lax.platform_dependent(
            scores_BxHxQxL, tpu=jax.lax.optimization_barrier, default=lambda x: x
        )

        # The softmax divides last, after the values are summed. Its gradient then sums over
        # [Q, K], and needs no pass of its own over [Q, L].
        exp_BxHxQxL = jnp.exp(scores_BxHxQxL - top_BxHxQ[..., None])
        total_BxHxQx1 = checkpoint_name(exp_BxHxQxL.sum(-1), KEPT)[..., None]
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", exp_BxHxQxL / total_BxHxQx1)
        exp_BxHxQxL = dropout(exp_BxHxQxL, c.attention_dropout, seeds).astype(c.dtype)
        y_BxQxHxK = jnp.einsum("bhql,blhk->bqhk", exp_BxHxQxL, v_BxLxHxK, precision=precision(c))
        return (checkpoint_name(y_BxQxHxK, KEPT) / total_BxHxQx1.swapaxes(1, 2)).astype(c.dtype)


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
