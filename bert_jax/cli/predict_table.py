"""`predict` on a table: the same rows and columns come back, with the predictions beside them."""

import argparse
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bert_jax import paths, textfiles
from bert_jax.cli import streaming
from bert_jax.errors import UserError
from bert_jax.readers.columns import Columns, Wanted, find_columns
from bert_jax.readers.rows import Row, as_text
from bert_jax.readers.tables import File, Table, plain
from bert_jax.writers import output
from bert_jax.writers.tables import writer_for

_TABLE_OUTPUT = re.compile(r"\.(csv|tsv|xlsx|parquet)$", re.IGNORECASE)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Line(streaming.Line):
    cells: Sequence[Any] = ()


def is_asked(args: argparse.Namespace) -> bool:
    by_name = textfiles.is_named_as_table(args.input) or _TABLE_OUTPUT.search(args.input)
    by_flag = args.text or args.pair or args.choices or args.sheet
    return bool(by_name or by_flag or _TABLE_OUTPUT.search(args.output or ""))


def run(args: argparse.Namespace) -> None:
    file, write = (
        File(paths.absolute(args.input), args.encoding, args.sheet),
        writer_for(args.output),
    )
    if args.input == "-" or not file.path.exists():
        raise UserError(f"There is no file {file}. A table cannot come from standard input.")
    if len(args.choices) == 1:
        raise UserError("--choices names one column. Give two or more, with commas between them.")
    from bert_jax.inference import columns, heads

    with (
        output.opened(args.output) as stream,
        streaming.engine_for(args.source, args.dtype) as engine,
    ):
        usual = engine.source.head.text_columns or ("question", "context") * (
            "span" in engine.heads
        )
        table, found = find_columns(file, Wanted(args.text, args.pair, None, Columns(usual)))
        if not table.has(*args.choices):
            raise table.lacks(f"the columns {', '.join(args.choices)}", "Check --choices.")
        texts = (*found.texts, *args.choices)
        predictor = columns.predictor(engine, texts, args.top_k, args.max_length)
        kind = columns.kind_for(engine, len(texts))
        counts = {"rows": 0, "empty": 0}

        def rows() -> Iterator[list[Any]]:
            lines = _lines(table, texts, kind in ("tagger", "span"))
            for portion in streaming.portions(lines, engine.shapes.scale):
                filled = [line for line in portion if line.texts]
                for line in filled if kind == "mlm" else ():
                    if not re.search(heads.mask_pattern(engine), line.texts[0]):
                        raise Row(str(file), line.number, []).error("this model needs a [MASK].")
                results = iter(predictor.predict([line.texts for line in filled]) if filled else ())
                counts["rows"] += len(portion)
                counts["empty"] += len(portion) - len(filled)
                for line in portion:
                    added = next(results) if line.texts else [None] * len(predictor.columns)
                    yield [*line.cells, *added]

        write(stream, table, _unused_names(table, predictor.columns), rows())
    _log.info(f"Wrote {counts['rows']:,} rows, with predictions from {', '.join(texts)}.")
    if counts["empty"]:
        _log.warning(f"{counts['empty']:,} row(s) have an empty text, and so no prediction.")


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
        if any(as_text(cell).strip() for cell in cells[width:]):
            raise Row(str(table.path), number, []).error(
                "has a cell past the last column. Give it a name."
            )
        cells = [*cells[:width], *[None] * (width - len(cells))]
        if nested := [
            name for name, i in zip(texts, picks, strict=True) if isinstance(cells[i], list | dict)
        ]:
            raise Row(str(table.path), number, []).error(f"{nested[0]} is no text. Correct it.")
        own = tuple(as_text(cells[i]) for i in picks)
        if not has_offsets:  # As training reads them.
            own = tuple(text.strip().replace("\r\n", "\n") for text in own)
        yield _Line(number, own if all(map(str.strip, own)) else (), cells=cells)
