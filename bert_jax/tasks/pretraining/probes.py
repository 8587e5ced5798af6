"""Quick tests of the frozen encoder on the user's own data, at each evaluation of pre-training."""

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.data.batching import Batcher
from bert_jax.data.packing import Arrays, truncated
from bert_jax.errors import UserError
from bert_jax.io import label_sets, labels
from bert_jax.io.columns import ColumnSpec, read_labelled_table
from bert_jax.io.datasets.pair_tables import read_pairs
from bert_jax.io.rows import Row
from bert_jax.io.tables import File
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.pooling import mean_pool
from bert_jax.storage.source import Source
from bert_jax.training.task import Evaluation, Metrics, Task

_MOST_ROWS, _FEWEST_ROWS, _LONGEST = 2000, 10, 128
_EXAMPLES_IN_BATCH, _SLOTS = 256, 16
# For each row, on features of variance 1.
_RIDGE = 0.1

# One text or a pair for each vector, and the scores of those vectors.
Probe = tuple[list[list[str]], Callable[[np.ndarray], dict[str, float]]]


def added(task: Task, config: ConfigDict, source: Source) -> Task:
    """The task with a further evaluation for `eval.probe`, and one for `eval.probe_pairs`."""
    evaluations = {}
    for key, read, columns in (
        ("probe", _classes, "text and label"),
        ("probe_pairs", _pairs, "query and positive"),
    ):
        if name := config.eval[key]:
            try:
                probe = read([File(path, config.data.encoding) for path in paths.find_files(name)])
            except UserError as error:
                raise UserError(f"{error}\neval.{key} takes a table of {columns}.") from None
            evaluations[key] = _evaluation(probe, source)
    if not evaluations:
        return task

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        if "labels" not in batch:  # Pre-training's own batches have none.
            return task.apply(params, batch, seeds)
        states = Encoder(task.encoder).apply({"params": params["encoder"]}, batch, None)
        assert isinstance(states, jax.Array)
        return {}, {"vectors": mean_pool(states.astype("float32"), batch)}

    return dataclasses.replace(task, apply=apply, evaluations={**task.evaluations, **evaluations})


def ridge_accuracy(vectors: np.ndarray, classes: np.ndarray) -> float:
    """Each row is predicted by a ridge regression on all the others, which has a closed form."""
    features = np.hstack([_standardised(vectors), np.ones((len(vectors), 1))])
    targets = np.eye(classes.max() + 1)[classes]
    penalty = np.diag([_RIDGE * len(features)] * vectors.shape[1] + [0])
    solved = np.linalg.solve(features.T @ features + penalty, features.T)
    leverage = np.einsum("ij,ji->i", features, solved)[:, None]
    left_out = (features @ (solved @ targets) - leverage * targets) / (1 - leverage)
    return 100 * float(np.mean(left_out.argmax(1) == classes))


def mean_reciprocal_rank(vectors: np.ndarray, answers: np.ndarray) -> float:
    """The queries come first, and `answers` gives each one's document among the rest."""
    unit = _standardised(vectors)
    unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-12)
    cosines = unit[: len(answers)] @ unit[len(answers) :].T
    ranks = (cosines >= cosines[np.arange(len(answers)), answers, None]).sum(1)
    return 100 * float(np.mean(1 / ranks))


def _standardised(vectors: np.ndarray) -> np.ndarray:
    """A few large directions, which all texts share, would otherwise hide the rest."""
    centred = vectors.astype(np.float64) - vectors.mean(0, dtype=np.float64)
    return centred / np.maximum(centred.std(0), 1e-6)


def _classes(files: Sequence[File]) -> Probe:
    rows = [row for file in files for row in read_labelled_table(file, ColumnSpec())[0]]
    labels.check_present(rows := _sample(rows, slice(-1)))
    if label_sets.are_lists(rows):
        raise UserError(f"{files[0]} has lists of labels. Give one class for each text.")
    classes = labels.class_ids(rows, {x: i for i, x in enumerate(labels.find_classes(rows))})
    if classes.max() >= len(rows) / 2:
        raise UserError(f"Most labels of {files[0]} have one row. Give classes, and not numbers.")
    return [row.fields[:-1] for row in rows], lambda x: {"accuracy": ridge_accuracy(x, classes)}


def _pairs(files: Sequence[File]) -> Probe:
    if (pairs := read_pairs(files)).kind != "positives":
        raise UserError(f"{files[0]} has scores or single texts. Give pairs that match.")
    rows = _sample(pairs.with_one_spelling().rows, slice(1))
    documents = {text: i for i, text in enumerate(dict.fromkeys(row.fields[1] for row in rows))}
    answers = np.array([documents[row.fields[1]] for row in rows])
    texts = [[text] for text in (*(row.fields[0] for row in rows), *documents)]
    return texts, lambda vectors: {"mrr": mean_reciprocal_rank(vectors, answers)}


def _sample(rows: Sequence[Row], texts: slice) -> list[Row]:
    """The same in every run. A repeated text would give its own answer away, so it counts once."""
    distinct = list({" ".join(" ".join(x.fields[texts]).lower().split()): x for x in rows}.values())
    if len(distinct) < _FEWEST_ROWS:
        raise UserError(f"There are {len(distinct)} different texts. Give {_FEWEST_ROWS} or more.")
    return random.Random(0).sample(distinct, min(len(distinct), _MOST_ROWS))


def _evaluation(probe: Probe, source: Source) -> Evaluation:
    (texts, scores), tokenizer = probe, source.tokenizer
    fitted = functools.partial(truncated, tokenizer, length=min(_LONGEST, source.limit))
    sides = (tokenizer.outer_ids(each, _LONGEST) for each in texts)
    examples = [fitted(first, second[0] if second else None)[0] for first, *second in sides]
    batcher = Batcher(examples, np.zeros(len(examples), np.int32), _EXAMPLES_IN_BATCH, _SLOTS)

    def score(_: dict[str, float], outputs: Arrays) -> dict[str, float]:
        return scores(outputs["vectors"])

    return Evaluation(batcher.evaluation, score)
