"""What is kept of a tokenized document: its parts, without the lines that repeat everywhere."""

import dataclasses
import hashlib
import itertools
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from bert_jax.corpus.counts import CorpusCounts
from bert_jax.corpus.tokenized import Tokenized
from bert_jax.text.tokenizer import Tokenizer

# Why a document is dropped.
COPY = "dropped: duplicate documents or parts"
NEAR_COPY = "dropped: near-duplicate documents"
LIKE_HELD_OUT = "dropped: documents that are like a held-out one"
REPEATED_LINES = "dropped: lines that many documents have"
# A document's length is counted under the first of these that it does not pass.
LENGTHS = 128, 512, 2048, 8192, 2**31

# A longer document is cut into parts, so that books mix well with articles. For long rows the parts
# are larger, so that most of a book's rows are full.
_PART_TOKENS, _ROWS_IN_PART = 12_288, 12
_HEADER = struct.Struct("<32s32sIII")
_TOKENS_SHOWN = 32


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    """A document, or a stretch of a long one."""

    # Seeded hashes of its own tokens and of its document, in hexadecimal. They order the corpus.
    key: str
    document: str
    source: int
    # Where each sentence ends in `ids`.
    ends: np.ndarray
    ids: np.ndarray

    def to_bytes(self) -> bytes:
        keys = self.key.encode(), self.document.encode()
        header = _HEADER.pack(*keys, self.source, len(self.ends), len(self.ids))
        return header + np.concatenate([self.ends, self.ids]).astype("<i4").tobytes()


def read_parts(file: IO[bytes]) -> Iterator[Part]:
    while header := file.read(_HEADER.size):
        key, document, source, sentences, tokens = _HEADER.unpack(header)
        numbers = np.frombuffer(file.read(4 * (sentences + tokens)), "<i4")
        yield Part(
            key.decode(), document.decode(), source, numbers[:sentences], numbers[sentences:]
        )


def fewest_repeats(documents: int) -> int:
    """A line is dropped if so many of the distinct documents have it."""
    return max(20, documents // 50_000)


def distinct_lines(document: Tokenized) -> np.ndarray:
    return np.unique(document.lines[document.lines != 0])


def note_drop(tally: CorpusCounts, why: str, document: Tokenized, tokenizer: Tokenizer) -> None:
    tally.drop(document.source, why, tokenizer.text_of(document.ids[:_TOKENS_SHOWN].tolist()))


@dataclasses.dataclass(frozen=True)
class Cutter:
    tokenizer: Tokenizer
    seed: int
    row_length: int
    # The sorted hashes of the lines to drop.
    repeated: np.ndarray

    def parts(self, document: Tokenized) -> list[Part]:
        sizes, is_kept = np.diff(document.ends, prepend=0), ~self._is_repeated(document)
        ids = document.ids if is_kept.all() else document.ids[np.repeat(is_kept, sizes)]
        bounds = np.concatenate([[0], np.cumsum(sizes[is_kept])])
        most, cuts = max(_PART_TOKENS, _ROWS_IN_PART * self.row_length), [0]
        while cuts[-1] < len(bounds) - 1:
            reached = int(np.searchsorted(bounds, bounds[cuts[-1]] + most, side="right")) - 1
            cuts.append(max(reached, cuts[-1] + 1))
        parts = []
        for first, last in itertools.pairwise(cuts):
            own, ends = ids[bounds[first] : bounds[last]], bounds[first + 1 : last + 1]
            key = hashlib.sha256(f"{self.seed} ".encode() + own.tobytes()).hexdigest()[:32]
            parts.append(Part(key, document.key, document.source, ends - bounds[first], own))
        return parts

    def count(self, document: Tokenized, tally: CorpusCounts) -> None:
        """Tells the tally what is kept of the document, and which lines are not."""
        source, starts = document.source, [0, *document.ends.tolist()]
        for i in np.flatnonzero(self._is_repeated(document)).tolist():
            if not i or document.lines[i] != document.lines[i - 1]:
                ids = document.ids[starts[i] : starts[i + 1]][:_TOKENS_SHOWN]
                tally.drop(source, REPEATED_LINES, self.tokenizer.text_of(ids.tolist()))
        if not (parts := self.parts(document)):
            return
        tally.first_documents[document.key] = tokens = sum(len(part.ids) for part in parts)
        tally.first_parts |= {part.key + document.key: len(part.ids) for part in parts}
        length = next(most for most in LENGTHS if tokens <= most)
        sizes = {"tokens": tokens, f"tokens {length}": tokens, "documents": 1, "parts": len(parts)}
        sizes["parts of one sentence"] = sum(len(part.ends) == 1 for part in parts)
        tally.measure(source, sizes)

    def _is_repeated(self, document: Tokenized) -> np.ndarray:
        if not len(self.repeated):
            return np.zeros(len(document.lines), bool)
        places = np.searchsorted(self.repeated, document.lines)
        return self.repeated.take(places, mode="clip") == document.lines
