"""Sliding windows over a question's context, and the best answers in them (section 4.2)."""

import dataclasses
import unicodedata
from collections.abc import Sequence

import numpy as np

from bert_jax.data.packing import Example, join
from bert_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Context:
    text: str
    ids: np.ndarray
    # [tokens, 2]: where each token starts and ends in the text.
    offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Window:
    example: Example
    # The context's tokens that it shows.
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Span:
    text: str
    # In the context's characters.
    start: int
    end: int
    start_logit: float
    end_logit: float

    @property
    def logit(self) -> float:
        return self.start_logit + self.end_logit


def tokenize_context(tokenizer: Tokenizer, text: str) -> Context:
    tokens = tokenizer.tokenize(text)
    offsets = np.array(tokens.offsets[1:-1], np.int32).reshape(-1, 2)
    return Context(text, np.array(tokens.ids[1:-1], np.int32), offsets)


def make_windows(
    tokenizer: Tokenizer, question: Sequence[int], context: Context, max_length: int, stride: int
) -> list[Window]:
    """`stride` is the step between windows. It never exceeds a window, so no token is skipped."""
    room, windows = max_length - len(question) - tokenizer.specials(2), []
    for start in range(0, len(context.ids), min(stride, room)):
        stop = min(start + room, len(context.ids))
        windows.append(
            Window(join(tokenizer, question, context.ids[start:stop].tolist()), start, stop)
        )
        if stop == len(context.ids):
            break
    return windows


def answer_places(window: Window, context: Context, start: int, end: int) -> tuple[int, int]:
    """The answer's first and last token in the window, or [CLS] twice if it is not all there."""
    first = int(np.searchsorted(context.offsets[:, 1], start, side="right"))
    last = int(np.searchsorted(context.offsets[:, 0], end)) - 1
    if not window.start <= first <= last < window.stop:
        return 0, 0
    shift = window.example.first_length - window.start
    return first + shift, last + shift


def null_span(logits: np.ndarray) -> Span:
    """No answer is [CLS], in the window that is least sure of it."""
    return Span("", 0, 0, *logits[logits[:, 0].sum(-1).argmin(), 0].tolist())


def decide(best: Span, null: Span, null_threshold: float | None) -> Span:
    unanswerable = null_threshold is not None and null.logit - best.logit > null_threshold
    return null if unanswerable else best


def best_spans(
    context: Context, windows: Sequence[Window], logits: np.ndarray, count: int, longest: int
) -> list[Span]:
    """The `count` best answers of distinct text, from the windows' [windows, length, 2] logits.

    Only spans inside the context compete, so there is always an answer.
    """
    # An answer starts only in the window that gives its first token the most context.
    owner, widest = np.zeros(len(context.ids), int), np.full(len(context.ids), -1.0)
    for w, window in enumerate(windows):
        size = window.stop - window.start
        around = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.01 * size
        better = window.start + np.flatnonzero(around > widest[window.start : window.stop])
        owner[better], widest[better] = w, around[better - window.start]

    spans = []
    for w, window in enumerate(windows):
        size = window.stop - window.start
        own = logits[w, window.example.first_length :][:size]
        firsts = np.flatnonzero(owner[window.start : window.stop] == w)
        first, extra = np.nonzero(firsts[:, None] + np.arange(min(longest, size)) < size)
        first, last = firsts[first], firsts[first] + extra
        for i in np.argsort(-(own[first, 0] + own[last, 1]), kind="stable")[: 2 * count]:
            start = int(context.offsets[window.start + first[i], 0])
            end = int(context.offsets[window.start + last[i], 1])
            while end < len(context.text) and unicodedata.combining(context.text[end]):
                end += 1  # An uncased tokenizer leaves a last accent outside its token.
            scores = float(own[first[i], 0]), float(own[last[i], 1])
            spans.append(Span(context.text[start:end], start, end, *scores))

    distinct: dict[str, Span] = {}
    for span in sorted(spans, key=lambda span: -span.logit):
        distinct.setdefault(span.text, span)
    return list(distinct.values())[:count]
