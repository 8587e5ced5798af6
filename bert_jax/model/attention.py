"""Self-attention within the examples that share a row.

Shapes: B rows, L row length, Q queries (L, or the places that a head reads), D width, H heads,
K width of a head. A place is an index in a row, and a position counts from an example's start.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from bert_jax.model import kernels, tuning
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.layers import gather, layer_dense
from bert_jax.model.positions import rotary_angles, rotated, score_bias


def attend(
    config: EncoderConfig,
    q_BxQxHxK: jax.Array,
    k_BxLxHxK: jax.Array,
    v_BxLxHxK: jax.Array,
    mask_Bx1xQxL: jax.Array,
    bias_BxHxQxL: jax.Array | None = None,
    seeds: Seeds = None,
    dropout_index: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """softmax(Q K^T / sqrt(width of a head) + bias) V, over the keys that the mask allows.

    It gives the [rows, queries, heads, width of a head] results, and the attention weights.
    """
    precision = tuning.precision(config)
    q_BxHxQxK = (q_BxQxHxK * q_BxQxHxK.shape[-1] ** -0.5).swapaxes(-3, -2)
    k_BxHxKxL, v_BxHxKxL = (tuning.length_last(config, x) for x in (k_BxLxHxK, v_BxLxHxK))

    scores = jnp.matmul(q_BxHxQxK, k_BxHxKxL, precision=precision, preferred_element_type="float32")
    if bias_BxHxQxL is not None:
        scores += bias_BxHxQxL
    # The softmax's division comes last, where it is over [Q, K] and not [Q, L].
    exponentials, total = tuning.softmax_terms(tuning.masked(config, scores, mask_Bx1xQxL))
    kept = dropout(exponentials, config.attention_dropout, seeds, dropout_index)
    y = jnp.einsum("...ql,...kl->...qk", kept.astype(config.dtype), v_BxHxKxL, precision=precision)
    y_BxHxQxK = checkpoint_name(y, tuning.KEPT) / total
    return y_BxHxQxK.swapaxes(-3, -2).astype(config.dtype), exponentials / total


class Layout(NamedTuple):
    """What all layers know of a batch's rows."""

    # [rows, length]: the batch's `segment_ids`.
    segments: jax.Array
    # [rows, length], counted from the start of each example.
    positions: jax.Array
    # The places of Longformer's global tokens, with the row's length in empty slots.
    global_places: jax.Array | None = None
    # [rows, slots]: the places at which the examples start.
    starts: jax.Array | None = None
    # The tables that the layers share, by name.
    tables: dict[str, jax.Array] | None = None

    def at(self, places: jax.Array | None) -> "Layout":
        return Layout(gather(self.segments, places), gather(self.positions, places))


def distances(queries: Any, keys: Any) -> jax.Array:
    """[rows, 1, queries, keys]: how far each key lies after each query. Both are `Layout`s."""
    return keys.positions[..., None, None, :] - queries.positions[..., None, :, None]


def attention_mask(config: EncoderConfig, kind: LayerKind, queries: Any, keys: Any) -> jax.Array:
    """[rows, 1, queries, keys]: whether a query sees a key. Both are `Layout`s.

    Padding is a segment like any other, so no query lacks a key or gives NaN.
    """
    mask = queries.segments[..., None, :, None] == keys.segments[..., None, None, :]
    distance = distances(queries, keys)
    if config.direction != "both":
        mask &= distance <= 0 if config.direction == "left_to_right" else distance >= 0
    if kind.window:
        mask &= abs(distance) <= kind.window
    return mask


class Attention(nn.Module):
    config: EncoderConfig
    kind: LayerKind = LayerKind()

    @nn.compact
    def __call__(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        y_BxQxHxK = self.attend_by_head(x_BxLxD, layout, places_BxQ, seeds)
        y_BxQxD = y_BxQxHxK.reshape(*y_BxQxHxK.shape[:2], self.config.width)
        return layer_dense(self.config, self.config.width, "output")(y_BxQxD)

    @nn.nowrap
    def attend_by_head(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        c, kind, queries = self.config, self.kind, layout.at(places_BxQ)
        q, k, v = self.project(x_BxLxD, layout, places_BxQ)
        mask = attention_mask(c, kind, queries, layout)
        if places_BxQ is None and self.is_fused(layout, seeds):
            return kernels.attend(c, q, k, v, layout.segments, mask, kind.window)
        bias = score_bias(c, kind, layout.tables, distances(queries, layout), jnp.arange(c.heads))
        y_BxQxHxK, weights = attend(c, q, k, v, mask, bias, seeds)
        self.sow("intermediates", "weights", weights)  # For `Bert.attention`.
        return y_BxQxHxK

    @nn.nowrap
    def project(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, prefix: str = ""
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries at these places, all the keys, and all the values."""
        c, kind = self.config, self.kind

        def by_head(name: str, x: jax.Array, heads: int) -> jax.Array:
            y = layer_dense(c, heads * c.width // c.heads, prefix + name)(x)
            y = y.reshape(*x.shape[:2], heads, -1)
            return y if heads == c.heads else jnp.repeat(y, c.heads // heads, axis=2)

        q_BxQxHxK = by_head("query", gather(x_BxLxD, places_BxQ), c.heads)
        k_BxLxHxK = by_head("key", x_BxLxD, c.key_heads or c.heads)
        if (kind.positions or c.positions) == "rotary":
            angles_BxLxK = rotary_angles(c, kind, layout.segments, layout.positions)
            q_BxQxHxK = rotated(q_BxQxHxK, gather(angles_BxLxK, places_BxQ))
            k_BxLxHxK = rotated(k_BxLxHxK, angles_BxLxK)
        return q_BxQxHxK, k_BxLxHxK, by_head("value", x_BxLxD, c.key_heads or c.heads)

    @nn.nowrap
    def is_fused(self, layout: Layout, seeds: Seeds) -> bool:
        """Whether an accelerator's kernel stands in for `attend`."""
        if self.is_mutable_collection("intermediates"):  # A kernel has no weights to show.
            return False
        return kernels.computes(self.config, self.kind, layout._asdict(), seeds is not None)
