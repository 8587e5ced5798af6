"""The declaration of a config key: its default, its valid values, its resume rule and its doc."""

import dataclasses
import enum
import math
from collections.abc import Collection
from typing import Any

from bert_jax.errors import UserError


class Resume(enum.Enum):
    """Whether a key may differ from the run that is continued. The values are for the manual."""

    FIXED = "fixed"
    # Only in a new workdir, with `resume_from`.
    BRANCH = "branch"
    # It names files, which may move as long as their contents are the same.
    MOVABLE = "movable"
    FREE = "free"
    # Free, and runs that differ only in such keys have the same results, to rounding.
    INCIDENTAL = "free, no effect"


class Default:
    """Marks a value that nobody chose, so that the setting of a trained run may take its place.

    It equals the plain value, which the user may also give.
    """

    __slots__ = ()


class _Int(Default, int):
    __slots__ = ()


class _Float(Default, float):
    __slots__ = ()


class _Str(Default, str):
    __slots__ = ()


def as_default(value: Any) -> Any:
    kind = {int: _Int, float: _Float, str: _Str}.get(type(value))
    return kind(value) if kind else value


def is_given(value: Any) -> bool:
    return value is not None and not isinstance(value, Default)


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    # A type, such as `int`, means that the key is unset by default.
    default: Any
    doc: str
    resume: Resume = Resume.FIXED
    choices: Collection[str] = ()
    # Inclusive, for a number.
    range: tuple[float, float] = (0, math.inf)
    # In Python it may also be a list or a dict, which a run keeps as JSON text.
    structured: bool = False

    def check(self, value: Any) -> None:
        if isinstance(self.default, str) and not isinstance(value, str | None):
            raise UserError(f"{self.name} is {value!r}. It must be text.")
        if self.choices and value not in self.choices:
            raise UserError(
                f"{self.name} is {value!r}. It must be one of: {', '.join(self.choices)}."
            )
        low, high = self.range
        if isinstance(value, int | float) and not (low <= value <= high and math.isfinite(value)):
            bounds = f"from {low} to {high}" if high < math.inf else "finite, and 0 or more"
            raise UserError(f"{self.name} is {value}. It must be {bounds}.")
