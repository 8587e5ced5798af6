"""The masked language model (section 3.1), with a loss on sentence pairs where there are any."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bert_jax.heads.masked_lm import MaskedLM, PretrainingModel
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.flops import model_flops
from bert_jax.objectives.objective import Objective, ObjectiveInputs, mlm_metrics
from bert_jax.training.task import Metrics, weighted


def make(inputs: ObjectiveInputs) -> Objective:
    """BERT's objective. Its model is a `MaskedLM`, or with pairs a `PretrainingModel`."""
    pairs = inputs.pairs
    # Without pairs, a source's NSP head is not trained, but it stays with the model.
    module = PretrainingModel if pairs or inputs.has_nsp_head() else MaskedLM
    model = module(inputs.source.config)

    def metrics(params: Params, batch: Batch, seeds: Seeds) -> Metrics:
        logits: Any = model.apply({"params": params}, batch, seeds)
        mlm_logits, pair_logits = logits if isinstance(logits, tuple) else (logits, None)
        scores = mlm_metrics(inputs, mlm_logits, batch)
        if pairs:
            labels, weights = batch["nsp_labels"], batch["example_weights"]
            losses = optax.softmax_cross_entropy_with_integer_labels(pair_logits, labels)
            right = jnp.argmax(pair_logits, -1) == labels
            scores[f"{pairs}_loss"] = weighted(losses, weights)
            scores[f"{pairs}_accuracy"] = weighted(100 * right, weights)
        return scores

    def flops(batch: Batch) -> jax.Array:
        masks = batch["mlm_weights"].sum()
        return model_flops(
            model.config, batch, masks, masks + bool(pairs) * batch["example_weights"].sum()
        )

    losses = {"mlm_loss": 1} | ({f"{pairs}_loss": 1} if pairs else {})
    return Objective(model, metrics, losses, flops)
