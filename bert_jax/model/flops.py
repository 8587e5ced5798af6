"""The floating-point operations that a model needs for a batch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Batch


def model_flops(
    config: EncoderConfig, batch: Batch, predictions: ArrayLike = 0, read: ArrayLike | None = None
) -> jax.Array:
    """The FLOPs of the matrix multiplications, forwards and backwards, on the real tokens.

    `predictions` are those over the vocabulary. `read` is the number of positions at which the
    last layer is computed, by default all. Padding and rematerialisation add nothing.
    """
    c, real = config, (batch["segment_ids"] > 0).astype(jnp.float32)
    tokens = real.sum()
    last_share = 1.0 if read is None else read / jnp.maximum(tokens, 1)
    per_stack = jnp.zeros(())
    for layer in range(c.layers):
        kind, share = c.kind_of(layer), last_share if layer == c.layers - 1 else 1.0
        # A token pairs with itself, and both ways with each earlier token that it can see.
        # A block reads 5 others and the random ones, and is read by the two outer ones.
        reach = kind.window or (7 + kind.random_blocks) * kind.block // 2 or c.max_positions
        earlier = jnp.minimum(batch["positions"], reach)
        pairs = jnp.sum(real * (2 * earlier + 1))
        mlp = (3 if kind.mlp == "gated" else 2) * c.mlp_width
        # Keys and values are needed at every position, and the rest only where it is read.
        keys = c.width * (c.key_heads or c.heads) / c.heads
        forward = 2.0 * keys * tokens + share * ((2.0 * c.width + mlp) * tokens + 2 * pairs)
        per_stack += forward / 3 if layer < (c.frozen_layers or 0) and not c.frozen else forward
    multiply_adds = c.width * (len(c.stacks) * per_stack + c.embedding_width * tokens)
    multiply_adds += float(c.table_width * (c.width + c.vocab_size)) * predictions
    return 2 * multiply_adds * (1 if c.frozen else 3)
