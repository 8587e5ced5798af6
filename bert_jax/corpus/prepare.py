"""Turns documents into a folder of records, in memory that does not grow with the corpus.

First the documents are dealt into buckets on disk by a seeded hash, which shuffles the corpus.
Then each bucket, on its own, becomes one shard for each length and pass. Nothing depends on which
worker takes a bucket, so the records are the same for any number of workers.
"""

import collections
import dataclasses
import hashlib
import json
import logging
import multiprocessing
import pathlib
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures

import numpy as np
import tqdm
from etils import epath

from bert_jax import paths
from bert_jax.corpus.documents import Document, read_documents
from bert_jax.corpus.examples import masked_rows, row_shape
from bert_jax.data.manifest import MANIFEST_FILE, UNFINISHED_FILE, Records, write_manifest
from bert_jax.data.tfrecords import Shard, Split, tensorflow, write_shard
from bert_jax.errors import UserError
from bert_jax.text.wordpiece import WordPiece

_BUCKET_BYTES = 8 * 2**20
_BUFFER_BYTES = 32 * 2**20

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    max_lengths: tuple[int, ...] = (128, 512)
    dupe_factor: int = 10
    # The share of the text for the held-out split, which stops growing at half a bucket.
    held_out: float = 0.01
    packed: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.max_lengths or not all(8 <= n <= 65536 for n in self.max_lengths):
            raise UserError(f"--max-length is {self.max_lengths}. Give lengths from 8 to 65536.")
        if not 1 <= self.dupe_factor <= 1000:
            raise UserError(f"--dupe-factor is {self.dupe_factor}. It must be from 1 to 1000.")
        if not 0 <= self.held_out <= 0.5:
            raise UserError(f"--held-out is {self.held_out}. It must be a share from 0 to 0.5.")


@dataclasses.dataclass(frozen=True)
class _Job:
    bucket: pathlib.Path
    split: str
    number: int
    tokenizer: WordPiece
    output: epath.Path
    recipe: Recipe


def prepare(
    inputs: Sequence[paths.PathLike],
    tokenizer: WordPiece,
    output: paths.PathLike,
    recipe: Recipe | None = None,
    workers: int = 1,
) -> dict[str, int]:
    """Writes records for the text in files, folders or globs. Gives counts of what it found."""
    files = paths.find_files(*inputs)
    folder, recipe = paths.absolute(output), recipe or Recipe()
    counts: collections.Counter[str] = collections.Counter()
    with paths.exclusive(folder), tempfile.TemporaryDirectory() as scratch:
        _check_free(folder)
        documents = read_documents(files, counts)
        buckets = _deal(documents, pathlib.Path(scratch), tokenizer, recipe.seed, counts)
        jobs = [_Job(b, "train", i, tokenizer, folder, recipe) for i, b in enumerate(buckets)]
        if held_out := _hold_out(buckets, recipe.held_out):
            jobs.append(_Job(held_out, "dev", 0, tokenizer, folder, recipe))

        paths.write_text(folder / UNFINISHED_FILE, "bert-jax prepare has not finished here.\n")
        for stale in folder.glob("*.tfrecord"):
            stale.unlink()
        records = _write_records(jobs, workers)
        assert records.token_counts is not None
        counts["training tokens"] = int(records.token_counts.sum())
        counts["training tokens that are [UNK]"] = int(records.token_counts[tokenizer.unk_id])
        for name, splits in (("training", records.train), ("held-out", records.dev)):
            counts.update({f"{name} rows of {s.shape.length}": s.rows for s in splits})
        write_manifest(folder, records, tokenizer, {"recipe": vars(recipe), "summary": counts})
        (folder / UNFINISHED_FILE).unlink()
    return dict(counts)


def _check_free(folder: epath.Path) -> None:
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if MANIFEST_FILE in names:
        raise UserError(f"{folder} already holds records. Name another --output, or delete it.")
    if names and UNFINISHED_FILE not in names:
        raise UserError(f"{folder} is not empty. Name a new folder as --output.")


