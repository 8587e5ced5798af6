"""Pre-training's batches: records in phases, with their stored masks or with new ones.

Beside the encoder's four inputs, a batch has `mlm_places`, `mlm_labels` and `mlm_weights`, each
[rows, predictions], and `cls_places`, `nsp_labels` and `example_weights`, each [rows, examples].
A weight of 0 marks an entry that is not in use.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bert_jax.data import masking, mixing, stream
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking
from bert_jax.data.packing import Arrays, pad_rows
from bert_jax.data.tfrecords import Shape, Split, read_in_order
from bert_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Phase:
    split: Split
    batch_size: int
    # The steps done before it, and at its end.
    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class MaskRateSchedule:
    """The mask rate moves linearly to `rate` from step `first` to the run's `last`."""

    rate: float
    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class Reader:
    records: Records
    tokenizer: Tokenizer
    # The masks that training wants. If they are not the records', they are drawn at read time.
    masking: Masking
    redraw: bool
    # A token is chosen in proportion to its count to the power of minus this.
    smoothing: float
    seed: int
    rate_schedule: MaskRateSchedule | None = None
    # Leaves no room for more predictions than a row can have. That would move dropout's draws.
    fewest_predictions: bool = False
    # Of the records' sources.
    weights: mixing.Weights = mixing.Weights()

    def masking_at(self, step: int) -> Masking:
        if not (schedule := self.rate_schedule) or step <= schedule.first:
            return self.masking
        rate = np.interp(step, (schedule.first, schedule.last), (self.masking.rate, schedule.rate))
        return dataclasses.replace(self.masking, rate=float(rate))

    def shape(self, phase: Phase) -> Shape:
        """Of the rows that training gets."""
        ends = self.masking_at(phase.first), self.masking_at(phase.last)
        return self._shape(phase.split.shape, max(ends, key=lambda scheme: scheme.rate))

    def _shape(self, stored: Shape, scheme: Masking) -> Shape:
        if scheme.rate == self.records.masking.rate:
            return stored
        # Rounding may give each example of a row one more prediction than its share.
        predictions = scheme.predictions(stored.length) + stored.slots
        if self.fewest_predictions:
            most = stored.length * scheme.rate + stored.slots * max(0.5, 1 - 2 * scheme.rate)
            predictions = min(predictions, int(most + 1e-6))
        return dataclasses.replace(stored, predictions=predictions)

    def training(
        self, phases: Sequence[Phase], start: int, own_rows: Callable[[int], np.ndarray] = np.arange
    ) -> Iterator[Arrays]:
        """The batches from a step on. Rows that `own_rows` does not give are left as 0."""
        counts, weights = self.records.token_counts, None
        if self.smoothing and counts is not None:
            weights = (counts.max() / np.maximum(counts, 1)) ** self.smoothing
        redraw = (
            self.redraw
            or self.smoothing
            or self.rate_schedule
            or self.masking != self.records.masking
        )
        for phase in (phase for phase in phases if max(start, phase.first) < phase.last):
            size, first = phase.batch_size, max(start, phase.first)
            rows, predictions = own_rows(size), self.shape(phase).predictions
            for step, batch in enumerate(self._stored(phase, first, rows), first):
                if redraw:
                    clean, seed = masking.unmask(batch), [self.seed, step]
                    batch = masking.mask(
                        clean,
                        self.tokenizer,
                        self.masking_at(step),
                        predictions,
                        seed,
                        rows,
                        weights,
                    )
                yield batch if len(rows) == size else _among_zeros(batch, rows, size)

    def _stored(self, phase: Phase, start: int, rows: np.ndarray) -> Iterator[Arrays]:
        shape, order = phase.split.shape, (phase.batch_size, self.seed)
        span = start - phase.first, phase.last - phase.first
        if not self.records.sources:
            return stream.training_batches(phase.split, *order, *span, rows)
        decay_start = self.weights.decay_start - phase.first
        weights = dataclasses.replace(self.weights, decay_start=decay_start)
        splits = mixing.splits_of(self.records, shape.length)
        return mixing.training_batches(splits, weights, shape, *order, *span, rows)

    def _every_source(self, split: Split, size: int) -> Iterator[Arrays]:
        """A batch is of one source, which "sources" marks among all that the split has rows of."""
        if not (sources := sources_in(self.records, split)):
            yield from every_row(split, size)
        for number, own in enumerate(sources.values()):
            marks = np.tile(np.arange(len(sources)) == number, (size, 1)).astype(np.float32)
            for batch in every_row(own, size):
                yield mixing.widened(batch, split.shape) | {"sources": marks}

    def held_out(self, split: Split, size: int, remask: bool) -> Iterator[Arrays]:
        """With the stored masks, so that runs compare, unless the objective must `remask`."""
        predictions, done = self._shape(split.shape, self.masking).predictions, 0
        for batch in self._every_source(split, size):
            if remask and self.masking != self.records.masking:
                rows, clean = done + np.arange(size), masking.unmask(batch)
                done += int(batch["segment_ids"].any(1).sum())
                batch = masking.mask(clean, self.tokenizer, self.masking, predictions, [0], rows)
            yield batch


def sources_in(records: Records, split: Split) -> dict[str, Split]:
    """The splits that one of a mixture is made of, by their folders' names."""
    each = ((name, own) for name, source in records.sources for own in source.train + source.dev)
    return {name: own for name, own in each if own.shards[0] in split.shards}


def every_row(split: Split, size: int) -> Iterator[Arrays]:
    """The rows of one of `Records.train` or `Records.dev`, in order, in batches of this size."""
    files = [shard.path for shard in split.shards]
    return (pad_rows(batch, size) for batch in read_in_order(files, split.shape, size))


def _among_zeros(batch: Arrays, rows: np.ndarray, size: int) -> Arrays:
    """Pages of zeros that nothing touches cost neither time nor memory."""
    whole = {key: np.zeros((size, *value.shape[1:]), value.dtype) for key, value in batch.items()}
    for key, value in batch.items():
        whole[key][rows] = value
    return whole
