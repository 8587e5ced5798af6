"""SQuAD 1.1 and 2.0 (sections 4.2 and 4.3)."""

import dataclasses
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict
from scipy.special import softmax

from bert_jax import paths
from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.heads import question_answering as spans
from bert_jax.heads.head import Head, Thresholds
from bert_jax.heads.registry import model_of
from bert_jax.io.datasets.squad import Question, read_questions, read_tfds_questions
from bert_jax.io.memory import InMemory
from bert_jax.io.rows import Unlabelled
from bert_jax.model.encoder import Batch
from bert_jax.model.pooling import by_example
from bert_jax.scoring.squad import best_threshold, squad_scores
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning, held_out, losses
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.training.task import Outline, Task, weighted

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Tuned:
    """The null threshold of the latest dev evaluation, which a test split then takes."""

    null_threshold: float | None = None


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    check(config, source)

    def hold_out(questions: list[Question]) -> np.ndarray:
        return held_out.held_out(config, source, questions[0].origin, identities_of(questions))

    found = held_out.train_and_dev(config, functools.partial(_read, config), hold_out)
    tuned = Tuned()
    splits = {name: make_split(config, source, folder, name, x, tuned) for name, x in found.items()}

    def make_test(labelled: bool) -> finetuning.Split:
        found["test"] = _read(config, "test")
        return make_split(config, source, folder, "test", found["test"], tuned, labelled)

    task = make_task(config, source, finetuning.with_test(config, splits, make_test))
    return held_out.with_overlap(task, source, {k: identities_of(v) for k, v in found.items()})


def identities_of(questions: Sequence[Question]) -> list[splitting.Identity]:
    return [splitting.of_texts([question.text, question.context]) for question in questions]


def check(config: ConfigDict, source: Source) -> None:
    data = config.data
    if data.name not in ("v1.1", "v2.0"):
        raise UserError(f"The SQuAD version is {data.name!r}. Use squad:v1.1 or squad:v2.0.")
    if data.max_length <= data.max_question_length + source.tokenizer.specials(2):
        raise UserError(
            "data.max_length leaves no room for the context. Lower data.max_question_length."
        )


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    make = functools.partial(make_task, config, source)
    return finetuning.outline(config, device_count, np.zeros(2, np.int32), make)


def make_task(config: ConfigDict, source: Source, splits: Mapping[str, finetuning.Split]) -> Task:
    model = model_of(source.config, head := finetuning.with_lengths(config, Head("span")))
    return finetuning.make_task(config, model, _loss, splits, "f1", slots=8, head=head)


def _loss(logits: jax.Array, batch: Batch) -> losses.Loss:
    """The mean of the start's and the end's cross-entropy, each over its own example's tokens."""
    logits, inside = by_example(logits, batch)
    logits = jnp.where(inside[..., None], logits, -1e9)
    both = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"], axis=2)
    return weighted(both.mean(-1), batch["example_weights"]), logits


def _read(config: ConfigDict, split: str, required: bool = True) -> list[Question]:
    if not finetuning.names_files(config):  # The test set is not public.
        return read_tfds_questions(config.data.name, "train" if split == "train" else "validation")
    stems = ("test", "dev") if split == "test" else finetuning.STEMS[split]
    patterns = [p for stem in stems for p in (f"{stem}-{config.data.name}*.json", f"{stem}.json")]
    patterns += [f"{stem}{end}" for stem in stems for end in (".jsonl", "*.parquet")]
    files = finetuning.split_files(config, split, patterns, required)
    return read_questions(files) if files else []


def make_split(
    config: ConfigDict,
    source: Source,
    folder: epath.Path,
    split: str,
    questions: list[Question],
    tuned: Tuned,
    labelled: bool = True,
) -> finetuning.Split:
    data, tokenizer = config.data, source.tokenizer
    tokenize = functools.cache(functools.partial(spans.tokenize_context, tokenizer))
    asked = tokenizer.piece_ids([question.text for question in questions])
    windows, labels, lost = [], [], 0
    for question, ids in zip(questions, asked, strict=True):
        context = tokenize(question.context)
        if not len(context.ids):
            raise question.error("the context has no printable text. Correct or remove it.")
        ids = ids[: data.max_question_length]
        windows.append(spans.make_windows(tokenizer, ids, context, data.max_length, data.stride))
        answer = _answer(question, data.name, split) if labelled else None
        places = [
            spans.answer_places(w, context, *answer) if answer else (0, 0) for w in windows[-1]
        ]
        lost += bool(answer) and max(places) == (0, 0)
        labels += places
    _log.info(f"{split}: {len(questions):,} questions in {len(labels):,} windows.")
    if lost:
        _log.warning("%s: %d answers lie whole in no window. Raise data.max_length.", split, lost)

    def score(logits: np.ndarray) -> dict[str, float]:
        own = np.split(logits, np.cumsum([len(its_windows) for its_windows in windows[:-1]]))
        best = [
            spans.best_spans(tokenize(q.context), w, x, data.n_best, data.max_answer_length)
            for q, w, x in zip(questions, windows, own, strict=True)
        ]
        nulls = list(map(spans.null_span, own))
        threshold = _threshold(config, source, questions, best, nulls, split, tuned)
        # Beside dev's files, a test split's need names of their own.
        prefix = "test_" if split == "test" and config.mode != "predict" else ""
        answers = _decide(config, folder, prefix, questions, best, nulls, threshold)
        scores = squad_scores(questions, answers) if labelled else {}
        return scores | {"examples": len(questions)} | Thresholds(threshold).as_scores()

    examples = [window.example for window in itertools.chain.from_iterable(windows)]
    truncated = sum(len(ids) > data.max_question_length for ids in asked)
    return finetuning.Split(examples, np.array(labels, np.int32), score, truncated)


