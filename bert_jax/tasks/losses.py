"""The losses of the tasks that give one label for each example. Their output is the logits."""

import jax
import optax

from bert_jax.model.encoder import Batch
from bert_jax.training.task import weighted

Loss = tuple[tuple[jax.Array, jax.Array], jax.Array]


def classes(logits: jax.Array, batch: Batch) -> Loss:
    """Cross-entropy."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return weighted(losses, batch["example_weights"]), logits


def number(logits: jax.Array, batch: Batch) -> Loss:
    """Squared error."""
    losses = optax.squared_error(logits[..., 0], batch["labels"])
    return weighted(losses, batch["example_weights"]), logits
