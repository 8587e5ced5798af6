"""Reads CoNLL files: a word on each line, and an empty line after each sentence."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from bert_jax.errors import UserError
from bert_jax.io.datasets import tfds
from bert_jax.io.rows import Row, Unlabelled
from bert_jax.io.tables import File
from bert_jax.textfiles import read_lines

# Each row is a word and, where tags were asked for, its tag.
Sentence = list[Row]
Document = list[Sentence]

_DOCUMENT_START = "-DOCSTART-"
_NUMBER = re.compile(r"\d+([-.]\d+)?")
_LEADING_TAG = re.compile(r"O|[BIESLU][-_].+")
_TFDS_COLUMNS = {0: "ner", 2: "pos", 3: "chunks", 4: "ner"}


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


def read_conll(file: File, column: int | None) -> list[Document]:
    """`column` is that of the tags, from 1; 0 means the usual one, and None means no tags.

    Documents start at `-DOCSTART-`, or at CoNLL-U's `# newdoc`. In a file without such marks
    nothing says that sentences are related, so each is a document.
    """
    lines = [line.strip(" \t") for line in read_lines(file.path, file.encoding)]
    plain = [line for line in lines if line and line[0] != "#"] or list(filter(None, lines))
    tabs = sum("\t" in line for line in plain) > len(plain) / 2
    separator = re.compile(r" *\t[ \t]*" if tabs else r"[ \t]+")
    rows = [Row(str(file), n, separator.split(x) if x else []) for n, x in enumerate(lines, 1)]
    widths = collections.Counter(len(separator.split(line)) for line in plain)
    if not widths:
        raise UserError(f"{file} is empty. Give a file with a word on each line.")
    width = widths.most_common(1)[0][0]
    full = [row for row in rows if len(row.fields) == width and row.fields[0][0] not in "#-"]
    # CoNLL-U and others number the words of each sentence in a first column.
    numbered = width > 1 and all(_NUMBER.fullmatch(row.fields[0]) for row in full)
    picks = _picks(file, full, width, numbered, column)
    endings = {row.fields[-1] for row in full}

    def is_comment(row: Row, line: str, at_start: bool) -> bool:
        """# may be a word, and #tag a hashtag. Comments stand above their sentence."""
        if numbered or (line[1:2] == " " or "=" in line) and len(row.fields) != width:
            return True
        last = row.fields[-1]
        is_tag = last in endings or last == "#" or _LEADING_TAG.fullmatch(last)
        return at_start and line[1:2] == " " and not is_tag

    documents: list[list[Row]] = [[]]
    for row, line in zip(rows, lines, strict=True):
        if line.upper().startswith((_DOCUMENT_START, "# NEWDOC")):
            documents.append([])
        elif not line:
            documents[-1].append(row)
        elif line[0] == "#" and is_comment(
            row, line, not any(r.fields for r in documents[-1][-1:])
        ):
            continue
        elif len(row.fields) != width:
            raise row.error(
                f"has {len(row.fields)} column(s), where the other lines have {width}. Correct or "
                "remove the line."
            )
        elif not numbered or row.fields[0].isdecimal():  # A range repeats the words after it.
            documents[-1].append(dataclasses.replace(row, fields=[row.fields[i] for i in picks]))

    split = [
        [list(words) for filled, words in itertools.groupby(d, lambda r: bool(r.fields)) if filled]
        for d in documents
    ]
    found = [[sentence] for sentence in split[0]] if len(split) == 1 else list(filter(None, split))
    if not found:
        raise UserError(f"{file} has no words. Give a file with a word on each line.")
    return found


def _picks(
    file: File, rows: Sequence[Row], width: int, numbered: bool, column: int | None
) -> list[int]:
    """The index of the word and, unless `column` is None, that of its tag."""
    word_at, tag_at = int(numbered), 3 if numbered and width == 10 else width - 1
    if width == 2 and len(rows) > 1 and all(_LEADING_TAG.fullmatch(r.fields[0]) for r in rows):
        word_at, tag_at = 1, 0
    if column is None:
        return [word_at]
    tag_at = column - 1 if column else tag_at
    if tag_at == word_at or tag_at >= width:
        raise Unlabelled(
            f"{file} has {width} column(s), and column {tag_at + 1} holds no tags. Give a word and "
            "its tag on each line, with a space or a tab between them, or set data.column."
        )
    return [word_at, tag_at]
