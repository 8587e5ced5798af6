"""The built-in corpus steps: by a column, by a document's site, and by overlap with a benchmark."""

import bisect
import contextlib
import dataclasses
import itertools
import operator
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bert_jax import paths, textfiles
from bert_jax.corpus import shingles
from bert_jax.corpus.steps import Document, Step, step_of
from bert_jax.errors import UserError
from bert_jax.io.formats import json_records
from bert_jax.io.tables import File, format_of, open_table

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
# A run of 13 words is GPT-3's test of overlap. A text of 8 to 12 words is known by its first 8.
_LONG_RUN, _SHORT_RUN = 13, 8
MOST_EXCLUDED_RUNS = 2**25


def keep(condition: str) -> Step:
    """`condition` is as in "language_score>=0.9"."""
    if not (parts := re.fullmatch(rf"\s*(.+?)\s*({'|'.join(_COMPARISONS)})\s*(.+?)\s*", condition)):
        raise UserError(
            f"--keep is {condition!r}. Give a column, a comparison and a value, in quotation marks "
            "that keep it from the shell, as in --keep 'language_score>=0.9'."
        )
    return step_of(f"--keep {condition}", _Keep(parts[1], parts[2], parts[3].strip("\"'")))


def block_urls(name: str, encoding: str = "") -> Step:
    """The file has a site or an address on each line."""
    blocked = set()
    for number, line in enumerate(textfiles.read_lines(paths.absolute(name), encoding), 1):
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            host, path = _address(entry.removeprefix("*."))
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", host) or len(entry.split()) > 1:
                raise UserError(f"{name}, line {number}: {entry!r:.60} is not one site or address.")
            blocked.add(host.removeprefix("www.") + path)
    if not blocked:
        raise UserError(f"{name} names no site. Give one on each line, as in example.com.")
    return step_of("--block-urls", _Blocked(tuple(sorted(blocked))))


def exclude(names: Sequence[str], encoding: str = "") -> Step:
    """Every text in those files counts: each cell of a table, and each string of JSON."""
    found = {size: np.zeros(0, np.uint64) for size in (_LONG_RUN, _SHORT_RUN)}
    for path in paths.find_files(*names):
        texts = _texts_of(File(path, encoding))
        more = {size: [known] for size, known in found.items()}
        while some := list(itertools.islice(texts, 1024)):
            words, bounds = shingles.words(some)
            for start, end in itertools.pairwise(bounds):
                if end - start >= _LONG_RUN:
                    more[_LONG_RUN].append(shingles.runs(words[start:end], _LONG_RUN))
                elif end - start >= _SHORT_RUN:
                    more[_SHORT_RUN].append(shingles.runs(words[start:end], _SHORT_RUN)[:1])
        found = {size: np.unique(np.concatenate(runs)) for size, runs in more.items()}
        if len(found[_LONG_RUN]) > MOST_EXCLUDED_RUNS:
            raise UserError(
                f"--exclude names over {MOST_EXCLUDED_RUNS:,} words. Name only dev and test."
            )
    if not any(map(len, found.values())):
        raise UserError(f"--exclude names no text of {_SHORT_RUN} words or more. Check the files.")
    return step_of("--exclude", _Excluded(found))


def _column(document: Document, name: str, flag: str) -> Any:
    """A dot goes into an object. datatrove and Dolma keep their columns in one named metadata."""
    for path in [name], name.split("."), ["metadata", *name.split(".")]:
        value: Any = document.columns
        for key in path:
            fields = {k.lower(): v for k, v in value.items()} if isinstance(value, Mapping) else {}
            value = fields.get(key.lower(), KeyError)
        if value is not KeyError:
            return value
    has = f"the columns {', '.join(document.columns)}" if document.columns else "no columns"
    raise UserError(
        f"{flag} needs the column {name}, and the document {document.text[:40]!r} has {has}. Check "
        "the name, or prepare that input on its own, and mix the records in training."
    )


@dataclasses.dataclass(frozen=True)
class _Keep:
    column: str
    comparison: str
    value: str

    def __call__(self, document: Document) -> Document | None:
        if (cell := _column(document, self.column, "--keep")) is None:
            return None
        both: tuple[Any, Any] = str(cell), self.value
        if isinstance(cell, bool) and self.value.lower() in ("true", "false"):
            both = cell, self.value.lower() == "true"
        elif _is_number(str(cell)) and _is_number(self.value):
            both = float(cell), float(self.value)
        elif isinstance(cell, int | float | list | dict) or (
            _is_number(self.value) and self.comparison[0] in "<>"
        ):
            raise UserError(
                f"--keep cannot compare {self.column}, which is {cell!r:.40}, with {self.value!r}."
            )
        return document if _COMPARISONS[self.comparison](*both) else None


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan", text))


def _address(url: str) -> tuple[str, str]:
    """The host, and the path without its last slash."""
    try:
        parts = urllib.parse.urlsplit(url if re.match(r"(\w+:)?//", url) else f"//{url}")
    except ValueError:
        return "", ""
    host = (parts.hostname or "").rstrip(".")
    with contextlib.suppress(UnicodeError):
        host = host.encode("idna").decode()
    return host, parts.path.rstrip("/")


@dataclasses.dataclass(frozen=True)
class _Blocked:
    # Sorted. A host takes in its subdomains, and a path all that lies below it.
    addresses: tuple[str, ...]

    def __call__(self, document: Document) -> Document | None:
        host, path = _address(str(_column(document, "url", "--block-urls") or ""))
        labels, folders = host.split("."), path.split("/")[:32]
        for first, last in itertools.product(range(len(labels)), range(1, len(folders) + 1)):
            address = ".".join(labels[first:]) + "/".join(folders[:last])
            at = bisect.bisect_left(self.addresses, address)
            if self.addresses[at : at + 1] == (address,):
                return None
        return document


@dataclasses.dataclass(frozen=True)
class _Excluded:
    # For each number of words, the sorted hashes of such runs.
    runs: dict[int, np.ndarray]

    def __call__(self, document: Document) -> Document | None:
        words, _ = shingles.words([document.text])
        for size, known in self.runs.items():
            own = shingles.runs(words, size)
            if len(known) and (known.take(np.searchsorted(known, own), mode="clip") == own).any():
                return None
        return document


def _texts_of(file: File) -> Iterator[str]:
    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                yield from strings(each)

    if (kind := format_of(file)) == "json":
        for _, record in json_records.read_records(file.path, file.encoding):
            yield from strings(record)
    elif kind != "text" or ".csv" in file.path.name.lower():
        table = open_table(file, lambda _: False)
        for _, cells in table.rows():
            yield from strings(list(cells))
    else:  # GLUE's tabs part texts, and its quotation marks mean nothing.
        for line in textfiles.read_lines(file.path, file.encoding):
            yield from line.split("\t")
