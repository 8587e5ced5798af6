"""Finds the documents in a stream of text or of records, whose layout is told from its content.

Only what must happen in order happens here. `cleaning` does the costly rest, in parallel.
"""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from bert_jax import textfiles
from bert_jax.corpus.steps import Step
from bert_jax.errors import UserError
from bert_jax.io.formats import json_records

DOCUMENT_RULES = ("auto", "line", "file")
# Longer than nearly any book. A longer document goes on as a new one.
MAX_RAW_CHARACTERS = 2_000_000

_SAMPLE_CHARACTERS = 200_000
_MOST_LICENCE_LINES, _MANY_LINES = 500, 100
_BOOK_START = re.compile(r"\*\*\* ?START OF TH(E|IS) PROJECT GUTENBERG")
_BOOK_END = re.compile(r"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG|End of (the )?Project Gutenberg")
SENTENCE_END = re.compile(r"[.!?。！？।؟۔።။។][\"'”’」』）)\]\s]*$")
# By their numbers, which are the same in every wiki.
_NAMESPACES = {"6": "File", "14": "Category"}
_WIKITEXT_TITLE = re.compile(r"= [^=].* =")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reading:
    # The field of JSON Lines, Parquet and TFDS that has the text.
    text_field: str = "text"
    # Whose rules split sentences.
    language: str = "en"
    # What a document is: as the layout suggests, each line or record, or each file.
    document: str = "auto"
    encoding: str = ""
    # Each cleaned document goes through these in turn.
    steps: tuple[Step, ...] = ()
    # To a vocabulary it makes no difference where a document ends.
    ends_matter: bool = True

    def __post_init__(self) -> None:
        textfiles.check_encoding(self.encoding)
        if self.document not in DOCUMENT_RULES:
            raise UserError(f"document is {self.document!r}. It must be auto, line or file.")


@dataclasses.dataclass(frozen=True, slots=True)
class RawDocument:
    """A document as it was found. `cleaning` says what each kind holds."""

    kind: str
    text: str
    # The other fields of its record, if there are steps to read them.
    columns: dict[str, Any] | None = None


def from_text(name: str, stream: textfiles.Peeked, reading: Reading) -> Iterator[RawDocument]:
    pieces = textfiles.read_pieces(name, stream, reading.encoding)
    head, size = [], 0
    for piece in pieces:
        head.append(piece)
        if (size := size + len(piece)) > _SAMPLE_CHARACTERS:
            break
    pieces = itertools.chain(head, pieces)
    sample = [piece.strip() for piece in head]
    start = next(filter(None, sample), "")

    if textfiles.is_named_as_table(name):
        raise UserError(
            f'{name} is a table. Give its text alone, or JSON Lines with a "text" field.'
        )
    if start.startswith(("<mediawiki", "<?xml")):
        return _mediawiki(name, pieces)
    if start.startswith("<doc "):
        return _wikiextractor(name, textfiles.whole_lines(name, pieces))
    if textfiles.is_json_lines(name, sample):
        return from_records(f"{name}, line", _json_lines(name, pieces), reading)
    return _plain(name, sample, _bounded_lines(pieces), reading)


def from_records(
    where: str, records: Iterable[tuple[int, Any]], reading: Reading
) -> Iterator[RawDocument]:
    """Takes numbered dicts, as JSON Lines, Parquet and TFDS give them."""
    raws = ((_from_record(f"{where} {n}", record, reading), record) for n, record in records)
    if reading.document == "file":
        yield from _gathered("prose", (line for raw, _ in raws for line in raw.text.split("\n")))
        return
    for raw, record in raws:
        others = (name for name in record if name.lower() != reading.text_field.lower())
        columns = {name: record[name] for name in others} if reading.steps else None
        yield from (RawDocument(part.kind, part.text, columns) for part in _bounded(raw))


