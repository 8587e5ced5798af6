"""One-way language models: from left to right as in GPT, or one for each side as in ELMo.

Shapes: B rows, L row length, S stacks of layers, D width, V vocabulary, N = S x B x L.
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
from bert_jax.objectives.objective import (
    Objective,
    ObjectiveInputs,
    filled_in,
    token_metrics,
    unigram_metrics,
)
from bert_jax.training.task import Metrics

# Where the token to predict lies, from the place that predicts it.
_AHEAD = {"left_to_right": 1, "right_to_left": -1}


class LanguageModel(nn.Module):
    """Gives [V, N] logits. Two stacks share the embeddings and the head, and nothing else."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        encoder = Encoder(self.config, name="encoder")
        x_SBxLxD = jnp.concatenate(jnp.split(encoder(batch, seeds), len(self.config.stacks), -1))
        return MaskedLMHead(self.config, name="lm")(x_SBxLxD, encoder.token_table())


def make(inputs: ObjectiveInputs) -> Objective:
    c = inputs.source.config
    model, steps = LanguageModel(c), [_AHEAD[direction] for direction in c.stacks]

    def metrics(params: Params, batch: Batch, seeds: Seeds) -> Metrics:
        ids_BxL = filled_in(batch, batch["mlm_labels"])
        logits: Any = model.apply({"params": params}, {**batch, "token_ids": ids_BxL}, seeds)
        labels = jnp.stack([jnp.roll(ids_BxL, -step, 1) for step in steps])
        # An example's first token has none before it, and its last none after it. Padding is at 0.
        later_BxL = (batch["positions"] > 0).astype(jnp.float32)
        weights = jnp.stack([jnp.roll(later_BxL, -max(step, 0), 1) for step in steps])
        return token_metrics("lm", logits, labels, weights) | unigram_metrics(
            inputs, labels, weights
        )

    def flops(batch: Batch) -> jax.Array:
        return model_flops(c, batch, len(steps) * jnp.sum(batch["positions"] > 0))

    return Objective(model, metrics, {"lm_loss": 1}, flops)
