"""Splits long documents into overlapping passages, at the ends of sentences and paragraphs."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bert_jax.io.datasets.documents import Document
from bert_jax.text.tokenizer import letter_end

# The first character of a passage, and the one after its last.
Span = tuple[int, int]
# The length of each text, in tokens or in words.
Count = Callable[[Sequence[str]], list[int]]

# A sentence takes the space before it. A line end alone may be that of hard-wrapped text.
_SENTENCE_END = re.compile(r"""[.!?…।؟][)"'’”»]*(?=\s)|[。！？]+[」』”）]*|\S(?=[^\S\n]*\n\s*\n)""")
_PARAGRAPH_START = re.compile(r"[^\S\n]*\n")
_MOST_SENTENCE_CHARACTERS = 4096
# Of a passage's length: what it repeats of the one before, if its sentences are short enough.
_OVERLAP = 0.25


class Sizes(NamedTuple):
    """A document that is longer than `whole` is split into passages of `passage` at most."""

    whole: int
    passage: int


NO_SPLIT = Sizes(0, 0)


@dataclasses.dataclass(frozen=True)
class Passages:
    documents: Sequence[Document]
    # For each passage, the index of its document, and its span. They are in order.
    owners: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[Document], spans: Sequence[Sequence[Span]]) -> "Passages":
        """`spans` has those of each document."""
        owners = np.repeat(np.arange(len(spans)), list(map(len, spans)))
        return cls(documents, owners, np.array([*itertools.chain(*spans)], int).reshape(-1, 2))

    def __len__(self) -> int:
        return len(self.owners)

    def text(self, index: int) -> str:
        """With its document's title."""
        return self.documents[self.owners[index]].passage(*self.spans[index])


def spans_of(document: Document, count: Count, sizes: Sizes) -> list[Span]:
    """Passages that cover the text. The title goes with each, and counts towards its size."""
    text, whole = document.text, [(0, len(document.text))]
    if sizes == NO_SPLIT or len(document.with_title.encode(errors="replace")) <= sizes.whole:
        return whole
    (title,) = count([document.title[:_MOST_SENTENCE_CHARACTERS]])
    if len(text) <= _MOST_SENTENCE_CHARACTERS and title + count([text])[0] <= sizes.whole:
        return whole
    room = max(sizes.passage - title, sizes.passage // 2)
    ends, lengths = _sentences(text, count, room)
    if sum(lengths) <= max(sizes.whole - title, room):
        return whole
    starts, totals = [0, *ends], np.cumsum([0, *lengths])
    spans, first, covered = [], 0, 0
    while covered < len(ends):
        stop = int(np.searchsorted(totals, totals[first] + room, side="right")) - 1
        # It ends with a paragraph, if that leaves it over half full.
        late = (i for i in range(stop, covered, -1) if totals[i] - totals[first] > room / 2)
        at_paragraph = (i for i in late if _PARAGRAPH_START.match(text, starts[i]))
        covered = stop if stop == len(ends) else next(at_paragraph, stop)
        passage = text[starts[first] : starts[covered]]
        if passage.strip():
            start = starts[first] + len(passage) - len(passage.lstrip())
            spans.append((start, start + len(passage.strip())))
        if covered < len(ends):
            repeated = int(np.searchsorted(totals, totals[covered] - _OVERLAP * room))
            # At least a sentence is repeated, unless the next would then not fit.
            fitting = int(np.searchsorted(totals, totals[covered + 1] - room))
            first = max(min(repeated, covered - 1), fitting, first + 1)
    return spans


def _sentences(text: str, count: Count, room: int) -> tuple[list[int], list[int]]:
    """The end and the length of each. One of over half the room is cut, so that it can overlap."""
    bounds = dict.fromkeys([0, *(end.end() for end in _SENTENCE_END.finditer(text)), len(text)])
    waiting = [
        part
        for span in itertools.pairwise(bounds)
        for part in _cut(text, span, _MOST_SENTENCE_CHARACTERS)
    ]
    sizes: dict[int, int] = {}
    while waiting:
        too_long: list[Span] = []
        for at in range(0, len(waiting), 1024):
            some = waiting[at : at + 1024]
            for (start, end), size in zip(some, count([text[a:b] for a, b in some]), strict=True):
                step = max(1, int((end - start) * _OVERLAP * room / max(size, 1)))
                parts = list(_cut(text, (start, end), step)) if size > room / 2 else []
                if len(parts) > 1:
                    too_long += parts
                else:
                    sizes[end] = min(size, room)
        waiting = too_long
    return sorted(sizes), [sizes[end] for end in sorted(sizes)]


def _cut(text: str, span: Span, characters: int) -> Iterator[Span]:
    """Into parts of about so many characters, before a line end or a space if there is one."""
    start, end = span
    while end - start > characters:
        stop = start + characters
        breaks = (text.rfind(mark, start + characters // 2 + 1, stop + 1) for mark in "\n ")
        stop = next((at for at in breaks if at > 0), min(letter_end(text, stop), stop + 30, end))
        yield start, stop
        start = stop
    if start < end:
        yield start, end
