"""Scores of classifiers and regressions."""

from collections.abc import Sequence

import numpy as np

_LEAST_POSITIVES = 10


def class_scores(gold: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """GLUE's: `f1` is that of class 1."""
    return {
        "accuracy": 100 * float(np.mean(gold == predicted)),
        "f1": _f1(gold == 1, predicted == 1),
        "matthews": 100 * _matthews(gold, predicted),
    }


def _f1(gold: np.ndarray, predicted: np.ndarray) -> float:
    """Of flags. Importing scikit-learn for it would add a second to every run."""
    return 200 * float((gold & predicted).sum() / max(gold.sum() + predicted.sum(), 1))


def _matthews(gold: np.ndarray, predicted: np.ndarray) -> float:
    """scikit-learn's makes a matrix of classes by classes."""
    size, count = max(gold.max(), predicted.max()) + 1, float(len(gold))
    true, said = (np.bincount(each, minlength=size).astype(float) for each in (gold, predicted))
    spread = (count**2 - true @ true) * (count**2 - said @ said)
    return float((np.sum(gold == predicted) * count - true @ said) / spread**0.5) if spread else 0.0


def scores_by_class(
    gold: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """`f1/NAME` and so on for each class that occurs or is predicted, and their mean as `f1`.

    Of [examples, labels] flags, every label counts.
    """
    if gold.ndim == 1:
        counted = gold, predicted, gold[gold == predicted]
        count, said, right = (np.bincount(each, minlength=len(names)) for each in counted)
        present = np.flatnonzero(count + said)
    else:
        count, said, right = gold.sum(0), predicted.sum(0), (gold & predicted).sum(0)
        present = np.arange(len(names))
    count, said, right = count[present], said[present], right[present]
    precision, recall = right / np.maximum(said, 1), right / np.maximum(count, 1)
    f1 = 2 * right / np.maximum(count + said, 1)
    columns = {
        "precision": 100 * precision,
        "recall": 100 * recall,
        "f1": 100 * f1,
        "examples": count,
    }
    return {"f1": 100 * float(f1.mean())} | {
        f"{score}/{names[label]}": values[i].item()
        for i, label in enumerate(present.tolist())
        for score, values in columns.items()
    }


def label_set_scores(
    gold: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """Of [examples, labels] flags. `accuracy` is the share of texts with just the right labels."""
    exact, micro = 100 * float((gold == predicted).all(1).mean()), _f1(gold, predicted)
    return {"accuracy": exact, "micro_f1": micro} | scores_by_class(gold, predicted, names)


def best_thresholds(gold: np.ndarray, probabilities: np.ndarray) -> list[float]:
    """For each label, the threshold of its highest F1.

    A label with too few positive examples to tune on gets that of the highest micro F1.
    """

    def best(flags: np.ndarray, values: np.ndarray) -> float:
        if not flags.any():
            return 0.5
        # The best one lies just below some positive example.
        positives, ordered = np.sort(values[flags]), np.sort(values)
        levels = np.unique(positives)[::-1]
        right = len(positives) - np.searchsorted(positives, levels)
        lower = np.searchsorted(ordered, levels)
        last = int(np.argmax(right / (len(values) - lower + len(positives))))
        # Halfway to the next lower probability.
        return float(levels[last] + (ordered[lower[last] - 1] if lower[last] else 0)) / 2

    shared = best(gold.ravel(), probabilities.ravel())
    return [
        best(flags, values) if flags.sum() >= _LEAST_POSITIVES else shared
        for flags, values in zip(gold.T, probabilities.T, strict=True)
    ]


def regression_scores(gold: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """`rmse` is in the target's own units. A constant has a correlation of 0."""
    from scipy import stats  # It takes a second to import.

    varies = np.ptp(gold) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": 100 * float(stats.pearsonr(gold, predicted).statistic) if varies else 0.0,
        "spearman": 100 * float(stats.spearmanr(gold, predicted).statistic) if varies else 0.0,
        "rmse": float(np.sqrt(np.mean((gold - predicted) ** 2))),
    }
