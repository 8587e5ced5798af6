"""Finds the text and label columns of a table that the user brought."""

from etils import epath

from bert_jax.readers.tables import Row, Table, open_table, plain

_PAIRS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")),
    *(("text", "pair"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("query", "passage"), ("#1string", "#2string")),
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


def read_labelled_table(path: epath.Path, text: str, pair: str, label: str | None) -> list[Row]:
    """Rows of one or two texts and a label. An empty name is looked for; None means no label.

    In a file without a header, the names are the columns' numbers, from 1.
    """
    numbered = text.isdecimal()
    table = open_table(path, lambda table: not numbered and _columns(table, text, pair, label))
    if columns := _columns(table, text, pair, label):
        return table.read(columns)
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

    # Where one side is known and a single column is left, that is the other.
    left = [name for name in free if name not in (*texts, *labels)]
    if len(left) == 1 and labels and not texts:
        texts = [*left, pair] if pair else left
    elif len(left) == 1 and texts and label == "" and not labels:
        labels = left
    return [*texts, *labels] if texts and len(labels) == (label is not None) else None
