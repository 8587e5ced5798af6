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
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s](?:[^,]*[^,\s])?""")


class Unlabelled(UserError):
    """A file lacks the columns that its reader needs, as one without labels does."""


class Number(str):
    """A cell that the file stores as a number, so that its point is a decimal one."""

    __slots__ = ()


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
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(map(as_text, json.loads(text)))
    except (ValueError, RecursionError):
        inner = text[1:-1]
    if re.fullmatch(r"[\d.\s]*", inner):
        return inner.split()
    try:
        return [ast.literal_eval(x) if x[0] in "'\"" else x for x in _LIST_ITEM.findall(inner)]
    except (SyntaxError, ValueError):
        return None


def unpacked_limit(packed_bytes: int) -> int:
    return min(_MOST_UNPACKED_BYTES, max(_LARGE_BYTES, _MOST_RATIO * packed_bytes))


def check_unpacked(name: object, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"{name} unpacks to more than its limit of {limit / 2**20:,.0f} MiB. A file may unpack "
            f"to 4 GiB, and past 256 MiB to {_MOST_RATIO} times its own size. Split it, or save it "
            "as CSV."
        )
