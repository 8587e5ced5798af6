"""Reads CoNLL files: a word on each line, and an empty line after each sentence."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from etils import epath

from bert_jax.errors import UserError
from bert_jax.readers import tfds
from bert_jax.readers.tables import Row
from bert_jax.textfiles import read_lines

# Each row is a word and, where tags were asked for, its tag.
Sentence = list[Row]
Document = list[Sentence]

_DOCUMENT_START = "-DOCSTART-"
_TFDS_COLUMNS = {0: "ner", 2: "pos", 3: "chunks", 4: "ner"}


def read_conll(files: Sequence[epath.Path], column: int | None) -> list[Document]:
    """`column` is that of the tags, from 1; 0 means the usual one, and None means no tags.

    Documents start at `-DOCSTART-`, or at CoNLL-U's `# newdoc`. In a file without such marks
    nothing says that sentences are related, so each is a document.
    """
    return [document for file in files for document in _read_file(file, column)]


def read_tfds_conll(split: str, column: int | None) -> list[Document]:
    """CoNLL-2003. TFDS keeps neither its documents nor its order."""
    if column is not None and column not in _TFDS_COLUMNS:
        raise UserError(f"data.column is {column}. CoNLL-2003 has tags in columns 2, 3 and 4.")
    keys = ["tokens"] if column is None else ["tokens", _TFDS_COLUMNS[column]]
    return [
        [[Row(f"conll2003 {split}", i, list(f)) for f in zip(*map(example.get, keys), strict=True)]]
        for i, example in enumerate(tfds.read_split("conll2003", split), 1)
        if example["tokens"]
    ]


def _read_file(file: epath.Path, column: int | None) -> list[Document]:
    lines = [line.strip(" \t") for line in read_lines(file)]
    tabs = sum("\t" in line for line in lines) > sum(map(bool, lines)) / 2
    separator = re.compile(r" *\t[ \t]*" if tabs else r"[ \t]+")
    rows = [Row(str(file), n, separator.split(x) if x else []) for n, x in enumerate(lines, 1)]
    widths = collections.Counter(len(row.fields) for row in rows if row.fields)
    if not widths:
        raise UserError(f"{file} is empty. Give a file with a word on each line.")
    width = widths.most_common(1)[0][0]
    universal = tabs and width == 10  # CoNLL-U: ID, FORM, LEMMA, UPOS and six more.
    word_at = int(universal)
    picks = [word_at] if column is None else [word_at, (column or (4 if universal else width)) - 1]
    if column is not None and not word_at < picks[1] < width:
        raise UserError(
            f"{file} has {width} column(s), so column {column or 2} holds no tags. Give a word and "
            "its tag on each line, with a space or a tab between them, or set data.column."
        )

    documents: list[list[Row]] = [[]]
    for row, line in zip(rows, lines, strict=True):
        if line.upper().startswith((_DOCUMENT_START, "# NEWDOC")):
            documents.append([])
        elif not line:
            documents[-1].append(row)
        elif line.startswith("# ") and (tabs or len(row.fields) != width) and "\t" not in line:
            continue  # A comment.
        elif len(row.fields) != width:
            raise row.error(
                f"has {len(row.fields)} column(s), where the other lines have {width}. Correct or "
                "remove the line."
            )
        elif not universal or row.fields[0].isdecimal():  # Others repeat the words that follow.
            documents[-1].append(dataclasses.replace(row, fields=[row.fields[i] for i in picks]))

    split = [
        [list(words) for filled, words in itertools.groupby(d, lambda r: bool(r.fields)) if filled]
        for d in documents
    ]
    found = [[sentence] for sentence in split[0]] if len(split) == 1 else list(filter(None, split))
    if not found:
        raise UserError(f"{file} has no words. Give a file with a word on each line.")
    return found
