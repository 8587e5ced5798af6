"""Turns the last field of each row into a class, or into a set of labels."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.io.numbers import loose_value
from bert_jax.io.rows import Row, as_list
from bert_jax.textfiles import read_lines

MAX_CLASSES = 100_000
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(VALUE|REF|DIV/0|NUM|NULL)!)", re.IGNORECASE)
_MISSING = {"na", "n/a", "n.a", "<na>", "nan", "null", "none", "?", "-", ".", "\\n"}
_SHORT_WORDS = {"yes", "no", "y", "n", "t", "f", "pos", "neg", "neu", "ham", "bad", "low", "ok"}

_log = logging.getLogger(__name__)


def label_key(label: str) -> str:
    """Equal for spellings of one label: "Good", "good" and "good."; "1", "01" and "+1.0"."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    if whole := re.fullmatch(r"(?:\+|([-−]))?0*(\d+)(\.0+|,0{1,2})?", key):
        return f"-{whole[2]}" if whole[1] else whole[2]
    return re.sub(r"(?<=\w\w)\.$", "", key)


def read_names(given: str, encoding: str, key: str = "data.label_names") -> tuple[str, ...]:
    """A file with a name on each line, or a list."""
    if not given:
        return ()
    is_file = "," not in given or (len(given) < 255 and paths.absolute(given).exists())
    text = "\n".join(read_lines(paths.absolute(given), encoding)).strip() if is_file else given
    names = [n.strip() for n in as_list(text) or text.split("\n" if is_file else ",")]
    if "" in names or len(set(names)) < len(names):
        raise UserError(f"{key} ({given}) has an empty or a repeated name. Correct it.")
    return tuple(names)


def find_classes(rows: Sequence[Row]) -> tuple[str, ...]:
    """The rows' labels, each in its commonest spelling, in a fixed order."""
    return names_of(rows, [row.fields[-1:] for row in rows])


def names_of(rows: Sequence[Row], sets: Sequence[Sequence[str]]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for label, _ in collections.Counter(x for own in sets for x in own).most_common():
        spellings.setdefault(label_key(label), label)
    spellings.pop("", None)  # `class_ids` names the row.
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise UserError(
            f"{rows[0].origin} has {len(spellings):,} distinct label(s), and a classifier needs 2 "
            f"to {MAX_CLASSES:,}. Check that data.label names the right column."
        )
    order = sorted(spellings, key=lambda key: key.zfill(20) if key.isdecimal() else key)
    return tuple(spellings[key] for key in order)


def check_spellings(origin: str, labels: Iterable[str]) -> None:
    """Says which spellings count as one label. It refuses those that may well be two."""
    by_key = collections.defaultdict(list)
    for label in sorted(set(labels)):
        by_key[label_key(label)].append(label)
    merged = [spellings for spellings in by_key.values() if len(spellings) > 1]
    for spellings in merged:
        key, written = label_key(spellings[0]), {"".join(x.split()) for x in spellings}
        is_code = key.isdecimal() and any(re.match(r"0\d", x) for x in written)
        is_initials = len(key) <= 3 and key.isalpha() and key not in _SHORT_WORDS
        if len(written) > 1 and (is_code or is_initials):
            raise UserError(
                f"{origin} has the labels {spellings}, which may be one "
                "or two. Spell them alike, or list all labels in data.label_names, with one of "
                "these or both."
            )
    if merged:
        listed = "; ".join(", ".join(map(repr, spellings)) for spellings in merged)
        _log.info(f"{origin}: these are spellings of one label: {listed}")


def check_present(rows: Sequence[Row]) -> None:
    """Among words, NA may well be a label. Among numbers, or true and false, it is a gap."""
    keys = {label: label_key(label) for label in {row.fields[-1] for row in rows}}
    rest = set(keys.values()) - _MISSING - {""}
    rest = {key for key in rest if not SPREADSHEET_ERROR.fullmatch(key)}
    are_values = len(rest) > 1 and all(
        key in ("true", "false") or math.isfinite(loose_value(key)) for key in rest
    )
    for row in rows:
        label = row.fields[-1]
        if SPREADSHEET_ERROR.fullmatch(label) or are_values and keys[label] in _MISSING:
            raise row.error(f"the label is missing ({label!r}). Correct or remove the line.")


class LabelIds:
    """The index of each label, in any of its spellings."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._listed = ", ".join(list(ids)[:20]) + ", ..." * (len(ids) > 20)
        self._known = {label_key(label): i for label, i in ids.items()} | dict(ids)

    def __contains__(self, label: str) -> bool:
        return label in self._known or label_key(label) in self._known

    def of(self, row: Row, label: str) -> int:
        if label not in self:
            problem = f"the label {label!r} is unknown" if label else "the label is empty"
            raise row.error(
                f"{problem}. The labels are: {self._listed}. Correct or remove the line."
            )
        return self._known[label if label in self._known else label_key(label)]


def class_ids(rows: Sequence[Row], ids: Mapping[str, int]) -> np.ndarray:
    """`ids` gives the index of every spelling that is allowed."""
    known = LabelIds(ids)
    return np.array([known.of(row, row.fields[-1]) for row in rows], np.int32)
