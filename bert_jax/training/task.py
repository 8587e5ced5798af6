"""What the loop needs to know about a task."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.training.hardware import model_flops

# (total, count) by name. Totals and counts add up over rows, devices and batches, so a mean is
# exact however the examples were split. A count may depend on the batch, not on the parameters.
Metrics = dict[str, tuple[jax.Array, jax.Array]]
Arrays = dict[str, np.ndarray]
# Scores by name, for each split.
Results = dict[str, dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    batches: Callable[[], Iterator[Arrays]]
    # From the metrics' means and the model's outputs, one for each example in order, to scores.
    score: Callable[[dict[str, float], Arrays], dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Task:
    model: nn.Module
    # Any batch, to initialise the model with.
    sample: Arrays
    # Gives the metrics, and outputs of shape [rows, slots, ...] for `Evaluation.score`.
    apply: Callable[[Params, Batch, Seeds], tuple[Metrics, dict[str, jax.Array]]]
    # The loss is the sum of these metrics' means, each times its coefficient.
    losses: Mapping[str, float]
    steps: int
    # The training batches from a step on.
    batches: Callable[[int], Iterator[Arrays]]
    evaluations: Mapping[str, Evaluation]
    # Identifies the data, so that a run does not resume on other data.
    fingerprint: str
    # The names of a classifier's outputs.
    labels: tuple[str, ...] = ()
    # What `eval` and `predict` must know about the head's training, as JSON values.
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The steps of an epoch, after which to evaluate unless `eval.every` is set.
    epoch_steps: int = 0
    # The dev score whose highest value marks the best checkpoint.
    best_by: str = ""
    # The cost of the steps up to one, in any unit, to estimate the time left by.
    work: Callable[[int], float] = float
    # Adjusts freshly drawn parameters.
    initialise: Callable[[Params], Params] = lambda params: params
    # The step at which each phase ends, for `optimizer.phase_rates`.
    phase_ends: tuple[int, ...] = ()
    # The FLOPs of training on a batch, where they are not those of the encoder and an MLM head.
    flops: Callable[[Batch], jax.Array] | None = None

    def count_flops(self, batch: Batch) -> jax.Array:
        return self.flops(batch) if self.flops else model_flops(self.encoder, batch)

    @property
    def encoder(self) -> EncoderConfig:
        """Every model keeps its encoder's config as `config`."""
        return self.model.config


# A task without its data, and an empty batch of each shape that it trains on, to compile with.
Outline = tuple[Task, list[Arrays]]


def weighted(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The (total, count) of a metric."""
    return jnp.sum(values * weights), jnp.sum(weights)
