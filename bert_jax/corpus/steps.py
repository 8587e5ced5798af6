"""The steps that each document of a corpus goes through, such as a filter of the user's own."""

import dataclasses
import functools
import hashlib
import runpy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from bert_jax import paths
from bert_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Document:
    """A document of a corpus, once it is cleaned of markup."""

    # Its paragraphs are lines, and may have a blank line between them.
    text: str
    # The other fields of its record in JSON Lines, Parquet or TFDS, such as "url".
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Step:
    """A function from a document to a document or None, in a form that any worker can be sent."""

    name: str
    # Of its file and of the values that it uses. Work that was cached for another is not used.
    digest: str
    pickled: bytes = dataclasses.field(repr=False)


def read_step(spec: str) -> Step:
    """`spec` is FILE.py:FUNCTION."""
    name, _, function_name = spec.rpartition(":")
    if not name or not (file := paths.absolute(name)).exists():
        raise UserError(f"--step is {spec}. Give a file and a function in it, as in steps.py:keep.")
    if not callable(function := runpy.run_path(str(file)).get(function_name)):
        raise UserError(f"{file} has no function {function_name}. Check --step.")
    return step_of(function_name, function, file.read_bytes())


def step_of(name: str, function: Callable[[Document], Document | None], code: bytes = b"") -> Step:
    pickled = cloudpickle.dumps(function)
    return Step(name, hashlib.sha256(code + pickled).hexdigest(), pickled)


def through(steps: Sequence[Step], document: Document) -> tuple[str, str]:
    """The text that is left of a document, and the name of the step that dropped it, if one did."""
    for step in steps:
        result = _function(step.pickled)(document)
        if not isinstance(result, Document | None) or result and not isinstance(result.text, str):
            raise UserError(
                f"The step {step.name} gave {result!r:.60}. It must give a core.Document with a "
                "text, or None to drop the document."
            )
        if result is None or not result.text.strip():
            return "", step.name
        document = result
    return document.text, ""


@functools.cache
def _function(pickled: bytes) -> Callable[[Document], Document | None]:
    return cloudpickle.loads(pickled)
