"""A row of a user's file, and its cells as text, whatever the format."""

import ast
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from bert_jax.errors import UserError

# Each row's line or number, with its cells as the format gives them.
Cells = Iterator[tuple[int, list[Any]]]

_MOST_UNPACKED_BYTES = 2**32
# Real tables shrink by a factor of up to about 30.
_LARGE_BYTES, _MOST_RATIO = 2**28, 100
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_ITEM = re.compile(rf"{_QUOTED}|[^,\s](?:[^,]*[^,\s])?")
# As in np.float64(0.5), np.str_('a'), np.True_ and tensor(1.).
_SCALAR = re.compile(
    rf"({_QUOTED})|\b(?:(?:np|numpy)\.\w+|tensor)\(({_QUOTED}|[^()]*)\)|\bnp\.(True|False)_"
)
_ARRAY = re.compile(r"(?:np\.)?(?:array|tensor)\((\[.*\])(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)


class Unlabelled(UserError):
    """A file lacks the columns that its reader needs, as one without labels does."""


class Number(str):
    """A cell that the file stores as a number, so that its point is a decimal one."""

    __slots__ = ()


class _Uncomputed(str):
    __slots__ = ()


# An empty text, for a workbook's formula that has no saved value.
UNCOMPUTED = _Uncomputed()


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    # The file, or the name of a data set, and the line in it.
    origin: str
    line: int
    fields: list[str]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {self.line}: {problem}")


def as_text(cell: Any) -> str:
    """What a CSV file would hold. A list or an object is given as JSON."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell != cell:  # pandas has NaN for an empty cell.
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=as_text)
    return str(cell)


def as_list(text: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy writes one. None for any other text."""
    text = array[1] if (array := _ARRAY.fullmatch(text)) else text
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(map(as_text, json.loads(text)))
    except (ValueError, RecursionError):
        inner = _SCALAR.sub(lambda found: found[1] or found[2] or found[3] or "", text[1:-1])
    if re.fullmatch(r"([-+]?[\d.]+(e[-+]?\d+)?(\s+|$)|(True|False)(\s+|$))*", inner.strip()):
        return inner.split()
    try:
        return [ast.literal_eval(x) if x[0] in "'\"" else x for x in _LIST_ITEM.findall(inner)]
    except (SyntaxError, ValueError):
        return None


def as_structure(cell: Any) -> Any:
    """The list or the object that a cell spells, as in a CSV file. Any other cell stays as it is.

    Every text in it must be in quotation marks, so `[1] A, B [PDF]` is no list.
    """
    if not (isinstance(cell, str) and re.match(r"""\s*(\[\s*(['"{\]]|np\.)|\{\s*['"])""", cell)):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        text = _SCALAR.sub(lambda found: found[1] or found[2] or found[3] or "", cell.strip())
    # NumPy puts no commas between the items.
    if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)*\]", text):
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    try:
        return ast.literal_eval(re.sub(r"\}\s+\{", "}, {", text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return cell


def unpacked_limit(packed_bytes: int) -> int:
    return min(_MOST_UNPACKED_BYTES, max(_LARGE_BYTES, _MOST_RATIO * packed_bytes))


def check_unpacked(name: object, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"{name} unpacks to more than its limit of {limit / 2**20:,.0f} MiB. A file may unpack "
            f"to 4 GiB, and past 256 MiB to {_MOST_RATIO} times its own size. Split it, or save it "
            "as CSV."
        )
