"""Finds the text and label columns of a table that the user brought."""

import logging
from collections.abc import Sequence

from etils import epath

from bert_jax.readers.tables import Row, Table, open_table, plain

_PAIRS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")),
    *(("text", "pair"), ("premise", "hypothesis"), ("question1", "question2")),
    *(
        ("question", "sentence"),
        ("question", "answer"),
        ("query", "passage"),
        ("#1string", "#2string"),
    ),
)
_TEXTS = (
    *("text", "sentence", "review", "comment", "content", "body", "message", "tweet"),
    *("document", "utterance", "question"),
)
_LABELS = (
    *("target", "class", "category", "sentiment", "intent", "topic", "score", "rating"),
    *("stars", "isduplicate", "quality", "y"),
)
_SURE_LABELS = ("label", "labels", "goldlabel")
_INDEXES = ("", "id", "idx", "index", "unnamed:0")

_log = logging.getLogger(__name__)


def read_labelled_table(
    path: epath.Path, text: str, pair: str, label: str | None, usual: Sequence[str] = ()
) -> tuple[list[Row], list[str]]:
    """Rows of one or two texts and a label, and the names of those columns.

    An empty name is looked for, first among the `usual` texts; None means no label. In a file
    without a header, the names are the columns' numbers, from 1.
    """

    def choose(table: Table) -> list[str] | None:
        if usual and not text and table.has(*usual):
            return _columns(table, usual[0], "".join(usual[1:]), label)
        return _columns(table, text, pair, label)

    table = open_table(path, lambda table: not text.isdecimal() and choose(table))
    if columns := choose(table):
        rows = table.read(columns)
        if columns[0].isdecimal() and plain(rows[0].fields[0]) in _TEXTS:
            raise rows[0].error("is a header. Give the columns' names in place of their numbers.")
        others = [name for name in table.names if name not in map(plain, columns)]
        _log.info(
            "%s: reading %s%s.",
            path,
            ", ".join(columns),
            f", and leaving out {others[:9]}" * bool(others),
        )
        return rows, columns
    named = [repr(name) for name in (text, pair, label) if name]
    raise table.lacks(
        f"the columns {', '.join(named)}" if named else "one clear text column and label column",
        "Name the columns with data.text, data.pair and data.label, or without a header give "
        "their numbers, from 1.",
    )


def _columns(table: Table, text: str, pair: str, label: str | None) -> list[str] | None:
    """None unless there is exactly one reading."""
    taken = [plain(name) for name in (text, pair, label) if name]
    if not table.has(*taken):
        return None
    free = [name for name in table.names if name not in (*_INDEXES, *taken)]

    texts = [name for name in (text, pair) if name]
    if not text:
        pairs = [list(both) for both in _PAIRS if set(both) <= set(free) and not pair]
        singles = [[name, *texts] for name in free if name in _TEXTS]
        if len(pairs or singles) > 1:
            return None
        texts = next(iter(pairs or singles), [])
    labels = [label] if label else []
    if label == "":
        labels = [n for n in free if n in _SURE_LABELS] or [n for n in free if n in _LABELS]

    if table.doubtful:  # A label such as "question" in a row of data is no header.
        return [*texts, *labels] if texts and len(labels) == 1 else None
    # Where one side is known and a single column is left, that is the other.
    left = [name for name in free if name not in (*texts, *labels)]
    if len(left) == 1 and labels and not texts:
        texts = [*left, pair] if pair else left
    elif len(left) == 1 and texts and label == "" and not labels:
        labels = left
    return [*texts, *labels] if texts and len(labels) == (label is not None) else None
