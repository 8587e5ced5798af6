"""The losses of the tasks that give each example its labels. Their output is the logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import xlogy

from bert_jax.model.encoder import Batch
from bert_jax.training.task import weighted

Loss = tuple[tuple[jax.Array, jax.Array], jax.Array]
# One for each label.
Weights = np.ndarray | None


def classes(logits: jax.Array, batch: Batch, weights: Weights = None) -> Loss:
    """Cross-entropy, as a mean in which each example has the weight of its class."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return weighted(losses, batch["example_weights"] * weight_of(batch["labels"], weights)), logits


def weight_of(labels: jax.Array, weights: Weights) -> jax.Array | int:
    return 1 if weights is None else jnp.asarray(weights, jnp.float32)[labels]


def label_sets(logits: jax.Array, batch: Batch, weights: Weights = None) -> Loss:
    """The mean of the labels' binary cross-entropies. `weights` are for positive examples."""
    flags = batch["labels"]
    losses = optax.sigmoid_binary_cross_entropy(logits, flags.astype(jnp.float32))
    losses *= 1 if weights is None else jnp.where(flags, jnp.asarray(weights, jnp.float32), 1)
    return weighted(losses.mean(-1), batch["example_weights"]), logits


def number(logits: jax.Array, batch: Batch) -> Loss:
    """Squared error."""
    losses = optax.squared_error(logits[..., 0], batch["labels"])
    return weighted(losses, batch["example_weights"]), logits


def over_windows(loss: Callable[[jax.Array, Batch], Loss], logits: jax.Array, batch: Batch) -> Loss:
    """That loss, of the mean of the logits of each text's windows, in whichever rows they are."""
    numbers = batch["text_numbers"]
    sums = jnp.zeros((numbers.size + 1, logits.shape[-1])).at[numbers].add(logits)
    counts = jnp.zeros(numbers.size + 1).at[numbers].add(1)
    return loss(sums[numbers] / counts[numbers][..., None], batch)


def log_odds(flags: np.ndarray, weights: Weights = None) -> np.ndarray:
    """The best constant logits for [examples, labels] flags. Half an example keeps them finite."""
    positive = ((counts := flags.sum(0)) + 0.5) * (1 if weights is None else weights)
    return np.log(positive / (len(flags) - counts + 0.5)).astype(np.float32)


def baseline(labels: np.ndarray, weights: Weights = None) -> float:
    """The lowest loss of a constant output, for classes, [examples, labels] flags or numbers."""
    if labels.dtype.kind == "f":
        return float(labels.var())
    if labels.dtype == bool:
        positive = labels.mean(0) * (1 if weights is None else weights)
        both = np.stack([positive, 1 - labels.mean(0)])
        return -float(xlogy(both, both / np.maximum(both.sum(0), 1e-30)).sum(0).mean())
    counts = np.bincount(labels, None if weights is None else weights[labels])
    return -float(xlogy(counts, counts / counts.sum()).sum() / counts.sum())
