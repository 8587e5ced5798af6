"""The columns that each head adds to a table."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from bert_jax.errors import UserError
from bert_jax.heads.results import Candidate, LabelSet, Prediction
from bert_jax.inference import heads
from bert_jax.inference.engine import Engine

Texts = tuple[str, ...]

_NEXT_SENTENCE = ("follows", "random")


@dataclasses.dataclass(frozen=True)
class Predictor:
    # The type of each column's values, by its name.
    columns: dict[str, type]
    # From the rows' texts to their values.
    predict: Callable[[Sequence[Texts]], list[list[Any]]]


def kind_for(engine: Engine, texts: int) -> str:
    """The head that reads so many texts."""
    if texts > 2:
        return "chooser"
    kind = heads.main_kind(engine)
    return "nsp" if kind == "mlm" and texts == 2 and "nsp" in engine.heads else kind


def predictor(
    engine: Engine, texts: Sequence[str], top_k: int | None, max_length: int | None
) -> Predictor:
    """`texts` are the names of the columns that are read."""
    kind = kind_for(engine, len(texts))
    head, count = engine.head(kind), top_k or 1
    needed = {"span": 2, "tagger": 1, "mlm": 1}.get(kind, len(head.text_columns) or len(texts))
    if len(texts) != needed:
        remedy = "Name the second with --pair" if needed == 2 else "Leave out --pair"
        raise UserError(f"This model reads {needed} text(s), and gets {list(texts)}. {remedy}.")

    def results(rows: Sequence[Texts]) -> list[Any]:
        given = [row[0] if needed == 1 else row for row in rows]
        return heads.predict(engine, given, count, max_length)

    def each(columns: dict[str, type], values: Callable[[Any], list[Any]]) -> Predictor:
        if count > 1:
            raise UserError(
                "--top-k is for labels and masks, which this model lacks. Leave it out."
            )
        return Predictor(columns, lambda rows: list(map(values, results(rows))))

    if kind in ("chooser", "nsp"):
        names = texts[1:] if kind == "chooser" else _NEXT_SENTENCE
        count = min(count, len(names))

        def chosen(rows: Sequence[Texts]) -> list[list[Any]]:
            pairs = [(row[0], other) for row in rows for other in row[1:]]
            logits = heads.logits(engine, kind, pairs, max_length).reshape(len(rows), len(names))
            return [
                _best(dict(zip(names, row, strict=True)), count)
                for row in softmax(logits, 1).tolist()
            ]

        return Predictor(_ranked_columns(count), chosen)
    if kind == "mlm":
        count = min(count, len(engine.tokenizer))
        return Predictor(_ranked_columns(count), lambda rows: [_filled(x) for x in results(rows)])
    if kind == "span":
        columns = {"prediction": str, "score": float, "start": int, "end": int}
        return each(columns, lambda answer: [answer.text, answer.score, answer.start, answer.end])
    if kind == "tagger":
        return each({"prediction": list, "score": float}, _spans)
    if kind != "classifier":
        return each({"prediction": str, "score": float}, _own)
    if head.target == "number":
        names = (
            ["prediction"] if len(head.labels) == 1 else [f"prediction_{x}" for x in head.labels]
        )
        return each(dict.fromkeys(names, float), lambda found: list(found.scores.values()))
    count = min(count, len(head.labels))
    if head.target == "class":
        return Predictor(
            _ranked_columns(count), lambda rows: [_best(x.scores, count) for x in results(rows)]
        )
    separator = engine.source.data.settings.get("separator") or "|"
    columns = {"prediction": str, "score": float} | _ranked_columns(
        count * bool(top_k), numbered=True
    )
    return Predictor(
        columns, lambda rows: [_label_set(x, separator, count * bool(top_k)) for x in results(rows)]
    )


def _ranked_columns(count: int, numbered: bool = False) -> dict[str, type]:
    ends = [f"_{i}" * (numbered or i > 1) for i in range(1, count + 1)]
    return {
        name + end: kind for end in ends for name, kind in (("prediction", str), ("score", float))
    }


def _best(scores: dict[str, float], count: int) -> list[Any]:
    return [x for both in sorted(scores.items(), key=lambda item: -item[1])[:count] for x in both]


def _label_set(found: LabelSet, separator: str, count: int) -> list[Any]:
    """The score is the probability that the labels are just these."""
    chosen = set(found.labels)
    score = math.prod(p if label in chosen else 1 - p for label, p in found.scores.items())
    return [separator.join(found.labels), score, *_best(found.scores, count)]


def _filled(masks: Sequence[Sequence[Candidate]]) -> list[Any]:
    """With several masks, their tokens side by side and the product of their probabilities."""
    ranks = zip(*masks, strict=True)
    return [
        x
        for own in ranks
        for x in (" ".join(c.token for c in own), math.prod(c.score for c in own))
    ]


def _spans(found: Sequence[Any]) -> list[Any]:
    """The score is that of the least certain span."""
    return [list(map(vars, found)), min((span.score for span in found), default=None)]


def _own(found: Any) -> list[Any]:
    """The result of a head from outside the package."""
    if isinstance(found, Prediction):
        return [found.label, found.score]
    return [vars(found) if dataclasses.is_dataclass(found) else np.asarray(found).tolist(), None]
