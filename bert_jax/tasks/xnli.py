"""Zero-shot transfer: trains on English MNLI, and scores each language of XNLI."""

import functools

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.heads.head import Head
from bert_jax.heads.registry import model_of
from bert_jax.io.datasets.nli import CLASSES, read_nli
from bert_jax.io.labels import class_ids, label_key
from bert_jax.io.rows import Row
from bert_jax.storage.source import Source
from bert_jax.tasks.classification import classify
from bert_jax.tasks.common import finetuning, held_out, languages, losses
from bert_jax.tasks.common.class_weights import class_weights
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.common.temperature import Temperature
from bert_jax.training.task import Task


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    labels = finetuning.labels_in_use(config, source, list(CLASSES))
    outputs = [list(map(label_key, labels)).index(name) for name in CLASSES]
    temperature = Temperature(config)

    def make_split(name: str, rows: list[Row]) -> finetuning.Split:
        examples, truncated = finetuning.tokenize_rows(config, source, rows, texts=2)
        gold = class_ids(rows, CLASSES)
        targets, is_test = np.array(outputs, np.int32)[gold], name.startswith("test")

        def score(output: np.ndarray) -> dict[str, float]:
            accuracy = 100 * float(np.mean(output[:, outputs].argmax(1) == gold))
            return {"accuracy": accuracy} | temperature.applied(name, output, targets)[1]

        return finetuning.Split(examples, targets, score, int(truncated.sum()), is_test)

    found = languages.by_split(
        config, read_nli, r"(^|\.)dev\b.*\.(tsv|jsonl|csv)", "xnli.dev.tsv or dev-de.tsv"
    )
    english_first = sorted(found, key=lambda name: name != "dev")  # It fits the temperature.
    splits = {name: make_split(name, found[name]) for name in english_first}
    model = model_of(source.config, head := Head("classifier", labels))
    train = splits["train"].labels if "train" in splits else None
    weights = class_weights(config.train.class_weights, labels, train)
    loss = functools.partial(losses.classes, weights=weights)
    task = finetuning.make_task(config, model, loss, splits, "accuracy", head=head)
    identities = {name: classify.identities_of(rows) for name, rows in found.items()}
    return held_out.with_overlap(task, source, identities)


TASK = TaskKind(build, classify.outline)
