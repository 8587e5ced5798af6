"""Decodes a classifier's logits: into a class, a set of labels, or a number in its own units."""

import numpy as np
from scipy.special import expit, softmax

from bert_jax.errors import UserError
from bert_jax.heads.head import Head, Thresholds
from bert_jax.heads.results import LabelSet, Prediction


def scores(head: Head, logits: np.ndarray) -> np.ndarray:
    """[examples, labels]: each label's probability, or the number."""
    if head.target == "number":
        return logits.astype(float) * head.target_spread + head.target_mean
    if head.target == "labels":
        return expit(logits.astype(float))
    return softmax(logits, axis=1) if len(logits) else logits


def relevance(logits: np.ndarray) -> np.ndarray:
    """A cross-encoder's score for each pair. Of two classes, the second means relevant."""
    if logits.shape[1] > 2:
        raise UserError(f"This model has {logits.shape[1]} classes. Load one with a single score.")
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def chosen(head: Head, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """[examples, labels] of bool, for a multi-label head."""
    tuned = dict(thresholds.by_label)
    return probabilities >= np.array([tuned.get(label, 0.5) for label in head.labels])


def decode(
    head: Head, logits: np.ndarray, thresholds: Thresholds | None = None
) -> list[Prediction]:
    found = scores(head, logits)
    each = [
        (
            head.labels[row.argmax()],
            float(row.max()),
            dict(zip(head.labels, row.tolist(), strict=True)),
        )
        for row in found
    ]
    if head.target != "labels":
        return [Prediction(*fields) for fields in each]
    flags = chosen(head, found, thresholds or Thresholds())
    return [
        LabelSet(*fields, [head.labels[i] for i in np.argsort(-row, kind="stable") if own[i]])
        for fields, row, own in zip(each, found, flags, strict=True)
    ]
