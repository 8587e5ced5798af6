"""What the loop needs to know about a task."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.data.packing import Arrays as Arrays
from bert_jax.heads.head import Head
from bert_jax.model import roles
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.flops import model_flops
from bert_jax.storage.source import ObjectiveState
from bert_jax.training.folds import Fold

# (total, count) by name. Totals and counts add up over rows, devices and batches, so a mean is
# exact however the examples were split. A count may depend on the batch, not on the parameters.
Metrics = dict[str, tuple[jax.Array, jax.Array]]
# Scores by name, for each split.
Results = dict[str, dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A split to evaluate on: its batches, and how their outputs are scored."""

    # Each call starts afresh. A run makes one to compile with, and one for each evaluation.
    batches: Callable[[], Iterator[Arrays]]
    # From the metrics' means and the model's outputs, one for each example in order, to scores.
    score: Callable[[dict[str, float], Arrays], dict[str, float]]
    # Identifies its data, as one of the words of `Task.fingerprint`. Empty: it is not known.
    fingerprint: str = ""
    # Whether training leaves it until the checkpoint is chosen, as it does a test split.
    at_end: bool = False
    # How many examples it has. 0: it is not known.
    size: int = 0


@dataclasses.dataclass(frozen=True)
class About:
    """What a run stores or reports of its task, and the loop never reads."""

    # The dev score that `sweep` and `report` rank runs by. Empty: `Task.best_by`, or else the loss.
    main_score: str = ""
    # The loss of a model that ignores the text. A run that ends near it gets a warning.
    baseline_loss: float = 0.0
    # A digest of each training text, so that a later evaluation can leave those out.
    trained_texts: np.ndarray | None = None
    # A digest of the dev split's texts, which is the same for every model.
    dev_texts: str = ""
    # What pre-training keeps beside the encoder.
    objective: ObjectiveState = ObjectiveState()


@dataclasses.dataclass(frozen=True)
class Task:
    """All that the training loop needs: a model, its losses, its batches and its evaluations."""

    model: nn.Module
    # Any batch, to initialise the model with.
    sample: Arrays
    # Gives metrics, which are all logged, and [rows, slots, ...] outputs for `Evaluation.score`.
    apply: Callable[[Params, Batch, Seeds], tuple[Metrics, dict[str, jax.Array]]]
    # The loss is the sum of these metrics' means, each times its coefficient.
    losses: Mapping[str, float]
    steps: int
    # The training batches from a step on. A host need fill only the rows of `host_rows`.
    batches: Callable[[int], Iterator[Arrays]]
    evaluations: Mapping[str, Evaluation]
    # Identifies the data, so that a run does not resume on other data.
    fingerprint: str
    # JSON values of your own, which a later run finds as `Source.notes`.
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The steps of an epoch. Without phases, a run evaluates after each unless `eval.every` is set.
    epoch_steps: int = 0
    # The dev score that marks the best checkpoint: its highest, or the lowest of a `*loss`.
    best_by: str = ""
    # Adjusts freshly drawn parameters.
    initialise: Callable[[Params], Params] = lambda params: params
    # The step at which each phase ends, for `optimizer.phase_rates`.
    phase_ends: tuple[int, ...] = ()
    # Other steps after which the data changes, so that a higher loss is no sign of divergence.
    data_changes: tuple[int, ...] = ()
    # The FLOPs of training on a batch. By default, those of the encoder at every position.
    flops: Callable[[Batch], jax.Array] | None = None
    # It is stored with the weights.
    head: Head = Head()
    # A loss that couples the examples, as in-batch negatives do. It takes the outputs of `apply`
    # and the batch, both of all devices and chunks, to further metrics and the outputs to score.
    batch_loss: (
        Callable[[Params, dict[str, jax.Array], Batch], tuple[Metrics, dict[str, jax.Array]]] | None
    ) = None
    # A batch of each phase's largest shape, by which a run estimates the memory before it compiles.
    largest_batches: Callable[[], list[Arrays]] | None = None
    # From a weight's path, such as "encoder/layer_0/mlp_in/kernel", to whether it is trained.
    trainable: Callable[[str], bool] | None = None
    about: About = About()
    # Gives whole parts of the starting weights that are fitted to the data, and not drawn.
    fitted: Callable[[], Params] | None = None
    # With these, the dev split is the training examples, which are scored by cross-validation.
    folds: tuple[Fold, ...] = ()

    def trained(self, params: Params) -> Params:
        return roles.trainable(params, self.encoder, self.trainable)

    def phases(self) -> list[range]:
        """The steps, counted from 0, of each phase that has any."""
        ends = self.phase_ends or (self.steps,)
        return [range(*pair) for pair in itertools.pairwise((0, *ends)) if pair[0] < pair[1]]

    def count_flops(self, batch: Batch) -> jax.Array:
        return self.flops(batch) if self.flops else model_flops(self.encoder, batch)

    @property
    def encoder(self) -> EncoderConfig:
        """Every model keeps its encoder's config as `config`."""
        return self.model.config


# A task without its data, and an empty batch of each shape that it trains on, to compile with.
Outline = tuple[Task, list[Arrays]]


def merit(name: str, score: float) -> float:
    """The higher, the better."""
    return -score if name.endswith("loss") else score


def weighted(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The (total, count) of a metric."""
    return jnp.sum(values * weights), jnp.sum(weights)
