"""Self-attention within the examples that share a row.

Shapes: B rows, L row length, Q queries (L, or the places that a head reads), D width, H heads,
K width of a head, G global tokens.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model import kernels, patterns, softmax_attention
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, fold
from bert_jax.model.layers import dense, gather
from bert_jax.model.patterns import Layout, Side
from bert_jax.model.softmax_attention import Rules


class Attention(nn.Module):
    config: EncoderConfig
    kind: LayerKind = LayerKind()

    @nn.compact
    def __call__(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        c, kind, length = self.config, self.kind, x_BxLxD.shape[1]
        layout = layout if kind.global_weights else layout._replace(global_places=None)
        globals_BxG = layout.global_places
        is_inspected = self.is_mutable_collection("intermediates")
        in_blocks = not is_inspected and softmax_attention.keys_in_blocks(
            kind,
            length,
            length if layout.starts is None else layout.starts.shape[1],
            0 if globals_BxG is None else globals_BxG.shape[1],
        )
        # Blocks and global tokens go by a query's index, so there the places are picked afterwards.
        by_index = in_blocks or globals_BxG is not None
        early, late = (None, places_BxQ) if by_index else (places_BxQ, None)

        rules = Rules(c, kind, layout, seeds, jnp.arange(c.heads))
        queries, keys, v_BxLxHxK = self._projected(x_BxLxD, layout, early)
        if kind.block and length > kind.dense_length:
            lengths_BxL = patterns.example_lengths(layout.segments, layout.positions)
            picks = patterns.random_blocks(kind, layout.positions, lengths_BxL, fold(seeds, 0))
            queries = queries._replace(
                lengths=gather(lengths_BxL, early), picks=gather(picks, early)
            )
        if globals_BxG is not None:
            nowhere_BxL = jnp.zeros(layout.segments.shape, bool)
            keys = keys._replace(
                is_global=softmax_attention.replaced(nowhere_BxL, globals_BxG, jnp.bool(True))
            )

        is_fused = kernels.computes(c, kind, layout, seeds is not None) and not is_inspected
        if is_fused and in_blocks:
            is_fused = kernels.KERNELS[c.kernel].skips_outside_window
        weights_BxHxQxL = None
        if early is None and is_fused:
            visible_Bx1xQxL = patterns.readings(c.direction, kind, queries, keys)
            inputs = queries.vectors, keys.vectors, v_BxLxHxK, layout.segments, visible_Bx1xQxL
            y_BxQxHxK = kernels.attend(c, *inputs, kind.window)
        elif in_blocks:
            form = softmax_attention.block_sparse if kind.block else softmax_attention.local
            y_BxQxHxK = softmax_attention.over_heads(form, rules, queries, keys, v_BxLxHxK)
        elif softmax_attention.is_large(queries.segments.shape[1], length) and not is_inspected:
            form = softmax_attention.chunked
            y_BxQxHxK = softmax_attention.over_heads(form, rules, queries, keys, v_BxLxHxK)
        else:
            y_BxQxHxK, weights_BxHxQxL = softmax_attention.dense(rules, queries, keys, v_BxLxHxK)

        if globals_BxG is not None:
            whole = dataclasses.replace(kind, window=0, global_weights=False)
            sides = self._projected(x_BxLxD, layout, globals_BxG, "global_")
            own = softmax_attention.chunked(
                rules._replace(kind=whole, seeds=fold(seeds, 1)), *sides
            )
            y_BxQxHxK = softmax_attention.replaced(y_BxQxHxK, globals_BxG, own)
        elif kind.global_weights and self.is_initializing():
            self._projected(x_BxLxD, layout, None, "global_")  # Later heads will use them.
        if is_inspected:
            self.sow("intermediates", "weights", weights_BxHxQxL)
        y_BxQxHxK = gather(y_BxQxHxK, late)
        return dense(c, c.width, "output")(y_BxQxHxK.reshape(*y_BxQxHxK.shape[:2], c.width))

    @nn.nowrap
    def _projected(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, prefix: str = ""
    ) -> tuple[Side, Side, jax.Array]:
        """The queries at these places, all the keys, and all the values."""
        c, kind = self.config, self.kind

        def project(name: str, x: jax.Array) -> jax.Array:
            return dense(c, c.width, prefix + name)(x).reshape(*x.shape[:2], c.heads, -1)

        q_BxQxHxK = project("query", gather(x_BxLxD, places_BxQ))
        k_BxLxHxK = project("key", x_BxLxD)
        v_BxLxHxK = project("value", x_BxLxD)
        positions_BxQ = gather(layout.positions, places_BxQ)
        if (kind.positions or c.positions) == "rotary":
            q_BxQxHxK = _rotate(q_BxQxHxK, positions_BxQ, kind.rope_theta)
            k_BxLxHxK = _rotate(k_BxLxHxK, layout.positions, kind.rope_theta)
        q_BxQxHxK *= (c.width // c.heads) ** -0.5
        queries = Side(q_BxQxHxK, gather(layout.segments, places_BxQ), positions_BxQ)
        return queries, Side(k_BxLxHxK, layout.segments, layout.positions), v_BxLxHxK


def _rotate(x_BxLxHxK: jax.Array, positions_BxL: jax.Array, theta: float) -> jax.Array:
    """Rotary positions (Su et al. 2021), pairing each head's first half with its second."""
    half = x_BxLxHxK.shape[-1] // 2
    # Rounded as transformers does, since a position in the thousands magnifies the last bit.
    frequencies = 1 / (theta ** (np.arange(half) / half)).astype(np.float32)
    angles = positions_BxL[:, :, None, None] * frequencies
    waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
    # No compiler fuses across this product. A CPU's would compute the waves anew for each head.
    cos, sin = jnp.split(
        jnp.matmul(waves, np.eye(2 * half, dtype="f4"), precision="highest"), 2, -1
    )
    a, b = jnp.split(x_BxLxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x_BxLxHxK.dtype)
