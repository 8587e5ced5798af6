"""Turns the last field of each row into any number of labels."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.io.labels import SPREADSHEET_ERROR, LabelIds, names_of
from bert_jax.io.numbers import loose_value
from bert_jax.io.rows import Row, as_list, as_structure

# Targets are held as a matrix, of rows by labels.
_MOST_CELLS = 2**31
# Where a column has several, the first parts the labels and the rest may be inside their names.
_SEPARATORS = "\n|;,"
# A tuple or a set of Python's, or an array of PostgreSQL's.
_OTHER_LIST = re.compile(r"""\{(.*)\}|(?:set)?\((['"].*|\d+,[\d, ]*|)\)""", re.DOTALL)
_FLAGS = {"0": False, "0.": False, "0.0": False, "false": False}
_FLAGS |= {"1": True, "1.": True, "1.0": True, "true": True}


def _items(text: str) -> list[str] | None:
    other = _OTHER_LIST.fullmatch(text)
    return as_list(f"[{other[1] or other[2] or ''}]" if other else text)


def _flag_count(rows: Sequence[Row]) -> int:
    """The number of labels, if each row is a list with a 0 or a 1 for each. Otherwise 0."""
    lists = [_items(text) or () for text in {row.fields[-1] for row in rows}]
    are_flags = all(item.lower() in _FLAGS for own in lists for item in own)
    sizes = set(map(len, lists))
    return max(sizes) if are_flags and len(sizes) == 1 and sizes != {1} else 0


def are_lists(rows: Sequence[Row]) -> bool:
    """Classes may be called [spam], or be intervals such as [0, 10] and [10, 20]."""
    texts = {row.fields[-1] for row in rows} - {""}
    lists = [as_list(text) for text in texts]
    if any(isinstance(as_structure(text), list) for text in texts):
        return True
    if None in lists or not any(re.search(r"""^\[\s*['"\d\]]|,""", text) for text in texts):
        return False
    ends = sorted(tuple(map(loose_value, own or ())) for own in lists)
    are_intervals = all(len(own) == 2 and own[0] < own[1] for own in ends)
    return not (are_intervals and all(a[1] <= b[0] for a, b in itertools.pairwise(ends)))


def refuse_joined(rows: Sequence[Row], marks: str = _SEPARATORS + "#") -> None:
    """Refuses labels that look like the others with one of these marks between them."""
    texts = {row.fields[-1] for row in rows}
    split = [(text, mark, _parts(text, mark)) for text in sorted(texts) for mark in marks]
    split = [(text, mark, parts) for text, mark, parts in split if len(parts) > 1]
    # A list shows by a part that also stands alone, or that is first in one and later in another.
    later = {part for _, _, parts in split for part in parts[1:]}
    joined = [each for each in split if each[2][0] in later or not texts.isdisjoint(each[2])]
    # Two numbers with a comma between them are most likely one.
    if joined and not all(math.isfinite(loose_value(text)) for text, _, _ in joined):
        text, mark, _ = joined[0]
        separator = "" if mark in _SEPARATORS else f" and data.separator='{mark}'"
        raise UserError(
            f"{rows[0].origin} has the label {text!r}, which looks like a list of others. If a "
            f"text may have several labels, set data.target=labels{separator}. Otherwise set "
            "data.target=class."
        )


def find_labels(rows: Sequence[Row], separator: str) -> tuple[str, ...]:
    """As `find_classes`, for rows with any number of labels."""
    if count := _flag_count(rows):
        return tuple(map(str, range(count)))
    for row in rows:
        if SPREADSHEET_ERROR.fullmatch(text := row.fields[-1]) or text.lower() in ("nan", "null"):
            raise row.error(f"the labels are missing ({text!r}). For none, leave the cell empty.")
    texts = {row.fields[-1] for row in rows}
    if not separator:
        refuse_joined(rows, "#")  # doccano's, which may also be part of a name.
    used = (mark for mark in _SEPARATORS if any(mark in x and _items(x) is None for x in texts))
    first = separator or next(used, ",")
    names = {name for text in texts for name in _listed(text, first)}
    for name in (name for name in names if re.fullmatch(r"\w+\.\w+\(.*\)|<.* object at .*>", name)):
        raise UserError(f"{rows[0].origin} has the label {name!r:.60}, which is code. Write names.")
    known = LabelIds(dict.fromkeys(_unjoined(names) if not separator else names, 0))
    return names_of(rows, [_split(row.fields[-1], separator or first, known) for row in rows])


def spellings(rows: Sequence[Row], names: Sequence[str], separator: str) -> set[str]:
    """The labels as the rows write them."""
    known = LabelIds(dict.fromkeys(names, 0))
    return {x for text in {row.fields[-1] for row in rows} for x in _split(text, separator, known)}


def label_matrix(rows: Sequence[Row], ids: Mapping[str, int], separator: str) -> np.ndarray:
    """[rows, labels] of bool. An empty field means that the text has no label."""
    known, count = LabelIds(ids), max(ids.values()) + 1
    if len(rows) * count > _MOST_CELLS:
        raise UserError(
            f"{rows[0].origin} has {len(rows):,} rows and {count:,} labels, whose product is over "
            f"the limit of {_MOST_CELLS:,}. Leave out the rarest labels."
        )
    matrix = np.zeros((len(rows), count), bool)
    if (size := _flag_count(rows)) == count:
        order = [ids.get(str(i), i) for i in range(size)]
        matrix[:, order] = [
            [_FLAGS[x.lower()] for x in _items(row.fields[-1]) or ()] for row in rows
        ]
        return matrix
    if size > 2:
        raise rows[0].error(f"has {size} flags, and there are {count} labels.")
    for flags, row in zip(matrix, rows, strict=True):
        flags[[known.of(row, name) for name in _split(row.fields[-1], separator, known)]] = True
    return matrix


def _parts(text: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(separator))))


def _listed(text: str, separator: str) -> list[str]:
    items = _items(text)
    return _parts(text, separator) if items is None else list(filter(None, map(str.strip, items)))


def _unjoined(names: Collection[str]) -> Iterable[str]:
    """Without those that are other names joined, where a file mixes its separators."""
    for name in names:
        splits = (_parts(name, mark) for mark in _SEPARATORS if mark in name)
        if not any(len(parts) > 1 and all(p in names for p in parts) for parts in splits):
            yield name


def _split(text: str, separator: str, known: LabelIds) -> list[str]:
    """By the separators in turn, until the parts are known labels."""
    if _items(text) is not None or separator and separator not in _SEPARATORS:
        return _listed(text, separator or ",")
    parts = [text] if text else []
    for mark in separator + _SEPARATORS:
        parts = [x for part in parts for x in ([part] if part in known else _parts(part, mark))]
    return parts
