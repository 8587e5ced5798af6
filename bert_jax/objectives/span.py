"""SpanBERT (Joshi et al. 2020): each masked token is also predicted from its span's neighbours.

Shapes: B rows, P prediction slots in a row, D width, V vocabulary, N = B x P.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.heads.masked_lm import MaskedLMHead
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.flops import model_flops
from bert_jax.model.layers import INIT, dense, gather, gelu, layer_norm
from bert_jax.objectives.objective import (
    Objective,
    ObjectiveInputs,
    filled_in,
    mlm_metrics,
    token_metrics,
)
from bert_jax.training.task import Metrics

# Tokens further into a span share the last embedding.
_OFFSETS, _OFFSET_WIDTH = 20, 200


def neighbours(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The places just outside each prediction's span. A span is a run of predicted places."""
    places_BxP = jnp.asarray(batch["mlm_places"])
    length = batch["token_ids"].shape[1]
    row_L = jnp.arange(length)
    hidden_BxL = filled_in({**batch, "token_ids": 0 * batch["token_ids"]}, 1 + 0 * places_BxP) > 0
    left_BxL = jax.lax.cummax(jnp.where(hidden_BxL, 0, row_L), axis=1)
    right_BxL = jax.lax.cummin(jnp.where(hidden_BxL, length - 1, row_L), axis=1, reverse=True)
    return gather(left_BxL, places_BxP), gather(right_BxL, places_BxP)


class Boundary(nn.Module):
    """The first of the head's two layers. The second has the shape of the MLM head."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, left_BxPxD: jax.Array, right_BxPxD: jax.Array, offsets: jax.Array) -> Any:
        c = self.config
        embed = nn.Embed(_OFFSETS, _OFFSET_WIDTH, embedding_init=INIT, name="offsets")
        x = jnp.concatenate([left_BxPxD, right_BxPxD, embed(offsets.clip(0, _OFFSETS - 1))], -1)
        return layer_norm(c, "norm")(gelu(c, dense(c, c.width, "transform")(x)))


class SpanModel(nn.Module):
    """Gives [V, N] logits twice: from each token's own state, and from its span's neighbours."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> tuple[jax.Array, jax.Array]:
        c, encoder = self.config, Encoder(self.config, name="encoder")
        places_BxP, (left_BxP, right_BxP) = batch["mlm_places"], neighbours(batch)
        states = encoder(batch, seeds, jnp.hstack([places_BxP, left_BxP, right_BxP]))
        own_BxPxD, left_BxPxD, right_BxPxD = jnp.split(states, 3, axis=1)
        outer_BxPxD = Boundary(c, name="boundary")(
            left_BxPxD, right_BxPxD, places_BxP - left_BxP - 1
        )
        return (
            MaskedLMHead(c, name="mlm")(own_BxPxD, encoder.token_table()),
            MaskedLMHead(c, name="boundary_mlm")(outer_BxPxD, encoder.token_table()),
        )


def make(inputs: ObjectiveInputs) -> Objective:
    model = SpanModel(inputs.source.config)

    def metrics(params: Params, batch: Batch, seeds: Seeds) -> Metrics:
        logits: Any = model.apply({"params": params}, batch, seeds)
        boundary = token_metrics("boundary", logits[1], batch["mlm_labels"], batch["mlm_weights"])
        return mlm_metrics(inputs, logits[0], batch) | boundary

    def flops(batch: Batch) -> jax.Array:
        masks = batch["mlm_weights"].sum()
        boundary = 6.0 * (2 * model.config.width + _OFFSET_WIDTH) * model.config.width * masks
        return model_flops(model.config, batch, 2 * masks, 3 * masks) + boundary

    return Objective(model, metrics, {"mlm_loss": 1, "boundary_loss": 1}, flops)
