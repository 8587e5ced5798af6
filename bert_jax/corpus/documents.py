"""The clean documents of a corpus, one after another."""

import collections
import zlib
from collections.abc import Iterable, Iterator, Sequence

from bert_jax import paths
from bert_jax.corpus import cleaning
from bert_jax.corpus.inputs import find_units, read_unit
from bert_jax.corpus.text_layouts import Reading

# A longer document is cut into parts, so that books mix well with articles.
MAX_DOCUMENT_CHARACTERS = cleaning.MAX_SENTENCE_CHARACTERS
_TOKENS_FOR_EACH_SIZE = 1024

# Those of a document.
Sentences = list[str]


def read_documents(
    files: Sequence[paths.PathLike],
    counts: collections.Counter[str] | None = None,
    reading: Reading | None = None,
    sample: float = 1,
) -> Iterator[Sentences]:
    """Streams the documents, or a share of them. `counts` is told what was read and left out."""
    counts = collections.Counter() if counts is None else counts
    reading = reading or Reading()
    for unit in find_units(files):
        for raw in read_unit(unit, reading):
            if sample == 1 or zlib.crc32(raw.text.encode()) < sample * 2**32:
                yield from parts(cleaning.sentences(raw, reading, counts))


def parts(sentences: Iterable[str], row_length: int = 0) -> Iterator[Sentences]:
    """For long rows the parts are larger, so that most of a book's rows are full."""
    most = MAX_DOCUMENT_CHARACTERS * max(1, row_length // _TOKENS_FOR_EACH_SIZE)
    part: Sentences = []
    size = 0
    for sentence in sentences:
        if part and size + len(sentence) > most:
            yield part
            part, size = [], 0
        part.append(sentence)
        size += len(sentence)
    if part:
        yield part
