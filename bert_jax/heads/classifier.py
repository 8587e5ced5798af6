"""Decodes a classifier's logits: into a class, a set of labels, or a number in its own units."""

import numpy as np
from scipy.special import expit, softmax

from bert_jax.errors import UserError
from bert_jax.heads.head import Head, Thresholds
from bert_jax.heads.results import LabelSet, Prediction
from bert_jax.model.encoder import Params

# The name among a checkpoint's dev scores of what its logits are to be divided by.
TEMPERATURE = "temperature"


def calibrated(layer: Params, temperature: float) -> Params:
    """The last layer, which then gives the logits divided by the temperature."""
    return {name: weights / np.float32(temperature) for name, weights in layer.items()}


def in_units(layer: Params, trained: Head, wanted: Head) -> Params:
    """The last layer of a head for a number, for another mean and spread. It predicts the same."""
    scale = trained.target_spread / wanted.target_spread
    shift = (trained.target_mean - wanted.target_mean) / wanted.target_spread
    scale, shift = float(scale), float(shift)  # NumPy's would make the weights float64.
    return {"kernel": layer["kernel"] * scale, "bias": layer["bias"] * scale + shift}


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
