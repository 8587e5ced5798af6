"""`predict` on a table: the same rows and columns come back, with the predictions beside them."""

import argparse
import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bert_jax import paths, textfiles
from bert_jax.cli.common import streaming
from bert_jax.errors import UserError
from bert_jax.io import output
from bert_jax.io.columns import Columns, ColumnSpec, find_columns
from bert_jax.io.rows import Row, as_text
from bert_jax.io.table_writers import WRITERS
from bert_jax.io.tables import File, Table, check_computed, plain

_TABLE_OUTPUT = re.compile(r"\.(csv|tsv|xlsx|parquet)$", re.IGNORECASE)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Line(streaming.Line):
    cells: Sequence[Any] = ()


def is_asked(args: argparse.Namespace) -> bool:
    by_name = textfiles.is_named_as_table(args.input) or _TABLE_OUTPUT.search(args.input)
    by_flag = args.text or args.pair or args.choices or args.sheet
    return bool(by_name or by_flag or _TABLE_OUTPUT.search(args.output or ""))


def run(args: argparse.Namespace, stand_in: Callable[[Any], Any]) -> None:
    """`stand_in` takes the engine to that argument of `prediction.request_for`."""
    file = File(paths.absolute(args.input), args.encoding, args.sheet)
    write = output.format_of(args.output, WRITERS)
    if args.input == "-" or not file.path.exists():
        raise UserError(f"There is no file {file}. A table cannot come from standard input.")
    if len(args.choices) == 1:
        raise UserError("--choices names one column. Give two or more, with commas between them.")
    from bert_jax.inference import prediction

    with (
        output.file(args.output) as stream,
        streaming.engine_for(args.source, args.dtype) as engine,
    ):
        usual = () if (other := stand_in(engine)) else engine.source.head.text_columns
        if not (usual or other or args.choices or 1 in prediction.main_kind(engine).text_counts):
            usual = ("question", "context")
        table, found = find_columns(file, ColumnSpec(args.text, args.pair, None, Columns(usual)))
        if not table.has(*args.choices):
            raise table.lacks(f"the columns {', '.join(args.choices)}", "Check --choices.")
        texts = (*found.texts, *args.choices)
        kind, request = prediction.request_for(
            engine, args.top_k, args.max_length, texts, True, other
        )
        _check_count(kind, request)
        added = kind.columns(request)
        if (args.top_k or 1) > 1 and not added.ranked:
            raise UserError(
                "--top-k is for labels and masks, which this model lacks. Leave it out."
            )
        counts = {"rows": 0, "empty": 0}

        def rows() -> Iterator[list[Any]]:
            lines = _lines(table, texts, kind.reads_whole)
            for portion in streaming.portions(lines, engine.shapes.scale):
                filled = [line for line in portion if line.texts]
                for line in filled:
                    if fault := kind.fault(request, line.texts):
                        raise Row(str(file), line.number, []).error(fault)
                inputs = [line.input for line in filled]
                results = iter(prediction.predict(kind, request, inputs) if filled else ())
                counts["rows"] += len(portion)
                counts["empty"] += len(portion) - len(filled)
                for line in portion:
                    cells = added.values(next(results)) if line.texts else [None] * len(added.types)
                    yield [*line.cells, *cells]

        write(stream, table, _unused_names(table, dict(added.types)), rows())
    _log.info(f"Wrote {counts['rows']:,} rows, with predictions from {', '.join(texts)}.")
    if counts["empty"]:
        _log.warning(
            f"{counts['empty']:,} row(s) have an empty text or repeat the header, and so have no "
            "prediction."
        )


def _check_count(kind: Any, request: Any) -> None:
    names = list(request.text_columns)
    if len(names) > max(2, kind.text_counts[-1]):
        raise UserError(f"{request.engine.source.name} has no multiple-choice head for --choices.")
    needed = len(request.head.text_columns) if len(kind.text_counts) == 2 else 0
    if len(names) not in kind.text_counts or needed not in (0, len(names)):
        remedy = "Name the second with --pair" if len(names) == 1 else "Leave out --pair"
        raise UserError(f"This model reads {3 - len(names)} text(s), and gets {names}. {remedy}.")


def _unused_names(table: Table, columns: dict[str, type]) -> dict[str, type]:
    """The user's own `score` column stays, and the model's is then `model_score`."""
    prefixes = itertools.chain(["", "model_"], (f"model{i}_" for i in itertools.count(2)))
    free = (p for p in prefixes if not any(plain(p + name) in table.names for name in columns))
    prefix = next(free)
    return {prefix + name: kind for name, kind in columns.items()}


def _lines(table: Table, texts: Sequence[str], has_offsets: bool) -> Iterator[_Line]:
    """Empty rows stay where they are, but for those that a spreadsheet leaves below the last."""
    picks, width = list(map(table.index, texts)), len(table.header)
    waiting = 0
    for number, cells in table.rows():
        may_trail = table.format == "xlsx" or table.format == "text" and (width > 1 or not cells)
        if may_trail and not any(as_text(cell).strip() for cell in cells):
            # In a text file of several columns, a blank line is no row.
            waiting += bool(cells) or width == 1 or table.format == "xlsx"
            continue
        yield from itertools.repeat(_Line(number, (), cells=[None] * width), waiting)
        waiting = 0
        if stray := [i for i in range(width, len(cells)) if as_text(cells[i]).strip()]:
            raise Row(str(table.path), number, []).error(
                f"has a cell past the last column, {as_text(cells[stray[0]])!r:.40} in column "
                f"{stray[0] + 1}. Give that column a name."
            )
        cells = [*cells[:width], *[None] * (width - len(cells))]
        if nested := [
            name for name, i in zip(texts, picks, strict=True) if isinstance(cells[i], list | dict)
        ]:
            raise Row(str(table.path), number, []).error(f"{nested[0]} is no text. Correct it.")
        check_computed(Row(str(table.path), number, []), (cells[i] for i in picks))
        own = tuple(as_text(cells[i]) for i in picks)
        if not has_offsets:  # As training reads them.
            own = tuple(text.strip().replace("\r\n", "\n") for text in own)
        has_text = all(map(str.strip, own)) and not table.repeats_header(cells)
        yield _Line(number, own if has_text else (), cells=cells)
