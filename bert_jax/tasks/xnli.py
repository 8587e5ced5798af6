"""Zero-shot transfer: trains on English MNLI, and scores each language of XNLI."""

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.heads.head import Head
from bert_jax.heads.kinds import model_of
from bert_jax.readers.labels import class_ids, label_key
from bert_jax.readers.nli import CLASSES, read_nli
from bert_jax.readers.tables import Row
from bert_jax.storage.source import Source
from bert_jax.tasks import classify, finetuning, languages, losses
from bert_jax.training.task import Task

outline = classify.outline


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    labels = finetuning.labels_in_use(config, source, list(CLASSES))
    outputs = [list(map(label_key, labels)).index(name) for name in CLASSES]

    def make_split(rows: list[Row]) -> finetuning.Split:
        examples, truncated = finetuning.tokenize_rows(config, source, rows, texts=2)
        gold = class_ids(rows, CLASSES)

        def score(output: np.ndarray) -> dict[str, float]:
            return {"accuracy": 100 * float(np.mean(output[:, outputs].argmax(1) == gold))}

        return finetuning.Split(
            examples, np.array(outputs, np.int32)[gold], score, int(truncated.sum())
        )

    found = languages.by_split(
        config, read_nli, r"(^|\.)dev\b.*\.(tsv|jsonl|csv)", "xnli.dev.tsv or dev-de.tsv"
    )
    splits = {name: make_split(rows) for name, rows in found.items()}
    model = model_of(source.config, head := Head("classifier", labels))
    return finetuning.make_task(config, model, losses.classes, splits, "accuracy", head=head)
