"""The vectors of documents' passages: in memory, or in a folder that follows the documents."""

import dataclasses
import hashlib
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tqdm
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine
from bert_jax.inference.passages import NO_SPLIT, Passages, Sizes, Span, spans_of
from bert_jax.inference.weights import plain
from bert_jax.io.datasets.documents import Document
from bert_jax.model.config import EncoderConfig

FORMAT_VERSION = 2
VECTORS_FILE, PASSAGES_FILE, ABOUT_FILE = "vectors.npy", "passages.npy", "vectors.json"

# A row of `PASSAGES_FILE`. `sizes` are those that its document was split by, and `checksum` is
# of its vector and its digest together.
_ROW = np.dtype(
    [
        ("document", "<i8"),
        ("start", "<i8"),
        ("end", "<i8"),
        ("sizes", "<i4", 2),
        ("digest", "S32"),
        ("checksum", "<u4"),
    ]
)
_TEXTS_AT_ONCE = 4096
# A search that would lose over half of the saved vectors, and over so many, is refused.
_MOST_TO_LOSE = 10_000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Corpus:
    documents: Sequence[Document]
    # How each one is to be split, in tokens.
    sizes: Sequence[Sizes]


@dataclasses.dataclass(frozen=True)
class _Saved:
    rows: np.ndarray
    vectors: np.ndarray
    # For the digest of each document whose vectors are intact, the range of its rows.
    ranges: dict[bytes, range]


def passage_vectors(
    engine: Engine, corpus: Corpus, saved: paths.PathLike | None, max_length: int | None
) -> tuple[Passages, np.ndarray]:
    """The folder `saved` gives those that it has, and gets the others. They are mapped from it."""
    width = hidden_states.embed(engine, []).shape[1]
    old = _Saved(np.zeros(0, _ROW), np.zeros((0, width), np.float32), {})
    if not (saved and corpus.documents):
        passages, _, old_rows = _plan(engine, corpus, old)
        vectors = np.empty((len(passages), width), np.float32)
        for start, block in _blocks(engine, passages, old_rows, old, max_length):
            vectors[start : start + len(block)] = block
        return passages, vectors
    if paths.is_remote(folder := paths.absolute(saved)):
        raise UserError(
            f"{folder} is remote, and vectors are mapped from a disk. Name a local folder."
        )

    about = description(engine, max_length)
    is_current = _check_model(folder, about) == FORMAT_VERSION
    old = _read(folder, width, corpus) or old
    passages, rows, old_rows = _plan(engine, corpus, old)
    is_whole = len(rows) == len(old.rows) and (old_rows == np.arange(len(rows))).all()
    if is_whole and is_current and (rows["sizes"] == old.rows["sizes"]).all():
        return passages, old.vectors
    lost = len(old.rows) - len(np.unique(old_rows[old_rows >= 0]))
    if old.ranges and lost > max(_MOST_TO_LOSE, len(old.rows) / 2):
        raise UserError(
            f"{lost:,} of the {len(old.rows):,} vectors in {folder} are of other documents or "
            "passages, and would be lost. Name a new folder, or delete that one."
        )
    with paths.writing(folder), paths.exclusive(folder):
        if not _check_model(folder, about):
            _begin(folder, about)
        with paths.replacing(folder / VECTORS_FILE) as partial, partial.open("wb") as stream:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), width)}
            np.lib.format.write_array_header_1_0(stream, header)
            for start, block in _blocks(engine, passages, old_rows, old, max_length):
                own = rows[start : start + len(block)]
                own["checksum"] = _checksums(block, own)
                stream.write(block.tobytes())
            # After a kill between the two moves, the checksums say which rows still hold.
            with paths.replacing(folder / PASSAGES_FILE) as table, table.open("wb") as other:
                np.save(other, rows)
        paths.write_json(folder / ABOUT_FILE, about)
        vectors = np.load(str(folder / VECTORS_FILE), mmap_mode="r")
    new = len(np.unique(passages.owners[old_rows < 0]))
    _log.info(
        f"Embedded {new:,} of the {len(corpus.documents):,} documents, and saved "
        f"{len(rows):,} vectors in {folder}"
    )
    return passages, vectors


