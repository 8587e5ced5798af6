"""Reads questions with four choices: SWAG's CSV, and tables or JSON Lines of that kind."""

from bert_jax.io.labels import class_ids
from bert_jax.io.rows import Row, as_list
from bert_jax.io.tables import File, Table, open_table

CHOICES = 4
LABELS = {name: i for names in ("0123", "ABCD") for i, name in enumerate(names)}

_STARTS = (
    *(("sent1", "sent2"), ("context", "question"), ("passage", "question")),
    *(("startphrase",), ("prompt",), ("question",), ("context",)),
)
_STEMS = ("ending", "endings", "choice", "choices", "option", "options", "")


def read_choices(file: File, labelled: bool) -> list[Row]:
    """Rows of a first sentence, four second sentences and, if `labelled`, the right one."""
    table = open_table(file, lambda table: _columns(table, labelled))
    if columns := _columns(table, labelled):
        rows = table.read(columns, loose=[name for name in columns if name in _STEMS])
        if listed := [i for i, name in enumerate(columns) if name in _STEMS]:
            for row in rows:
                if len(endings := as_list(row.fields[listed[0]]) or ()) != CHOICES:
                    raise row.error(f"has {len(endings)} choices. Give each line {CHOICES}.")
                row.fields[listed[0] : listed[0] + 1] = map(str.strip, endings)
    elif table.has("6") and not table.has("8") and table.first_line.strip()[-1] in "0123":
        # No header, as in CODAH: perhaps a category, then the start, the endings and the label.
        rows = table.read(table.names[-6:])
        class_ids(rows, LABELS)
        rows = [Row(row.origin, row.line, row.fields[: 1 + CHOICES + labelled]) for row in rows]
    else:
        raise table.lacks(
            f"startphrase (or sent1 and sent2), ending0 to ending3{' and label' * labelled}",
            "Give those columns, or without a header the start, four endings and the label.",
        )
    for row in rows:
        # SWAG's sent2, or a question on a passage, begins each of the second sentences.
        lead = row.fields.pop(1) if len(row.fields) > 1 + CHOICES + labelled else ""
        if not all(row.fields[: 1 + CHOICES]):
            raise row.error("the start or an ending is empty. Correct or remove the line.")
        for i in range(1, 1 + CHOICES):
            row.fields[i] = f"{lead} {row.fields[i]}".strip()
    return rows


def _columns(table: Table, labelled: bool) -> list[str]:
    start = next((names for names in _STARTS if table.has(*names)), ())
    series = ([stem + mark for mark in marks] for stem in _STEMS for marks in ("01234", "abcde"))
    endings = next((s[:-1] for s in series if table.has(*s[:-1]) and not table.has(s[-1])), [])
    endings = endings or [stem for stem in _STEMS if stem and table.has(stem)][:1]
    label = [name for name in ("label", "answer") if table.has(name)][:labelled]
    return [*start, *endings, *label] if start and endings and len(label) == labelled else []
