"""SWAG (section 4.4), and other choices between four endings."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.model.encoder import Batch
from bert_jax.model.heads import Classifier
from bert_jax.readers.labels import class_ids
from bert_jax.readers.tables import Row, Table, open_table
from bert_jax.tasks import finetuning, losses
from bert_jax.training.task import Task, weighted
from bert_jax.weights.source import Source

CHOICES = 4

_STEMS = {"train": ("train",), "dev": ("val", "dev", "validation"), "test": ("test",)}
_STARTS = (("sent1", "sent2"), ("startphrase",), ("prompt",), ("question",), ("context",))
_ENDINGS = ("ending", "endings", "choice", "choices", "option", "options")
_LABELS = {name: i for names in ("0123", "ABCD") for i, name in enumerate(names)}

_log = logging.getLogger(__name__)


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    def make_split(split: str, files: list[epath.Path]) -> finetuning.Split:
        rows = [row for file in files for row in read_choices(file, labelled=split != "test")]
        pairs = [
            Row(row.origin, row.line, [row.fields[0], ending])
            for row in rows
            for ending in row.fields[1 : 1 + CHOICES]
        ]
        examples, cut = finetuning.tokenize_rows(config, source, pairs, texts=2)
        gold = np.zeros(len(rows), np.int32) if split == "test" else class_ids(rows, _LABELS)

        def score(output: np.ndarray) -> dict[str, float]:
            if split != "test":
                return {"accuracy": 100 * float(np.mean(output == gold))}
            lines = "".join(f"{i},{choice}\n" for i, choice in enumerate(output))
            paths.write_text(folder / "test_predictions.csv", f"index,prediction\n{lines}")
            _log.info("Wrote %s", folder / "test_predictions.csv")
            return {}

        truncated = int(cut.reshape(-1, CHOICES).any(1).sum())
        return finetuning.Split(examples, np.repeat(gold, CHOICES), score, truncated)

    splits = {}
    for split in finetuning.wanted_splits(config):
        required = split != "dev" or config.mode == "eval"
        if files := finetuning.split_files(
            config, split, [f"{s}.*" for s in _STEMS[split]], required
        ):
            splits[split] = make_split(split, files)
    model = Classifier(source.config, 1, head="chooser")
    return finetuning.make_task(config, model, _loss, splits, "accuracy", group=CHOICES)


def _loss(logits: jax.Array, batch: Batch) -> losses.Loss:
    """A question's choices lie side by side in one row."""
    logits = logits.reshape(len(logits), -1, CHOICES)
    each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"][:, ::CHOICES])
    chosen = jnp.repeat(logits.argmax(-1), CHOICES, axis=1)
    return weighted(each, batch["example_weights"][:, ::CHOICES]), chosen


def read_choices(file: epath.Path, labelled: bool) -> list[Row]:
    """Rows of a first sentence, four second sentences and, if `labelled`, the right one."""
    table = open_table(file, lambda table: _columns(table, labelled))
    columns = _columns(table, labelled)
    if not columns and table.has("6") and not table.has("8"):
        # No header, as in CODAH: perhaps a category, then the start, the endings and the label.
        columns = list(table.names[-6:])[: 5 + labelled]
    if not columns:
        raise table.lacks(
            f"startphrase (or sent1 and sent2), ending0 to ending3{' and label' * labelled}",
            "Give those columns, or without a header the start, four endings and the label.",
        )
    rows = table.read(columns)
    for row in rows:
        # SWAG's sent2 is the start of the second sentence, which each ending completes.
        subject = row.fields.pop(1) if columns[0] == "sent1" else ""
        if not all(row.fields[: 1 + CHOICES]):
            raise row.error("the start or an ending is empty. Correct or remove the line.")
        row.fields[1 : 1 + CHOICES] = [
            f"{subject} {e}".strip() for e in row.fields[1 : 1 + CHOICES]
        ]
    return rows


def _columns(table: Table, labelled: bool) -> list[str]:
    start = next((names for names in _STARTS if table.has(*names)), None)
    stem = next((s for s in _ENDINGS if table.has(f"{s}3") and not table.has(f"{s}4")), None)
    endings = [f"{stem}{i}" for i in range(CHOICES)]
    label = [name for name in ("label", "answer") if table.has(name)][:labelled]
    found = start and table.has(*endings) and len(label) == labelled
    return [*(start or ()), *endings, *label] if found else []
