"""Reads the documents or the queries of a search: text files, tables, or TREC's tagged files."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

from etils import epath

from bert_jax import paths, textfiles
from bert_jax.errors import UserError
from bert_jax.io.columns import TEXTS, is_id
from bert_jax.io.rows import Row, as_text
from bert_jax.io.tables import File, Table, format_of, open_table, plain

MOST_FILE_CHARACTERS = 2**28

_IDS = {
    "query": ("query_id", "qid", "id", "question_id", "topic_id"),
    "document": ("id", "docno", "docid", "document_id", "corpus_id", "pid", "passage_id"),
}
# The first of these that a table has is its text. Of any other usual names, it may have only one.
_TEXTS = {
    "query": ("query", "question", "anchor", "text"),
    "document": (
        *("text", "contents", "passage", "document", "context", "paragraph", "positive", "answer"),
    ),
}
_OTHER_TEXTS = (*TEXTS, "abstract", "description", "summary")
_FLAGS = {"query": ("--query-text", "--query-id"), "document": ("--text", "--id")}
_NOT_TEXT = re.compile(r"\.(pdf|docx?|pptx?|odt|rtf|epub|zip|png|jpe?g|gif|webp|ico|mp[34])$", re.I)
# As MS MARCO's 7, D59219 or msmarco_passage_00_491550.
_ID = re.compile(r"[\w.:/#-]*\d[\w.:/#-]*")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class Document:
    """Or a query."""

    id: str
    text: str
    title: str = ""
    file: str = ""
    # 0 if it is the whole file.
    line: int = 0

    @property
    def with_title(self) -> str:
        return self.passage(0, len(self.text))

    def passage(self, start: int, end: int) -> str:
        """That part of the text, as a model reads it."""
        return (
            f"{self.title} {self.text[start:end]}".strip() if self.title else self.text[start:end]
        )


@dataclasses.dataclass(frozen=True)
class Named:
    """The columns that the user named. Commas part several columns of text."""

    text: str = ""
    id: str = ""
    # Whether the ids must be the file's own, as they must where judgements refer to them.
    needs_ids: bool = False


def read_place(
    name: str, what: str, named: Named, encoding: str, sheet: str, without: str | None = None
) -> list[Document]:
    """`what` is "document" or "query", and `without` is a folder to pass over.

    One plain file has a text on each line. In a folder or a glob, each plain document file is one.
    """
    path, files = paths.absolute(name), paths.find_files(name)
    if files == [path]:
        return read_file(File(path, encoding, sheet), what, named)
    if without:
        files = [file for file in files if not file.is_relative_to(paths.absolute(without))]
    if others := [file for file in files if _NOT_TEXT.search(file.name)]:
        raise UserError(
            f"{others[0]} is no text file, and there are {len(others):,} such. Convert them, or "
            f"name the text files by a glob in quotation marks, as in '{path}/**/*.txt'."
        )
    documents: list[Document] = []
    layouts = [_layout(File(each, encoding, sheet), named, in_folder=True) for each in files]
    for each, layout in zip(files, layouts, strict=True):
        shown = str(each.relative_to(path) if path.is_dir() else _from_here(each))
        file = File(each, encoding, sheet)
        if layout == "table" and "lines" in layouts and not _holds_texts(file, what, named):
            _log.info(f"{shown} has no column of texts, so it is searched as one text.")
            layout = "lines"
        if what == "document" and layout == "lines":
            documents.append(Document(shown, _whole_text(file), file=str(_from_here(each))))
        else:
            documents += _read(file, what, named, shown)
    return _checked(documents, what, name)


def read_file(file: File, what: str, named: Named) -> list[Document]:
    return _checked(list(_read(file, what, named)), what, str(file))


def _holds_texts(file: File, what: str, named: Named) -> bool:
    """Among text files, a table without a column for them, as of a bank's, is one more of those."""
    if what == "query" or re.search(r"\.(xlsx|parquet)$", file.path.name, re.I):
        return True
    try:
        table = open_table(file, lambda table: _may_be_header(table, what, named))
    except UserError:
        return False
    return table.has(*_named_texts(table, named)) if named.text else bool(table.find(_TEXTS[what]))


def _from_here(path: epath.Path) -> str:
    return str(path).removeprefix(f"{paths.absolute('.')}/")


