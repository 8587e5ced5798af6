"""SQuAD's exact match and F1, and the choice of version 2.0's null threshold."""

import collections
import re
import string
from collections.abc import Mapping, Sequence

import numpy as np

from bert_jax.io.datasets.squad import Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def squad_scores(questions: Sequence[Question], answers: Mapping[str, str]) -> dict[str, float]:
    """ "" means no answer, and a question that `answers` lacks scores 0.

    Data with unanswerable questions is scored by version 2.0's rules, and in its two parts too.
    """
    answerable = _answerable(questions)
    each = np.array(
        [
            _score(q, answers[q.id], not answerable.all()) if q.id in answers else (0, 0)
            for q in questions
        ]
    )
    parts = {"": np.ones_like(answerable)}
    if not answerable.all():
        parts |= {"/answerable": answerable, "/unanswerable": ~answerable}
    return {
        f"{name}{suffix}": 100 * float(each[part, i].mean())
        for suffix, part in parts.items()
        for i, name in enumerate(("exact_match", "f1"))
        if part.any()
    }


def best_threshold(
    questions: Sequence[Question], spans: Sequence[str], odds: Sequence[float]
) -> float:
    """The threshold of the highest F1, when a question with `odds` above it gets no answer."""
    _answerable(questions)
    gains = [
        _score(q, span, True)[1] - _score(q, "", True)[1]
        for q, span in zip(questions, spans, strict=True)
    ]
    levels, level_of = np.unique(odds, return_inverse=True)
    # How many of the lowest levels to answer. The threshold goes halfway to the next one.
    count = int(np.argmax(np.cumsum([0, *np.bincount(level_of, gains)])))
    edges = [levels[0] - 2, *levels, levels[-1] + 2]
    return float(edges[count] + edges[count + 1]) / 2


def _answerable(questions: Sequence[Question]) -> np.ndarray:
    for question in questions:
        if question.answers is None:
            raise question.error(
                "has no answers to score against. For such a file use mode=predict."
            )
    return np.array([bool(question.answers) for question in questions])


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _score(question: Question, answer: str, version_2: bool) -> tuple[float, float]:
    said, golds = _words(answer), [_words(text) for _, text in question.answers or ()]
    if version_2:
        golds = list(filter(None, golds)) or [[]]

    def f1(gold: list[str]) -> float:
        if not (gold and said):
            return float(version_2 and gold == said)
        shared = (collections.Counter(gold) & collections.Counter(said)).total()
        return 2 * shared / (len(gold) + len(said))

    return float(said in golds), max(map(f1, golds))
