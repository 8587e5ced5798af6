"""Self-attention within the examples that share a row.

Shapes: B rows, L row length, Q queries (L, or the places that a head reads), D width, H heads,
K width of a head.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model import kernels, softmax_attention
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds
from bert_jax.model.layers import dense, gather
from bert_jax.model.softmax_attention import Rules, Side


class Attention(nn.Module):
    config: EncoderConfig
    kind: LayerKind = LayerKind()

    @nn.compact
    def __call__(
        self,
        x_BxLxD: jax.Array,
        segments_BxL: jax.Array,
        positions_BxL: jax.Array,
        bias_table: jax.Array | None,
        places_BxQ: jax.Array | None,
        seeds: Seeds,
    ) -> jax.Array:
        c, kind, length = self.config, self.kind, x_BxLxD.shape[1]
        is_inspected = self.is_mutable_collection("intermediates")
        in_blocks = softmax_attention.skips_work(kind.window, length) and not is_inspected
        # Blocks are of neighbouring queries, so there the places are picked afterwards.
        early, late = (None, places_BxQ) if in_blocks else (places_BxQ, None)

        def project(name: str, x: jax.Array) -> jax.Array:
            return dense(c, c.width, name)(x).reshape(*x.shape[:2], c.heads, -1)

        q_BxQxHxK = project("query", gather(x_BxLxD, early))
        k_BxLxHxK = project("key", x_BxLxD)
        v_BxLxHxK = project("value", x_BxLxD)
        positions_BxQ = gather(positions_BxL, early)
        if (kind.positions or c.positions) == "rotary":
            q_BxQxHxK = _rotate(q_BxQxHxK, positions_BxQ, kind.rope_theta)
            k_BxLxHxK = _rotate(k_BxLxHxK, positions_BxL, kind.rope_theta)
        q_BxQxHxK *= (c.width // c.heads) ** -0.5

        queries = Side(q_BxQxHxK, gather(segments_BxL, early), positions_BxQ)
        inputs = (
            Rules(c, kind, bias_table, seeds),
            queries,
            Side(k_BxLxHxK, segments_BxL, positions_BxL),
        )
        # cuDNN gets a mask of all the pairs, and would compute them all.
        is_fused = kernels.apply_to(c, length, seeds is not None) and not (
            in_blocks and c.kernel == "cudnn"
        )
        if early is None and is_fused:
            visible_Bx1xQxL = softmax_attention.visible(*inputs)
            y_BxQxHxK = kernels.attend(
                c, q_BxQxHxK, k_BxLxHxK, v_BxLxHxK, segments_BxL, visible_Bx1xQxL, kind.window
            )
        elif in_blocks:
            y_BxQxHxK = softmax_attention.local(*inputs, v_BxLxHxK)
        elif softmax_attention.is_large(q_BxQxHxK.shape[1], length) and not is_inspected:
            y_BxQxHxK = softmax_attention.chunked(*inputs, v_BxLxHxK)
        else:
            y_BxQxHxK, weights_BxHxQxL = softmax_attention.dense(*inputs, v_BxLxHxK)
            if is_inspected:
                self.sow("intermediates", "weights", weights_BxHxQxL)
        y_BxQxHxK = gather(y_BxQxHxK, late)
        return dense(c, c.width, "output")(y_BxQxHxK.reshape(*y_BxQxHxK.shape[:2], c.width))


def _rotate(x_BxLxHxK: jax.Array, positions_BxL: jax.Array, theta: float) -> jax.Array:
    """Rotary positions (Su et al. 2021), pairing each head's first half with its second."""
    half = x_BxLxHxK.shape[-1] // 2
    # Rounded as transformers does, since a position in the thousands magnifies the last bit.
    frequencies = 1 / (theta ** (np.arange(half) / half)).astype(np.float32)
    angles = positions_BxL[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BxLxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x_BxLxHxK.dtype)
