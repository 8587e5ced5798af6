"""From `train.class_weights` to a weight for each label."""

import json
import logging
import math
from collections.abc import Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.io.labels import label_key

_log = logging.getLogger(__name__)


def class_weights(given: str, names: Sequence[str], labels: np.ndarray | None) -> np.ndarray | None:
    """`labels` are those of training, as classes or as [examples, labels] flags."""
    if not given or labels is None:
        return None
    if labels.dtype.kind == "f":
        raise UserError("train.class_weights is for labels, and the target is a number. Remove it.")
    if given.lower() != "balanced":
        weights = _parsed(given, names)
    elif labels.ndim == 2:
        weights = np.maximum((~labels).sum(0), 1) / np.maximum(labels.sum(0), 1)
    else:  # As in scikit-learn.
        counts = np.bincount(labels, minlength=len(names))
        weights = len(labels) / np.count_nonzero(counts) / np.where(counts, counts, counts.max())
    shown = [f"{name} {weight:.3g}" for name, weight in zip(names, weights, strict=True)]
    _log.info("Class weights: %s", ", ".join(shown[:20]))
    return weights


def _parsed(given: str, names: Sequence[str]) -> np.ndarray:
    def error(problem: str) -> UserError:
        return UserError(
            f"train.class_weights is {given!r}, which {problem}. Give balanced, NAME=WEIGHT for "
            f"some labels, or a weight for each of these {len(names)}: {', '.join(names[:20])}."
        )

    try:
        items = [item.rpartition("=") for item in given.strip("()[] ").split(",") if item.strip()]
        pairs = json.loads(given).items() if given[0] == "{" else [(k, v) for k, _, v in items]
        values = [(label_key(name), float(weight)) for name, weight in pairs]
    except (ValueError, TypeError):
        raise error("has a weight that is no number") from None
    if not all(0 < weight < math.inf for _, weight in values):
        raise error("has a weight that is not above 0")
    if not any(name for name, _ in values):
        if len(values) != len(names):
            raise error(f"has {len(values)} weights")
        return np.array([weight for _, weight in values])
    keys, by_name = list(map(label_key, names)), dict(values)
    if unknown := sorted(by_name.keys() - keys):
        raise error(f"has the unknown label {unknown[0]!r}")
    return np.array([by_name.get(key, 1.0) for key in keys])
