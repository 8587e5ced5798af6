"""Reads premises and hypotheses: MNLI's and XNLI's own files, and XTREME's bare columns."""

import collections
import re

from bert_jax.io.rows import Row
from bert_jax.io.tables import File, Table, open_table

CLASSES = {"entailment": 0, "neutral": 1, "contradiction": 2}

_HEADERS = (("sentence1", "sentence2", "gold_label"), ("premise", "hypothesis", "label"))


def language_of(file: File) -> str:
    """From a name such as dev-de.tsv or xquad.de.json. Empty if it has none."""
    found = re.search(r"(?:^|[-_.])([a-z]{2})\.", file.path.name.lower())
    return found[1] if found else ""


def read_nli(file: File) -> dict[str, list[Row]]:
    """Rows of premise, hypothesis and label, by the language in their column or the file's name."""

    def header(table: Table) -> tuple[str, ...]:
        return next((columns for columns in _HEADERS if table.has(*columns)), ())

    table = open_table(file, header)
    if not (columns := header(table)) and not (table.has("3") and not table.has("4")):
        wanted = " or ".join(", ".join(columns) for columns in _HEADERS)
        raise table.lacks(wanted, "Without a header, it needs just those three columns.")
    if not table.has("language"):
        return {language_of(file): table.read(columns or ("1", "2", "3"))}
    found = collections.defaultdict(list)
    for row in table.read((*columns, "language")):
        if not re.fullmatch(r"[a-z][a-z_-]*", language := row.fields.pop().lower()):
            raise row.error(f"the language is {language!r}. Give a code such as de.")
        found[language].append(row)
    return found
