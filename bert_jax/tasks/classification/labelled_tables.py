"""The tables of `classify`: their columns, the kind of their target, and its values."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.io import label_sets, labels, numbers
from bert_jax.io.columns import Columns, ColumnSpec, read_labelled_table
from bert_jax.io.rows import Row
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common import teacher as teaching

_MARKS = {"point": ".", "comma": ","}

_log = logging.getLogger(__name__)


class Tables:
    """The first file, or the data that the model was trained on, sets the columns of the rest."""

    def __init__(self, config: ConfigDict, source: Source) -> None:
        self._config, self._source, data = config, source, config.data
        self._trained = Head() if config.mode == "train" else source.head
        self.texts, self.labels = self._trained.text_columns, self._trained.label_columns
        self._delimiters: dict[str, str] = {}
        self._mark = ""
        self._names = labels.read_names(data.label_names, data.encoding)

    def read(self, split: str, labelled: bool = True, required: bool = True) -> list[Row]:
        data, rows = self._config.data, []
        for file in finetuning.split_files(self._config, split, required=required):
            several = "labels" in (data.target, self._trained.target)
            label, usual = data.label if labelled else None, Columns(self.texts, self.labels)
            wanted = ColumnSpec(data.text, data.pair, label, usual, several, guess=split != "test")
            own, columns, table = read_labelled_table(file, wanted)
            if self.texts and len(self.texts) != len(columns.texts):
                raise UserError(
                    f"{file} gives the texts {list(columns.texts)}, and the training data has "
                    f"{list(self.texts)}. Set data.text and data.pair."
                )
            if split == "test" and labelled and not any(row.fields[-1] for row in own):
                raise table.lacks("labels below it", "Its label column is empty.")
            self.texts, self.labels = self.texts or columns.texts, self.labels or columns.labels
            self._delimiters[str(file)] = table.delimiter
            if labelled and not several and self._config.mode != "predict":
                numbers.refuse_total(own)
            rows += own
        return rows

    def unlabelled(self) -> list[Row]:
        """Those of `data.unlabelled`, once the training rows have been read."""
        data, rows = self._config.data, []
        wanted = ColumnSpec(data.text, data.pair, None, Columns(self.texts))
        for file in finetuning.split_files(self._config, "unlabelled"):
            lines = teaching.lines_of(file)
            own = read_labelled_table(file, wanted)[0] if lines is None else lines
            if own and len(own[0].fields) != len(self.texts):
                raise UserError(f"{file} needs the columns {list(self.texts)}, as in training.")
            rows += own
        return rows

    def head(self, train: Sequence[Row], teacher: Source | None = None) -> Head:
        """A new one for the training rows. Any other mode has the model's own."""
        config, data = self._config, self._config.data
        if config.mode != "train":
            if data.target not in ("auto", self._trained.target):
                raise UserError(
                    f"data.target is {data.target}, and that of {self._source.name} is "
                    f"{self._trained.target}. Leave it out."
                )
            if self._trained.target == "number" and len(self._trained.labels) > 1:
                raise UserError(
                    f"{self._source.name} gives several numbers (problem_type is regression), and "
                    "classify reads one. Use bert-jax predict."
                )
            return dataclasses.replace(self._trained, kind="classifier")
        target = self._target(train)
        if teacher and (not teacher.head.labels or teacher.head.target != target):
            raise UserError(
                f"The teacher {teacher.name} has no classifier for data.target={target}. Name one "
                "that was trained on these labels."
            )
        for key, own in ("separator", "labels"), ("decimal", "number"):
            if data[key] not in ("", "auto") and target != own:
                raise UserError(f"data.{key} goes with data.target={own}. Set that, or remove it.")
        if target == "number":
            if self._names:
                raise UserError("data.label_names names classes, and data.target is number.")
            _log.info("The target is a number. If its values are classes, set data.target=class.")
            return Head("classifier", ("value",), target)
        names = self._names or self.labels * (len(self.labels) > 1)
        if not names and target == "labels":
            names = label_sets.find_labels(train, data.separator)
        names = finetuning.labels_in_use(config, self._source, names or labels.find_classes(train))
        names = teaching.labels_of(teacher, names) if teacher else names
        if not self._names and names != self._source.head.labels:
            written = {row.fields[-1] for row in train}
            if target == "labels":
                written = label_sets.spellings(train, names, data.separator)
            labels.check_spellings(train[0].origin, written)
        noun = "classes" if target == "class" else "labels, any number for each text"
        _log.info("%d %s: %s", len(names), noun, ", ".join(names[:20]))
        return Head("classifier", names, target)

    def _target(self, train: Sequence[Row]) -> str:
        target, lists = (
            self._config.data.target,
            len(self.labels) > 1 or label_sets.are_lists(train),
        )
        if target == "labels" or (lists and target == "auto"):
            return "labels"
        if len(self.labels) > 1:
            raise UserError(f"data.label names several columns, and data.target is {target}.")
        labels.check_present(train)
        if target != "auto" or self._names:
            return "class" if target == "auto" else target
        try:
            label_sets.refuse_joined(train)
            return "number" if numbers.looks_numeric(train, self.labels[0]) else "class"
        except UserError:
            # A model that was trained on this very table, as in a resume, has the answer.
            trained = self._source.data.read_texts()
            examples = [splitting.of_texts(row.fields[:-1]) for row in train]
            is_known = trained is not None and splitting.are_among(examples, trained).mean() > 0.4
            same_file = self._source.data.settings.get("train") == self._config.data.train
            if (is_known or same_file) and self._source.head.target != "labels":
                return self._source.head.target
            raise

    def gold(self, rows: Sequence[Row], head: Head) -> np.ndarray:
        """Each row's number, its class, or its flag for every label."""
        data = self._config.data
        if head.target == "number":
            delimiter = self._delimiters[rows[0].origin]
            mark = _MARKS.get(data.decimal) or numbers.decimal_mark(rows, delimiter, self._mark)
            self._mark = self._mark or mark
            return numbers.numbers(rows, mark)
        ids = {name: i for i, name in enumerate(head.labels)}
        keys = {labels.label_key(name): i for name, i in ids.items()}
        named = {str(n): labels.label_key(name) for n, name in enumerate(self._names)}
        ids |= {n: keys[key] for n, key in named.items() if key in keys and n not in ids}
        if head.target == "labels":
            return label_sets.label_matrix(rows, ids, data.separator)
        return labels.class_ids(rows, ids)
