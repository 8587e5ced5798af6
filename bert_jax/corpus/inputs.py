"""Opens what `prepare` and `vocab` are given: text files, archives, Parquet, the Hub and TFDS."""

import dataclasses
import io
import itertools
import math
import re
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from bert_jax import paths, textfiles
from bert_jax.corpus import hub_files, text_layouts
from bert_jax.corpus.text_layouts import RawDocument, Reading
from bert_jax.errors import UserError
from bert_jax.io.datasets import tfds

_TFDS = re.compile(r"tfds:([^:]+)(?::(\w+))?")


@dataclasses.dataclass(frozen=True)
class Unit:
    """A file, or a shard of a TFDS data set, which one reader takes from start to end."""

    name: str
    # Which of the inputs it belongs to.
    source: int
    # Differs once the contents have changed.
    stamp: str = ""
    # In bytes, or 0 where that is not known.
    size: int = dataclasses.field(default=0, repr=False)
    # It is read only up to about so many characters. 0: all of it.
    characters: int = 0


def find_units(inputs: Sequence[paths.PathLike]) -> list[Unit]:
    """A file that several inputs name belongs to the first."""
    units: dict[str, Unit] = {}
    for source, given in enumerate(inputs):
        if named := _TFDS.fullmatch(str(given)):
            name, split = named[1], named[2] or "train"
            shards = range(tfds.count_shards(name, split))
            found = [Unit(f"tfds:{name}:{split}[{i}shard]", source) for i in shards]
        elif str(given).startswith(hub_files.PREFIX):
            sizes = hub_files.find(str(given))
            found = [Unit(name, source, size=size) for name, size in sizes.items()]
        else:
            stamps = {str(file): paths.stamp(file) for file in paths.find_files(given)}
            found = [Unit(name, source, x, int(x.split()[0])) for name, x in stamps.items()]
        for unit in found:
            units.setdefault(unit.name, unit)
    return list(units.values())


def read_unit(unit: Unit, reading: Reading) -> Iterator[RawDocument]:
    """Its documents, not yet cleaned."""
    if unit.name.startswith("tfds:"):
        records = tfds.stream_split(*unit.name.split(":")[1:])
        raws = text_layouts.from_records(f"{unit.name}, example", enumerate(records, 1), reading)
    else:
        raws = _read_file(unit.name, reading)
    if (first := next(raws, None)) is None:
        raise UserError(f"{unit.name} has no text. Remove it from the input.")
    left = unit.characters or math.inf
    for raw in itertools.chain([first], raws):
        if len(raw.text) > 2 * left and raw is not first:
            break
        yield raw
        left -= len(raw.text)


def _read_file(name: str, reading: Reading) -> Iterator[RawDocument]:
    errors = (tarfile.TarError, zipfile.BadZipFile)
    with textfiles.reading(name, errors), _opened(name) as file:
        stream = textfiles.decompressed(file)
        if stream.head.startswith(b"PAR1"):
            yield from text_layouts.from_records(
                f"{name}, row", _parquet(name, file, reading), reading
            )
        elif stream.head.startswith(b"PK\x03\x04") or stream.head[257:262] == b"ustar":
            members = _zipped(name, file) if stream.head[:4] == b"PK\x03\x04" else _tarred(stream)
            for member, content in members:
                if not re.search(r"(^|/)\.[^./]", member):  # Hidden files, as in a folder.
                    inner = textfiles.decompressed(content)
                    raws = text_layouts.from_text(f"{name}/{member}", inner, reading)
                    yield next(raws, RawDocument("prose", ""))  # So an empty member is counted.
                    yield from raws
        else:
            yield from text_layouts.from_text(name, stream, reading)


def _opened(name: str) -> Any:
    is_on_hub = name.startswith(hub_files.PREFIX)
    return hub_files.opened(name) if is_on_hub else paths.absolute(name).open("rb")


def _zipped(name: str, file: Any) -> Iterator[tuple[str, Any]]:
    with textfiles.reading(name, (RuntimeError,)), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, archive.open(member)


class _WholeHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """tarfile takes a cut or damaged header for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(error) from None


def _tarred(stream: textfiles.Peeked) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|", tarinfo=_WholeHeader) as tar:
        for member in tar:
            if member.isfile():
                yield member.name, tar.extractfile(member)


def _parquet(name: str, file: Any, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Only a step reads the other columns."""
    from bert_jax.io.formats import parquet

    with parquet.opened(name, file) as table:
        names = table.schema_arrow.names
        wanted = [n for n in names if n.lower() in (reading.text_field.lower(), "title", "url")]
        has_text = reading.text_field.lower() in map(str.lower, wanted)
        columns = wanted if has_text and not reading.steps else None
        batches = table.iter_batches(64, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
