"""The last stage of `prepare`: a bucket of parts becomes a shard for each length and pass."""

import collections
import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bert_jax import paths
from bert_jax.corpus import report as reporting
from bert_jax.corpus.counts import CorpusCounts, by_name
from bert_jax.corpus.examples import Pair, ordered_pairs, sentence_pairs, stretches
from bert_jax.corpus.parts import COPY, Part
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shuffle import HELD_OUT_BUCKET, Plan
from bert_jax.data import masking
from bert_jax.data.manifest import Records, warn_of_short_documents, write_manifest
from bert_jax.data.packing import join, lay_out, pack
from bert_jax.data.tfrecords import Shape, Shard, Split, write_shard
from bert_jax.errors import UserError
from bert_jax.text import writing_systems
from bert_jax.text.tokenizer import Tokenizer

_BLOCK_TOKENS = 2**17
# Full rows would have half of their tokens past the middle. Any text trains the first positions.
_TRAINED_SHARE, _ALWAYS_REACHED = 0.1, 512

# What a job wrote and counted, as JSON values.
Report = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    bucket: int
    length: int
    turn: int

    @property
    def split(self) -> str:
        return "dev" if self.bucket == HELD_OUT_BUCKET else "train"

    @property
    def name(self) -> str:
        return f"{self.split}-{self.length}-{max(self.bucket, 0):05d}-{self.turn:03d}"


