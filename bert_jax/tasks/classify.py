"""The user's own table: one text or a pair, with a class or a number to predict."""

import collections
import dataclasses
import functools
import json
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.heads.kinds import model_of
from bert_jax.model.heads import Classifier
from bert_jax.readers.columns import read_labelled_table
from bert_jax.readers.labels import class_ids, find_classes, label_key, looks_numeric, numbers
from bert_jax.readers.tables import Row
from bert_jax.scoring.classification import class_scores, regression_scores, scores_by_class
from bert_jax.storage.source import Source
from bert_jax.tasks import finetuning, losses
from bert_jax.training.task import Outline, Task

_log = logging.getLogger(__name__)


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    rows, head = _read(config, source)
    labels, numeric, texts = head.labels, head.target == "number", len(head.text_columns)
    if config.mode == "train" and numeric:
        # The head learns a target of mean 0 and spread 1, whatever its units.
        values = numbers(rows["train"])
        head = dataclasses.replace(head, target_mean=values.mean(), target_spread=values.std() or 1)

    def make_split(split: str, rows: list[Row]) -> finetuning.Split:
        examples, truncated = finetuning.tokenize_rows(config, source, rows, texts)
        if split == "test":
            gold = np.zeros(len(rows), np.int32)
        else:
            gold = (
                numbers(rows) if numeric else class_ids(rows, {k: i for i, k in enumerate(labels)})
            )

        def score(logits: np.ndarray) -> dict[str, float]:
            scores = classifier.scores(head, logits)
            predicted = scores[:, 0] if numeric else scores.argmax(1)
            answers = [
                {"value": p.score} if numeric else {"label": p.label, "score": p.score}
                for p in classifier.decode(head, logits)
            ]
            file = folder / f"{split}_predictions.jsonl"
            finetuning.write_predictions(config, file, _as_lines(rows, texts, answers))
            if split == "test":
                return {}
            if numeric:
                return regression_scores(gold, predicted)
            return class_scores(gold, predicted) | scores_by_class(gold, predicted, labels)

        targets = gold
        if numeric:
            targets = ((gold - head.target_mean) / head.target_spread).astype(np.float32)
        return finetuning.Split(examples, targets, score, int(truncated.sum()))

    splits = {split: make_split(split, its_rows) for split, its_rows in rows.items()}
    loss, best_by = (losses.number, "pearson") if numeric else (losses.classes, "f1")
    model = model_of(source.config, head)
    return finetuning.make_task(config, model, loss, splits, best_by, head=head)


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    """The number of classes makes no difference to speak of."""
    model = Classifier(source.config, 3)
    make = functools.partial(finetuning.make_task, config, model, losses.classes, best_by="")
    return finetuning.outline(config, device_count, np.zeros((), np.int32), make)


def _read(config: ConfigDict, source: Source) -> tuple[dict[str, list[Row]], Head]:
    """The rows of each split, and the head for them."""
    data = config.data
    # The first file, or the data that the model was trained on, sets the columns of the rest.
    texts = [] if config.mode == "train" else list(source.head.text_columns)

    def read(split: str, required: bool = True) -> list[Row]:
        rows, label = [], None if split == "test" else data.label
        for file in finetuning.split_files(config, split, required=required):
            its_rows, columns = read_labelled_table(file, data.text, data.pair, label, texts)
            its_texts = columns[: len(columns) - (label is not None)]
            if texts and len(texts) != len(its_texts):
                raise UserError(
                    f"{file} gives the texts {its_texts}, and the training data has {texts}. "
                    "Set data.text and data.pair."
                )
            texts[:] = texts or its_texts
            rows += its_rows
        return rows

    def completed(head: Head) -> Head:
        return dataclasses.replace(head, kind="classifier", text_columns=tuple(texts))

    if config.mode != "train" and not source.labels:
        raise UserError(f"{source.name} has no classifier. Set init to a fine-tuned model.")
    if config.mode == "predict":
        return {"test": read("test")}, completed(source.head)
    train = read("train") if config.mode == "train" else []
    dev = read("dev", required=config.mode == "eval" and not (data.train or data.dir))
    if not (train or dev):
        train = read("train")

    if config.mode == "eval":
        head = source.head
    elif data.target == "number" or (data.target == "auto" and looks_numeric(train)):
        _log.info("The target is a number. If its values are classes, set data.target=class.")
        head = Head(labels=("value",), target="number")
    else:
        labels = finetuning.labels_in_use(config, source, find_classes(train))
        head = Head(labels=labels)
        _log.info("%d classes: %s", len(labels), ", ".join(labels[:20]))
    if not dev:
        train, dev = _hold_out(train, data.dev_share, by_class=head.target == "class")
    return ({"train": train, "dev": dev} if config.mode == "train" else {"dev": dev}), completed(
        head
    )


def _hold_out(rows: Sequence[Row], share: float, by_class: bool) -> tuple[list[Row], list[Row]]:
    """Takes a share of each class, by a hash of the text.

    So every seed and every order of the rows has the same split, and no text is on both sides.
    """
    hashes = [zlib.crc32(json.dumps(row.fields[:-1]).encode()) for row in rows]
    strata = collections.defaultdict(set)
    for row, its_hash in zip(rows, hashes, strict=True):
        strata[label_key(row.fields[-1]) if by_class else ""].add(its_hash)
    held: set[int] = set()
    for stratum in strata.values():
        count = min(max(1, round(share * len(stratum))), len(stratum) - 1)
        held.update(sorted(stratum)[:count])
    train, dev = (
        [row for row, its_hash in zip(rows, hashes, strict=True) if (its_hash in held) == side]
        for side in (False, True)
    )
    if not (train and dev):
        raise UserError(
            f"{rows[0].origin} has too few rows of each label to make a dev split. Check that "
            "data.label names the right column, or name a file with data.dev."
        )
    _log.info(f"No dev file is named, so {len(dev):,} of the {len(rows):,} rows are held out.")
    return train, dev


def _as_lines(rows: Sequence[Row], texts: int, answers: Sequence[dict[str, Any]]) -> str:
    lines = []
    for row, answer in zip(rows, answers, strict=True):
        given = dict(zip(("text", "pair")[:texts] + ("gold",), row.fields, strict=False))
        lines.append(json.dumps({"line": row.line} | given | answer, ensure_ascii=False) + "\n")
    return "".join(lines)