def _deal(
    documents: Iterable[Document],
    scratch: pathlib.Path,
    tokenizer: WordPiece,
    seed: int,
    counts: collections.Counter[str],
) -> list[pathlib.Path]:
    """Writes buckets of lines, each a document's hash and its sentences in JSON."""
    whole = scratch / "corpus"
    parts = single_sentences = 0
    with whole.open("wb") as file:
        for document in tqdm.tqdm(documents, "Reading", unit=" documents", disable=None):
            if not any(tokenizer.words(sentence) for sentence in document):
                counts["dropped: documents without a printable character"] += 1
                continue
            line = json.dumps(document, ensure_ascii=False).encode()
            key = hashlib.sha256(b"%d %d" % (seed, parts)).hexdigest()[:16].encode()
            file.write(b"%b %b\n" % (key, line))
            parts += 1
            single_sentences += len(document) == 1
    _check_pairs_make_sense(counts["documents"], parts, single_sentences)

    buckets = [scratch / str(i) for i in range(-(-whole.stat().st_size // _BUCKET_BYTES))]
    with whole.open("rb") as file:
        while lines := file.readlines(_BUFFER_BYTES):
            dealt = collections.defaultdict(list)
            for line in lines:
                dealt[buckets[int(line[:16], 16) % len(buckets)]].append(line)
            for bucket, its_lines in dealt.items():
                with bucket.open("ab") as out:
                    out.writelines(its_lines)
    whole.unlink()
    return buckets


def _check_pairs_make_sense(documents: int, parts: int, single_sentences: int) -> None:
    if single_sentences > 0.9 * parts:
        raise UserError(
            "Nearly every document has one sentence, so no sentence has a next one and sentence "
            "pairs would be meaningless. Keep blank lines only between documents."
        )
    if documents == 1 or parts < 2:
        cause = "The corpus is one document, so a random second sentence has no other to come from"
        if parts < 2:
            raise UserError(
                f"{cause} and sentence pairs would be meaningless. Give several files, or put a "
                "blank line between documents."
            )
        _log.warning("%s. Its %d parts stand in for documents, which weakens NSP.", cause, parts)


def _lines(bucket: pathlib.Path) -> list[bytes]:
    with bucket.open("rb") as file:
        return sorted(file)


def _hold_out(buckets: Sequence[pathlib.Path], share: float) -> pathlib.Path | None:
    """Moves whole documents out of the first bucket, which is a random sample of the corpus."""
    if not share:
        return None
    lines = _lines(buckets[0])
    if len(lines) < 4:
        _log.warning("No held-out split: each side needs two documents, and there are too few.")
        return None
    wanted = share * sum(bucket.stat().st_size for bucket in buckets)
    reached = np.searchsorted(np.cumsum([len(line) for line in lines]), wanted) + 1
    count = int(np.clip(reached, 2, len(lines) // 2))
    held_out = buckets[0].with_name("held_out")
    held_out.write_bytes(b"".join(lines[:count]))
    buckets[0].write_bytes(b"".join(lines[count:]))
    return held_out


def _write_records(jobs: Sequence[_Job], workers: int) -> Records:
    shards = collections.defaultdict(list)
    token_counts = np.zeros(len(jobs[0].tokenizer), np.int64)
    results = tqdm.tqdm(_map(jobs, workers), "Writing", len(jobs), unit=" buckets", disable=None)
    for (written, its_counts), job in zip(results, jobs, strict=True):
        for length, shard in written:
            shards[job.split, length].append(shard)
        if job.split == "train":
            token_counts += its_counts
    train, dev = (
        tuple(
            Split(row_shape(length, jobs[0].recipe.packed), tuple(shards[split, length]))
            for split, length in sorted(shards)
            if split == name
        )
        for name in ("train", "dev")
    )
    return Records(train, dev, token_counts)


_Written = tuple[list[tuple[int, Shard]], np.ndarray]


def _map(jobs: Sequence[_Job], workers: int) -> Iterator[_Written]:
    workers = min(workers, sum(job.split == "train" for job in jobs))
    if workers <= 1:
        yield from map(_write_bucket, jobs)
        return
    # A fork would copy the locks of JAX's and TensorFlow's threads.
    with futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_write_bucket, jobs)


def _write_bucket(job: _Job) -> _Written:
    documents = []
    token_counts = np.zeros(len(job.tokenizer), np.int64)
    for line in _lines(job.bucket):
        sentences = [ids for ids in job.tokenizer.piece_ids(json.loads(line[17:])) if ids]
        np.add.at(token_counts, np.concatenate(sentences), 1)
        documents.append(sentences)
    written = []
    for length in sorted(set(job.recipe.max_lengths)):
        for turn in range(job.recipe.dupe_factor if job.split == "train" else 1):
            name = f"{job.split}-{length}-{job.number:05d}-{turn:03d}"
            rng = random.Random(f"{job.recipe.seed} {name}")
            rows = masked_rows(documents, job.tokenizer, row_shape(length, job.recipe.packed), rng)
            path = job.output / f"{name}.tfrecord"
            try:
                written.append((length, write_shard(path, rows)))
            except tensorflow().errors.OpError as error:
                raise UserError(
                    f"{path} cannot be written: {error}. Mend that and run the command again."
                ) from None
    return written, token_counts
