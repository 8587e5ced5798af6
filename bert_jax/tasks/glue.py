"""The nine tasks of GLUE (section 4.1), from their official files or from TFDS."""

import dataclasses
import functools
import logging

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.heads.registry import model_of
from bert_jax.io.datasets import tfds
from bert_jax.io.labels import class_ids, label_key
from bert_jax.io.numbers import numbers
from bert_jax.io.rows import Row
from bert_jax.io.tables import File, open_table
from bert_jax.scoring.classification import class_scores, regression_scores
from bert_jax.storage.source import Source
from bert_jax.tasks.classification import classify
from bert_jax.tasks.common import finetuning, held_out, losses
from bert_jax.tasks.common.class_weights import class_weights
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.common.temperature import Temperature
from bert_jax.training.task import Task

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class GlueTask:
    folder: str
    texts: tuple[str, ...]
    label: str
    # From the label in the files to its name, which is TFDS's. Empty for a regression.
    classes: dict[str, str]
    # The first one picks the best checkpoint.
    metrics: tuple[str, ...] = ("accuracy",)

    @property
    def reported(self) -> str:
        """The one in the paper's table 1, which has F1 where there is one."""
        return "f1" if "f1" in self.metrics else self.metrics[0]


def _binary(no: str, yes: str) -> dict[str, str]:
    return {"0": no, "1": yes}


_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = {name: name for name in ("entailment", "not_entailment")}
_INFERENCE = {name: name for name in ("entailment", "neutral", "contradiction")}
# fmt: off
TASKS = {
    "cola": GlueTask("CoLA", ("sentence",), "label", _binary("unacceptable", "acceptable"),
                     ("matthews", "accuracy")),
    "sst2": GlueTask("SST-2", ("sentence",), "label", _binary("negative", "positive")),
    "mrpc": GlueTask("MRPC", ("#1 String", "#2 String"), "Quality",
                     _binary("not_equivalent", "equivalent"), ("accuracy", "f1")),
    "stsb": GlueTask("STS-B", _PAIR, "score", {}, ("spearman", "pearson")),
    "qqp": GlueTask("QQP", ("question1", "question2"), "is_duplicate",
                    _binary("not_duplicate", "duplicate"), ("accuracy", "f1")),
    "mnli": GlueTask("MNLI", _PAIR, "gold_label", _INFERENCE),
    "qnli": GlueTask("QNLI", ("question", "sentence"), "label", _ENTAILMENT),
    "rte": GlueTask("RTE", _PAIR, "label", _ENTAILMENT),
    "wnli": GlueTask("WNLI", _PAIR, "label", _binary("not_entailment", "entailment")),
}
# fmt: on
_TFDS_TEXTS = {"mrpc": _PAIR, "mnli": ("premise", "hypothesis")}
_MNLI_SUBMISSIONS = {"test": "MNLI-m", "test_mismatched": "MNLI-mm", "diagnostic": "AX"}


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    name = config.data.name
    if name not in TASKS:
        raise UserError(
            f"The GLUE task is {name!r}. Use glue:TASK with one of: {', '.join(TASKS)}."
        )
    glue = TASKS[name]
    own = list(glue.classes.values()) or ["score"]
    labels = finetuning.labels_in_use(config, source, own)
    head = Head("classifier", labels, "class" if glue.classes else "number")
    # The model's outputs for the task's classes. A fine-tuned source may have another order.
    outputs = [list(map(label_key, labels)).index(label) for label in own]

    identities, temperature = {}, Temperature(config)

    def make_split(split: str, rows: list[Row], labelled: bool) -> finetuning.Split:
        examples, truncated = finetuning.tokenize_rows(config, source, rows, len(glue.texts))
        if not labelled:
            gold = np.zeros(len(rows), np.int32)
        elif glue.classes:
            spellings = {s: i for i, pair in enumerate(glue.classes.items()) for s in pair}
            gold = class_ids(rows, spellings)
        else:
            gold = numbers(rows)

        targets = np.array(outputs, np.int32)[gold] if glue.classes else gold.astype(np.float32)
        if labelled:
            identities[split] = classify.identities_of(rows)

        def score(output: np.ndarray) -> dict[str, float]:
            predicted = (
                output[:, outputs].argmax(1)
                if glue.classes
                else classifier.scores(head, output)[:, 0]
            )
            if config.mode == "predict":
                stem = _MNLI_SUBMISSIONS[split] if name == "mnli" else glue.folder
                finetuning.write_predictions(
                    config, folder / f"{stem}.tsv", _submission(glue, predicted)
                )
            if not labelled:
                return {}
            scores = (class_scores if glue.classes else regression_scores)(gold, predicted)
            calibration = temperature.applied(split, output, targets)[1] if glue.classes else {}
            return {metric: scores[metric] for metric in glue.metrics} | calibration

        return finetuning.Split(examples, targets, score, int(truncated.sum()))

    def make_test(labelled: bool) -> finetuning.Split:
        files = finetuning.split_files(config, "test")
        return make_split(
            "test", [r for f in files for r in _read_file(f, name, labelled)], labelled
        )

    found = read_splits(config)
    if "dev" in finetuning.wanted_splits(config) and "dev" not in found and config.data.dev_share:
        whole = found.get("train") or _read_split(config, "train", "train")
        strata = [label_key(row.fields[-1]) for row in whole] if glue.classes else None
        held = held_out.held_out(
            config, source, whole[0].origin, classify.identities_of(whole), strata
        )
        found |= held_out.sides(config, whole, held)
    has_labels = config.mode != "predict"
    splits = {split: make_split(split, rows, has_labels) for split, rows in found.items()}
    if config.data.test:  # The official test files have no labels.
        splits = finetuning.with_test(config, splits, make_test)
    train = splits["train"].labels if "train" in splits else None
    weights = class_weights(config.train.class_weights, labels, train)
    task = finetuning.make_task(
        config,
        model_of(source.config, head),
        functools.partial(losses.classes, weights=weights) if glue.classes else losses.number,
        splits,
        glue.metrics[0],
        head=head,
        trivial_loss=0 if train is None else losses.baseline(train, weights),
    )
    task = dataclasses.replace(
        task, about=dataclasses.replace(task.about, main_score=glue.reported)
    )
    return held_out.with_overlap(task, source, identities)


