"""The rows of a Parquet file."""

import contextlib
import json
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from etils import epath

from bert_jax import textfiles
from bert_jax.io.rows import Cells, check_unpacked, unpacked_limit


@contextlib.contextmanager
def opened(name: object, stream: Any, **options: Any) -> Iterator[Any]:
    with textfiles.reading(name, (pa.ArrowException, ValueError)):
        yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, **options)


@contextlib.contextmanager
def _opened(path: epath.Path, **options: Any) -> Iterator[Any]:
    with (
        textfiles.reading(path),
        path.open("rb") as stream,
        opened(path, stream, **options) as file,
    ):
        yield file


def schema_of(path: epath.Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def checked_schema(path: epath.Path) -> pa.Schema:
    """Refuses a file that unpacks past the limit, without unpacking it."""
    limit = unpacked_limit(path.stat().length)
    with _opened(path) as file:
        about, schema = file.metadata, file.schema_arrow
        groups = [about.row_group(i) for i in range(about.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        check_unpacked(path, size, limit)
        leaves = [about.schema.column(i).path for i in range(about.num_columns)]
    # Those sizes count a text once, however many rows repeat it.
    with _opened(path, read_dictionary=leaves) as file:
        size = 0
        for batch in file.iter_batches(2**14, use_threads=False):
            check_unpacked(path, size := size + sum(map(_unpacked_bytes, batch.columns)), limit)
    return schema


def _unpacked_bytes(array: Any) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The `datasets` library stores classes as numbers, and their names in the schema."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        found = {name: f.get("feature", f) for name, f in features.items() if isinstance(f, dict)}
        return {name: f["names"] for name, f in found.items() if "names" in f}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def read_batches(
    path: epath.Path, rows: int = 2**13, columns: list[str] | None = None
) -> Generator[Any, None, None]:
    with _opened(path) as file:
        yield from file.iter_batches(rows, columns=columns, use_threads=False)


def read_rows(path: epath.Path) -> Cells:
    def values(column: Any) -> list[Any]:
        # Python's times have no nanoseconds.
        if getattr(column.type, "unit", "") != "ns":
            return column.to_pylist()
        is_duration = pa.types.is_duration(column.type)
        return column.cast(
            pa.duration("us") if is_duration else pa.string(), safe=False
        ).to_pylist()

    with contextlib.closing(read_batches(path)) as batches, textfiles.reading(path, (ValueError,)):
        rows = (row for batch in batches for row in zip(*map(values, batch.columns), strict=True))
        yield from enumerate(map(list, rows), 1)
