"""Reads entities as character spans, as Prodigy, doccano and Label Studio export them."""

import dataclasses
import json
import logging
from typing import Any, NamedTuple

from bert_jax.io.datasets import offsets
from bert_jax.io.rows import Row, as_structure, as_text
from bert_jax.io.tables import Table

# Its type, its first character, and the character after its last.
Span = tuple[str, int, int]

TEXT_COLUMNS = ("text", "data", "document", "sentence", "content")
SPAN_COLUMNS = ("spans", "entities", "label", "labels", "annotations", "ner")
_FORMS = '{"start": 0, "end": 3, "label": "PER"} or [0, 3, "PER"]'

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Annotated:
    # Its one field is the text, exactly as it was.
    row: Row
    spans: tuple[Span, ...]


class _Written(NamedTuple):
    """A span as the file has it."""

    label: str
    start: int
    end: int
    quoted: Any
    item: Any


def read_spans(table: Table, text: str, spans: str | None) -> list[Annotated]:
    """`text` and `spans` name columns. A text that its annotator did not accept is left out."""
    table = table.annotated() if spans else table
    has_answer = bool(spans) and table.has("answer", "inputhash")
    columns = [text, *([spans] if spans else []), *["answer"] * has_answer]
    written, unaccepted = [], 0
    for row, cells in table.cells(columns):
        if has_answer and cells[2] in ("reject", "ignore"):
            unaccepted += 1
            continue
        if isinstance(cells[0], list | dict) or not (content := as_text(cells[0])).strip():
            raise row.error(f"has no text in {text}. Correct or remove the line.")
        row.fields.append(content)
        items = [x for item in _items(row, cells[1]) for x in _by_label(item)] if spans else []
        written.append((row, [_parsed(row, item) for item in items]))
    if unaccepted:
        about = "%s: %d text(s) have the answer reject or ignore, and are left out."
        _log.warning(about, table.path, unaccepted)
    if table.has("relations"):
        _log.info("%s: reading the entities, and leaving out their relations.", table.path)
    counting = offsets.counting_of(
        (row.fields[0], x.start, x.end) for row, own in written for x in own if x.quoted is None
    )
    if counting != offsets.PLAIN:
        _log.info("%s: reading offsets that count %s, as its words show.", table.path, counting)
    found = []
    for row, own in written:
        placed = {_placed(row, span, counting) for span in own}
        found.append(Annotated(row, tuple(sorted(placed, key=lambda span: (span[1:], span)))))
    return found


def _items(row: Row, cell: Any) -> list[Any]:
    try:
        items = json.loads(cell or "[]") if isinstance(cell, str) else cell or []
    except (ValueError, RecursionError):
        items = as_structure(cell)
    if not isinstance(items, list):
        raise row.error(f"{cell!r:.80} is no list of spans. Write each as {_FORMS}.")
    return items


def _by_label(item: Any) -> list[Any]:
    """A span of Label Studio has a list of labels."""
    if isinstance(item, dict) and isinstance(labels := item.get("labels"), list) and labels:
        return [item | {"label": label} for label in labels]
    return [item]


def _parsed(row: Row, item: Any) -> _Written:
    quoted = None
    try:
        if isinstance(item, dict):
            edges = [item.get(key, item.get(f"{key}_offset")) for key in ("start", "end")]
            label, quoted = item.get("label", item.get("type")), item.get("text")
        else:
            *edges, label = item
        # pandas writes 3.0, and some tools write "3".
        start, end = (int(as_text(edge).removesuffix(".0")) for edge in edges)
    except (ValueError, TypeError):
        label = None
    if not (isinstance(label, str | int) and str(label).strip()):
        raise row.error(f"{item!r:.80} is no span. Write it as {_FORMS}.")
    return _Written(str(label).strip(), start, end, quoted, item)


def _placed(row: Row, span: _Written, counting: str) -> Span:
    """A span that quotes its text shows by itself how it was counted."""
    text, (label, start, end, quoted, item) = row.fields[0], span
    if quoted is None:
        start, end = offsets.in_characters(text, start, end, counting)
    else:
        ways = [offsets.in_characters(text, start, end, each) for each in offsets.COUNTINGS]
        start, end = next(((a, b) for a, b in ways if _is_quoted(text[a:b], quoted)), ways[0])
    covered = text[start:end]
    is_as_quoted = quoted is None or _is_quoted(covered, quoted)
    if not (0 <= start < end <= len(text) and covered.strip() and is_as_quoted):
        raise row.error(
            f"the span {item!r:.100} covers {covered!r:.50} of a text of {len(text)} characters. "
            "Count Unicode characters from 0, with the end after the last one."
        )
    start += len(covered) - len(covered.lstrip())  # A selection often takes in a space.
    return label, start, start + len(covered.strip())


def _is_quoted(covered: str, quoted: Any) -> bool:
    """Label Studio quotes a span without the spaces at its ends, and spells out a line end."""
    return as_text(quoted).strip() in (covered.strip(), covered.strip().replace("\n", "\\n"))
