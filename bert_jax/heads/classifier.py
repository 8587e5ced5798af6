"""Decodes a classifier's logits: into a class, or into a number in its own units."""

import numpy as np
from scipy.special import softmax

from bert_jax.heads.head import Head
from bert_jax.heads.results import Prediction


def scores(head: Head, logits: np.ndarray) -> np.ndarray:
    """[examples, labels]: each class's probability, or the number."""
    if head.target == "number":
        return logits.astype(float) * head.target_spread + head.target_mean
    return softmax(logits, axis=1) if len(logits) else logits


def decode(head: Head, logits: np.ndarray) -> list[Prediction]:
    return [
        Prediction(
            head.labels[row.argmax()],
            float(row.max()),
            dict(zip(head.labels, row.tolist(), strict=True)),
        )
        for row in scores(head, logits)
    ]
