"""The stages of `prepare` as an Apache Beam pipeline, which writes the same records."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam import CombineGlobally
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsIter, AsSingleton, TaggedOutput

from bert_jax import paths
from bert_jax.corpus import duplicates, parts
from bert_jax.corpus.counts import CorpusCounts, add_counts
from bert_jax.corpus.inputs import Unit
from bert_jax.corpus.parts import Cutter, note_drop, read_parts
from bert_jax.corpus.prepare import claimed, corpus_units, remove_shards, revisions_of
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import Report, Writer, jobs_of
from bert_jax.corpus.shuffle import dealt, make_plan
from bert_jax.corpus.tokenized import Chunk, Tokenized, read_chunks, tokenize_chunk
from bert_jax.data.manifest import MANIFEST_FILE
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer


def prepare(
    inputs: Sequence[paths.PathLike],
    tokenizer: Tokenizer,
    output: paths.PathLike,
    recipe: Recipe,
    options: Sequence[str],
) -> dict[str, float]:
    """`options` are Beam's flags. Its workers need bert_jax, and must reach inputs and output."""
    folder, names = paths.absolute(output), tuple(map(str, inputs))
    units = corpus_units(inputs, folder, tokenizer, recipe)
    try:
        pipeline = beam.Pipeline(options=PipelineOptions(list(options)))
    except (ValueError, ImportError) as error:  # An unknown runner, or one that lacks something.
        raise UserError(f"Beam refuses the flags of --beam: {error}") from None
    with claimed(folder):
        remove_shards(folder)
        with pipeline:
            _stages(pipeline, units, names, str(folder), tokenizer, recipe)
        return paths.read_json(folder / MANIFEST_FILE)["summary"]


def _stages(
    pipeline: Any,
    units: Sequence[Unit],
    names: tuple[str, ...],
    output: str,
    tokenizer: Tokenizer,
    recipe: Recipe,
) -> None:
    tallies = []

    def counted(given: Any, name: str, function: Any, *arguments: Any) -> Any:
        """A stage that also gives tallies."""
        outputs = given | name >> beam.FlatMap(function, *arguments).with_outputs("tallies")
        tallies.append(AsSingleton(outputs.tallies | f"{name}: sum" >> CombineGlobally(add_counts)))
        return outputs[None]

    def total(name: str) -> Any:
        start = pipeline | f"{name}: start" >> beam.Create([CorpusCounts()])
        return start | name >> beam.Map(lambda *each: add_counts(each), *tallies)

    chunks = (
        pipeline
        | beam.Create(units)
        | "Read" >> beam.FlatMap(lambda unit: read_chunks([unit], recipe))
        | beam.Reshuffle()  # So that many workers share the chunks of one large file.
    )
    by_key = counted(chunks, "Tokenize", _tokenize, tokenizer, recipe) | "Key" >> beam.GroupByKey()
    keyed = counted(by_key, "Drop copies", _one_of, tokenizer)
    copies = (
        keyed
        | "Bands" >> beam.FlatMap(_bands, recipe.dedup)
        | "By band" >> beam.GroupByKey()
        | "Compare" >> beam.FlatMap(_near_copies)
    )
    documents = counted((keyed, copies) | beam.CoGroupByKey(), "Drop near", _unless_copy, tokenizer)

    count = AsSingleton(documents | beam.combiners.Count.Globally())
    cutter = AsSingleton(
        documents
        | "Lines"
        >> beam.FlatMap(lambda x: map(hex, parts.distinct_lines(x)) if recipe.dedup else ())
        | beam.combiners.Count.PerElement()
        | beam.Filter(lambda line, n: line[1] >= parts.fewest_repeats(n), count)
        | beam.Keys()
        | beam.combiners.ToList()
        | beam.Map(_cutter, tokenizer, recipe)
    )
    counted(documents, "Count", _count, cutter)
    revisions = revisions_of(units)
    writers = total("Tally") | "Plan" >> beam.Map(
        lambda x: Writer(output, names, tokenizer, recipe, make_plan(x, recipe, names), revisions)
    )
    writer = AsSingleton(writers)
    held_out = AsSingleton(
        documents
        | "Held out" >> beam.Filter(lambda x, own: x.key in own.plan.held_out_documents, writer)
        | "Signatures" >> beam.Map(lambda document: document.signature)
        | "All signatures" >> beam.combiners.ToList()
        | beam.Map(duplicates.HeldOut)
    )
    buckets = counted(documents, "Deal", _deal, cutter, writer, held_out) | beam.GroupByKey()
    reports = buckets | "Write" >> beam.FlatMap(_write, writer)
    _ = writers | beam.Map(Writer.finish, AsSingleton(total("Last tally")), AsIter(reports))


def _tokenize(chunk: Chunk, tokenizer: Tokenizer, recipe: Recipe) -> Iterator[Any]:
    documents, tally = tokenize_chunk(chunk, tokenizer, recipe)
    yield from ((document.key, document) for document in documents)
    yield TaggedOutput("tallies", tally)


def _one_of(group: tuple[str, Iterable[Tokenized]], tokenizer: Tokenizer) -> Iterator[Any]:
    tally, copies = CorpusCounts(), iter(group[1])
    kept = next(copies)
    for other in copies:
        kept, dropped = sorted([kept, other], key=lambda document: document.rank)
        note_drop(tally, parts.COPY, dropped, tokenizer)
    yield from [(kept.key, kept), TaggedOutput("tallies", tally)]


def _bands(keyed: tuple[str, Tokenized], dedup: bool) -> Iterator[Any]:
    key, document = keyed
    for band in duplicates.bands(document.signature[None])[0] if dedup else ():
        yield hex(band), (key, document.rank, document.signature.tobytes())


def _near_copies(group: tuple[str, Iterable[Any]]) -> Iterator[tuple[str, bool]]:
    keys, ranks, contents = zip(*group[1], strict=True)
    if len(keys) > 1:
        signatures = np.frombuffer(b"".join(contents), np.uint16).reshape(len(keys), -1)
        copies = duplicates.later_copies(
            np.zeros(len(keys)), np.array(ranks), signatures.__getitem__
        )
        yield from ((keys[i], True) for i in copies)


def _unless_copy(group: tuple[str, Any], tokenizer: Tokenizer) -> Iterator[Any]:
    (document,), marks = group[1]
    if not any(marks):
        yield document
        return
    note_drop(tally := CorpusCounts(), parts.NEAR_COPY, document, tokenizer)
    yield TaggedOutput("tallies", tally)


def _cutter(lines: list[str], tokenizer: Tokenizer, recipe: Recipe) -> Cutter:
    """Hashes travel as text, since Beam's integers have a sign."""
    repeated = np.array(sorted(int(line, 16) for line in lines), np.uint64)
    return Cutter(tokenizer, recipe.seed, max(recipe.max_lengths), repeated)


def _count(document: Tokenized, cutter: Cutter) -> Iterator[Any]:
    cutter.count(document, tally := CorpusCounts())
    yield TaggedOutput("tallies", tally)


def _deal(
    document: Tokenized, cutter: Cutter, writer: Writer, held_out: duplicates.HeldOut
) -> Iterator[Any]:
    yield from dealt(document, cutter, writer.plan, held_out, tally := CorpusCounts())
    yield TaggedOutput("tallies", tally)


def _write(group: tuple[int, Iterable[bytes]], writer: Writer) -> Iterator[Report]:
    bucket, contents = group
    found = (part for content in contents for part in read_parts(io.BytesIO(content)))
    own, copies = writer.distinct(bucket, found)
    return (writer.write(job, own, copies) for job in jobs_of(bucket, writer.recipe))
