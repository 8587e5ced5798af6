"""SWAG (section 4.4), and other choices between four endings."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data import splitting
from bert_jax.heads.head import Head
from bert_jax.heads.registry import model_of
from bert_jax.io.datasets.choices import CHOICES, LABELS, read_choices
from bert_jax.io.labels import class_ids
from bert_jax.io.memory import InMemory, json_line
from bert_jax.io.rows import Row
from bert_jax.model.encoder import Batch
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning, held_out, losses
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.training.task import Outline, Task, weighted


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    identities = {}

    def read(split: str, required: bool = True, labelled: bool = True) -> list[Row]:
        files = finetuning.split_files(config, split, required=required)
        return [row for file in files for row in read_choices(file, labelled)]

    def hold_out(rows: list[Row]) -> np.ndarray:
        return held_out.held_out(config, source, rows[0].origin, _identities(rows))

    def make_split(split: str, rows: list[Row], labelled: bool = True) -> finetuning.Split:
        if labelled:
            identities[split] = _identities(rows)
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

    def make_test(labelled: bool) -> finetuning.Split:
        return make_split("test", read("test", labelled=labelled), labelled)

    found = held_out.train_and_dev(config, read, hold_out)
    splits = {split: make_split(split, rows) for split, rows in found.items()}
    task = _task(config, source, finetuning.with_test(config, splits, make_test))
    return held_out.with_overlap(task, source, identities)


def _identities(rows: list[Row]) -> list[splitting.Identity]:
    """The endings are one text, in whichever order they come."""
    endings = (
        " ".join(sorted(row.fields[1 : 1 + CHOICES], key=splitting.plain_form)) for row in rows
    )
    return [splitting.of_texts([row.fields[0], x]) for row, x in zip(rows, endings, strict=True)]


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


def _entry(fields: list[Any], labelled: bool) -> str:
    return json_line(["startphrase", "choices", "answer"][: 2 + labelled], fields)


_EXAMPLE = "(start, [four endings], number of the right one) or a dict"
TASK = TaskKind(build, outline, in_memory=InMemory(_EXAMPLE, _entry))