def _plan(engine: Engine, corpus: Corpus, old: _Saved) -> tuple[Passages, np.ndarray, np.ndarray]:
    """The passages, their rows without checksums, and for each the row that was saved, or -1."""

    def count(texts: Sequence[str]) -> list[int]:
        return list(map(len, engine.tokenizer.piece_ids(texts)))

    digests, spans, old_rows = list(map(_digest, corpus.documents)), [], []
    old_sizes, starts, ends = (old.rows[name].tolist() for name in ("sizes", "start", "end"))
    for document, sizes, digest in zip(corpus.documents, corpus.sizes, digests, strict=True):
        before = old.ranges.get(digest, range(0))
        by_span: dict[Span, int] = {(starts[row], ends[row]): row for row in before}
        is_split = before and tuple(old_sizes[before[0]]) == sizes
        spans.append(list(by_span) if is_split else spans_of(document, count, sizes))
        old_rows += [by_span.get(span, -1) for span in spans[-1]]
    passages = Passages.of(corpus.documents, spans)
    rows = np.zeros(len(passages), _ROW)
    rows["document"], (rows["start"], rows["end"]) = passages.owners, passages.spans.T
    rows["sizes"] = np.array(corpus.sizes).reshape(-1, 2)[passages.owners]
    rows["digest"] = np.array(digests, "S32")[passages.owners]
    return passages, rows, np.array(old_rows, int)


