"""Starts a classifier as a logistic regression on an embedding model's frozen vectors.

A new head's first gradients are noise, which with few labels undoes more than they can teach
(Kumar et al. 2022). Fine-tuning from a head that already fits keeps what the model knows.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.inference.engine import Engine, Truncated
from bert_jax.inference.zero_shot import as_words
from bert_jax.model.encoder import Params
from bert_jax.scoring import linear
from bert_jax.storage import mean_classifier
from bert_jax.storage.source import Source, expected_params
from bert_jax.tasks.common import finetuning
from bert_jax.training.task import Task

# Beyond these, the fit would take longer than the training, and add nothing to it.
MOST_CLASSES, _MOST_ROWS = 1000, 20_000
# A head that is less sure than the best regression leaves fine-tuning more to learn from.
_LOOSENESS = 5.0
# A class's name counts as so many of its texts.
_NAME_WEIGHT = 2.0
# The pooler scales the states by this, and lifts them where its activation would cut them off.
_GAIN, _LIFT = 0.25, 1.0


def reading_vectors(source: Source, pooling: str) -> Source:
    """The model with a classifier that reads that vector, through a pooler that loses nothing."""
    summary = mean_classifier.summary_for(source.config) if pooling == "mean" else "cls"
    config = dataclasses.replace(source.config, summary=summary)
    is_cut = (config.classifier_pooler or config.pooler) in ("relu", "gelu")

    def passing(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if name == "kernel":
            return _GAIN * np.eye(*leaf.shape, dtype=np.float32)
        return np.full(leaf.shape, 1 if name == "scale" else _LIFT * is_cut, np.float32)

    def read_params() -> Params:
        shapes = expected_params(classifier.Classifier(config, 1))
        pooler = {name: part for name, part in shapes.items() if name == "pooler"}
        return {"encoder": source.read_params()["encoder"]} | jax.tree.map_with_path(
            passing, pooler
        )

    return dataclasses.replace(source, config=config, read_params=read_params)


class VectorStart:
    """Fits the last layer to any of the training rows. Their vectors are computed once."""

    def __init__(
        self,
        config: ConfigDict,
        source: Source,
        head: Head,
        texts: Sequence[Sequence[str]],
        classes: np.ndarray,
        class_weights: np.ndarray | None,
    ) -> None:
        self._source, self._head = source, finetuning.with_lengths(config, head)
        self._rows = np.arange(0, len(texts), -(-len(texts) // _MOST_ROWS))
        self._texts = [tuple(texts[row]) for row in self._rows.tolist()]
        self._classes, self._weights = classes[self._rows], np.ones(len(self._rows))
        # Codes and numbers say nothing of their classes, and a name says nothing of a pair.
        if len(texts[0]) == 1 and all(map(_is_words, head.labels)):
            count = len(head.labels)
            self._texts += [(as_words(label),) for label in head.labels]
            self._classes = np.append(self._classes, np.arange(count))
            self._weights = np.append(self._weights, np.full(count, _NAME_WEIGHT))
        if class_weights is not None:
            self._weights *= class_weights[self._classes]

    def params(self, rows: np.ndarray | None = None) -> Params:
        """From the training rows of these numbers, or from all."""
        used = np.ones(len(self._texts), bool)
        if rows is not None:
            used[: len(self._rows)] = np.isin(self._rows, rows)
        vectors, classes, weights = self._vectors[used], self._classes[used], self._weights[used]
        kernel, bias = linear.fit(vectors, classes, len(self._head.labels), _LOOSENESS, weights)
        return {classifier.NAME: {"kernel": kernel, "bias": bias}}

    @functools.cached_property
    def _vectors(self) -> np.ndarray:
        """What the last layer reads, which are the logits if that layer is the identity."""
        source, head = self._source, self._head
        shapes = expected_params(classifier.Classifier(source.config, 1))
        width = shapes[classifier.NAME]["kernel"].shape[0]
        identity = {"kernel": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
        engine = Engine(
            dataclasses.replace(
                source, read_params=lambda: source.read_params() | {classifier.NAME: identity}
            ),
            source.config.dtype,
        )
        model = classifier.Classifier(engine.head_config, width)
        with warnings.catch_warnings(action="ignore", category=Truncated):  # The task has said so.
            return np.stack(
                engine.by_text(model, self._texts, engine.length(head.max_length), head)
            )


def added(task: Task, start: VectorStart) -> Task:
    """The task with that start, in each fold too. Its tables and its pooler do not train.

    A few labels would move only the tokens that they happen to have.
    """
    every_row = np.arange(sum(len(fold.rows) for fold in task.folds))
    folds = (
        dataclasses.replace(x, fitted=functools.partial(start.params, np.delete(every_row, x.rows)))
        for x in task.folds
    )

    def is_trained(path: str) -> bool:
        return not (path.startswith("pooler/") or path.endswith("/embedding"))

    return dataclasses.replace(task, fitted=start.params, folds=tuple(folds), trainable=is_trained)


def _is_words(label: str) -> bool:
    return bool(re.search(r"[^\W\d_]{2}", label)) and not re.fullmatch(r"[^\W\d]*[\W_]*\d+", label)