def _whole_text(file: File) -> str:
    """With its line ends as they are, so that offsets count the file's own characters."""
    with textfiles.reading(file), file.path.open("rb") as stream:
        pieces, size = [], 0
        for piece in textfiles.read_pieces(
            file, textfiles.decompressed(stream), file.encoding, True
        ):
            if (size := size + len(piece)) > MOST_FILE_CHARACTERS:
                raise UserError(f"{file} has over {MOST_FILE_CHARACTERS:,} characters. Split it.")
            pieces.append(piece)
    return "".join(pieces)


def _layout(file: File, named: Named, in_folder: bool = False) -> str:
    """One of "table", "trec" and "lines". In a folder, only a file's name makes it a table."""
    is_named = re.search(r"\.(jsonl?|parquet)(\.\w+)?$", file.path.name, re.I)
    if is_named or textfiles.is_named_as_table(file.path.name):
        return "table"
    if not in_folder and (format_of(file) != "text" or named.text or named.id):
        return "table"
    if re.match(rb"\s*<(DOC|top)>", textfiles.head(file.path)):
        return "trec"
    if in_folder:
        return "lines"
    lines = itertools.islice(filter(None, textfiles.read_lines(file.path, file.encoding)), 50)
    starts = [line.partition("\t") for line in lines]
    is_table = starts and all(tab and _ID.fullmatch(start) for start, tab, _ in starts[-49:])
    return "table" if is_table else "lines"


def _read(file: File, what: str, named: Named, shown: str = "") -> Iterator[Document]:
    """`shown` is the file's name among several."""
    layout, origin = _layout(file, named), _from_here(file.path)
    if layout == "table":
        yield from _rows(file, what, named, shown)
    elif layout == "trec":
        yield from _tagged(file)
    elif named.needs_ids:
        raise UserError(f"{file} has no ids. Give an id, a tab and a text on each line.")
    else:
        for number, line in enumerate(textfiles.read_lines(file.path, file.encoding), 1):
            if text := line.strip():
                yield Document(
                    f"{shown}:{number}" if shown else str(number), text, "", origin, number
                )


def _rows(file: File, what: str, named: Named, shown: str) -> Iterator[Document]:
    table = open_table(file, lambda table: _may_be_header(table, what, named))
    key, texts = _columns(table, what, named)
    is_titled = what == "document" and "title" in map(plain, table.others(texts))
    columns, origin = [*texts, *["title"] * is_titled, *[key] * bool(key)], _from_here(file.path)
    # Beside other columns, a bare number would pass for an id that one of them holds.
    prefix = f"{shown or file.path.name}:" if shown or table.others(columns) else ""
    lines, has_text = dict[int, int](), False
    for row, cells in table.cells(columns):
        for column, cell in zip(columns, cells, strict=True):
            if isinstance(cell, list | dict):
                raise row.error(
                    f"{column} is {as_text(cell)!r:.60}, which is no text. Correct the line, or "
                    f"name another column with {' or '.join(_FLAGS[what])}."
                )
        if cells[0] is None and table.format == "json" and not is_titled:
            raise row.error(f"has no {texts[0]}. Correct or remove the line.")
        fields = [as_text(cell).strip().replace("\r\n", "\n") for cell in cells]
        if key and not fields[-1]:
            raise row.error(f"the {what} has no id. Give it one.")
        lines[row.line] = on_line = lines.get(row.line, 0) + 1  # A JSON array may be one line.
        name = as_id(cells[-1]) if key else f"{prefix}{row.line}" + f".{on_line}" * (on_line > 1)
        text = " ".join(filter(None, fields[: len(texts)]))
        has_text |= bool(text)
        yield Document(name, text, fields[len(texts)] if is_titled else "", origin, row.line)
    if not has_text:
        raise UserError(
            f"{file}: the column {texts[0]} is empty. Name the one that has the text with "
            f"{_FLAGS[what][0]}."
        )


def as_id(cell: object) -> str:
    """pandas and spreadsheets store the id 7 as the number 7.0."""
    return (
        str(int(cell)) if isinstance(cell, float) and cell.is_integer() else as_text(cell).strip()
    )


def _may_be_header(table: Table, what: str, named: Named) -> bool:
    if named.text:
        return not named.text[0].isdecimal() and table.has(*_named_texts(table, named))
    # A row of a file without a header may be just the word "answer".
    is_row = len(table.names) > 1 and _ID.fullmatch(table.header[0])
    return not is_row and bool(table.find((*_TEXTS[what], *_OTHER_TEXTS)))


