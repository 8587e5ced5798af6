"""The first stage of `prepare`: documents are cleaned, go through the steps, and are tokenized."""

import collections
import dataclasses
import hashlib
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from bert_jax.corpus import cleaning, duplicates, steps
from bert_jax.corpus.cleaning import Piece
from bert_jax.corpus.counts import CorpusCounts
from bert_jax.corpus.inputs import Unit, read_unit
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.text_layouts import SENTENCE_END, RawDocument, Reading
from bert_jax.text import writing_systems
from bert_jax.text.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**21

_HEADER = struct.Struct(f"<32s{2 * duplicates.HASHES}sIII")
_SHORT_SENTENCE = 40
_LETTER = re.compile(r"[^\W\d_]")

# Documents as they were found, each with the number of its input.
Chunk = list[tuple[int, RawDocument]]


@dataclasses.dataclass(frozen=True, slots=True)
class Tokenized:
    """A document. Its pieces are its sentences, or where no pairs are wanted its lines."""

    # A seeded hash of its text, in hexadecimal.
    key: str
    source: int
    # Its MinHash.
    signature: np.ndarray
    # For each piece: a hash of its line, or 0 if that may repeat freely; and its end in `ids`.
    lines: np.ndarray
    ends: np.ndarray
    ids: np.ndarray

    @property
    def rank(self) -> int:
        """Of several copies the lowest stays: that of the first input, and there the longest."""
        return self.source << 48 | max(2**20 - 1 - len(self.ids), 0) << 28 | int(self.key[-7:], 16)

    def to_bytes(self) -> bytes:
        sizes = self.source, len(self.ends), len(self.ids)
        header = _HEADER.pack(self.key.encode(), self.signature.tobytes(), *sizes)
        return b"".join([header, self.lines.tobytes(), self.ends.tobytes(), self.ids.tobytes()])


def read_tokenized(file: IO[bytes]) -> Iterator[Tokenized]:
    while header := file.read(_HEADER.size):
        key, signature, source, pieces, tokens = _HEADER.unpack(header)
        lines = np.frombuffer(file.read(8 * pieces), np.uint64)
        ends, ids = (np.frombuffer(file.read(4 * count), np.int32) for count in (pieces, tokens))
        yield Tokenized(key.decode(), source, np.frombuffer(signature, np.uint16), lines, ends, ids)


def read_chunks(units: Sequence[Unit], recipe: Recipe) -> Iterator[Chunk]:
    """The corpus in portions of work. The records do not depend on where they are cut."""
    chunk: Chunk = []
    size = 0
    for unit in units:
        for raw in read_unit(unit, recipe.reading):
            chunk.append((unit.source, raw))
            if (size := size + len(raw.text) + 100) > CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def tokenize_chunk(
    chunk: Chunk, tokenizer: Tokenizer, recipe: Recipe
) -> tuple[list[Tokenized], CorpusCounts]:
    tally, language = CorpusCounts(), recipe.reading.language
    cleaned = ((source, raw, _text(source, raw, recipe.reading, tally)) for source, raw in chunk)
    kept = [each for each in cleaned if each[2]]
    pieces = [list(cleaning.pieces(text, raw.kind, language, recipe.nsp)) for _, raw, text in kept]
    # To a byte-level tokenizer, the space before a sentence is a part of its first word.
    spelt = [[_spelt(piece, tokenizer) for piece in own] for own in pieces]
    tokenized = iter(tokenizer.corpus_ids([*itertools.chain(*spelt)]))
    signatures = duplicates.signatures([text for _, _, text in kept])

    documents = []
    for (source, _, text), own, texts, signature in zip(
        kept, pieces, spelt, signatures, strict=True
    ):
        filled = [(piece, ids) for piece, ids in zip(own, tokenized, strict=False) if ids]
        tally.count(source, writing_systems.losses(texts, tokenizer))
        if not filled:
            tally.count(source, {"dropped: documents without a printable character": 1})
            continue
        hashes = {line: _line_hash(line) for line in {piece.line for piece, _ in filled}}
        lines = np.array([hashes[piece.line] for piece, _ in filled], np.uint64)
        ends = np.cumsum([len(ids) for _, ids in filled], dtype=np.int32)
        ids = np.fromiter(itertools.chain(*(ids for _, ids in filled)), np.int32, ends[-1])
        key = hashlib.sha256("\0".join([str(recipe.seed), *texts]).encode()).hexdigest()[:32]
        documents.append(Tokenized(key, source, signature, lines, ends, ids))
        words = text.count(" ") + len(hashes)
        tally.measure(source, {"words": words, "characters": len(text), "tokens read": len(ids)})
    return documents, tally


def _text(source: int, raw: RawDocument, reading: Reading, tally: CorpusCounts) -> str:
    """What is left of a document after the cleaning and the steps."""
    counts: collections.Counter[str] = collections.Counter()
    kept = text = cleaning.clean_text(raw, reading.language, counts)
    if text:
        kept, step = steps.through(reading.steps, steps.Document(text, raw.columns or {}))
        if step:
            tally.drop(source, f"dropped: documents, by {step}", text)
    tally.count(source, {**counts, "documents": bool(kept)})
    return kept


def _spelt(piece: Piece, tokenizer: Tokenizer) -> str:
    is_space = piece.separator and not tokenizer.has_newlines
    return (" " if is_space else piece.separator) + piece.text


def _line_hash(line: str) -> int:
    """A short sentence, as "Yes." in a novel, or a brace in code, is no menu however common."""
    if len(line) < _SHORT_SENTENCE and SENTENCE_END.search(line) or not _LETTER.search(line):
        return 0
    return int.from_bytes(hashlib.blake2b(line.encode(), digest_size=8).digest())
