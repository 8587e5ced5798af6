"""Turns a corpus into a folder of records on one machine, in bounded memory.

Workers clean and tokenize chunks of it (`parts`). The parts are dealt into buckets on disk by a
hash, which shuffles the corpus and brings duplicates together (`plan`). Workers then write each
bucket's shards (`shards`). Every piece of work leaves a file behind, so a second start skips it.
"""

import collections
import contextlib
import functools
import hashlib
import json
import logging
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence

import tqdm
from etils import epath

from bert_jax import paths
from bert_jax.corpus.inputs import Unit, find_units
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import Job, Writer, jobs_of
from bert_jax.corpus.shuffle import HELD_OUT_BUCKET, Plan, make_plan
from bert_jax.corpus.tokenized import (
    Chunk,
    CorpusCounts,
    add_counts,
    read_chunks,
    read_parts,
    tokenize_chunk,
)
from bert_jax.corpus.workers import in_parallel
from bert_jax.data.manifest import MANIFEST_FILE, UNFINISHED_FILE
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer

# Part of every name in the scratch folder, so that work in an older layout is done again.
_SCRATCH_VERSION = 1
_BUFFER_BYTES = 2**25

_log = logging.getLogger(__name__)


def prepare(
    inputs: Sequence[paths.PathLike],
    tokenizer: Tokenizer,
    output: paths.PathLike,
    recipe: Recipe | None = None,
    workers: int = 1,
) -> dict[str, float]:
    """Writes records for files, folders, globs or `tfds:NAME`. Gives the summary."""
    folder, recipe, names = paths.absolute(output), recipe or Recipe(), tuple(map(str, inputs))
    units = corpus_units(inputs, folder, recipe)
    with claimed(folder):
        scratch = _scratch(folder)
        work = scratch / f"buckets-{signature(units, tokenizer, recipe)}"
        if (work / "tally.json").exists():
            _log.info("The text has been read before. Going on with the shards.")
            tally = CorpusCounts(**json.loads((work / "tally.json").read_bytes()))
            plan = make_plan(tally, recipe, names)
        else:
            for stale in scratch.glob("buckets-*"):
                shutil.rmtree(stale)
            remove_shards(folder)
            chunks = _tokenize(units, tokenizer, recipe, scratch / "chunks", workers)
            tally = add_counts(CorpusCounts(**json.loads(_beside(c).read_bytes())) for c in chunks)
            plan = make_plan(tally, recipe, names)
            _deal(chunks, plan, work)
            _store(work / "tally.json", json.dumps(vars(tally)).encode())
        shutil.rmtree(scratch / "chunks", ignore_errors=True)

        writer = Writer(str(folder), names, tokenizer, recipe, plan)
        buckets = (
            [*range(plan.buckets), HELD_OUT_BUCKET] if plan.held_out else [*range(plan.buckets)]
        )
        jobs = [job for bucket in buckets for job in jobs_of(bucket, recipe)]
        left = [job for job in jobs if not (work / f"{job.name}.json").exists()]
        with _bar("Writing", total=len(jobs), initial=len(jobs) - len(left), unit="shard") as bar:
            for _ in in_parallel(functools.partial(_write, writer, work), left, workers):
                bar.update()
        reports = (json.loads((work / f"{job.name}.json").read_bytes()) for job in jobs)
        summary = writer.finish(tally, reports)
        shutil.rmtree(scratch)
    return summary


def corpus_units(
    inputs: Sequence[paths.PathLike], output: epath.Path, recipe: Recipe
) -> list[Unit]:
    """The output may lie in a folder of the input, and is no part of it."""
    recipe.mixture.check(inputs)
    units = find_units(inputs)
    return [unit for unit in units if not unit.name.startswith(f"{output}/")] or units


def signature(units: Sequence[Unit], tokenizer: Tokenizer, recipe: Recipe) -> str:
    """Equal for calls that write the same records."""
    more = filter(None, [recipe.reading.encoding, recipe.length_shares, recipe.reading.steps])
    return _digest(units, tokenizer.fingerprint, recipe, *more)


