"""Temperature scaling, and the expected calibration error (Guo et al. 2017).

`gold` has a class for each example, or [examples, labels] flags.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

_BINS = 15
_CELLS_AT_ONCE, _MOST_CELLS_TO_FIT = 2**20, 2**23
_LOWEST, _HIGHEST = 0.05, 20.0


def _blocks(logits: np.ndarray, gold: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few rows at a time, in float64."""
    rows = max(1, _CELLS_AT_ONCE // logits.shape[1])
    for at in range(0, len(gold), rows):
        yield logits[at : at + rows].astype(float), gold[at : at + rows]


def cross_entropy(logits: np.ndarray, gold: np.ndarray, doubt: float = 0.0) -> float:
    """With `doubt`, that share of each target is spread evenly over the outcomes."""
    total = 0.0
    for block, answers in _blocks(logits, gold):
        if gold.ndim == 2:
            right, wrong = (log_expit(np.where(answers, x, -x)) for x in (block, -block))
            total += np.sum((1 - doubt / 2) * right + doubt / 2 * wrong)
        else:
            logs = log_softmax(block, axis=1)
            total += np.sum(
                (1 - doubt) * logs[np.arange(len(answers)), answers] + doubt * logs.mean(1)
            )
    return -float(total) / gold.size


def best_temperature(logits: np.ndarray, gold: np.ndarray) -> float:
    """As in Platt's scaling, a few examples that are all right do not make the model certain."""
    from scipy import optimize

    every = -(-logits.size // _MOST_CELLS_TO_FIT)
    logits, gold = logits[::every], gold[::every]

    def loss(log_temperature: float) -> float:
        return cross_entropy(logits / np.exp(log_temperature), gold, doubt=1 / (gold.size + 2))

    bounds = np.log([_LOWEST, _HIGHEST])
    return float(np.exp(optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x))


def calibration_error(logits: np.ndarray, gold: np.ndarray) -> float:
    """The mean gap between a probability and how often it comes true, from 0 to 1.

    The probability is that of the likeliest class, or with flags that of every label.
    """
    gaps = np.zeros(_BINS)
    for block, answers in _blocks(logits, gold):
        if gold.ndim == 2:
            said, true = expit(block).ravel(), answers.ravel()
        else:
            said, true = softmax(block, axis=1).max(1), block.argmax(1) == answers
        gaps += np.bincount(np.minimum((said * _BINS).astype(int), _BINS - 1), said - true, _BINS)
    return float(np.abs(gaps).sum() / gold.size)
