"""The declaration of a config key: its default, its valid values, its resume rule and its doc."""

import dataclasses
import enum
import json
import math
import numbers
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from bert_jax.errors import UserError

# What messages call a value of each type.
KINDS = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "numbers with commas between them",
}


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


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    # What it is when it is unset and no rule chooses it. A type, such as `int`, means no value.
    default: Any
    doc: str
    resume: Resume = Resume.FIXED
    choices: Collection[str] = ()
    # Inclusive, for a number.
    range: tuple[float, float] = (0, math.inf)
    # In Python it may also be a list or a dict, which a run keeps as JSON text.
    structured: bool = False
    # What runs did before it existed, where that is not its default. Stored runs go on with that.
    before: Any = None

    @property
    def kind(self) -> type:
        return self.default if isinstance(self.default, type) else type(self.default)

    @property
    def fallback(self) -> Any:
        return None if isinstance(self.default, type) else self.default

    def checked(self, value: Any) -> Any:
        """The value in the key's own type."""
        value = self._converted(value)
        if self.choices and value not in self.choices:
            raise UserError(
                f"{self.name} is {value!r}. It must be one of: {', '.join(self.choices)}."
            )
        low, high = self.range
        if self.kind in (int, float) and not (low <= value <= high and math.isfinite(value)):
            bounds = (
                f"from {low} to {high}"
                if high < math.inf
                else "finite"
                if low
                else "finite, and 0 or more"
            )
            raise UserError(f"{self.name} is {value}. It must be {bounds}.")
        return value

    def _converted(self, value: Any) -> Any:
        if self.structured and not isinstance(value, str):
            plain = value.to_dict() if isinstance(value, ConfigDict) else value
            return json.dumps(plain, default=lambda array: array.tolist())
        if self.kind is tuple:
            if isinstance(value, tuple | list) and all(map(_is_number, value)):
                return tuple(value)
        elif self.kind in (int, float):
            if _is_number(value) and (self.kind is float or value % 1 == 0):
                return self.kind(value)
        elif isinstance(value, self.kind):
            return value
        raise UserError(f"{self.name} is {value!r}. It must be {KINDS[self.kind]}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
