"""The user's own table: one text or a pair, with a class, a number or several labels to predict."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.heads.classifier import Classifier, LabelSet
from bert_jax.heads.head import Head, Thresholds
from bert_jax.heads.registry import model_of
from bert_jax.io.labels import label_key
from bert_jax.io.memory import InMemory, json_line
from bert_jax.io.rows import Row
from bert_jax.model.encoder import Params
from bert_jax.scoring import classification as scoring
from bert_jax.storage.source import Source
from bert_jax.tasks.classification import choices, vector_start
from bert_jax.tasks.classification.labelled_tables import Tables
from bert_jax.tasks.classification.taught_classes import taught_split, unlabelled_rows
from bert_jax.tasks.classification.vector_start import VectorStart
from bert_jax.tasks.common import finetuning, held_out, losses
from bert_jax.tasks.common import teacher as teaching
from bert_jax.tasks.common.class_weights import class_weights
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.common.temperature import Temperature
from bert_jax.training.task import Outline, Task

_SAMPLED_ROWS = 2000


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.mode != "train" and not source.head.labels:
        raise UserError(f"{source.name} has no classifier. Set init to a fine-tuned model.")
    tables, teacher = Tables(config, source), teaching.named_in(config)
    rows, head, folds = _read(config, source, tables, teacher)
    if config.mode == "train" and head.target == "number":
        # The head learns a target of mean 0 and spread 1, whatever its units.
        values = tables.gold(rows["train"], head)
        head = dataclasses.replace(head, target_mean=values.mean(), target_spread=values.std() or 1)
    identities, temperature = {}, Temperature(config)
    # Training tunes them on each checkpoint's dev scores, which come before its test scores.
    thresholds = Thresholds() if config.mode == "train" else source.thresholds
    in_windows = config.data.long_texts == "windows"

    def make_split(split: str, rows: list[Row], labelled: bool = True) -> finetuning.Split:
        windows, truncated = finetuning.tokenize_windows(config, source, rows, len(tables.texts))
        blank = np.zeros((len(rows), len(head.labels) * (head.target == "labels")), bool)
        gold = tables.gold(rows, head) if labelled else blank
        if labelled:
            identities[split] = identities_of(rows)
        length, remedy = config.data.max_length, _truncation_remedy(config, source)
        finetuning.report_truncation(split, int(truncated.sum()), len(rows), length, remedy)

        def score(logits: np.ndarray) -> dict[str, float]:
            nonlocal thresholds
            calibration: dict[str, float] = {}
            if head.target != "number":
                logits, calibration = temperature.applied(split, logits, gold if labelled else None)
            # Of a class, only the likeliest counts, and the logits show that.
            found = logits if head.target == "class" else classifier.scores(head, logits)
            if head.target == "labels" and (config.mode, split) == ("train", "dev"):
                tuned = zip(head.labels, scoring.best_thresholds(gold, found), strict=True)
                thresholds = Thresholds(by_label=tuple(tuned))
            lines = _lines(head, rows, gold if labelled else None, logits, thresholds)
            file = folder / f"{split}_predictions.jsonl"
            finetuning.write_predictions(config, file, "".join(lines))
            return _scores(head, gold, found, thresholds) | calibration if labelled else {}

        targets = gold if labelled or head.target == "labels" else np.zeros(len(rows), np.int32)
        if head.target == "number":
            targets = ((targets - head.target_mean) / head.target_spread).astype(np.float32)
        counts = np.array(list(map(len, windows))) if in_windows else None
        examples = list(itertools.chain(*windows))
        return finetuning.Split(
            examples, targets, score, int(truncated.sum()), window_counts=counts
        )

    splits = finetuning.with_test(
        config,
        {split: make_split(split, its_rows) for split, its_rows in rows.items()},
        lambda labelled: make_split("test", tables.read("test", labelled), labelled),
    )
    head = dataclasses.replace(head, text_columns=tables.texts, label_columns=tables.labels)
    labels = splits["train"].labels if "train" in splits else None
    weights = class_weights(config.train.class_weights, head.labels, labels)
    loss: Any = losses.label_sets if head.target == "labels" else losses.classes
    loss = losses.number if head.target == "number" else functools.partial(loss, weights=weights)
    if folds is not None:
        splits["dev"] = dataclasses.replace(splits["dev"], folds=folds)
        del identities["dev"]  # No model is scored on a row that it has seen, or on a twin of one.
    if teacher:
        more = unlabelled_rows(config, tables, identities["train"] + identities.get("dev", []))
        splits["train"] = taught_split(
            config, source, teacher, folder, head, splits["train"], rows["train"], more
        )
        identities["train"] += [splitting.of_texts(row.fields) for row in more]
        if head.target != "number":
            loss = functools.partial(losses.taught, loss, config.objective.temperature)
    task = finetuning.make_task(
        config,
        model_of(source.config, head),
        functools.partial(losses.over_windows, loss) if in_windows else loss,
        splits,
        "pearson" if head.target == "number" else "f1",
        head=head,
        whole_batch=in_windows,
        trivial_loss=0 if labels is None or teacher else losses.baseline(labels, weights),
    )
    if labels is not None and head.target == "labels":
        task = dataclasses.replace(task, initialise=functools.partial(_with_odds, labels, weights))
    if labels is not None and config.model.pooling != "none":
        if head.target != "class":
            raise UserError("model.pooling is for texts with one class each. Leave it unset.")
        texts = _texts(rows["train"])
        task = vector_start.added(task, VectorStart(config, source, head, texts, labels, weights))
    if task.folds and config.train.calibrate and head.target != "number":
        # On few rows, the loss tells two models apart far more surely than a count of mistakes.
        about = dataclasses.replace(task.about, main_score=task.best_by)
        task = dataclasses.replace(task, best_by="loss", about=about)
    return held_out.with_overlap(task, source, identities)


def _with_odds(labels: np.ndarray, weights: np.ndarray | None, params: Params) -> Params:
    """From a bias of 0, the encoder would first be bent into saying that every label is rare."""
    params["classifier"]["bias"] += losses.log_odds(labels, weights)
    return params


def choose(draft: Draft, source: Source) -> None:
    """A model for long texts reads as much as these need."""
    config, usual = draft.locked(), rules.USUAL_LENGTH
    is_open = draft.is_unset("data.max_length") and config.data.long_texts != "windows"
    if not (is_open and source.limit > usual and config.mode == "train"):
        return
    rows = Tables(config, source).read("train")
    sample = _texts(rows[:: -(-len(rows) // _SAMPLED_ROWS)])
    tokenizer = source.tokenizer
    lengths = [
        sum(map(len, tokenizer.outer_ids(x, source.limit))) + tokenizer.specials(len(x))
        for x in sample
    ]
    if (length := rules.length_for(lengths, usual, source.limit)) > usual:
        draft.choose("data.max_length", length, "for the lengths of the texts")


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    """The number of classes makes no difference to speak of."""
    if config.data.get("long_texts") == "windows":
        raise UserError(
            "With data.long_texts=windows the size of a batch depends on the texts. Remove it, "
            "and multiply train.batch_size by their usual number of windows."
        )
    model = Classifier(source.config, 3)
    make = functools.partial(finetuning.make_task, config, model, losses.classes, best_by="")
    return finetuning.outline(config, device_count, np.zeros((), np.int32), make)


def _texts(rows: Sequence[Row]) -> list[list[str]]:
    return [row.fields[:-1] for row in rows]


def identities_of(rows: Sequence[Row]) -> list[splitting.Identity]:
    return [splitting.of_texts(texts) for texts in _texts(rows)]


def _truncation_remedy(config: ConfigDict, source: Source) -> str:
    if config.data.long_texts == "windows":
        return "To read more, raise data.max_windows."
    windows = "--config.data.long_texts=windows"
    if config.data.max_length < source.limit:
        return f"To read more, raise data.max_length up to {source.limit}, or add {windows}."
    return f"To read them whole, which takes longer, add {windows}."


def _read(
    config: ConfigDict, source: Source, tables: Tables, teacher: Source | None
) -> tuple[dict[str, list[Row]], Head, np.ndarray | None]:
    """The rows of the training and dev splits that the mode needs, and the head for them.

    In cross-validation both splits have all rows, and it also gives the fold of each.
    """
    read = functools.cache(lambda split, required: tables.read(split, required=required))
    head = tables.head(read("train", True) if config.mode == "train" else [], teacher)

    def ties(rows: list[Row]) -> tuple[str, list[splitting.Identity], list[str], list[str] | None]:
        strata = [label_key(row.fields[-1]) if head.target == "class" else "" for row in rows]
        groups = held_out.groups_of(config, finetuning.split_files(config, "train"), rows)
        return rows[0].origin, identities_of(rows), strata, groups

    if config.mode == "train" and config.data.folds:
        rows = read("train", True)
        return {"train": rows, "dev": rows}, head, held_out.folds(config, *ties(rows))
    splits = held_out.train_and_dev(
        config, read, lambda rows: held_out.held_out(config, source, *ties(rows))
    )
    return splits, head, None


def _scores(
    head: Head, gold: np.ndarray, found: np.ndarray, thresholds: Thresholds
) -> dict[str, float]:
    if head.target == "number":
        return scoring.regression_scores(gold, found[:, 0])
    if head.target == "labels":
        chosen = classifier.chosen(head, found, thresholds)
        return scoring.label_set_scores(gold, chosen, head.labels) | thresholds.as_scores()
    best = found.argmax(1)
    return scoring.class_scores(gold, best) | scoring.scores_by_class(gold, best, head.labels)


def _lines(
    head: Head,
    rows: Sequence[Row],
    gold: np.ndarray | None,
    logits: np.ndarray,
    thresholds: Thresholds,
) -> Iterator[str]:
    """The prediction file: each row with what the model makes of it."""
    for i, (row, found) in enumerate(
        zip(rows, classifier.decode(head, logits, thresholds, classifier.MOST_SCORES), strict=True)
    ):
        texts = row.fields if gold is None else row.fields[:-1]
        line: dict[str, Any] = {
            "line": row.line,
            **dict(zip(("text", "pair"), texts, strict=False)),
        }
        if gold is not None:
            is_set = isinstance(found, LabelSet)
            line["gold"] = (
                list(itertools.compress(head.labels, gold[i])) if is_set else row.fields[-1]
            )
            if head.target == "class" and label_key(line["gold"]) != label_key(
                head.labels[gold[i]]
            ):
                line["gold"] = head.labels[gold[i]]  # The file has its number.
        if isinstance(found, LabelSet):
            line |= {"labels": found.labels, "set_score": found.set_score, "scores": found.scores}
        elif head.target == "class":
            line |= {"label": found.label, "score": found.score}
        else:
            line |= {"value": found.score} | (
                {} if gold is None else {"error": found.score - gold[i]}
            )
        yield json.dumps(line, ensure_ascii=False) + "\n"


def _entry(fields: list[Any], labelled: bool) -> str:
    texts = ["text", "pair"][: max(1, len(fields) - labelled)]
    return json_line([*texts, "label"] if labelled else texts, fields)


TASK = TaskKind(
    build,
    outline,
    open_model=choices.open_model,
    choose=choose,
    budget=choices.budget,
    in_memory=InMemory("(text, label), (text, pair, label) or a dict", _entry),
    lists_mistakes=True,
)
