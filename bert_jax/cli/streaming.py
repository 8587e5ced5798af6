"""What `predict` and `embed` share: lines in, JSON Lines out, a portion at a time."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bert_jax import paths, textfiles
from bert_jax.errors import UserError
from bert_jax.runtime import process

_PORTION_LINES, _PORTION_CHARACTERS = 1024, 2**18
_FIELDS = (("text", "pair"), ("question", "context"), ("sentence1", "sentence2"), ("text",))

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    # One text or two. None in an empty line.
    texts: tuple[str, ...]
    # A JSON line's own.
    id: Any = None


# From an engine and lines that are not empty, to the fields of each one's output.
Compute = Callable[[Any, Sequence[Line]], Sequence[dict[str, Any]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a workdir, a folder or a Hub id")
    add("input", metavar="INPUT", help="a text, or A ||| B, or a JSON object on each line; or -")
    add("--output", metavar="FILE", help="default: standard output")
    add("--max-length", type=int, help="tokens to read; default: as in the model's training")


def stream(args: argparse.Namespace, compute: Compute, lines_at_once: int = _PORTION_LINES) -> None:
    """Writes one line for each that it reads."""
    lines = _read(args.input)
    first = list(itertools.islice(lines, 1))  # A missing file should not wait for the model.
    from bert_jax.inference.engine import Engine, Truncated
    from bert_jax.storage.lookup import open_source

    with (
        _output(args.output) as write,
        warnings.catch_warnings(action="ignore", category=Truncated),
    ):
        process.tune()
        engine = Engine(open_source(args.source))
        for portion in _portions(itertools.chain(first, lines), lines_at_once):
            results = iter(compute(engine, [line for line in portion if line.texts]))
            for line in portion:
                own = {"line": line.number} | ({} if line.id is None else {"id": line.id})
                own |= next(results) if line.texts else {"empty": True}
                write(json.dumps(own, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    if engine.truncated:
        _log.warning(
            "%d text(s) were longer than the model reads, and were truncated.", engine.truncated
        )


def _read(name: str) -> Iterator[Line]:
    if textfiles.is_named_as_table(name):
        raise UserError(
            f"{name} is a table. Give a text on each line, or for a table run main with "
            "--config=classify --config.mode=predict --config.data.test=FILE."
        )
    if name == "-":
        pieces = textfiles.read_pieces(name, textfiles.decompressed(sys.stdin.buffer))
        lines = textfiles.whole_lines(name, pieces)
    else:
        lines = textfiles.read_lines(paths.absolute(name))
    first = list(itertools.islice(lines, 10))
    is_json = textfiles.is_json_lines(name, first)
    for number, line in enumerate(itertools.chain(first, lines), 1):
        if not line.strip():
            yield Line(number, ())
        elif is_json:
            yield _from_json(name, number, line)
        else:
            yield Line(number, tuple(line.split(" ||| ", 1)))


def _from_json(name: str, number: int, line: str) -> Line:
    try:
        record = {key.lower(): value for key, value in json.loads(line).items()}
        texts = next(tuple(record[f] for f in fs) for fs in _FIELDS if all(f in record for f in fs))
    except (ValueError, AttributeError, StopIteration, RecursionError):
        texts = ()
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError(
            f'{name}, line {number}: is not a JSON object with the strings "text", or "text" and '
            '"pair", or "question" and "context". Correct it.'
        )
    return Line(number, texts, record.get("id"))


def _portions(lines: Iterator[Line], most: int) -> Iterator[list[Line]]:
    portion, size = [], 0
    for line in lines:
        portion.append(line)
        if (size := size + sum(map(len, line.texts))) > _PORTION_CHARACTERS or len(portion) == most:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


@contextlib.contextmanager
def _output(name: str | None) -> Iterator[Callable[[bytes], Any]]:
    """A file gets its name only when it is whole."""
    if name:
        file = paths.absolute(name)
        if file.exists():
            raise UserError(f"{file} exists. Name another --output, or delete it.")
        partial = file.parent / f"{file.name}.partial"
        with paths.writing(file), partial.open("wb") as stream:
            yield stream.write
        partial.replace(file)
        return
    try:
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # Such as `head` has read enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
