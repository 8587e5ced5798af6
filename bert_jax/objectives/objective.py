"""What an objective is given, what it gives back, and the scoring of tokens that they share."""

import dataclasses
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.storage.source import ObjectiveState, Source
from bert_jax.training.task import Metrics, weighted

# Each of these takes another pass over the logits, which a training step does without.
EVALUATION_ONLY = (
    *("mlm_accuracy", "lm_accuracy", "boundary_accuracy"),
    *("mask_loss", "unigram_loss", "before_limit_loss", "past_limit_loss"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The keys under `objective`."""

    name: str
    generator_share: float
    detection_weight: float
    teacher: str
    temperature: float
    distil_weights: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class ObjectiveInputs:
    """What an objective is made from."""

    # The keys under `objective`.
    options: Options
    source: Source
    # What the label of a pair says: "nsp" or "sop". Empty where there is none to learn.
    pairs: str
    # The log frequency of each token in the training text, where that is known.
    unigram: jax.Array | None
    # Tells whether the source has a head for pairs.
    has_nsp_head: Callable[[], bool]


@dataclasses.dataclass(frozen=True)
class Objective:
    """What pre-training predicts: a model, and the metrics of a batch of records."""

    model: nn.Module
    # Each is a (total, count). All are logged, and the seeds are None in evaluation.
    metrics: Callable[[Params, Batch, Seeds], Metrics]
    # The loss is the sum of these metrics' means, each times its coefficient.
    losses: Mapping[str, float]
    # As in `Task`.
    flops: Callable[[Batch], jax.Array] | None = None
    state: ObjectiveState = ObjectiveState()
    # Whether the held-out split needs the masks of training, in place of its stored ones.
    needs_own_masks: bool = False
    # The metric that `sweep` and `report` rank runs by. Empty: the first of `losses`.
    main_score: str = ""


def token_metrics(
    name: str, logits_VxN: jax.Array, labels: jax.Array, weights: jax.Array
) -> Metrics:
    """The loss and the accuracy of predictions, which the rows hold one after another.

    The logits have the vocabulary first, which is faster. N is the rows times their predictions.
    """
    labels, weights = labels.ravel(), weights.ravel()
    # The gradient of a gather would be scattered into a second array of the logits' size.
    is_label_VxN = jnp.arange(len(logits_VxN))[:, None] == labels
    losses = jax.nn.logsumexp(logits_VxN, 0) - jnp.where(is_label_VxN, logits_VxN, 0).sum(0)
    return {
        f"{name}_loss": weighted(losses, weights),
        f"{name}_accuracy": weighted(100 * (jnp.argmax(logits_VxN, 0) == labels), weights),
    }


def unigram_metrics(inputs: ObjectiveInputs, labels: jax.Array, weights: jax.Array) -> Metrics:
    """The loss of a model that knows only how common each token is."""
    if inputs.unigram is None:
        return {}
    return {"unigram_loss": weighted(-inputs.unigram[labels], weights)}


def mlm_metrics(inputs: ObjectiveInputs, logits_VxN: jax.Array, batch: Batch) -> Metrics:
    """`mlm_loss` and the other scores of [vocabulary, predictions] logits."""
    labels, weights = batch["mlm_labels"], batch["mlm_weights"]
    # Kept and random tokens can be copied or spotted. Only [MASK] shows use of the context.
    shown = jnp.take_along_axis(batch["token_ids"], batch["mlm_places"], 1)
    masked = weights * (shown == inputs.source.tokenizer.mask_id)
    by_place = {}
    if limit := inputs.source.objective.earlier_limit:
        is_past = jnp.take_along_axis(batch["positions"], batch["mlm_places"], 1) >= limit
        for name, counted in ("before_limit", masked * ~is_past), ("past_limit", masked * is_past):
            by_place[f"{name}_loss"] = token_metrics(name, logits_VxN, labels, counted)[
                f"{name}_loss"
            ]
    return by_place | {
        **token_metrics("mlm", logits_VxN, labels, weights),
        "mask_loss": token_metrics("mask", logits_VxN, labels, masked)["mask_loss"],
        **unigram_metrics(inputs, labels, masked),
    }


def filled_in(batch: Batch, ids_BxP: jax.Array) -> jax.Array:
    """The rows' tokens with these at the predicted places. `mlm_labels` gives the clean text."""
    rows, length = batch["token_ids"].shape
    places_BxP = jnp.where(batch["mlm_weights"] > 0, batch["mlm_places"], length)
    at = jnp.arange(rows)[:, None], places_BxP
    return jnp.asarray(batch["token_ids"]).at[at].set(ids_BxP, mode="drop")
