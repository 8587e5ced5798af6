"""Turns the last field of each row into a class, or into a set of labels."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.readers.numbers import loose_value
from bert_jax.readers.rows import Row, as_list
from bert_jax.textfiles import read_lines

MAX_CLASSES = 100_000
# Multi-label targets are held as a matrix, of rows by labels.
_MOST_CELLS = 2**31
# Where a column has several, the first parts the labels and the rest may be inside their names.
_SEPARATORS = "\n|;,"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(VALUE|REF|DIV/0|NUM|NULL)!)", re.IGNORECASE)
_MISSING = {"na", "n/a", "n.a", "<na>", "nan", "null", "none", "?", "-", ".", "\\n"}

_log = logging.getLogger(__name__)


def label_key(label: str) -> str:
    """Equal for spellings of one label: "Good", "good" and "good."; "1", "01" and "+1.0"."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    if whole := re.fullmatch(r"(?:\+|([-−]))?0*(\d+)(\.0+|,0{1,2})?", key):
        return "-" * bool(whole[1]) + whole[2]
    return re.sub(r"(?<=\w\w)\.$", "", key)


def read_names(given: str, encoding: str) -> tuple[str, ...]:
    """Those of `data.label_names`: a file with a name on each line, or a list."""
    if not given:
        return ()
    is_file = "," not in given or (len(given) < 255 and paths.absolute(given).exists())
    text = "\n".join(read_lines(paths.absolute(given), encoding)).strip() if is_file else given
    names = [n.strip() for n in as_list(text) or text.split("\n" if is_file else ",")]
    if "" in names or len(set(map(label_key, names))) < len(names):
        raise UserError(f"data.label_names ({given}) has an empty or a repeated name. Correct it.")
    return tuple(names)


def find_classes(rows: Sequence[Row]) -> tuple[str, ...]:
    """The rows' labels, each in its commonest spelling, in a fixed order."""
    return _names(rows, [row.fields[-1:] for row in rows])


def _names(rows: Sequence[Row], sets: Sequence[Sequence[str]]) -> tuple[str, ...]:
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


def check_present(rows: Sequence[Row]) -> None:
    """Among words, NA may well be a label. Among numbers, or true and false, it is a gap."""
    keys = {label: label_key(label) for label in {row.fields[-1] for row in rows}}
    rest = set(keys.values()) - _MISSING - {""}
    rest = {key for key in rest if not _SPREADSHEET_ERROR.fullmatch(key)}
    are_values = len(rest) > 1 and all(
        key in ("true", "false") or math.isfinite(loose_value(key)) for key in rest
    )
    for row in rows:
        label = row.fields[-1]
        if _SPREADSHEET_ERROR.fullmatch(label) or are_values and keys[label] in _MISSING:
            raise row.error(f"the label is missing ({label!r}). Correct or remove the line.")


class _Ids:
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
    known = _Ids(ids)
    return np.array([known.of(row, row.fields[-1]) for row in rows], np.int32)


def are_lists(rows: Sequence[Row]) -> bool:
    """A class may be called [spam], so at least one list must be sure to be a list."""
    texts = {row.fields[-1] for row in rows} - {""}
    return all(as_list(text) is not None for text in texts) and any(
        re.search(r"""^\[\s*['"\d\]]|,""", text) for text in texts
    )


def warn_of_lists(rows: Sequence[Row]) -> None:
    """For a column that is taken to hold one class or one number in each row."""
    texts = {row.fields[-1] for row in rows}
    split = [(text, _parts(text, mark)) for text in sorted(texts) for mark in _SEPARATORS]
    joined = {text: parts for text, parts in split if len(parts) > 1 and set(parts) <= texts}
    if len({parts[-1] for parts in joined.values()}) > 1 + all(x[0].isdigit() for x in joined):
        _log.warning(
            "%s has labels such as %r, which look like lists of the others. If a text may have "
            "several labels, set data.target=labels.",
            rows[0].origin,
            next(iter(joined)),
        )


def find_labels(rows: Sequence[Row], separator: str) -> tuple[str, ...]:
    """As `find_classes`, for rows with any number of labels."""
    texts = {row.fields[-1] for row in rows}
    used = (mark for mark in _SEPARATORS if any(mark in x and as_list(x) is None for x in texts))
    first = separator or next(used, ",")
    names = {name for text in texts for name in _listed(text, first)}
    known = _Ids(dict.fromkeys(_unjoined(names) if not separator else names, 0))
    return _names(rows, [_split(row.fields[-1], separator or first, known) for row in rows])


def label_matrix(rows: Sequence[Row], ids: Mapping[str, int], separator: str) -> np.ndarray:
    """[rows, labels] of bool. An empty field means that the text has no label."""
    known, count = _Ids(ids), max(ids.values()) + 1
    if len(rows) * count > _MOST_CELLS:
        raise UserError(
            f"{rows[0].origin} has {len(rows):,} rows and {count:,} labels, whose product is over "
            f"the limit of {_MOST_CELLS:,}. Leave out the rarest labels."
        )
    matrix = np.zeros((len(rows), count), bool)
    for flags, row in zip(matrix, rows, strict=True):
        flags[[known.of(row, name) for name in _split(row.fields[-1], separator, known)]] = True
    return matrix


def _parts(text: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(separator))))


def _listed(text: str, separator: str) -> list[str]:
    items = as_list(text)
    return _parts(text, separator) if items is None else list(filter(None, map(str.strip, items)))


def _unjoined(names: Collection[str]) -> Iterable[str]:
    """Without those that are other names joined, where a file mixes its separators."""
    for name in names:
        splits = (_parts(name, mark) for mark in _SEPARATORS if mark in name)
        if not any(len(parts) > 1 and all(p in names for p in parts) for parts in splits):
            yield name


def _split(text: str, separator: str, known: _Ids) -> list[str]:
    """By the separators in turn, until the parts are known labels."""
    if as_list(text) is not None or separator and separator not in _SEPARATORS:
        return _listed(text, separator or ",")
    parts = [text] if text else []
    for mark in separator + _SEPARATORS:
        parts = [x for part in parts for x in ([part] if part in known else _parts(part, mark))]
    return parts