def _named_texts(table: Table, named: Named) -> list[str]:
    return [named.text] if table.has(named.text) else [x.strip() for x in named.text.split(",")]


def _columns(table: Table, what: str, named: Named) -> tuple[str, list[str]]:
    """That of the id, if there is one, and those of the text."""
    text_flag, id_flag = _FLAGS[what]
    if not (table.has_header or named.text) and (usual := _without_header(table)):
        return usual
    texts = _named_texts(table, named) if named.text else [table.find(_TEXTS[what])]
    if texts == [""]:
        texts = [name for name in dict.fromkeys(_OTHER_TEXTS) if table.has(name)]
    if not (texts and table.has(*texts)) or (len(texts) > 1 and not named.text):
        raise table.lacks(
            f"the column {named.text}" if named.text else f"one clear column for the {what}",
            f"Name it with {text_flag}, or without a header give its number, from 1.",
        )
    if texts != ["text"] and not named.text:
        _log.info("%s: each %s is read from the column %s.", table.path, what, texts[0])
    key = table.find(_IDS[what], named.id)
    if named.id and not key:
        raise table.lacks(f"the column {named.id}", f"Check {id_flag}.")
    if not key and named.needs_ids:
        raise table.lacks(f"the ids of its {what} texts", "Give that column the name _id.")
    if not key and (unknown := list(filter(is_id, table.others(texts)))):
        _log.info(f"{table.path}: to use the column {unknown[0]} for the ids, add {id_flag}.")
    return key, texts


def _without_header(table: Table) -> tuple[str, list[str]] | None:
    """MS MARCO's layouts: an id and a text, or an id, an address, a title and a text."""
    rows = [cells for _, cells in itertools.islice(table.cells(table.header), 50)]
    if table.delimiter != "\t" or not all(_ID.fullmatch(as_text(cells[0])) for cells in rows):
        return None
    if len(table.header) == 4 and all(as_text(cells[1]).startswith("http") for cells in rows):
        return "1", ["3", "4"]
    return ("1", ["2"]) if len(table.header) == 2 else None


def _tagged(file: File) -> Iterator[Document]:
    """TREC's documents, between <DOC> and </DOC>, or its topics, whose title is the query."""
    lines, first = list[str](), 0
    for number, line in enumerate(textfiles.read_lines(file.path, file.encoding), 1):
        first = first or number * bool(line.strip())
        lines.append(line)
        if not re.search(r"</(DOC|top)>\s*$", line):
            continue
        block, row = "\n".join(lines), Row(str(file), first, [])
        names = re.findall(r"<(?:DOCNO|num)>\s*(?:Number:)?\s*([^\s<]+)", block)
        if len(names) != 1:
            raise row.error("needs one <DOCNO> or <num> before its closing tag. Correct it.")
        if topic := re.search(r"<top>.*?<title>\s*(?:Topic:)?([^<]*)", block, re.DOTALL):
            text = topic[1]
        else:
            text = re.sub(
                r"<(DOCNO|DOCID|DOCHDR)>.*?</\1>|</?\w[^<>]*>", " ", block, flags=re.DOTALL
            )
        yield Document(names[0], " ".join(text.split()), "", _from_here(file.path), first)
        lines, first = [], 0
    if first:
        raise Row(str(file), first, []).error("has no closing tag. Copy the file again.")


def _checked(documents: list[Document], what: str, place: str) -> list[Document]:
    if not any(document.with_title.strip() for document in documents):
        raise UserError(f"{place} is empty. Give a {what} or more.")
    by_id: dict[str, Document] = {}
    for document in documents:
        if (first := by_id.setdefault(document.id, document)) is not document:
            where = f"{first.file}, " * (first.file != document.file) + f"line {first.line}"
            raise Row(document.file, document.line, []).error(
                f"the {what} id {document.id!r} is repeated from {where}. Give each its own, or "
                f"name another column with {_FLAGS[what][1]}."
            )
    if empty := [document for document in documents if not document.with_title.strip()]:
        where = empty[0].file + f", line {empty[0].line}" * bool(empty[0].line)
        _log.warning(
            f"{where}: the {what} {empty[0].id!r} is empty. There are {len(empty):,} such."
        )
    return documents


def texts_by_id(documents: Sequence[Document]) -> dict[str, str]:
    return {document.id: document.with_title for document in documents}
