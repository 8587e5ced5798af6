"""Finds the training rows whose labels are probably wrong, as in confident learning.

A trained model has learnt those labels too. So each row is judged by a logistic regression on
frozen vectors that was fitted to the other rows (Northcutt et al. 2021).
"""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from bert_jax.data import splitting
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine, Truncated
from bert_jax.io.rows import Row
from bert_jax.scoring import linear
from bert_jax.storage.source import Source

MOST_ROWS, MOST_CLASSES = 100_000, 1000
_FOLDS, _LOOSENESS, _LENGTH = 5, 3.0, 256


@dataclasses.dataclass(frozen=True)
class Suspect:
    row: Row
    # The probability of the label that it has.
    score: float
    likelier: str


def suspects(
    model: Source, rows: Sequence[Row], classes: np.ndarray, labels: Sequence[str]
) -> list[Suspect]:
    """Those for which another label is likelier, with the least likely label first."""
    texts, engine = [tuple(row.fields[:-1]) for row in rows], Engine(model)
    pooling = None if model.is_embedding_model else "mean"
    with warnings.catch_warnings(action="ignore", category=Truncated):
        vectors = hidden_states.embed(engine, texts, pooling, min(engine.length(), _LENGTH))
    pool = splitting.Pool(list(map(splitting.of_texts, texts)), list(map(str, classes)))
    folds, scores = pool.folds(_FOLDS), np.zeros((len(rows), len(labels)), np.float32)
    for held in (folds == fold for fold in np.unique(folds)):
        kernel, bias = linear.fit(vectors[~held], classes[~held], len(labels), _LOOSENESS)
        scores[held] = softmax(vectors[held] @ kernel + bias, axis=1)
    own, best = scores[np.arange(len(rows)), classes], scores.argmax(1)
    # The only example of its class has no others to be compared with.
    is_suspect = (best != classes) & (np.bincount(classes)[classes] > 1)
    order = np.argsort(own, kind="stable")
    return [Suspect(rows[i], float(own[i]), labels[best[i]]) for i in order[is_suspect[order]]]