def row_shape(length: int, recipe: Recipe, mean_length: float = math.inf) -> Shape:
    """By default, rows have the original's 20 predictions at length 128, and 80 at 512."""
    # Short documents need more slots to fill a row.
    slots = max(min(max(length // 32, 2), 16), math.ceil(min(2 * length / mean_length, length / 8)))
    return Shape(length, recipe.masking.predictions(length), slots if recipe.packed else 1)


def jobs_of(bucket: int, recipe: Recipe) -> list[Job]:
    turns = range(1 if bucket == HELD_OUT_BUCKET else recipe.dupe_factor)
    return [Job(bucket, length, t) for length in sorted(set(recipe.max_lengths)) for t in turns]


@dataclasses.dataclass(frozen=True)
class Writer:
    """All that the jobs share. Whichever worker or machine runs one, it writes the same bytes."""

    output: str
    inputs: tuple[str, ...]
    tokenizer: Tokenizer
    recipe: Recipe
    plan: Plan
    # ORG/NAME@COMMIT, of each data set from the Hub.
    revisions: tuple[str, ...] = ()

    def distinct(self, bucket: int, parts: Iterable[Part]) -> tuple[list[Part], int]:
        """The bucket's own parts, each once and in order, and the number of duplicates."""
        kept: dict[str, Part] = {}
        barred, count = set(), 0
        for part in parts:
            count += 1
            kept[part.key] = min(kept.get(part.key, part), part, key=_precedence)
            if bucket != HELD_OUT_BUCKET and self.plan.is_held_out(part):
                barred.add(part.key)
        return [kept[key] for key in sorted(kept.keys() - barred)], count - len(kept)

    def write(self, job: Job, parts: Sequence[Part], duplicates: int) -> Report:
        """Takes what `distinct` gives."""
        report: Report = {"job": vars(job), "counts": {}}
        if job == jobs_of(job.bucket, self.recipe)[0]:
            report |= self._census(job, parts, duplicates)
        if job.split == "train":
            if self.recipe.length_shares:
                parts = _by_length(parts, self.recipe)[job.length]
            parts = [
                part
                for part in parts
                for _ in range(self._uses(part, job.turn + 1) - self._uses(part, job.turn))
            ]
        if not parts:
            return report
        rng = random.Random(f"{self.recipe.seed} {job.name}")
        cut = {"nsp": sentence_pairs, "sop": ordered_pairs, "": stretches}[self.recipe.pairs]
        specials = self.tokenizer.specials(1 + self.recipe.nsp)
        pairs = list(cut(parts, job.length - specials, rng))
        lengths = [len(p.a) + (0 if p.b is None else len(p.b)) + specials for p in pairs]
        path = paths.absolute(self.output) / f"{job.name}.tfrecord"
        with paths.writing(path):
            shard = write_shard(path, self._rows(pairs, lengths, self._shape(job.length), rng))
        past = {str(n): sum(max(size - n, 0) for size in lengths) for n in _halves(job.length)}
        return report | {"shard": vars(shard), "tokens": sum(lengths), "past": past}

    def finish(self, tally: CorpusCounts, reports: Iterable[Report]) -> dict[str, float]:
        """Writes the manifest, which makes the folder whole. Gives the summary."""
        counts = collections.Counter(by_name(tally.counts))
        token_counts = np.zeros(len(self.tokenizer), np.int64)
        shards = collections.defaultdict(list)
        filled: collections.Counter[tuple[str, int]] = collections.Counter()
        past: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for report in reports:
            job = Job(**report["job"])
            counts.update(report["counts"])
            token_counts += report.get("token_counts", 0)
            if "shard" in report:
                shards[job.split, job.length].append(Shard(**report["shard"]))
                filled[job.split, job.length] += report["tokens"]
                past[job.split, job.length].update(report["past"])
        splits = {
            key: Split(
                self._shape(key[1]),
                tuple(sorted(found, key=lambda shard: shard.path)),
                _reach(key[1], filled[key], past[key]),
            )
            for key, found in sorted(shards.items())
        }
        train, dev = ([s for (name, _), s in splits.items() if name == n] for n in ("train", "dev"))
        if not train:
            raise UserError("No text is left for training. Lower --held-out, or give more text.")
        if empty := sorted(set(self.recipe.max_lengths) - {split.shape.length for split in train}):
            raise UserError(
                f"There are too few documents to share out, so rows of {empty[0]} get none. Give "
                "more text, or one length."
            )

        summary: dict[str, float] = {name: n for name, n in sorted(counts.items()) if n}
        summary["% [UNK]"] = 100 * float(token_counts[self.tokenizer.unk_id] / token_counts.sum())
        for (name, length), split in splits.items():
            summary[f"{name} rows of {length}"] = split.rows
            summary[f"% fill of {name} rows of {length}"] = (
                100 * filled[name, length] / (split.rows * length)
            )
        writing_systems.warn_of_losses(summary)
        warn_of_short_documents(train)
        if self.recipe.masking.whole_word or self.recipe.masking.spans:
            writing_systems.warn_of_unspaced_words(self.tokenizer, token_counts)
        recipe = dataclasses.asdict(self.recipe)
        del recipe["reading"]["ends_matter"]
        recipe["reading"]["steps"] = [step.name for step in self.recipe.reading.steps]
        details: Report = {"recipe": recipe, "pairs": self.recipe.pairs, "summary": summary}
        details |= {"report": reporting.of_inputs(tally, self.inputs), "revisions": self.revisions}
        records = Records(tuple(train), tuple(dev), token_counts)
        with paths.writing(folder := paths.absolute(self.output)):
            write_manifest(folder, records, self.tokenizer, details)
        return summary

    def _shape(self, length: int) -> Shape:
        return row_shape(length, self.recipe, self.plan.mean_length)

    def _uses(self, part: Part, turns: int) -> int:
        """How often the first passes use a part. Parts take turns where a pass leaves some out."""
        return math.floor(turns * self.plan.repeats[part.source] + int(part.key[24:], 16) / 2**32)

    def _census(self, job: Job, parts: Sequence[Part], duplicates: int) -> Report:
        if job.split == "dev":
            return {"counts": {"held-out tokens": sum(len(part.ids) for part in parts)}}
        counts = collections.Counter({COPY: duplicates})
        token_counts = np.zeros(len(self.tokenizer))
        passes, mixed = self.recipe.dupe_factor, set(self.plan.repeats) - {0, 1}
        for part in parts:
            uses, size = self._uses(part, passes), len(part.ids)
            np.add.at(token_counts, part.ids, uses / passes)
            counts["training tokens" if uses else "dropped: tokens that no pass drew"] += size
            if mixed:
                counts[f"tokens in all passes from {self.inputs[part.source]}"] += uses * size
        return {"counts": counts, "token_counts": token_counts.round().astype(int).tolist()}

    def _rows(
        self, pairs: Sequence[Pair], lengths: list[int], shape: Shape, rng: random.Random
    ) -> Iterator[dict[str, np.ndarray]]:
        """Packed, shuffled and masked, a block at a time."""
        scheme = self.recipe.masking
        costs = np.minimum(scheme.count(np.array(lengths)), shape.predictions).tolist()
        rows = pack(lengths, shape.length, shape.slots, costs, shape.predictions)
        rng.shuffle(rows)
        examples = [join(self.tokenizer, pair.a, pair.b) for pair in pairs]
        random_b = np.array([pair.random_b for pair in pairs], np.int32)
        seed, height = rng.getrandbits(63), max(1, _BLOCK_TOKENS // shape.length)
        for start in range(0, len(rows), height):
            batch = lay_out(examples, rows[start : start + height], shape.length, shape.slots)
            batch["nsp_labels"] = random_b[batch["example_ids"]] * (batch["example_weights"] > 0)
            places = np.arange(start, start + len(batch["token_ids"]))
            yield masking.mask(batch, self.tokenizer, scheme, shape.predictions, [seed], places)


def _halves(length: int) -> list[int]:
    """Half of it, a quarter, and so on."""
    return [length >> i for i in range(1, 16) if length >> i >= _ALWAYS_REACHED]


def _reach(length: int, tokens: int, past: Mapping[str, int]) -> int:
    """The length, or the first of its halves that has enough of the tokens past its middle."""
    for half in _halves(length):
        if past[str(half)] >= _TRAINED_SHARE * tokens:
            break
        length = half
    return length


def _by_length(parts: Sequence[Part], recipe: Recipe) -> dict[int, list[Part]]:
    """Gives each part to one length. Long rows take those that fill them, then the longest."""
    shares = sorted(zip(recipe.max_lengths, recipe.length_shares, strict=True))
    left, found = list(parts), {}
    while len(shares) > 1:
        whole = sum(share for _, share in shares)
        length, share = shares.pop()
        left.sort(key=lambda part: (-min(len(part.ids), length), part.key))
        ends = np.cumsum([len(part.ids) for part in left])
        count = int(np.searchsorted(ends, ends[-1] * share / whole)) + 1 if left else 0
        count = max(0, min(count, len(left) - len(shares)))
        found[length], left = left[:count], left[count:]
    return found | {shares[0][0]: left}


def _precedence(part: Part) -> tuple[int, str, int, bytes]:
    """Which of several duplicates stays does not depend on the order in which they come."""
    return part.source, part.document, len(part.ends), part.ends.tobytes()
