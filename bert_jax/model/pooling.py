"""The ways from the encoder's states of a row to those of its examples, which the heads share.

Shapes: B rows, L row length, E example slots in a row, D width, C outputs.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder
from bert_jax.model.layers import activated, dense, gather, gelu, layer_norm

MEAN_EPSILON = 1e-12


def transformed(config: EncoderConfig, x: jax.Array, width: int) -> jax.Array:
    return layer_norm(config, "norm")(activated(config, dense(config, width, "transform")(x)))


class Transform(nn.Module):
    """The pooler of that name."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return transformed(self.config, x, self.config.width)


def pool(config: EncoderConfig, cls_BxExD: jax.Array, kind: str = "") -> jax.Array:
    """The pooler. Call it inside a compact module, which gets its weights as `pooler`."""
    if (kind := kind or config.pooler) == "transform":
        return Transform(config, name="pooler")(cls_BxExD)
    if kind == "none":
        return cls_BxExD
    x_BxExD = dense(config, config.width, "pooler")(cls_BxExD)
    if kind == "gelu":
        return gelu(config, x_BxExD)
    return jax.nn.relu(x_BxExD) if kind == "relu" else jnp.tanh(x_BxExD)


def example_mask(batch: Batch) -> jax.Array:
    """[rows, slots, length]: which tokens belong to the example in each slot."""
    slots = jnp.arange(1, batch["cls_places"].shape[1] + 1)
    return batch["segment_ids"][:, None] == slots[:, None]


def mean_pool(states: jax.Array, batch: Batch) -> jax.Array:
    """From the encoder's states to [rows, slots, width]: the mean over each example's tokens."""
    return weighted_sum(states, example_mask(batch))


def weighted_sum(x_BxLxD: jax.Array, weights_BxExL: jax.Array, power: float = 1) -> jax.Array:
    """Divided by the sum of the weights to this power."""
    shares_BxExL = weights_BxExL / jnp.maximum(weights_BxExL.sum(-1, keepdims=True), 1) ** power
    return jnp.matmul(shares_BxExL, x_BxLxD, precision="highest")


def summaries(encoder: Encoder, batch: Batch, seeds: Seeds) -> jax.Array:
    """[B, E, D]: each example's mean, or its state at [CLS], or from left to right at its end."""
    first_BxE, stacks = batch["cls_places"], encoder.config.stacks
    if (summary := encoder.config.summary) != "cls":
        mean_BxExD = mean_pool(encoder(batch, seeds), batch)
        if summary == "normed_mean":
            return jax.nn.standardize(
                mean_BxExD, variance=mean_BxExD.var(-1, keepdims=True), epsilon=MEAN_EPSILON
            )
        return mean_BxExD
    if "left_to_right" not in stacks:
        return encoder(batch, seeds, first_BxE)
    last_BxE = first_BxE + jnp.maximum(example_mask(batch).sum(-1) - 1, 0)
    if len(stacks) == 1:
        return encoder(batch, seeds, last_BxE)
    last, first = jnp.split(encoder(batch, seeds, jnp.hstack([last_BxE, first_BxE])), 2, axis=1)
    half = last.shape[-1] // 2
    return jnp.concatenate([last[..., :half], first[..., half:]], axis=-1)


def by_example(x_BxLxC: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Unpacks rows to [B, E, L, C], each slot from its own [CLS] on, and says which are its own."""
    (rows, slots), length = batch["cls_places"].shape, x_BxLxC.shape[1]
    places_BxExL = batch["cls_places"][:, :, None] + jnp.arange(length)
    x_BxExLxC, segments_BxExL = (
        gather(x, places_BxExL.reshape(rows, -1)).reshape(rows, slots, *x.shape[1:])
        for x in (x_BxLxC, batch["segment_ids"])
    )
    return x_BxExLxC, (segments_BxExL == jnp.arange(1, slots + 1)[:, None]) & (
        places_BxExL < length
    )
