"""SWAG (section 4.4), and other choices between four endings."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax.heads.head import Head
from bert_jax.heads.kinds import model_of
from bert_jax.model.encoder import Batch
from bert_jax.readers.choices import CHOICES, LABELS, read_choices
from bert_jax.readers.labels import class_ids
from bert_jax.readers.rows import Row
from bert_jax.readers.tables import File
from bert_jax.storage.source import Source
from bert_jax.tasks import finetuning, losses
from bert_jax.training.task import Outline, Task, weighted


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    def make_split(split: str, files: list[File], labelled: bool = True) -> finetuning.Split:
        rows = [row for file in files for row in read_choices(file, labelled)]
        pairs = [
            Row(row.origin, row.line, [row.fields[0], ending])
            for row in rows
            for ending in row.fields[1 : 1 + CHOICES]
        ]
        examples, too_long = finetuning.tokenize_rows(config, source, pairs, texts=2)
        gold = class_ids(rows, LABELS) if labelled else np.zeros(len(rows), np.int32)

        def score(output: np.ndarray) -> dict[str, float]:
            if split == "test":
                lines = "".join(f"{i},{choice}\n" for i, choice in enumerate(output))
                file = folder / "test_predictions.csv"
                finetuning.write_predictions(config, file, f"index,prediction\n{lines}")
            return {"accuracy": 100 * float(np.mean(output == gold))} if labelled else {}

        truncated = int(too_long.reshape(-1, CHOICES).any(1).sum())
        return finetuning.Split(examples, np.repeat(gold, CHOICES), score, truncated)

    found = {s: finetuning.split_files(config, s) for s in finetuning.wanted_splits(config)}
    splits = {split: make_split(split, files) for split, files in found.items() if files}

    def make_test(labelled: bool) -> finetuning.Split:
        return make_split("test", finetuning.split_files(config, "test"), labelled)

    return _task(config, source, finetuning.with_test(config, splits, make_test))


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    make = functools.partial(_task, config, source)
    return finetuning.outline(config, device_count, np.zeros((), np.int32), make, CHOICES)


def _task(config: ConfigDict, source: Source, splits: Mapping[str, finetuning.Split]) -> Task:
    model = model_of(source.config, head := Head("chooser"))
    return finetuning.make_task(
        config,
        model,
        _loss,
        splits,
        "accuracy",
        group=CHOICES,
        head=head,
        trivial_loss=np.log(CHOICES),
    )


def _loss(logits: jax.Array, batch: Batch) -> losses.Loss:
    """A question's choices lie side by side in one row."""
    logits = logits.reshape(len(logits), -1, CHOICES)
    each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"][:, ::CHOICES])
    chosen = jnp.repeat(logits.argmax(-1), CHOICES, axis=1)
    return weighted(each, batch["example_weights"][:, ::CHOICES]), chosen
