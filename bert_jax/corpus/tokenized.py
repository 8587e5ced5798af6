"""The first stage of `prepare`: documents become tokenized parts, and a tally of them."""

import collections
import dataclasses
import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from bert_jax.corpus import cleaning, documents
from bert_jax.corpus.inputs import Unit, read_unit
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.text_layouts import RawDocument
from bert_jax.text import writing_systems
from bert_jax.text.tokenizer import Tokenizer

_CHUNK_CHARACTERS = 2**21
# How many documents stand for the held-out split.
_CANDIDATES = 2**15
_HEADER = struct.Struct("<32s32sIII")

# Documents as they were found, each with the number of its input.
Chunk = list[tuple[int, RawDocument]]


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    """A document, or a stretch of a long one."""

    # Seeded hashes of its own text and of its document's, in hexadecimal. They order the corpus.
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


@dataclasses.dataclass
class CorpusCounts:
    """What the plan needs to know of the corpus. Its size is bounded, and tallies add up."""

    # For the summary.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    # "parts", "parts of one sentence", and the tokens of each input under its number.
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    # The tokens of the documents, and of the parts, that have the lowest keys.
    first_documents: dict[str, int] = dataclasses.field(default_factory=dict)
    first_parts: dict[str, int] = dataclasses.field(default_factory=dict)

    def candidates(self, by_part: bool) -> list[tuple[str, int]]:
        return _lowest(self.first_parts if by_part else self.first_documents)


def _lowest(tokens_by_key: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(tokens_by_key.items())[:_CANDIDATES]


def add_counts(tallies: Iterable[CorpusCounts]) -> CorpusCounts:
    total = CorpusCounts()
    for tally in tallies:
        for sums, more in (total.counts, tally.counts), (total.sizes, tally.sizes):
            for name, count in more.items():
                sums[name] = sums.get(name, 0) + count
        total.first_documents |= tally.first_documents
        total.first_parts |= tally.first_parts
        if len(total.first_parts) > 2 * _CANDIDATES:
            total.first_documents = dict(_lowest(total.first_documents))
            total.first_parts = dict(_lowest(total.first_parts))
    return total


def read_chunks(units: Sequence[Unit], recipe: Recipe) -> Iterator[Chunk]:
    """The corpus in portions of work. The records do not depend on where they are cut."""
    chunk: Chunk = []
    size = 0
    for unit in units:
        for raw in read_unit(unit, recipe.reading):
            chunk.append((unit.source, raw))
            if (size := size + len(raw.text) + 100) > _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def tokenize_chunk(
    chunk: Chunk, tokenizer: Tokenizer, recipe: Recipe
) -> tuple[list[Part], CorpusCounts]:
    def key(sentences: list[str]) -> str:
        text = f"{recipe.seed} {' '.join(sentences)}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    cleaned = [cleaning.sentences(raw, recipe.reading, counts) for _, raw in chunk]
    # To a byte-level tokenizer, the space before a sentence is a part of its first word.
    spaced = [
        " " * bool(before and cleaning.needs_space(before, sentence)) + sentence
        for document in cleaned
        for before, sentence in itertools.pairwise(["", *document])
    ]
    counts.update(writing_systems.losses(spaced, tokenizer))
    tokenized = iter(tokenizer.corpus_ids(spaced))
    parts, tally = [], CorpusCounts(counts, sizes)
    for (source, _), document in zip(chunk, cleaned, strict=True):
        document_key, tokens = key(document), 0
        for text in documents.parts(document, max(recipe.max_lengths)):
            if not (sentences := [ids for ids in (next(tokenized) for _ in text) if ids]):
                counts["dropped: documents without a printable character"] += 1
                continue
            ends = np.cumsum([len(ids) for ids in sentences])
            ids = np.array([i for ids in sentences for i in ids], np.int32)
            parts.append(Part(key(text), document_key, source, ends, ids))
            tally.first_parts[parts[-1].key] = len(ids)
            tally.first_documents[document_key] = tokens = tokens + len(ids)
            sizes.update({"parts": 1, "parts of one sentence": int(len(ends) == 1)})
            sizes[str(source)] += len(ids)
    return parts, tally
