"""The clean documents of a corpus, one after another."""

import collections
import zlib
from collections.abc import Iterable, Iterator, Sequence

from bert_jax import paths
from bert_jax.corpus import cleaning, steps
from bert_jax.corpus.cleaning import Piece
from bert_jax.corpus.inputs import Unit, find_units, read_unit
from bert_jax.corpus.text_layouts import Reading

# Those of a document.
Sentences = list[str]


def read_pieces(
    units: Sequence[Unit],
    reading: Reading,
    sample: float = 1,
    counts: collections.Counter[str] | None = None,
) -> Iterator[list[Piece]]:
    """Streams the documents, or a share of them. `counts` is told what was read and left out."""
    counts = collections.Counter() if counts is None else counts
    for raw in (raw for unit in units for raw in read_unit(unit, reading)):
        if sample < 1 and zlib.crc32(raw.text.encode()) >= sample * 2**32:
            continue
        if text := cleaning.clean_text(raw, reading.language, counts):
            text, _ = steps.through(reading.steps, steps.Document(text, raw.columns or {}))
        if text:
            counts["documents"] += 1
            yield list(cleaning.pieces(text, raw.kind, reading.language))


def read_documents(
    files: Sequence[paths.PathLike],
    counts: collections.Counter[str] | None = None,
    reading: Reading | None = None,
) -> Iterator[Sentences]:
    for pieces in read_pieces(find_units(files), reading or Reading(), counts=counts):
        yield [piece.text for piece in pieces]


def as_text(pieces: Iterable[Piece]) -> str:
    return "".join(piece.separator + piece.text for piece in pieces)
