"""Turns the last field of each row into a class or a number."""

import collections
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.readers.tables import Row

MAX_CLASSES = 100_000
_MOST_WHOLE_NUMBER_CLASSES = 20
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def label_key(label: str) -> str:
    """Equal for spellings of one label: "Good", "good" and "good."; "1" and "1.0"."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    return re.sub(r"^(-?\d+)[.,]0$|(?<=\w\w)\.$", r"\1", key)


def find_classes(rows: Sequence[Row]) -> tuple[str, ...]:
    """The rows' labels, each in its commonest spelling, in a fixed order."""
    spellings: dict[str, str] = {}
    for label, _ in collections.Counter(row.fields[-1] for row in rows).most_common():
        spellings.setdefault(label_key(label), label)
    spellings.pop("", None)  # `class_ids` names the row.
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise UserError(
            f"{rows[0].origin} has {len(spellings):,} distinct label(s), and a classifier needs 2 "
            f"to {MAX_CLASSES:,}. Check that data.label names the right column."
        )
    order = sorted(spellings, key=lambda key: key.zfill(20) if key.isdecimal() else key)
    return tuple(spellings[key] for key in order)


def class_ids(rows: Sequence[Row], ids: Mapping[str, int]) -> np.ndarray:
    """`ids` gives the index of every spelling that is allowed."""
    known = {label_key(label): i for label, i in ids.items()}
    found = np.empty(len(rows), np.int32)
    for i, row in enumerate(rows):
        if (key := label_key(row.fields[-1])) not in known:
            listed = ", ".join(list(ids)[:20]) + ", ..." * (len(ids) > 20)
            problem = f"the label {row.fields[-1]!r} is unknown" if key else "the label is empty"
            raise row.error(f"{problem}. The labels are: {listed}. Correct or remove the line.")
        found[i] = known[key]
    return found


def looks_numeric(rows: Sequence[Row]) -> bool:
    """Whether the labels measure something. A few whole numbers are classes."""
    values = [v for row in rows if math.isfinite(v := _number(row.fields[-1]))]
    distinct = set(values)
    if len(values) <= len(rows) / 2:
        return False
    if not all(value.is_integer() for value in distinct):
        return True
    if len(distinct) <= _MOST_WHOLE_NUMBER_CLASSES:
        return False
    if min(distinct) in (0, 1) and len(distinct) > 0.9 * max(distinct):
        raise UserError(
            f"{rows[0].origin} has whole numbers up to {max(distinct):.0f} as labels, which may be "
            "classes or measures. Set data.target to class or number."
        )
    return True


def numbers(rows: Sequence[Row]) -> np.ndarray:
    """Reads a decimal comma too, where the file shows that it does not mark thousands."""
    commas = [row for row in rows if "," in row.fields[-1]]
    if commas and (
        all(_THOUSANDS.fullmatch(row.fields[-1]) for row in commas)
        or any("." in row.fields[-1] for row in rows)
    ):
        raise commas[0].error(
            f"the comma in {commas[0].fields[-1]!r} may mark decimals or thousands. Write numbers "
            "with a decimal point and no separators."
        )
    values = np.array([_number(row.fields[-1]) for row in rows])
    for i in np.flatnonzero(~(np.abs(values) < 1e30))[:1]:
        raise rows[i].error(f"{rows[i].fields[-1]!r} is not a number. Correct or remove the line.")
    return values


def _number(text: str) -> float:
    try:
        return float(unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan
