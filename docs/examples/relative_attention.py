"""An attention with a new term in its scores: each query's liking for each distance."""

import flax.linen as nn
import jax.numpy as jnp

import bert_jax
from bert_jax import core

FARTHEST = 8


class RelativeAttention(nn.Module):
    config: core.EncoderConfig
    kind: core.LayerKind

    @nn.compact
    def __call__(self, states, layout, seeds):
        c, by_head = self.config, (*states.shape[:2], self.config.heads, -1)
        q, k, v = (
            core.dense(c, c.width, name)(states).reshape(by_head)
            for name in ("query", "key", "value")
        )
        by_distance = jnp.einsum("bqhk,dk->bhqd", q, layout.tables["distances"])
        distance = jnp.clip(core.distances(layout, layout), -FARTHEST, FARTHEST)
        bias = jnp.take_along_axis(by_distance, distance + FARTHEST, -1)
        mask = core.attention_mask(c, self.kind, layout, layout)
        mixed, _ = core.attend(c, q, k, v, mask, bias, seeds)
        return core.dense(c, c.width, "output")(mixed.reshape(states.shape))


def tables(config):
    return {"distances": (2 * FARTHEST + 1, config.width // config.heads)}


blocks = core.register_blocks(core.Blocks("relative", attention=RelativeAttention, tables=tables))
core.register_family(core.Family("relative", {"blocks": blocks}))


def get_config():
    config = bert_jax.get_config("tiny_cpu")
    config.name = config.model.family = "relative"
    config.model.positions = "learned"
    return config
