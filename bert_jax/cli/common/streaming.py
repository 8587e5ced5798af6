"""What `predict` and `embed` share: lines in, JSON Lines out, a portion at a time."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from bert_jax import paths, textfiles
from bert_jax.errors import UserError
from bert_jax.io import output
from bert_jax.io.columns import PAIRS
from bert_jax.io.formats import json_records
from bert_jax.io.table_writers import JSON_WRITERS
from bert_jax.io.tables import plain
from bert_jax.model.config import DTYPES
from bert_jax.runtime import process

_PORTION_LINES, _PORTION_CHARACTERS = 1024, 2**18
_FIELDS = (("text", "pair"), ("question", "context"), *PAIRS, ("text",))

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    # One text or two. None in an empty line.
    texts: tuple[str, ...]
    # A JSON line's own.
    id: Any = None

    @property
    def input(self) -> str | tuple[str, ...]:
        return self.texts if self.texts[1:] else self.texts[0]


AnyLine = TypeVar("AnyLine", bound=Line)
# From an engine and lines that are not empty, to the fields of each one's output.
Compute = Callable[[Any, Sequence[Line]], Sequence[dict[str, Any]]]
Writer = Callable[[Any, Iterator[dict[str, Any]]], None]


def add_arguments(parser: argparse.ArgumentParser, tables: str = "") -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a workdir, a folder or a Hub id")
    lines = "a text, A ||| B or a JSON object on each line; - is standard input"
    add("input", metavar="INPUT", help=tables + lines)
    add("--output", metavar="FILE", help="default: standard output")
    add("--max-length", type=int, help="tokens to read; default: as in the model's training")
    add("--encoding", default="", metavar="CODEC", help="of an input that is not UTF-8")
    add_dtype(parser)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    about = "of the matrix multiplications; default: float32"
    parser.add_argument("--dtype", choices=DTYPES, help=about)


@contextlib.contextmanager
def engine_for(source: str, dtype: str | None) -> Iterator[Any]:
    """It warns once, at the end, of all the texts that were truncated."""
    from bert_jax.inference.engine import Engine, Truncated
    from bert_jax.storage.lookup import open_source

    process.tune()
    with warnings.catch_warnings(action="ignore", category=Truncated):
        yield (engine := Engine(open_source(source), dtype or "float32"))
    if engine.truncated:
        _log.warning(
            "%d text(s) were longer than the model reads, and were truncated.", engine.truncated
        )


def stream(
    args: argparse.Namespace,
    compute: Compute,
    writers: Mapping[str, Writer] = JSON_WRITERS,
    lines_at_once: int = 0,
) -> None:
    """Writes one record for each line that it reads."""
    write, lines = output.format_of(args.output, writers), _read(args.input, args.encoding)
    first = list(itertools.islice(lines, 10))  # A missing file should not wait for the model.

    def records(engine: Any) -> Iterator[dict[str, Any]]:
        fields = [tuple(map(plain, engine.source.head.text_columns)), *_FIELDS]
        parsed = (_line(args.input, *line, fields) for line in itertools.chain(first, lines))
        for portion in portions(parsed, engine.shapes.scale, lines_at_once):
            results = iter(compute(engine, [line for line in portion if line.texts]))
            for line in portion:
                place = {"line": line.number} | ({} if line.id is None else {"id": line.id})
                yield place | (next(results) if line.texts else {"empty": True})

    with output.file(args.output) as out, engine_for(args.source, args.dtype) as engine:
        write(out, records(engine))


def _read(name: str, encoding: str) -> Iterator[tuple[int, str, bool]]:
    """Each line's number and text, and whether the file is JSON Lines."""
    if textfiles.is_named_as_table(name):
        raise UserError(f"{name} is a table. Give a text or a JSON object on each line.")
    if name == "-":
        pieces = textfiles.read_pieces(name, textfiles.decompressed(sys.stdin.buffer), encoding)
        lines = textfiles.whole_lines(name, pieces)
    else:
        lines = textfiles.read_lines(paths.absolute(name), encoding)
    first = list(itertools.islice(lines, 10))
    is_json = textfiles.is_json_lines(name, first)
    return ((n, line, is_json) for n, line in enumerate(itertools.chain(first, lines), 1))


def _line(
    name: str, number: int, line: str, is_json: bool, fields: Sequence[Sequence[str]]
) -> Line:
    if not (is_json and line.strip()):
        return Line(number, tuple(line.split(" ||| ", 1)) if line.strip() else ())
    records = [record for _, record in json_records.objects(name, line, number)]
    record = {plain(key): value for key, value in records[0].items()} if len(records) == 1 else {}
    fitting = [names for names in fields if names and all(name in record for name in names)]
    texts = tuple(record[name] for name in max(fitting, key=len, default=()))
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError(
            f'{name}, line {number}: is not a JSON object with the strings "text", or "text" and '
            '"pair", or "question" and "context". Correct it, or name the field with --text.'
        )
    return Line(number, texts, record.get("id"))


def portions(lines: Iterator[AnyLine], scale: int, most: int = 0) -> Iterator[list[AnyLine]]:
    """`scale` is the engine's. `most` bounds the lines, where each has a large output."""
    portion, size, most = [], 0, most or _PORTION_LINES * scale
    for line in lines:
        portion.append(line)
        size += sum(map(len, line.texts))
        if size > _PORTION_CHARACTERS * scale or len(portion) == most:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion
