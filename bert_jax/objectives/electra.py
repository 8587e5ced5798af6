"""ELECTRA (Clark et al. 2020): a small MLM fills the masks, and the encoder finds its forgeries.

Shapes: B rows, L row length, P prediction slots in a row, V vocabulary, N = B x P.
"""

import dataclasses
import logging
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bert_jax.heads.masked_lm import MaskedLMHead
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, fold, uniform
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.flops import model_flops
from bert_jax.model.layers import dense, gelu
from bert_jax.objectives.objective import Objective, ObjectiveInputs, filled_in, mlm_metrics
from bert_jax.storage.source import ObjectiveState
from bert_jax.training.task import Metrics, weighted

_log = logging.getLogger(__name__)


def generator_config(c: EncoderConfig, share: float) -> EncoderConfig:
    """As deep as the encoder, with that share of its heads and widths."""
    heads = max(1, round(share * c.heads))
    width, mlp_width = c.width // c.heads * heads, max(1, c.mlp_width * heads // c.heads)
    table_width = 0 if c.table_width == width else c.table_width
    return dataclasses.replace(
        c, heads=heads, key_heads=0, width=width, mlp_width=mlp_width, embedding_width=table_width
    )


def sample(logits_VxN: jax.Array, seeds: jax.Array) -> jax.Array:
    """[B, P] tokens from the softmax, by Gumbel's trick. A row's depend on its own seed alone."""
    vocabulary, rows = len(logits_VxN), len(seeds)
    noise = uniform(seeds, (logits_VxN.shape[1] // rows, vocabulary)).reshape(-1, vocabulary)
    return jnp.argmax(logits_VxN - jnp.log(-jnp.log(noise.T)), axis=0).reshape(rows, -1)


class Detector(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x = gelu(c, dense(c, c.width, "transform")(x))
        return dense(c, 1, "output", bias=True)(x)[..., 0].astype(jnp.float32)


class Electra(nn.Module):
    """Gives the generator's [V, N] logits, the [B, L] forged text, and its [B, L] logits."""

    config: EncoderConfig
    # The generator's.
    small: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> tuple[jax.Array, ...]:
        encoder = Encoder(self.config, name="encoder")
        if self.is_initializing():
            encoder(batch)  # Makes the embedding tables, which the generator shares.
        generator = Encoder(self.small, self.variables["params"]["encoder"], name="generator")
        states = generator(batch, fold(seeds, 0), batch["mlm_places"])
        logits_VxN = MaskedLMHead(self.small, name="generator_mlm")(states, generator.token_table())

        # Evaluation has no seeds. A row's own tokens give it some, whatever batch it is in.
        ids_BxL = batch["token_ids"].astype(jnp.uint32)
        by_text = jnp.stack([ids_BxL.sum(1), (ids_BxL**2).sum(1)], 1)
        own: Any = fold(by_text if seeds is None else seeds, 1)
        forged_BxL = filled_in(batch, sample(logits_VxN, own))
        states = encoder({**batch, "token_ids": forged_BxL}, fold(seeds, 2))
        return logits_VxN, forged_BxL, Detector(self.config, name="detector")(states)


def make(inputs: ObjectiveInputs) -> Objective:
    c, settings = inputs.source.config, inputs.options
    # A source that has a generator brings its size along.
    share = inputs.source.objective.generator_share or settings.generator_share
    if share != settings.generator_share:
        _log.warning("objective.generator_share is not used: init's generator has %.3g.", share)
    model = Electra(c, generator_config(c, share))

    def metrics(params: Params, batch: Batch, seeds: Seeds) -> Metrics:
        found: Any = model.apply({"params": params}, batch, seeds)
        logits_VxN, forged_BxL, logits_BxL = found
        # A sample that happens to be right counts as the original.
        replaced_BxL = forged_BxL != filled_in(batch, batch["mlm_labels"])
        losses_BxL = optax.sigmoid_binary_cross_entropy(logits_BxL, replaced_BxL)
        real_BxL = (batch["segment_ids"] > 0).astype(jnp.float32)
        return mlm_metrics(inputs, logits_VxN, batch) | {
            "detection_loss": weighted(losses_BxL, real_BxL),
            "detection_accuracy": weighted(100 * ((logits_BxL > 0) == replaced_BxL), real_BxL),
            "replaced": weighted(100 * replaced_BxL, real_BxL),
        }

    def flops(batch: Batch) -> jax.Array:
        detector = 6.0 * c.width**2 * jnp.sum(batch["segment_ids"] > 0)
        masks = batch["mlm_weights"].sum()
        return model_flops(model.small, batch, masks, masks) + model_flops(c, batch) + detector

    losses = {"mlm_loss": 1, "detection_loss": settings.detection_weight}
    return Objective(
        model, metrics, losses, flops, ObjectiveState(generator_share=share), True, "detection_loss"
    )