def _from_record(where: str, record: dict[str, Any], reading: Reading) -> RawDocument:
    fields = {key.lower(): value for key, value in record.items()}
    text, title = fields.get(reading.text_field.lower(), ()), fields.get("title")
    if not isinstance(text, str | None):
        raise UserError(
            f'{where}: has no "{reading.text_field}" string among {list(record)[:20]}. '
            "Correct or remove it, or name the field with --text-field."
        )
    text = (text or "").encode(errors="replace").decode().strip()
    if "_START_ARTICLE_" in text[:20]:
        return RawDocument("wiki40b", text)
    if "curid=" not in str(fields.get("url")):
        return RawDocument("text", text)
    first, _, rest = text.partition("\n")  # WikiExtractor may repeat the title.
    return RawDocument("article", rest if first.strip() == title else text)


def _json_lines(name: str, pieces: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(textfiles.whole_lines(name, pieces), 1):
        yield from json_records.objects(name, line, number)


def _mediawiki(name: str, pieces: Iterable[str]) -> Iterator[RawDocument]:
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    root, namespaces = None, {}
    try:
        for piece in pieces:
            parser.feed(piece)
            for event, element in parser.read_events():
                root = element if root is None else root
                if not root.tag.endswith("mediawiki"):
                    raise UserError(f"{name} is XML, but no MediaWiki dump. Give its text alone.")
                tag = element.tag.rpartition("}")[2] if event == "end" else ""
                if tag == "namespace" and element.get("key") in _NAMESPACES and element.text:
                    namespaces[element.text] = _NAMESPACES[element.get("key")]
                elif tag == "page":
                    yield _page(element, namespaces)
                    root.clear()
        parser.close()
    except ElementTree.ParseError as error:
        raise UserError(
            f"{name} is truncated or damaged XML ({error}). Download it again."
        ) from None


def _page(page: ElementTree.Element, namespaces: dict[str, str]) -> RawDocument:
    """`namespaces` has the English names for the wiki's own."""
    if page.find("{*}redirect") is not None:
        return RawDocument("dropped", "redirects")
    if page.findtext("{*}ns", "0") != "0":
        return RawDocument("dropped", "pages that are not articles")
    revisions = page.findall("{*}revision/{*}text")
    text = (revisions[-1].text or "") if revisions else ""
    for own, english in namespaces.items():
        text = re.sub(rf"\[\[ *{re.escape(own)} *:", f"[[{english}:", text, flags=re.IGNORECASE)
    return RawDocument("markup", text)


def _wikiextractor(name: str, lines: Iterable[str]) -> Iterator[RawDocument]:
    article: list[str] | None = None
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith("<doc ") != (article is None) and line:
            what = "text outside <doc>" if article is None else "the <doc> before is not closed"
            raise UserError(f"{name}, line {number}: {what}. Extract it again.")
        if article is None:
            article = [] if line else None
        elif line == "</doc>":
            yield from _bounded(
                RawDocument("article", "\n".join(article[1:]))
            )  # First comes the title.
            article = None
        elif line:
            article.append(line)
    if article is not None:
        raise UserError(f"{name} ends inside a <doc>, so it is truncated. Copy it again.")


def _plain(
    name: str, sample: list[str], lines: Iterator[str], reading: Reading
) -> Iterator[RawDocument]:
    filled = [line for line in sample if line]
    if reading.document == "line":
        return (RawDocument("prose", line) for line in lines if line)
    if any(map(_BOOK_START.match, sample)):
        return _book(lines)
    if filled and _WIKITEXT_TITLE.fullmatch(filled[0]):
        return _wikitext(lines)
    if is_hard_wrapped(sample):
        return _gathered("wrapped", lines)

    breaks = sum(len(re.findall(r"[^\W\d]{3}[.!?][\"”’]? +\w|[。！？।؟].{4}", x)) for x in filled)
    is_prose = breaks > 0.3 * len(filled) or sum(map(len, filled)) > 1000 * len(filled)
    kind = "prose" if is_prose else "sentences"
    # Where a blank line follows most lines of prose, it parts paragraphs and not documents.
    paragraphs = is_prose and sum(1 for _ in blocks(sample)) > len(filled) / 2
    if paragraphs or reading.document == "file":
        return _gathered(kind, lines)
    if reading.ends_matter and len(filled) > _MANY_LINES and sum(1 for _ in blocks(sample)) == 1:
        if not is_prose:
            raise UserError(
                f"{name} has short lines and no blank one, so it may be one document or many. If "
                "each line is a text of its own, add --document line or data.document=line. If "
                "they follow each other, give file in place of line."
            )
        _log.warning(
            "%s starts with no blank lines, so that part is read as one document. If each line "
            "is a document, add --document line.",
            name,
        )
    return (raw for block in blocks(lines) for raw in _gathered(kind, block))


def _book(lines: Iterable[str]) -> Iterator[RawDocument]:
    inside = False

    def within(line: str) -> bool:
        nonlocal inside
        result = inside and not _BOOK_END.match(line)
        inside = result or bool(_BOOK_START.match(line))
        return result

    for is_book, group in itertools.groupby(lines, within):
        run = iter(group)
        start = list(itertools.islice(run, _MOST_LICENCE_LINES))
        if is_book or len(start) == _MOST_LICENCE_LINES:  # Other text may be joined to a book.
            yield from _gathered("book" if is_book else "wrapped", itertools.chain(start, run))
        else:
            yield from (
                RawDocument("dropped", "lines of Project Gutenberg's licence") for x in start if x
            )


def _wikitext(lines: Iterable[str]) -> Iterator[RawDocument]:
    titles = 0

    def article(line: str) -> int:
        nonlocal titles
        titles += bool(_WIKITEXT_TITLE.fullmatch(line))
        return titles

    return (r for _, run in itertools.groupby(lines, article) for r in _gathered("wikitext", run))


def is_hard_wrapped(lines: list[str]) -> bool:
    """Wrapped lines stop in the middle of a sentence, all at much the same width."""
    inner = [line for line, following in itertools.pairwise(lines) if line and following]
    if not inner or max(map(len, inner)) > 1000:
        return False
    # East Asian characters are two columns wide.
    widths = sorted(len(x) + (0 if x.isascii() else sum(c > "\u2e80" for c in x)) for x in inner)
    narrow, wide = widths[int(0.3 * len(widths))], widths[int(0.95 * len(widths))]
    unfinished = sum(not SENTENCE_END.search(line[-10:]) for line in inner)
    return 40 <= wide <= 130 and narrow > 0.8 * wide and unfinished > 0.6 * len(inner)


def blocks(lines: Iterable[str]) -> Iterator[Iterator[str]]:
    """The runs of lines between blank ones."""
    return (block for filled, block in itertools.groupby(lines, bool) if filled)


def _bounded_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Stripped lines. An oversize one comes as several, cut after a sentence where it has one."""
    rest = ""
    for piece in pieces:
        line, rest = rest + piece, ""
        if piece[-1] != "\n" and len(line) > _SAMPLE_CHARACTERS:
            cut = line.rfind(". ", -5000) + 1 or line.rfind(" ", -5000) + 1 or len(line)
            line, rest = line[:cut], line[cut:]
        yield line.strip()
    if rest:
        yield rest.strip()


def _bounded(raw: RawDocument) -> Iterable[RawDocument]:
    if len(raw.text) <= MAX_RAW_CHARACTERS:
        return [raw]
    pieces = (match[0] for match in re.finditer(r".{0,250000}\n|.{1,250000}", raw.text))
    return _gathered(raw.kind, _bounded_lines(pieces))


def _gathered(kind: str, lines: Iterable[str]) -> Iterator[RawDocument]:
    some, size = [], 0
    for line in lines:
        some.append(line)
        if (size := size + len(line) + 1) > MAX_RAW_CHARACTERS:
            yield RawDocument(kind, "\n".join(some))
            some, size = [], 0
    if any(some):
        yield RawDocument(kind, "\n".join(some))
