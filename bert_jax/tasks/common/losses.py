"""The losses of the tasks that give each example its labels. Their output is the logits."""

from collections.abc import Callable
from typing import Any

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
    losses, counted = cross_entropy(logits, batch["labels"], weights)
    return weighted(losses, batch["example_weights"] * counted), logits


def cross_entropy(logits: jax.Array, labels: jax.Array, weights: Weights) -> tuple[jax.Array, Any]:
    """Each example's, and the weight of its class. A label is a class, or a probability of each."""
    by_class = jnp.ones(logits.shape[-1]) if weights is None else jnp.asarray(weights, jnp.float32)
    if labels.ndim == logits.ndim:
        targets = labels.astype(jnp.float32)
        return optax.softmax_cross_entropy(logits, targets), (targets * by_class).sum(-1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return losses, (labels >= 0) * by_class[labels]


def taught(
    loss: Callable[[jax.Array, Batch], Loss], temperature: float, logits: jax.Array, batch: Batch
) -> Loss:
    """That loss at the temperature, for a batch whose labels are a teacher's probabilities."""
    is_taught = jnp.issubdtype(batch["labels"].dtype, jnp.floating)
    return loss(logits / temperature if is_taught else logits, batch)


def label_sets(logits: jax.Array, batch: Batch, weights: Weights = None) -> Loss:
    """The mean of the labels' binary cross-entropies. `weights` are for positive examples."""
    flags = batch["labels"]
    losses = optax.sigmoid_binary_cross_entropy(logits, flags.astype(jnp.float32))
    losses *= 1 if weights is None else 1 + flags * (jnp.asarray(weights, jnp.float32) - 1)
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
