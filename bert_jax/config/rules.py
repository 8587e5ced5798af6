"""The rules by which a run chooses the settings that follow its model and its data.

`benchmarks/defaults` compares them with a grid.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from bert_jax.model.config import EncoderConfig

# By layers x width^2, which the weights of the layers go with: a rate for models up to that size.
_RATES = (
    (1e5, 4e-4),  # Tiny
    (5e5, 2e-4),  # Mini
    (4e6, 8e-5),  # MiniLM, Small, Medium, DistilBERT
    (1.6e7, 5e-5),  # Base, ModernBERT-base
    (5e7, 2e-5),  # Large
    (math.inf, 1e-5),
)
# A new head has far to go, and at a rate that takes it there in time, the encoder would forget
# what it knows. With one rate for both, no rate suits two classes as well as seventy.
HEAD_FACTOR = 50
# A head that trains alone has nothing to forget.
FROZEN_RATE = 1e-3
# On fewer dev examples, the best checkpoint is mostly the luckiest. It is often an early one, which
# is worse on new data than the last, and its dev score flatters it.
FEWEST_TO_CHOOSE_BY = 200
# Of fewer rows, a tenth would give a poor score, and be missed in training.
FEWEST_TO_HOLD_OUT, FOLDS = 1000, 5

# BERT's own limit, which costs little. Rows are as long as their longest example, so past this a
# few long texts would slow the steps of all the others.
USUAL_LENGTH = 512
_PERCENT_WHOLE = 99
# Longformer's. A repeated table of 512 positions then gives no position twice on either side.
WINDOW = 256


@dataclasses.dataclass(frozen=True)
class Budget:
    """How a task's rate and its length of training follow the model and the data."""

    # It trains for about so many steps, but for no fewer and no more epochs than these.
    steps: int
    epochs: tuple[int, int]
    # The steps grow with the number of labels to this power.
    label_power: float = 0
    # Of the rate for a model of that size.
    rate_factor: float = 1
    head_factor: float = 1

    def epochs_for(self, steps_in_epoch: int, labels: int) -> int:
        fewest, most = self.epochs
        steps = self.steps * max(labels, 2) ** self.label_power
        return min(max(round(steps / steps_in_epoch), fewest), most)


CLASSES = Budget(70, (3, 20), label_power=0.65, head_factor=HEAD_FACTOR)
# The head fits already, and a few dozen steps add what they can.
FROM_VECTORS = Budget(40, (3, 20))
# A teacher's probabilities take longer to learn than labels, and are not overfitted as soon.
TAUGHT_CLASSES = Budget(140, (4, 40), label_power=0.65, head_factor=HEAD_FACTOR)
TAUGHT_TAGS = Budget(1400, (4, 40), head_factor=HEAD_FACTOR)
# Most words are outside any entity, so even one type takes long to learn.
TAGS = Budget(700, (3, 20), head_factor=HEAD_FACTOR)
SEARCH = Budget(150, (1, 20))
# A model that searches already has more to lose than a small table can teach it.
TRAINED_EMBEDDER = Budget(40, (1, 20), rate_factor=0.5)
TRAINED_RERANKER = Budget(25, (1, 20), rate_factor=0.25)
FURTHER_PRETRAINING = Budget(300, (3, 10))


def learning_rate(encoder: EncoderConfig, factor: float = 1) -> float:
    size = encoder.layers * encoder.width**2
    rate = next(rate for largest, rate in _RATES if size <= largest)
    return float(f"{rate * factor:.2g}")


def has_papers_size(encoder: EncoderConfig) -> bool:
    """Whether it is as wide as Base, the narrower of the models that the paper's rates are for."""
    return encoder.width >= 768


def length_for(lengths: Sequence[int] | np.ndarray, shortest: int, limit: int) -> int:
    """The power of two that holds nearly all texts of these lengths whole, within bounds."""
    needed = max(float(np.percentile(lengths, _PERCENT_WHOLE)), shortest)
    return min(2 ** math.ceil(math.log2(needed)), limit)
