"""Reads a tagger's data in whichever layout it has: CoNLL, lists of tokens, or character spans."""

import dataclasses
from collections.abc import Sequence

from bert_jax.errors import UserError
from bert_jax.io.columns import ColumnSpec
from bert_jax.io.datasets import spans
from bert_jax.io.datasets.conll import Document, read_conll
from bert_jax.io.rows import Row, as_list, as_text
from bert_jax.io.tables import File, Table, format_of, open_table

_TOKENS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "ner", "labels", "upos", "pos_tags")


def read_tagged(
    file: File, column: int | None, wanted: ColumnSpec, names: Sequence[str]
) -> list[Document] | list[spans.Annotated]:
    """`column` is that of a CoNLL file's tags. `wanted.label` and it are None for no tags."""

    def found(table: Table) -> tuple[str, str, str, str]:
        """The columns of tokens and tags, and of text and spans."""
        texts, labels = wanted.usual.texts, wanted.usual.labels
        return (
            table.find((*texts, *_TOKENS), wanted.text),
            table.find((*labels, *_TAGS), wanted.label),
            table.find((*texts, *spans.TEXT_COLUMNS), wanted.text),
            table.find((*labels, *spans.SPAN_COLUMNS), wanted.label),
        )

    is_text = format_of(file) == "text"
    # A CoNLL file may well have the word "text", but not with the tag "spans".
    is_sure = not is_text or wanted.text or file.path.suffix.lower() == ".csv"

    def is_header(table: Table) -> bool:
        words, tags, content, marked = found(table)
        return bool(words and tags or content and marked or is_sure and (words or content))

    table = open_table(file, is_header)
    if is_text and not (table.has_header or wanted.text or wanted.label):
        documents = read_conll(dataclasses.replace(file, encoding=table.encoding), column)
        return documents if column is None else _named(documents, names, needed=False)
    words, tags, content, marked = found(table)
    if words and _is_words(next(table.cells([words]))[1][0]):
        if column is None:
            return _read_tokens(table, [words])
        if tags:
            return _named(_read_tokens(table, [words, tags]), names, needed=True)
    if content and (marked or column is None):
        return spans.read_spans(table, content, None if column is None else marked)
    raise table.lacks(
        "text and spans, or tokens and ner_tags",
        "Name its columns with data.text and data.label. A CoNLL file takes data.column instead.",
    )


def _is_words(cell: object) -> bool:
    """Prodigy's tokens are objects, and go with its spans."""
    items = as_list(as_text(cell))
    return items is not None and not any(item.startswith('{"') for item in items)


def _read_tokens(table: Table, columns: Sequence[str]) -> list[Document]:
    documents = []
    for row in table.read(columns, loose=columns):
        lists = [as_list(field) for field in row.fields]
        if None in lists or len({len(items or ()) for items in lists}) > 1:
            raise row.error(f"{' and '.join(columns)} must be lists of one length. Correct them.")
        words = zip(*filter(None, lists), strict=True)
        if sentence := [Row(row.origin, row.line, list(fields)) for fields in words]:
            documents.append([sentence])
    if not documents:
        raise UserError(f"{table.path} has no words. Give a file with some.")
    return documents


def _named(documents: list[Document], names: Sequence[str], needed: bool) -> list[Document]:
    """The `datasets` library writes a tag's number, which does not show where an entity starts."""
    words = [word for document in documents for sentence in document for word in sentence]
    if all(word.fields[-1].isdecimal() for word in words) and (names or needed):
        for word in words:
            if int(number := word.fields[-1]) >= len(names):
                raise word.error(
                    f"the tag {number} has no name. Give the names, from that of 0 on, with "
                    "data.label_names, as in O,B-PER,I-PER."
                )
            word.fields[-1] = names[int(number)]
    return documents