def _answer(question: Question, version: str, split: str) -> tuple[int, int] | None:
    """The characters of the first answer."""
    if question.answers is None:
        raise Unlabelled(str(question.error("has no answers. For such a file use mode=predict.")))
    if not question.answers:
        if version == "v1.1":
            raise question.error("has no answer, which version 1.1 does not allow. Use squad:v2.0.")
        return None
    start, text = question.answers[0]
    if not question.context.startswith(text, start):
        # Annotation tools often count a line end or an accent differently.
        found = [match.start() for match in re.finditer(re.escape(text), question.context)]
        if not found and split == "train":
            raise question.error(f"its context lacks the answer {text!r}. Correct or remove it.")
        start = min(found, key=lambda at: abs(at - start), default=start)
    return start, start + len(text)


def _threshold(
    config: ConfigDict,
    source: Source,
    questions: Sequence[Question],
    best: Sequence[Sequence[spans.Span]],
    nulls: Sequence[spans.Span],
    split: str,
    tuned: Tuned,
) -> float | None:
    """Version 2.0's: the user's, that of the model's training, or the best one on dev."""
    if config.data.name != "v2.0":
        return None
    threshold = config.data.null_threshold
    if threshold is None and config.mode != "train":
        threshold = source.thresholds.null_threshold
    if threshold is not None:
        return threshold
    if split.startswith("test"):
        return tuned.null_threshold or 0.0
    odds = [null.logit - found[0].logit for null, found in zip(nulls, best, strict=True)]
    threshold = best_threshold(questions, [found[0].text for found in best], odds)
    if split == "dev":
        tuned.null_threshold = threshold
    return threshold


def _decide(
    config: ConfigDict,
    folder: epath.Path,
    prefix: str,
    questions: Sequence[Question],
    best: list[list[spans.Span]],
    nulls: Sequence[spans.Span],
    threshold: float | None,
) -> dict[str, str]:
    """Picks the answers, and writes the original's files."""
    ids, both = [q.id for q in questions], list(zip(best, nulls, strict=True))

    def write(name: str, values: Iterable[object]) -> None:
        by_id = dict(zip(ids, values, strict=True))
        finetuning.write_predictions(config, folder / f"{prefix}{name}", paths.as_json(by_id))

    answers = [spans.decide(found[0], null, threshold).text for found, null in both]
    if threshold is not None:
        write("null_odds.json", (null.logit - found[0].logit for found, null in both))
        best = [sorted([*found, null], key=lambda span: -span.logit) for found, null in both]
    write("predictions.json", answers)
    write("nbest_predictions.json", map(_listed, best))
    return dict(zip(ids, answers, strict=True))


def _listed(candidates: Sequence[spans.Span]) -> list[dict[str, object]]:
    shares = softmax([span.logit for span in candidates]).tolist()
    return [vars(span) | {"probability": p} for span, p in zip(candidates, shares, strict=True)]


def _entry(fields: list[Any], labelled: bool) -> str:
    question, context, answer = fields if labelled else [*fields, ""]
    answers = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
    return json.dumps([context, {"question": question, "answers": answers}])


def _joined(entries: list[str]) -> str:
    paragraphs = [
        {"context": context, "qas": [{"id": str(number), **question}]}
        for number, (context, question) in enumerate(map(json.loads, entries), 1)
    ]
    return json.dumps({"data": [{"paragraphs": paragraphs}]})


_EXAMPLE = "(question, context, answer), with an empty answer for none"
TASK = TaskKind(build, outline, in_memory=InMemory(_EXAMPLE, _entry, "json", _joined))
