"""The keys that `sweep --grid` varies, and a folder's name for each combination of their values."""

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

from bert_jax.errors import UserError

# The values of each key, as a flag would give them.
Axes = Mapping[str, Sequence[str]]

_MOST_POINTS = 10_000
_LONGEST_VALUE = 40


def parse(texts: Sequence[str]) -> dict[str, list[str]]:
    """Each is KEY=VALUE,VALUE. A value that has commas itself is in brackets."""
    axes: dict[str, list[str]] = {}
    for text in texts:
        key, has_values, listed = text.partition("=")
        key = key.removeprefix("config.")
        if not (key and has_values):
            raise UserError(f"--grid is {text!r}. Give KEY=VALUE,VALUE, as in model.width=64,128.")
        if key in axes:
            raise UserError(f"--grid has {key} twice. List all of its values in one.")
        if key in ("task", "name", "mode"):
            raise UserError(f"--grid cannot vary {key}. List configs in --tasks.")
        values = (value.strip() for value in re.split(r",(?![^(]*\))", listed))
        axes[key] = [re.sub(r"^\((.*)\)$", r"\1", value) for value in values]
    return axes


def points(axes: Axes) -> Iterator[dict[str, str]]:
    """A value for each key, in every combination."""
    combinations = list(itertools.islice(itertools.product(*axes.values()), _MOST_POINTS + 1))
    if len(combinations) > _MOST_POINTS:
        raise UserError(f"--grid has over {_MOST_POINTS:,} combinations. Give fewer values.")
    return (dict(zip(axes, values, strict=True)) for values in combinations)


def name_part(key: str, value: object) -> str:
    """Of the value as the config has it, so that 1e-2 and 0.01 are one trial."""
    text = "-".join(map(str, value)) if isinstance(value, list) else str(value)
    safe = re.sub(r"[^\w.+-]", "-", text.rstrip("/").rpartition("/")[2])[:_LONGEST_VALUE]
    if safe != text:  # Two paths may end alike.
        safe += f"-{zlib.crc32(text.encode()):08x}"
    return f"{key.rpartition('.')[2]}={safe}"
