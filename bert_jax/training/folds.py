"""What a task declares for cross-validation, which `runner/cross_validation.py` carries out."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from bert_jax.data.packing import Arrays
from bert_jax.model.encoder import Params


@dataclasses.dataclass(frozen=True)
class Fold:
    """Some of the training examples, and how to train without them."""

    # Their numbers, in rising order.
    rows: np.ndarray
    # Training batches of the others, and evaluation batches of these.
    batches: Callable[[], Iterator[Arrays]]
    held_out: Callable[[], Iterator[Arrays]]
    # As `Task.fitted`, from the others alone.
    fitted: Callable[[], Params] | None = None
