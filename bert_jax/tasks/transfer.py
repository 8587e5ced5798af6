"""Zero-shot transfer: train in English, then score each language of XNLI or XQuAD apart."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.heads import Classifier
from bert_jax.readers.labels import class_ids, label_key
from bert_jax.readers.nli import CLASSES, language_of, read_nli
from bert_jax.readers.squad import read_questions
from bert_jax.readers.tables import Row
from bert_jax.tasks import finetuning, losses, squad
from bert_jax.training.task import Task
from bert_jax.weights.source import Source


def build_xnli(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    labels = finetuning.labels_in_use(config, source, list(CLASSES))
    outputs = [list(map(label_key, labels)).index(name) for name in CLASSES]

    def make_split(rows: list[Row]) -> finetuning.Split:
        examples, cut = finetuning.tokenize_rows(config, source, rows, texts=2)
        gold = class_ids(rows, CLASSES)

        def score(output: np.ndarray) -> dict[str, float]:
            return {"accuracy": 100 * float(np.mean(output[:, outputs].argmax(1) == gold))}

        return finetuning.Split(examples, np.array(outputs, np.int32)[gold], score, int(cut.sum()))

    found = _by_split(config, read_nli, r"(^|\.)dev\b.*\.(tsv|jsonl|csv)")
    splits = {name: make_split(rows) for name, rows in found.items()}
    model = Classifier(source.config, len(labels))
    task = finetuning.make_task(config, model, losses.classes, splits, "accuracy")
    return dataclasses.replace(task, labels=labels)


def build_xquad(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    squad.check(config, source)
    found = _by_split(
        config, lambda f: {language_of(f): read_questions([f])}, r"[-_.][a-z]{2}\.json"
    )
    splits = {}
    for name, questions in found.items():
        # Every language has the same question ids, and so its own folder of predictions.
        own = folder / "predictions" / name
        splits[name] = squad.make_split(config, source, own, name, questions)
    return squad.make_task(config, source, splits)


def _by_split(
    config: ConfigDict, read: Callable[[epath.Path], Mapping[str, list[Any]]], usual_name: str
) -> dict[str, list[Any]]:
    """English is "dev", and so alone picks the best checkpoint. German is "dev_de"."""
    data, found = config.data, collections.defaultdict[str, list[Any]](list)
    if config.mode == "predict":
        raise UserError(f"{config.task} scores labelled files. Use mode=eval and data.dev.")
    if config.mode == "train":
        if not data.train:
            raise UserError("There is no English training file. Set data.train, or mode=eval.")
        for file in paths.find_files(data.train):
            found["train"] += [item for items in read(file).values() for item in items]

    files = paths.find_files(data.dev or data.dir) if data.dev or data.dir else []
    files = [file for file in files if data.dev or re.search(usual_name, file.name.lower())]
    by_language = collections.defaultdict[str, list[Any]](list)
    for file in files:
        for language, items in read(file).items():
            if not language:
                raise UserError(
                    f"{file} does not say its language. Name it like dev-de{file.suffix}."
                )
            by_language[language] += items
    if not by_language:
        usual = {"xnli": "xnli.dev.tsv or dev-de.tsv", "xquad": "xquad.de.json"}[config.task]
        raise UserError(
            f"There is no file named like {usual} in {data.dir or 'data.dir'}. Set data.dir to "
            "their folder, or name some with data.dev."
        )
    for language in re.findall(r"[^,\s]+", data.languages.lower()) or sorted(by_language):
        if language not in by_language:
            known = ", ".join(sorted(by_language))
            raise UserError(f"data.languages has {language}. The files have only: {known}.")
        found["dev" if language == "en" else f"dev_{language}"] = by_language[language]
    return found
