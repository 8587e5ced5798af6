"""Distillation (Sanh et al. 2019): the encoder copies a teacher's predictions and last states.

Shapes: B rows, L row length, P prediction slots in a row, D width, V vocabulary, N = B x L.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bert_jax.errors import UserError
from bert_jax.heads.masked_lm import MaskedLMHead
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.flops import model_flops
from bert_jax.model.roles import TEACHER
from bert_jax.objectives.objective import Objective, ObjectiveInputs, mlm_metrics
from bert_jax.storage.source import ObjectiveState
from bert_jax.training.task import Metrics, weighted

_LOSSES = ("distillation_loss", "mlm_loss", "cosine_loss")


def _read(config: EncoderConfig, batch: Batch, seeds: Seeds) -> tuple[jax.Array, jax.Array]:
    """[B, L, D] states and [V, N] logits, of every token."""
    encoder = Encoder(config, name="encoder")
    x_BxLxD = encoder(batch, seeds)
    logits_VxN = MaskedLMHead(config, name="mlm")(x_BxLxD, encoder.token_table())
    return x_BxLxD.astype(jnp.float32), logits_VxN


class Teacher(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return jax.lax.stop_gradient(_read(self.config, batch, None))


class Distillation(nn.Module):
    config: EncoderConfig
    teacher_config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> tuple[jax.Array, ...]:
        theirs = Teacher(self.teacher_config, name=TEACHER)(batch)
        return *_read(self.config, batch, seeds), *theirs


def make(inputs: ObjectiveInputs) -> Objective:
    c, settings = inputs.source.config, inputs.options
    if (shape := inputs.source.objective.teacher) is None:
        raise UserError("There is no teacher. Name one with --config.objective.teacher=SOURCE.")
    if len(weights := settings.distil_weights) != 3 or not 0 <= min(weights) < sum(weights):
        raise UserError(f"objective.distil_weights is {weights}. Give three, as in 5,2,1.")
    losses = {name: weight for name, weight in zip(_LOSSES, weights, strict=True) if weight}
    # The teacher computes as the run does.
    teacher = shape.with_compute(
        dtype=c.dtype, scan=c.scan, kernel=c.kernel, platform=c.platform, frozen=True
    )
    if "cosine_loss" in losses and teacher.width != c.width:
        raise UserError(
            f"The teacher is {teacher.width} wide and init {c.width}, so their states cannot be "
            "compared. Set objective.distil_weights=5,2,0."
        )
    model, temperature = Distillation(c, teacher), settings.temperature

    def metrics(params: Params, batch: Batch, seeds: Seeds) -> Metrics:
        found: Any = model.apply({"params": params}, batch, seeds)
        x_BxLxD, logits_VxN, their_x_BxLxD, their_logits_VxN = found
        real_BxL = (batch["segment_ids"] > 0).astype(jnp.float32)
        ours, theirs = (
            jax.nn.log_softmax(x / temperature, 0) for x in (logits_VxN, their_logits_VxN)
        )
        # The square keeps the gradient's size the same at any temperature.
        divergence_N = temperature**2 * jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=0)
        places_BxP = batch["mlm_places"] + real_BxL.shape[1] * jnp.arange(len(real_BxL))[:, None]
        found = mlm_metrics(inputs, logits_VxN[:, places_BxP.ravel()], batch)
        if "cosine_loss" in losses:
            distance_BxL = optax.cosine_distance(x_BxLxD, their_x_BxLxD, epsilon=1e-12)
            found["cosine_loss"] = weighted(distance_BxL, real_BxL)
        return found | {"distillation_loss": weighted(divergence_N, real_BxL.ravel())}

    def flops(batch: Batch) -> jax.Array:
        tokens = jnp.sum(batch["segment_ids"] > 0)
        return model_flops(c, batch, tokens) + model_flops(teacher, batch, tokens)

    return Objective(
        model, metrics, losses, flops, ObjectiveState(teacher=shape), main_score="mlm_loss"
    )
