"""Finds the text and label columns of a table that the user brought."""

import dataclasses
import functools
import json
import logging
import re
from collections.abc import Sequence

from bert_jax.errors import UserError
from bert_jax.io.numbers import loose_value
from bert_jax.io.rows import Row, Unlabelled, as_structure, as_text
from bert_jax.io.tables import File, Table, open_table, plain

PAIRS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")),
    *(("text", "pair"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("question", "answer"), ("query", "passage")),
    ("#1string", "#2string"),
)
TEXTS = (
    *("text", "sentence", "review", "comment", "content", "body", "message", "tweet"),
    *("document", "utterance", "question"),
)
_LABELS = (
    *("target", "class", "category", "sentiment", "intent", "topic", "score", "rating"),
    *("stars", "isduplicate", "quality", "y"),
)
_SURE_LABELS = ("label", "labels", "goldlabel")
# What Label Studio adds to an export.
_OF_TOOLS = ("annotator", "annotationid", "createdat", "updatedat", "leadtime")
_INDEXES = ("", "id", "idx", "index", "unnamed:0", *_OF_TOOLS)
_ID = re.compile(
    r"(^|[\W_]|doc|query|^[pq])(ids?|idx|index|no|nr|key)\d*$|(?-i:[a-z]I[dD])$|^unnamed", re.I
)
_FLAGS = dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), 1) | dict.fromkeys(
    ("false", "no", "n", ""), 0
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Columns:
    # One text, or a pair.
    texts: tuple[str, ...] = ()
    # One column, or a 0/1 column for each label.
    labels: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class ColumnSpec:
    """An empty name is looked for. In a file without a header, names are numbers from 1."""

    text: str = ""
    pair: str = ""
    # None means no label. Commas part the names of several 0/1 columns.
    label: str | None = ""
    # Those of training, which are looked for first.
    usual: Columns = Columns()
    # Whether a text may have any number of labels.
    several: bool = False
    # Whether a column of any name holds the label, if there is no other.
    guess: bool = True


def is_id(name: str) -> bool:
    """Whether a column's name says that it tells rows apart, as `doc_id` and `docno` do."""
    return bool(_ID.search(name.strip()))


def find_columns(file: File, wanted: ColumnSpec) -> tuple[Table, Columns]:
    table = open_table(file, lambda t: not wanted.text.isdecimal() and _columns(t, wanted))
    if columns := _columns(table, wanted):
        return table, columns
    named = [repr(name) for name in (wanted.text, wanted.pair, wanted.label) if name]
    clear, options = "one clear text column", "data.text and data.pair (or --text and --pair)"
    if wanted.label is not None:
        clear, options = f"{clear} and label column", "data.text, data.pair and data.label"
    flags = " For a 0/1 column for each label, set data.target=labels." * (wanted.label == "")
    raise table.lacks(
        f"the columns {', '.join(named)}" if named else clear,
        f"Name the columns with {options}, or without a header give their numbers, from 1.{flags}",
    )


def read_labelled_table(file: File, wanted: ColumnSpec) -> tuple[list[Row], Columns, Table]:
    """Rows of one or two texts and a label. Several 0/1 columns give a JSON list of their names."""
    table, columns = find_columns(file, wanted)
    table = table.annotated() if columns.labels else table
    rows = table.read([*columns.texts, *columns.labels], loose=columns.labels)
    for row in rows if len(columns.labels) == 1 else ():
        row.fields[-1] = _without_object(row)
    if columns.texts[0].isdecimal() and plain(rows[0].fields[0]) in TEXTS:
        raise rows[0].error("is a header. Give the columns' names in place of their numbers.")
    if len(columns.labels) > 1:
        is_sure = bool(wanted.label) or columns.labels == wanted.usual.labels
        columns = _join_flags(rows, columns, is_sure)
    read = (*columns.texts, *columns.labels)
    others = list(map(plain, table.others(read)))
    left_out = f", and leaving out {others[:9]}" if others else ""
    _log.info("%s: reading %s%s.", file, ", ".join(read), left_out)
    return rows, columns, table


def _without_object(row: Row) -> str:
    """Label Studio wraps several labels in an object, and a rating too. No other is a label."""
    if not row.fields[-1].startswith(("{", "[{")):
        return row.fields[-1]
    match as_structure(row.fields[-1]):
        case {"choices": list(labels), **rest} if not rest:
            return as_text(labels)
        case [{"rating": rating, **rest}] if not rest:
            return as_text(rating)
        case dict() | [dict(), *_]:
            raise row.error(
                f"the label is {row.fields[-1]!r:.80}, which is no name, number or list of names. "
                "Set data.label to another column, or for spans use the ner config."
            )
    return row.fields[-1]


@functools.lru_cache(maxsize=64)
def _flag(text: str) -> float:
    return _FLAGS.get(text.lower(), loose_value(text))


def _join_flags(rows: Sequence[Row], columns: Columns, is_sure: bool) -> Columns:
    """Unless they were named, columns that are mostly something else hold no labels."""
    first, origin, flags = len(columns.texts), rows[0].origin, {}
    unclear: dict[str, list[str]] = {}
    for i, name in enumerate(columns.texts):
        if all(_flag(row.fields[i]) in (0, 1) for row in rows):
            raise UserError(f"{origin}: {name} holds 0 and 1, and no text. Set data.text.")
    for i, name in enumerate(columns.labels, first):
        odd = [row for row in rows if _flag(row.fields[i]) not in (0, 1)]
        values = {row.fields[i] for row in rows}
        if is_sure or len(odd) < sum(bool(row.fields[i]) for row in rows) / 2:
            for row in odd[:1]:
                raise row.error(f"{name} is {row.fields[i]!r}, not 0 or 1. Correct the line.")
            flags[name] = i
        elif len(values) == 2:
            unclear[name] = sorted(values)
    named = [x for x in columns.labels if plain(x) in (*_LABELS, "tags") and x not in flags]
    if len(flags) < 2 and len(named) == 1:
        for row in rows:
            row.fields[first:] = [row.fields[first + columns.labels.index(named[0])]]
        return Columns(columns.texts, (named[0],))
    if len(flags) < 2 or named:
        raise Unlabelled(
            f"{origin} has no one clear place for the labels, among {list(columns.labels[:20])}. "
            "Set data.label to their column, or to their 0/1 columns with commas between them."
        )
    for name, both in unclear.items():
        raise UserError(
            f"{origin}: {name} holds only {both}, so it may be a label. Write it with 0 and 1, or "
            "name the labels' columns in data.label, with commas between them."
        )
    for row in rows:
        chosen = [name for name, i in flags.items() if _flag(row.fields[i])]
        row.fields[first:] = [json.dumps(chosen, ensure_ascii=False)]
    return Columns(columns.texts, tuple(flags))


def _columns(table: Table, wanted: ColumnSpec) -> Columns | None:
    """None unless there is exactly one reading."""
    usual, label = wanted.usual, wanted.label
    if usual.texts and usual.texts[0].isdecimal() and table.has_header and not wanted.text:
        usual = Columns()
    texts = [name for name in (wanted.text, wanted.pair) if name]
    if usual.texts and not wanted.text and table.has(*usual.texts):
        texts = [usual.texts[0], *(texts or usual.texts[1:])]
    elif wanted.text and not wanted.pair and table.has(*usual.texts[1:]):
        texts += usual.texts[1:]
    has_text = len(texts) > bool(wanted.pair)
    labels = [label] if label and table.has(label) else label.split(",") if label else []
    labels = [name.strip() for name in labels]
    if label == "" and table.has(*usual.labels):
        labels = list(usual.labels)
    if not table.has(*texts, *labels):
        return None
    taken = {*_INDEXES, *map(plain, texts + labels)}
    free = [name for name in dict.fromkeys(table.names) if name not in taken]

    if not has_text:
        pairs = [list(both) for both in PAIRS if set(both) <= set(free) and not wanted.pair]
        singles = [[name, *texts] for name in free if name in TEXTS]
        if len(pairs or singles) > 1:
            return None
        texts = next(iter(pairs or singles), [])
    if label == "" and not labels:
        sure = [name for name in free if name in _SURE_LABELS]
        others = [name for name in free if name not in texts]
        if wanted.several and texts and not sure and len(others) > 1 and not table.doubtful:
            labels = [table.header[table.index(name)].strip() for name in others]
            return Columns(tuple(texts), tuple(labels))
        if len(labels := sure or [name for name in free if name in _LABELS]) > 1:
            return None

    # A label such as "question" in a row of data is no header.
    if table.doubtful and not (texts and labels or wanted.text and len(table.names) == 1):
        return None
    # Where one side is known and a single column is left, that is the other.
    left = [name for name in free if name not in (*texts, *labels)]
    if len(left) == 1 and labels and not texts:
        texts = [*left, wanted.pair] if wanted.pair else left
    elif len(left) == 1 and texts and label == "" and not labels and wanted.guess:
        labels = left
    return Columns(tuple(texts), tuple(labels)) if texts and (labels or label is None) else None