def _blocks(
    engine: Engine, passages: Passages, old_rows: np.ndarray, old: _Saved, max_length: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """All the vectors in order, each block with the index of its first."""
    size = _TEXTS_AT_ONCE * engine.shapes.scale
    with tqdm.tqdm(total=(old_rows < 0).sum(), unit=" passages", leave=False, disable=None) as bar:
        for start in range(0, len(passages), size):
            own = old_rows[start : start + size]
            block = np.empty((len(own), old.vectors.shape[1]), np.float32)
            block[own >= 0] = old.vectors[own[own >= 0]]
            if texts := [passages.text(start + i) for i in np.flatnonzero(own < 0).tolist()]:
                block[own < 0] = hidden_states.embed(engine, texts, None, max_length, "document")
            bar.update(len(texts))
            yield start, block


def _digest(document: Document) -> bytes:
    content = f"{len(document.title)} {document.title}{document.text}"
    return hashlib.sha256(content.encode(errors="backslashreplace")).hexdigest()[:32].encode()


def _checksums(vectors: np.ndarray, rows: np.ndarray) -> list[int]:
    keys = zip(*(rows[name].tolist() for name in ("digest", "start", "end")), strict=True)
    return [
        zlib.crc32(x, zlib.crc32(b"%s %d %d" % key))
        for x, key in zip(np.asarray(vectors), keys, strict=True)
    ]


def _begin(folder: epath.Path, about: dict[str, Any]) -> None:
    names = {child.name for child in folder.iterdir() if not child.name.startswith(".")}
    if names - {VECTORS_FILE, PASSAGES_FILE}:
        raise UserError(f"{folder} has other files, and no {ABOUT_FILE}. Name a new folder.")
    for name in names:  # Nothing says whose they are.
        paths.keep_copy(folder / name)
        (folder / name).unlink()
    paths.write_json(folder / ABOUT_FILE, about)


def _read(folder: epath.Path, width: int, corpus: Corpus) -> _Saved | None:
    """None if there are no vectors that can be trusted."""
    if not ((folder / ABOUT_FILE).exists() and (folder / VECTORS_FILE).exists()):
        return None
    try:
        vectors = np.load(str(folder / VECTORS_FILE), mmap_mode="r")
        if (folder / PASSAGES_FILE).exists():
            rows = np.load(str(folder / PASSAGES_FILE))
        else:
            rows = _rows_of_format_1(folder, corpus, vectors)
        if rows.dtype != _ROW or vectors.dtype != np.float32 or vectors.shape != (len(rows), width):
            raise ValueError(f"{len(rows):,} passages have vectors of the shape {vectors.shape}")
    except (OSError, ValueError, EOFError) as error:
        _log.warning(f"The vectors in {folder} are damaged ({error}), and are made again.")
        return None
    damaged = set(rows["document"][rows["checksum"] != _checksums(vectors, rows)].tolist())
    if damaged:
        _log.warning(
            f"The vectors of {len(damaged):,} document(s) in {folder} fail their checksum, "
            "and are made again."
        )
    owners, firsts, counts = np.unique(rows["document"], return_index=True, return_counts=True)
    each = zip(*(x.tolist() for x in (owners, rows["digest"][firsts], firsts, counts)), strict=True)
    ranges = {digest: range(at, at + n) for owner, digest, at, n in each if owner not in damaged}
    return _Saved(rows, vectors, ranges)


def _rows_of_format_1(folder: epath.Path, corpus: Corpus, vectors: np.ndarray) -> np.ndarray:
    """It has a vector for each document, and one digest of all of their texts."""
    if not (stored := paths.read_json(folder / ABOUT_FILE).get("documents")):
        raise ValueError(f"{PASSAGES_FILE} is missing")
    digest = hashlib.sha256()
    for text in (document.with_title for document in corpus.documents):
        digest.update(f"{len(text)} {text}".encode(errors="backslashreplace"))
    if digest.hexdigest() != stored:
        raise UserError(
            f"The vectors in {folder} are of other documents, or of the same in another order. "
            "Search the same documents once, after which the folder follows any change."
        )
    each = enumerate(corpus.documents)
    rows = np.array([(i, 0, len(x.text), NO_SPLIT, _digest(x), 0) for i, x in each], _ROW)
    rows["checksum"] = _checksums(vectors, rows)
    return rows


def _check_model(folder: epath.Path, about: dict[str, Any]) -> int:
    """Refuses the vectors of another model. Gives the folder's format, or 0 for a new one."""
    if not (file := folder / ABOUT_FILE).exists():
        return 0
    stored = {"dtype": "float32", "encoder": about["encoder"]} | paths.read_json(file)
    paths.check_format(file, stored.get("format_version"), FORMAT_VERSION)
    # A later release's config has more fields.
    stored["encoder"] = _shape(EncoderConfig(**stored["encoder"]))
    causes = {
        "dtype": f"computed in {stored['dtype']}",
        "weights": f"saved by another model, {stored.get('model')}",
        "encoder": f"saved when {stored.get('model')} had another config",
        "settings": "saved with another pooling, prompt or length",
    }
    for key, cause in causes.items():
        if stored.get(key) != about[key]:
            raise UserError(f"The vectors in {folder} are {cause}. Name a new folder for them.")
    return stored["format_version"]


def _shape(config: EncoderConfig) -> dict[str, Any]:
    """Without what changes no vector, or is spelt in another way in an export."""
    kinds = tuple(map(config.kind_of, range(config.layers)))
    changes: dict[str, Any] = {"dropout": 0.0, "attention_dropout": 0.0, "own_decoder": False}
    return dataclasses.replace(config, layer_kinds=kinds, **changes).architecture()


def description(engine: Engine, max_length: int | None) -> dict[str, Any]:
    """A workdir and its export have the same, but for the name."""
    weights = hashlib.sha256(engine.tokenizer.fingerprint.encode())
    for part in "encoder", "projection":
        for _, module in sorted(engine.params.get(part, {}).items()):
            for leaf in jax.tree.leaves(plain(module)):
                weights.update(np.ascontiguousarray(leaf, np.float32).data)
    pooling = engine.source.head.pooling
    settings = dataclasses.asdict(pooling) | {"max_length": engine.length(max_length)}
    settings |= {"prompts": pooling.prompt("document"), "default_prompt": ""}
    return {
        "format_version": FORMAT_VERSION,
        "model": engine.source.name,
        "dtype": engine.config.dtype,
        "weights": weights.hexdigest(),
        "encoder": _shape(engine.config),
        "settings": json.loads(json.dumps(settings)),
    }
