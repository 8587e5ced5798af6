"""Temperature scaling, and the expected calibration error (Guo et al. 2017).

`gold` has a class for each example, or [examples, labels] flags.
"""

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax

_BINS = 15
_LOWEST, _HIGHEST = 0.05, 20.0


def cross_entropy(logits: np.ndarray, gold: np.ndarray, doubt: float = 0.0) -> float:
    """With `doubt`, that share of each target is spread evenly over the outcomes."""
    logits = logits.astype(float)
    if gold.ndim == 2:
        right, wrong = (log_expit(np.where(gold, x, -x)) for x in (logits, -logits))
        return -float(np.mean((1 - doubt / 2) * right + doubt / 2 * wrong))
    logs = log_softmax(logits, axis=1)
    return -float(np.mean((1 - doubt) * logs[np.arange(len(gold)), gold] + doubt * logs.mean(1)))


def best_temperature(logits: np.ndarray, gold: np.ndarray) -> float:
    """As in Platt's scaling, a few examples that are all right do not make the model certain."""
    from scipy import optimize

    def loss(log_temperature: float) -> float:
        return cross_entropy(logits / np.exp(log_temperature), gold, doubt=1 / (gold.size + 2))

    bounds = np.log([_LOWEST, _HIGHEST])
    return float(np.exp(optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x))


def calibration_error(logits: np.ndarray, gold: np.ndarray) -> float:
    """The mean gap between a probability and how often it comes true, from 0 to 1.

    The probability is that of the likeliest class, or with flags that of every label.
    """
    if gold.ndim == 2:
        said, true = expit(logits.astype(float)).ravel(), gold.ravel()
    else:
        said, true = softmax(logits.astype(float), axis=1).max(1), logits.argmax(1) == gold
    bins = np.minimum((said * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, said - true)).sum() / len(said))
