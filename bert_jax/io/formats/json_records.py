"""The objects of a JSON Lines file, of a JSON array, or of indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from bert_jax.io.rows import Row
from bert_jax.textfiles import read_lines

_MOST_CHARACTERS = 2**31
_BETWEEN = re.compile(r"[\s\ufeff]*")
_BETWEEN_IN_ARRAY = re.compile(r"[\s,\[\]]*")


def is_json(start: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"([^"\\]|\\.)*"\s*:', start))


def read_records(path: epath.Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line. JSON Lines are streamed, and the other layouts are read whole."""
    lines = read_lines(path, encoding, _MOST_CHARACTERS)
    is_first = True
    for number, line in enumerate(lines, 1):
        start = line.strip().lstrip("\ufeff")
        if is_first and start and not (start.startswith("{") and start.endswith("}")):
            line = "\n".join([line, *lines])
        yield from objects(path, line, number)
        is_first = is_first and not start


def objects(path: object, text: str, number: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those in a text that starts at this line of a file, each with its line."""
    text = text.strip().lstrip("\ufeff")  # Joined files have a mark at each seam.
    between = _BETWEEN_IN_ARRAY if re.match(r"\[\s*\{", text) else _BETWEEN
    decode, start, end = json.JSONDecoder().raw_decode, 0, 0
    while (following := between.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, start = number + text.count("\n", start, following), following
        try:
            record, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            record, number = None, number + text.count("\n", start, getattr(error, "pos", start))
        if not isinstance(record, dict):
            row = Row(str(path), number, [])
            raise row.error("is not a JSON object. Write one object on each line.")
        yield number, record
    if between is _BETWEEN_IN_ARRAY and not text.rstrip().endswith("]"):
        raise Row(str(path), number, []).error("the array does not end. Copy the file again.")
