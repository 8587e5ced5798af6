"""The steps that each document of a corpus goes through, such as a filter of the user's own."""

import collections
import dataclasses
import functools
import hashlib
import runpy
from collections.abc import Callable, Sequence

import cloudpickle

from bert_jax import paths
from bert_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Document:
    """A document of a corpus, once it is cleaned of markup and split into sentences."""

    sentences: list[str]

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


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
    pickled = cloudpickle.dumps(function)
    return Step(function_name, hashlib.sha256(file.read_bytes() + pickled).hexdigest(), pickled)


def through(
    steps: Sequence[Step], sentences: list[str], counts: collections.Counter[str]
) -> list[str]:
    """The sentences that are left of a document. `counts` is told which step dropped it."""
    document = Document(sentences)
    for step in steps if sentences else ():
        result = _function(step.pickled)(document)
        if not isinstance(result, Document | None) or result and isinstance(result.sentences, str):
            raise UserError(
                f"The step {step.name} gave {result!r:.60}. It must give a core.Document with a "
                "list of sentences, or None to drop the document."
            )
        if result is None or not result.sentences:
            counts[f"dropped: documents, by {step.name}"] += 1
            return []
        document = result
    return list(document.sentences)


@functools.cache
def _function(pickled: bytes) -> Callable[[Document], Document | None]:
    return cloudpickle.loads(pickled)
