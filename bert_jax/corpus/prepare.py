"""Turns a corpus into a folder of records on one machine, in bounded memory.

Workers clean and tokenize chunks of it (`tokenized`). Duplicates and repeated lines are found over
the whole (`sifting`). What is left is dealt into buckets on disk by a hash, which shuffles it
(`shuffle`). Workers then write each bucket's shards (`shards`). The costly work leaves files
behind, so a second start skips it.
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
from bert_jax.corpus import budget, hub_files, sifting
from bert_jax.corpus.counts import CorpusCounts, add_counts
from bert_jax.corpus.duplicates import HeldOut
from bert_jax.corpus.inputs import Unit, find_units
from bert_jax.corpus.parts import Cutter, note_drop, read_parts
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import Job, Writer, jobs_of
from bert_jax.corpus.shuffle import HELD_OUT_BUCKET, Plan, dealt, make_plan
from bert_jax.corpus.tokenized import CHUNK_CHARACTERS, Chunk, read_chunks, tokenize_chunk
from bert_jax.corpus.workers import in_parallel
from bert_jax.data.manifest import MANIFEST_FILE, UNFINISHED_FILE
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer

# Part of every name in the scratch folder, so that work in an older layout is done again.
_SCRATCH_VERSION = 2
_BUFFER_BYTES = 2**25

_log = logging.getLogger(__name__)


def prepare(
    inputs: Sequence[paths.PathLike],
    tokenizer: Tokenizer,
    output: paths.PathLike,
    recipe: Recipe | None = None,
    workers: int = 1,
) -> dict[str, float]:
    """Writes records for files, folders, globs, `hf://` or `tfds:NAME`. Gives the summary."""
    folder, recipe, names = paths.absolute(output), recipe or Recipe(), tuple(map(str, inputs))
    units = corpus_units(inputs, folder, tokenizer, recipe)
    with claimed(folder):
        scratch = _scratch(folder)
        work = scratch / f"buckets-{signature(units, tokenizer, recipe)}"
        if (work / "tally.json").exists():
            _log.info("The text has been read before. Going on with the shards.")
            tally = CorpusCounts(**json.loads((work / "tally.json").read_bytes()))
            plan = make_plan(tally, recipe, names)
        else:
            if not scratch.exists():
                budget.check_space(units, recipe, scratch, folder)
            for stale in scratch.glob("buckets-*"):
                shutil.rmtree(stale)
            remove_shards(folder)
            chunks = _tokenize(units, tokenizer, recipe, scratch / "chunks", workers)
            with paths.writing(work):
                tally, plan = _shuffle(chunks, tokenizer, recipe, names, work)
            _store(work / "tally.json", json.dumps(vars(tally)).encode())
        shutil.rmtree(scratch / "chunks", ignore_errors=True)

        writer = Writer(str(folder), names, tokenizer, recipe, plan, revisions_of(units))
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
    inputs: Sequence[paths.PathLike], output: epath.Path, tokenizer: Tokenizer, recipe: Recipe
) -> list[Unit]:
    """The output may lie in a folder of the input, and is no part of it."""
    recipe.mixture.check(inputs)
    units = find_units(inputs)
    units = [unit for unit in units if not unit.name.startswith(f"{output}/")] or units
    return budget.for_tokens(units, tokenizer, recipe) if recipe.tokens else units


def revisions_of(units: Sequence[Unit]) -> tuple[str, ...]:
    on_hub = (unit.name for unit in units if unit.name.startswith(hub_files.PREFIX))
    return tuple(dict.fromkeys(map(hub_files.revision_of, on_hub)))


def signature(units: Sequence[Unit], tokenizer: Tokenizer, recipe: Recipe) -> str:
    """Equal for calls that write the same records."""
    return _digest(units, tokenizer.fingerprint, recipe)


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
    """Gives a file of documents for each chunk, named by its text, for mended input to reuse."""
    files, settings = [], (tokenizer.fingerprint, recipe.seed, recipe.nsp, recipe.reading)

    def new_chunks(bar: tqdm.tqdm) -> Iterator[tuple[pathlib.Path, Chunk]]:
        for group in _groups(units):
            # A large file whose chunks are all there is not read, or downloaded, again.
            listed = folder / f"{_digest(settings, group)}.list"
            own = [folder / name for name in listed.read_text().split()] if listed.exists() else []
            if not (own and all(_beside(file).exists() for file in own)):
                own = []
                for chunk in read_chunks(group, recipe):
                    texts = hashlib.sha256(
                        "\0".join(raw.text for _, raw in chunk).encode()
                    ).digest()
                    rest = [(source, raw.kind, raw.columns) for source, raw in chunk]
                    own.append(folder / _digest(settings, texts, rest))
                    if not _beside(own[-1]).exists():
                        yield own[-1], chunk
                    bar.update(sum(len(raw.text) for _, raw in chunk))
                _store(listed, " ".join(file.name for file in own).encode())
            files.extend(own)

    with _bar("Reading", unit=" characters", unit_scale=True) as bar:
        task = functools.partial(_tokenize_chunk, tokenizer, recipe)
        collections.deque(in_parallel(task, new_chunks(bar), workers), maxlen=0)
    return files


def _groups(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """A large file is read on its own, and small ones together."""
    group, size = [], 0
    for unit in units:
        group.append(unit)
        if (size := size + (unit.size if unit.stamp else CHUNK_CHARACTERS)) >= CHUNK_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _tokenize_chunk(tokenizer: Tokenizer, recipe: Recipe, job: tuple[pathlib.Path, Chunk]) -> None:
    documents, tally = tokenize_chunk(job[1], tokenizer, recipe)
    _store(job[0], b"".join(document.to_bytes() for document in documents))
    _store(_beside(job[0]), json.dumps(vars(tally)).encode())


def _shuffle(
    chunks: Sequence[pathlib.Path],
    tokenizer: Tokenizer,
    recipe: Recipe,
    inputs: Sequence[str],
    work: pathlib.Path,
) -> tuple[CorpusCounts, Plan]:
    """Fills a file in `work` for each bucket."""
    sifted = sifting.sift(chunks, work / "sifting", recipe.dedup)
    cutter = Cutter(tokenizer, recipe.seed, max(recipe.max_lengths), sifted.repeated_lines)

    def tallies() -> Iterator[CorpusCounts]:
        for chunk, documents in zip(chunks, sifted.by_chunk(), strict=True):
            tally = CorpusCounts(**json.loads(_beside(chunk).read_bytes()))
            for document, why in documents:
                if why:
                    note_drop(tally, why, document, tokenizer)
                else:
                    cutter.count(document, tally)
            yield tally

    plan = make_plan(tally := add_counts(tallies()), recipe, inputs)
    held_out = HeldOut(sifted.signatures(plan.held_out_documents))
    waiting: dict[int, list[bytes]] = {b: [] for b in range(HELD_OUT_BUCKET, plan.buckets)}
    size, bar = 0, _bar("Shuffling", iterable=sifted.by_chunk(), total=len(chunks), unit="chunk")
    for number, documents in enumerate(bar, 1):
        for document in (document for document, why in documents if not why):
            for bucket, content in dealt(document, cutter, plan, held_out, tally):
                waiting[bucket].append(content)
                size += len(content)
        if size > _BUFFER_BYTES or number == len(chunks):
            for bucket, contents in waiting.items():
                with (work / str(bucket)).open("ab") as file:
                    file.writelines(contents)
                contents.clear()
            size = 0
    shutil.rmtree(work / "sifting")
    return tally, plan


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
