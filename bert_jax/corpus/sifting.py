"""Finds a corpus's duplicates and repeated lines on one machine, with a disk in place of memory."""

import dataclasses
import itertools
import pathlib
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from bert_jax.corpus import duplicates, parts
from bert_jax.corpus.tokenized import Tokenized, read_tokenized

_ROW = np.dtype([("key", "S32"), ("rank", "u8"), ("signature", "u2", duplicates.HASHES)])
_ENTRY = np.dtype([("key", "u8"), ("rank", "u8"), ("document", "u8")])
_LINE = np.dtype([("key", "u8")])
_ROWS_AT_ONCE, _ENTRIES_IN_MEMORY = 2**15, 2**21
# By a document's verdict.
_REASONS = "", parts.COPY, parts.NEAR_COPY


@dataclasses.dataclass(frozen=True)
class Sifted:
    """The files of tokenized documents, and what is known of all of them together."""

    chunks: Sequence[pathlib.Path]
    # A file with a `_ROW` for each document.
    table: pathlib.Path
    verdicts: np.ndarray
    repeated_lines: np.ndarray

    def by_chunk(self) -> Iterator[list[tuple[Tokenized, str]]]:
        """Each document, with the reason to drop it if there is one."""
        verdicts = iter(self.verdicts)
        for documents in map(_read, self.chunks):
            yield [(document, _REASONS[next(verdicts)]) for document in documents]

    def signatures(self, keys: Collection[str]) -> list[np.ndarray]:
        wanted = np.array(list(keys), "S32")
        blocks = (rows for _, rows in _blocks(self.table))
        return [x for rows in blocks for x in rows["signature"][np.isin(rows["key"], wanted)]]


def sift(chunks: Sequence[pathlib.Path], folder: pathlib.Path, dedup: bool) -> Sifted:
    """Without `dedup` it finds only exact copies. `folder` is a new one, for its work."""
    folder.mkdir(parents=True)
    count = lines = 0
    with (table := folder / "table").open("wb") as file:
        for documents in map(_read, chunks):
            file.write(np.array([(x.key, x.rank, x.signature) for x in documents], _ROW).tobytes())
            count, lines = count + len(documents), lines + sum(len(x.lines) for x in documents)
    sifted = Sifted(chunks, table, np.zeros(count, np.uint8), np.zeros(0, np.uint64))
    _mark_copies(sifted, folder / "copies", parts.COPY)
    if not dedup:
        return sifted
    _mark_copies(sifted, folder / "near", parts.NEAR_COPY)

    def lines_of(chunk: list[tuple[Tokenized, str]]) -> np.ndarray:
        each = [parts.distinct_lines(document) for document, why in chunk if not why]
        return np.concatenate([np.zeros(0, np.uint64), *each]).view(_LINE)

    fewest, repeated = parts.fewest_repeats(int((sifted.verdicts == 0).sum())), []
    for entries in _by_key(map(lines_of, sifted.by_chunk()), _LINE, lines, folder / "lines"):
        keys, counts = np.unique(entries["key"], return_counts=True)
        repeated.append(keys[counts >= fewest])
    return dataclasses.replace(sifted, repeated_lines=np.sort(np.concatenate(repeated)))


def _mark_copies(sifted: Sifted, folder: pathlib.Path, why: str) -> None:
    """Among the documents that are still kept."""

    def entries_of(start: int, rows: np.ndarray) -> np.ndarray:
        kept = np.flatnonzero(sifted.verdicts[start : start + len(rows)] == 0)
        if why == parts.COPY:
            keys = np.array([[int(key[:16], 16)] for key in rows["key"][kept]], np.uint64)
        else:
            keys = duplicates.bands(rows["signature"][kept])
        entries = np.zeros(keys.shape, _ENTRY)
        entries["key"], entries["rank"] = keys, rows["rank"][kept, None]
        entries["document"] = start + kept[:, None]
        return entries.ravel()

    def copies_among(entries: np.ndarray) -> np.ndarray:
        documents, signatures = entries["document"], np.memmap(sifted.table, _ROW, "r")["signature"]
        keys, ranks = entries["key"], entries["rank"]
        return documents[duplicates.later_copies(keys, ranks, lambda at: signatures[documents[at]])]

    blocks = itertools.starmap(entries_of, _blocks(sifted.table))
    count = len(sifted.verdicts) * (1 if why == parts.COPY else duplicates.BANDS)
    for entries in filter(len, _by_key(blocks, _ENTRY, count, folder)):
        sifted.verdicts[copies_among(entries)] = _REASONS.index(why)


def _by_key(
    blocks: Iterable[np.ndarray], dtype: np.dtype, count: int, folder: pathlib.Path
) -> Iterator[np.ndarray]:
    """About `count` entries, in lots that fit in memory. Those of one key are in one lot."""
    folder.mkdir()
    files = [folder / str(lot) for lot in range(count // _ENTRIES_IN_MEMORY + 1)]
    for waiting in _gathered(blocks):
        lots = waiting["key"] % np.uint64(len(files))
        order = np.argsort(lots, kind="stable")
        cuts = np.searchsorted(lots[order], np.arange(1, len(files), dtype=np.uint64))
        for file, own in zip(files, np.split(waiting[order], cuts), strict=True):
            with file.open("ab") as stream:
                stream.write(own.tobytes())
    for file in files:
        yield np.fromfile(file, dtype) if file.exists() else np.zeros(0, dtype)
    shutil.rmtree(folder)


def _gathered(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting, size = [], 0
    for block in blocks:
        waiting.append(block)
        if (size := size + len(block)) > _ENTRIES_IN_MEMORY // 2:
            yield np.concatenate(waiting)
            waiting, size = [], 0
    if waiting:
        yield np.concatenate(waiting)


def _read(chunk: pathlib.Path) -> list[Tokenized]:
    with chunk.open("rb") as file:
        return list(read_tokenized(file))


def _blocks(table: pathlib.Path) -> Iterator[tuple[int, np.ndarray]]:
    """Each with the number of its first row."""
    for start in range(0, table.stat().st_size // _ROW.itemsize, _ROWS_AT_ONCE):
        yield start, np.fromfile(table, _ROW, _ROWS_AT_ONCE, offset=start * _ROW.itemsize)
