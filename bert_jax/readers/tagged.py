"""Reads a tagger's data in whichever layout it has: CoNLL, lists of tokens, or character spans."""

from collections.abc import Sequence

from bert_jax import textfiles
from bert_jax.errors import UserError
from bert_jax.readers import spans
from bert_jax.readers.conll import Document, read_conll
from bert_jax.readers.rows import Row, as_list, as_text
from bert_jax.readers.tables import File, Table, format_of, open_table

_TOKENS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "ner", "labels", "upos", "pos_tags")


def read_tagged(
    file: File, column: int | None, text: str, label: str, names: Sequence[str]
) -> list[Document] | list[spans.Annotated]:
    """The arguments are the keys of `ner`, and `column` is None where no tags are wanted."""
    if format_of(file) == "text" and not file.path.name.lower().endswith(".csv"):
        first = next(filter(str.strip, textfiles.read_lines(file.path, file.encoding)), "")
        if not {"tokens", "ner_tags"} <= set(first.split()):
            documents = read_conll(file, column)
            return documents if column is None else _named(documents, names, needed=False)

    def among(table: Table, given: str, usual: Sequence[str]) -> str:
        return next((name for name in ([given] if given else usual) if table.has(name)), "")

    table = open_table(file, lambda table: among(table, text, (*_TOKENS, *spans.TEXT_COLUMNS)))
    words, tags = among(table, text, _TOKENS), among(table, label, _TAGS)
    if words and _is_words(next(table.cells([words]))[1][0]):
        if column is None:
            return _read_tokens(table, [words])
        if tags:
            return _named(_read_tokens(table, [words, tags]), names, needed=True)
    content, marked = (
        among(table, text, spans.TEXT_COLUMNS),
        among(table, label, spans.SPAN_COLUMNS),
    )
    if content and (marked or column is None):
        return spans.read_spans(table, content, None if column is None else marked)
    raise table.lacks(
        "text and spans, or tokens and ner_tags", "Name its columns with data.text and data.label."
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