@contextlib.contextmanager
def claimed(folder: epath.Path) -> Iterator[None]:
    """Takes a new or an unfinished folder, and marks it as unfinished until the block ends well."""
    with paths.exclusive(folder):
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if MANIFEST_FILE in names:
            raise UserError(f"{folder} already holds records. Name another --output, or delete it.")
        if names and UNFINISHED_FILE not in names:
            raise UserError(f"{folder} is not empty. Name a new folder as --output.")
        if not names:  # What is left of a folder that was emptied would pass for finished work.
            shutil.rmtree(_scratch(folder), ignore_errors=True)
        with paths.writing(folder):
            paths.write_text(folder / UNFINISHED_FILE, "Run bert-jax prepare again to finish.\n")
        yield
        (folder / UNFINISHED_FILE).unlink()


def remove_shards(folder: epath.Path) -> None:
    """Those that an unfinished `prepare` of other text or settings left."""
    for pattern in "train-*-*-*.tfrecord", "dev-*-*-*.tfrecord":
        for shard in paths.matching(folder, pattern):
            shard.unlink()


def _scratch(folder: epath.Path) -> pathlib.Path:
    if paths.is_remote(folder):  # A bucket cannot append.
        return pathlib.Path(tempfile.gettempdir(), f"bert_jax_{_digest(str(folder))}")
    return pathlib.Path(folder, ".scratch")


def _tokenize(
    units: Sequence[Unit], tokenizer: Tokenizer, recipe: Recipe, folder: pathlib.Path, workers: int
) -> list[pathlib.Path]:
    """Gives a file of parts for each chunk. It is named by its text, so mended input reuses it."""
    files, reading = [], recipe.reading
    settings = tokenizer.fingerprint, recipe.seed, max(recipe.max_lengths), reading, reading.steps

    def new_chunks(bar: tqdm.tqdm) -> Iterator[tuple[pathlib.Path, Chunk]]:
        for chunk in read_chunks(units, recipe):
            texts = hashlib.sha256("\0".join(raw.text for _, raw in chunk).encode()).hexdigest()
            files.append(folder / _digest(settings, texts, [(s, raw.kind) for s, raw in chunk]))
            if not _beside(files[-1]).exists():
                yield files[-1], chunk
            bar.update(sum(len(raw.text) for _, raw in chunk))

    with _bar("Reading", unit=" characters", unit_scale=True) as bar:
        task = functools.partial(_tokenize_chunk, tokenizer, recipe)
        collections.deque(in_parallel(task, new_chunks(bar), workers), maxlen=0)
    return files


def _tokenize_chunk(tokenizer: Tokenizer, recipe: Recipe, job: tuple[pathlib.Path, Chunk]) -> None:
    parts, tally = tokenize_chunk(job[1], tokenizer, recipe)
    _store(job[0], b"".join(part.to_bytes() for part in parts))
    _store(_beside(job[0]), json.dumps(vars(tally)).encode())


def _deal(chunks: Sequence[pathlib.Path], plan: Plan, work: pathlib.Path) -> None:
    waiting: dict[int, list[bytes]] = {b: [] for b in range(HELD_OUT_BUCKET, plan.buckets)}
    size = 0
    for number, chunk in enumerate(_bar("Shuffling", iterable=chunks, unit="chunk"), 1):
        with chunk.open("rb") as file:
            for part in read_parts(file):
                for bucket in plan.buckets_of(part):
                    waiting[bucket].append(part.to_bytes())
            size += file.tell()
        if size > _BUFFER_BYTES or number == len(chunks):
            with paths.writing(work):
                work.mkdir(exist_ok=True)
                for bucket, contents in waiting.items():
                    with (work / str(bucket)).open("ab") as out:
                        out.writelines(contents)
                    contents.clear()
            size = 0


def _write(writer: Writer, work: pathlib.Path, job: Job) -> None:
    with (work / str(job.bucket)).open("rb") as file:
        parts, duplicates = writer.distinct(job.bucket, read_parts(file))
    _store(work / f"{job.name}.json", json.dumps(writer.write(job, parts, duplicates)).encode())


def _store(file: pathlib.Path, content: bytes) -> None:
    """Whole or not at all, also when two workers are given equal chunks."""
    with paths.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with paths.replacing(epath.Path(file), f"{file.name}.{os.getpid()}.partial") as partial:
            partial.write_bytes(content)


def _beside(chunk: pathlib.Path) -> pathlib.Path:
    """The chunk's tally, which is written last."""
    return chunk.with_suffix(".json")


def _digest(*values: object) -> str:
    return hashlib.sha256(repr((_SCRATCH_VERSION, values)).encode()).hexdigest()[:24]


def _bar(title: str, **settings: object) -> tqdm.tqdm:
    return tqdm.tqdm(desc=title, disable=None, **settings)  # type: ignore[call-overload]
