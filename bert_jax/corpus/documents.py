"""Finds the documents and sentences in text files, whose layout is told from their content."""

import collections
import html
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import sentencex
from etils import epath

from bert_jax.errors import UserError
from bert_jax.textfiles import read_lines

# A longer document is cut into parts, so that books mix well with articles and memory is bounded.
MAX_DOCUMENT_CHARACTERS = 50_000
_SAMPLE_CHARACTERS = 200_000
_BOOK_START = re.compile(r"\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG")
_BOOK_END = re.compile(r"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|End of (the )?Project Gutenberg")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)\]\s]*$")

_log = logging.getLogger(__name__)

# Its sentences.
Document = list[str]


def read_documents(
    files: Sequence[epath.Path], counts: collections.Counter[str] | None = None
) -> Iterator[Document]:
    """Streams the documents of all the files. `counts` is told what was read and left out."""
    counts = collections.Counter() if counts is None else counts
    for file in files:
        found = False
        for sentences in _documents(file, counts):
            parts = 0
            for parts, document in enumerate(_cut(sentences), 1):  # noqa: B007
                yield document
            counts["documents" if parts else "dropped: empty or title-only documents"] += 1
            found |= parts > 0
        if not found:
            raise UserError(f"{file} has no text. Remove it from the input.")


def split_sentences(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        for chunk in _chunks(paragraph):
            yield from filter(None, map(str.strip, sentencex.segment("en", chunk)))


def _documents(file: epath.Path, counts: collections.Counter[str]) -> Iterator[Iterable[str]]:
    lines = read_lines(file)
    sample, size = [], 0
    for line in lines:
        sample.append(line.strip())
        if (size := size + len(line) + 1) > _SAMPLE_CHARACTERS:
            break
    lines = itertools.chain(sample, map(str.strip, lines))
    first = next(filter(None, sample), "")

    if first.startswith(("<mediawiki", "<?xml")):
        raise UserError(f"{file} is XML. For a Wikipedia dump, give WikiExtractor's output of it.")
    if {".csv", ".tsv"} & set(file.suffixes) or re.match(r"\[\s*\{|\{\n", "\n".join(sample[:2])):
        raise UserError(
            f'{file} is a table or one JSON value. Give JSON Lines with a "text" field.'
        )
    if first.startswith("<doc "):
        yield from _wikiextractor(file, lines)
    elif re.match(r'\{\s*"', first):
        yield from _json_lines(file, lines)
    elif any(map(_BOOK_START.match, sample)):
        yield split_sentences(_paragraphs(_without_licence(lines, counts)))
    elif _is_hard_wrapped(sample):
        yield split_sentences(_paragraphs(lines))
    else:
        filled = [line for line in sample if line]
        is_prose = sum(1 for _ in split_sentences(filled)) > 1.5 * len(filled)
        if is_prose and len(filled) > 100 and len(filled) == len(sample):
            _log.warning(
                "%s starts with no blank lines, so that part is read as one document. If each "
                'line is a document, give JSON Lines with a "text" field.',
                file,
            )
        if is_prose and sum(1 for _ in _blocks(sample)) > len(filled) / 2:
            yield split_sentences(lines)  # Blank lines part paragraphs here, not documents.
        else:
            yield from (split_sentences(block) if is_prose else block for block in _blocks(lines))


def _blocks(lines: Iterable[str]) -> Iterator[Iterator[str]]:
    return (block for filled, block in itertools.groupby(lines, bool) if filled)


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    for block in _blocks(lines):
        while some := list(itertools.islice(block, 500)):
            yield " ".join(some)


def _is_hard_wrapped(sample: Sequence[str]) -> bool:
    """Wrapped lines stop in the middle of a sentence, all at much the same width."""
    inner = [line for line, following in itertools.pairwise(sample) if line and following]
    if not inner:
        return False
    narrow, wide = np.percentile([len(line) for line in inner], [30, 95])
    unfinished = sum(not _SENTENCE_END.search(line[-10:]) for line in inner)
    return 40 <= wide <= 130 and narrow > 0.8 * wide and unfinished > 0.6 * len(inner)


def _without_licence(lines: Iterator[str], counts: collections.Counter[str]) -> Iterator[str]:
    inside = False
    for line in lines:
        inside = inside and not _BOOK_END.match(line)
        if inside:
            yield line
        elif line:
            counts["dropped: lines of Project Gutenberg's header and licence"] += 1
            inside = bool(_BOOK_START.match(line))


def _wikiextractor(file: epath.Path, lines: Iterable[str]) -> Iterator[Iterable[str]]:
    article: list[str] | None = None
    for number, line in enumerate(lines, 1):
        if article is None:
            if line.startswith("<doc "):
                article = []
            elif line:
                raise UserError(f"{file}, line {number}: text outside <doc>. Extract it again.")
        elif line == "</doc>":
            yield split_sentences(map(html.unescape, article[1:]))  # The first line is the title.
            article = None
        elif line:
            article.append(line)
    if article is not None:
        raise UserError(f"{file} ends inside a <doc>, so it is truncated. Copy it again.")


def _json_lines(file: epath.Path, lines: Iterable[str]) -> Iterator[Iterable[str]]:
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            record = {key.lower(): value for key, value in json.loads(line).items()}
            text = record["text"].encode(errors="replace").decode()
        except (ValueError, KeyError, AttributeError, RecursionError):
            raise UserError(
                f'{file}, line {number}: is not a JSON object with a "text" string. '
                "Correct or remove the line."
            ) from None
        yield split_sentences(p for p in text.splitlines() if p != record.get("title"))


def _chunks(text: str) -> Iterator[str]:
    """Cuts an oversize line, at spaces where it has them."""
    start = 0
    while len(text) - start > MAX_DOCUMENT_CHARACTERS:
        limit = start + MAX_DOCUMENT_CHARACTERS
        stop = text.rfind(" ", limit - 1000, limit) + 1 or limit
        yield text[start:stop]
        start = stop
    yield text[start:]


def _cut(sentences: Iterable[str]) -> Iterator[Document]:
    document: Document = []
    size = 0
    for sentence in itertools.chain.from_iterable(map(_chunks, sentences)):
        if document and size + len(sentence) > MAX_DOCUMENT_CHARACTERS:
            yield document
            document, size = [], 0
        document.append(sentence)
        size += len(sentence)
    if document:
        yield document