def read_splits(config: ConfigDict) -> dict[str, list[Row]]:
    """The rows that the mode needs: texts, then the label unless it is predicting."""
    name, glue = config.data.name, TASKS[config.data.name]
    # From each split's name in the results to that of its official file.
    wanted = ("test",) if config.mode == "predict" else finetuning.wanted_splits(config)
    stems = {split: split for split in wanted}
    if name == "mnli" and stems:
        last = list(stems)[-1]
        stems |= {last: f"{last}_matched", f"{last}_mismatched": f"{last}_mismatched"}
        stems |= {"diagnostic": "diagnostic"} if config.mode == "predict" else {}
    labelled = config.mode != "predict"

    if not finetuning.names_files(config):
        columns = (*_TFDS_TEXTS.get(name, glue.texts), *["label"] * labelled)
        return {
            split: tfds.read_rows("glue/ax", "test", columns)
            if split == "diagnostic"
            else tfds.read_rows(f"glue/{name}", stem.replace("dev", "validation"), columns)
            for split, stem in stems.items()
        }

    splits = {}
    for split, stem in stems.items():
        if rows := _read_split(config, split, stem):
            splits[split] = rows
        elif split != "dev":
            _log.warning("There is no %s.tsv, so the %s split is left out.", stem, split)
    return splits


def _read_split(config: ConfigDict, split: str, stem: str) -> list[Row]:
    name = config.data.name
    patterns = [f"{stem}.tsv", f"{TASKS[name].folder}/{stem}.tsv"]
    required = held_out.needs_dev_file(config) if split == "dev" else split in finetuning.STEMS
    files = finetuning.split_files(config, split, patterns, required)
    if not files and split == "diagnostic" and config.data.dir:
        here = paths.absolute(config.data.dir)
        places = [base / "diagnostic" / "diagnostic.tsv" for base in (here, here.parent)]
        files = finetuning.opened(config, [file for file in places if file.exists()][:1])
    return [row for file in files for row in _read_file(file, name, config.mode != "predict")]


def _read_file(file: File, name: str, labelled: bool) -> list[Row]:
    columns = (*TASKS[name].texts, *[TASKS[name].label] * labelled)
    table = open_table(file, lambda table: table.has(*columns))
    if table.has(*columns):
        return table.read(columns)
    # CoLA's labelled files have no header.
    if name == "cola" and table.has("4") and not table.has("5"):
        return table.read(["4", "2"][: len(columns)])
    raise table.lacks(
        ", ".join(map(repr, columns)), f"Check that it is a {'labelled ' * labelled}file of {name}."
    )


def _submission(glue: GlueTask, predicted: np.ndarray) -> str:
    """The leaderboard's format, in which a score outside 0 to 5 is refused."""
    spelled = list(glue.classes)
    values = [spelled[p] if spelled else f"{np.clip(p, 0, 5):.3f}" for p in predicted]
    return "index\tprediction\n" + "".join(f"{i}\t{v}\n" for i, v in enumerate(values))


TASK = TaskKind(build, classify.outline)
