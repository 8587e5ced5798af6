"""The stages of `prepare` as an Apache Beam pipeline, which writes the same records."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from bert_jax import paths
from bert_jax.corpus.prepare import claimed, corpus_units, remove_shards
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import Report, Writer, jobs_of
from bert_jax.corpus.shuffle import make_plan
from bert_jax.corpus.tokenized import (
    Chunk,
    Part,
    add_counts,
    read_chunks,
    read_parts,
    tokenize_chunk,
)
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
    units, place = corpus_units(inputs, folder, recipe), str(folder)
    try:
        pipeline = beam.Pipeline(options=PipelineOptions(list(options)))
    except (ValueError, ImportError) as error:  # An unknown runner, or one that lacks something.
        raise UserError(f"Beam refuses the flags of --beam: {error}") from None
    with claimed(folder):
        remove_shards(folder)
        with pipeline:
            tokenized = (
                pipeline
                | beam.Create(units)
                | "Read" >> beam.FlatMap(lambda unit: read_chunks([unit], recipe))
                | beam.Reshuffle()  # So that many workers share the chunks of one large file.
                | "Tokenize" >> beam.FlatMap(_tokenize, tokenizer, recipe).with_outputs("tallies")
            )
            tally = tokenized.tallies | beam.CombineGlobally(add_counts)
            writer = tally | "Plan" >> beam.Map(
                lambda total: Writer(
                    place, names, tokenizer, recipe, make_plan(total, recipe, names)
                )
            )
            reports = (
                tokenized[None]
                | "Deal" >> beam.FlatMap(_deal, beam.pvalue.AsSingleton(writer))
                | beam.GroupByKey()
                | "Write" >> beam.FlatMap(_write, beam.pvalue.AsSingleton(writer))
            )
            _ = writer | "Finish" >> beam.Map(
                Writer.finish, beam.pvalue.AsSingleton(tally), beam.pvalue.AsIter(reports)
            )
        return paths.read_json(folder / MANIFEST_FILE)["summary"]


def _tokenize(chunk: Chunk, tokenizer: Tokenizer, recipe: Recipe) -> Iterator[Any]:
    parts, tally = tokenize_chunk(chunk, tokenizer, recipe)
    yield from parts
    yield beam.pvalue.TaggedOutput("tallies", tally)


def _deal(part: Part, writer: Writer) -> Iterator[tuple[int, bytes]]:
    return ((bucket, part.to_bytes()) for bucket in writer.plan.buckets_of(part))


def _write(group: tuple[int, Iterable[bytes]], writer: Writer) -> Iterator[Report]:
    bucket, contents = group
    found = (part for content in contents for part in read_parts(io.BytesIO(content)))
    parts, duplicates = writer.distinct(bucket, found)
    return (writer.write(job, parts, duplicates) for job in jobs_of(bucket, writer.recipe))
