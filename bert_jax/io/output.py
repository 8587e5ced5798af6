"""A stream to standard output, or to a file that gets its name only when it is whole."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from bert_jax import paths
from bert_jax.errors import UserError


@contextlib.contextmanager
def opened(name: str | None) -> Iterator[Any]:
    if name:
        file = paths.absolute(name)
        if file.exists():
            raise UserError(f"{file} exists. Name another --output, or delete it.")
        with (
            paths.writing(file),
            paths.replacing(file, f"{file.name}.partial") as partial,
            partial.open("wb") as stream,
        ):
            yield stream
        return
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # Such as `head` has read enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
