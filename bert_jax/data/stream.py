"""The training order of records, as a function of the seed and the step alone.

A batch is cut into lanes, whose number depends on the batch size and not on the mesh. Each epoch
shuffles the files, lays them end to end and gives every lane an equal stretch, so that an epoch
shows every record once. A lane shuffles its stretch in small windows. Where a lane stands at any
step follows by arithmetic from the files' record counts, so a resume skips within one file only.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import numpy as np

from bert_jax.data.ahead import fetched_ahead
from bert_jax.data.tfrecords import Split, parse, read_in_order, unreadable
from bert_jax.runtime.process import tensorflow

_MAX_LANES = 64
_WINDOW = 256
# The reading plan is a table in memory, so it is made for this many epochs at a time.
_EPOCHS_IN_PLAN = 64
_BATCHES_AHEAD, _TOKENS_AHEAD = 32, 2**22


def training_batches(
    split: Split, batch_size: int, seed: int, start: int, stop: int, rows: np.ndarray | None = None
) -> Iterator[dict[str, np.ndarray]]:
    """The batches of steps `start` up to `stop`. With `rows`, only those, from their own lanes."""
    tf = tensorflow()
    stride = max(1, _EPOCHS_IN_PLAN * split.rows // batch_size)
    share = batch_size // math.gcd(batch_size, _MAX_LANES)
    rows = np.arange(batch_size) if rows is None else rows
    own = np.unique(rows // share)
    wanted = np.searchsorted(own, rows // share) * share + rows % share
    lanes, step = batch_size // share, start
    depth = max(1, min(_BATCHES_AHEAD, _TOKENS_AHEAD // (len(rows) * split.shape.length)))
    try:
        for first in range(start, stop, stride):
            records = _records(split, lanes, own, share, seed, first, min(stride, stop - first))
            batches = parse(records.map(lambda batch: tf.gather(batch, wanted)), split.shape)
            for batch in _read_ahead(batches, depth):
                yield batch
                step += 1
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError):
        # tf.data does not say which file is damaged. It is one that the lanes have just reached.
        plans = _plan(split, lanes, own.tolist(), seed, step * share, share + _WINDOW)
        reached = sorted({split.shards[span[0]].path for plan in plans for span in plan})
        for _ in read_in_order(reached, split.shape, 1024):
            pass
        raise
    except tf.errors.OpError as error:
        raise unreadable(f"A file in {split.shards[0].path.rpartition('/')[0]}", error) from None


def _read_ahead(batches: Iterator[Any], depth: int) -> Iterator[Any]:
    """A bucket sends a whole shard in one blocking read, which would otherwise stall every host.

    tf.data's own `prefetch` prints warnings whenever the steps are slower than the reading.
    """
    pool = futures.ThreadPoolExecutor(1, "records")
    try:
        yield from fetched_ahead(lambda: next(batches, None), pool, depth)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _records(
    split: Split, lanes: int, own: np.ndarray, share: int, seed: int, start: int, steps: int
) -> Any:
    """Batches of `share` records from each of the lanes in `own`."""
    tf = tensorflow()
    plans = _plan(split, lanes, own.tolist(), seed, start * share, steps * share)
    table = tf.constant(np.concatenate(plans), tf.int64)
    bounds = tf.constant(np.cumsum([0, *map(len, plans)]))
    files = tf.constant([shard.path for shard in split.shards])

    def read_span(span: Any) -> Any:
        file, offset, count, epoch, done = tf.unstack(span, 5)

        def shuffle(index: Any, window: Any) -> Any:
            key = tf.stack([epoch * 2**31 + seed, file * 2**32 + offset + index * _WINDOW])
            order = tf.argsort(tf.random.stateless_uniform(tf.shape(window), key, alg="philox"))
            return tf.gather(window, order)

        records = tf.data.TFRecordDataset(files[file], buffer_size=2**20).skip(offset).take(count)
        return records.batch(_WINDOW).enumerate().map(shuffle).unbatch().skip(done)

    def read_lane(lane: Any) -> Any:
        spans = table[bounds[lane] : bounds[lane + 1]]
        return tf.data.Dataset.from_tensor_slices(spans).flat_map(read_span)

    interleaved = tf.data.Dataset.range(len(own)).interleave(read_lane, len(own), share)
    return interleaved.batch(len(own) * share, drop_remainder=True).take(steps)


def _plan(
    split: Split, lanes: int, own: list[int], seed: int, skip: int, need: int
) -> list[list[list[int]]]:
    """For each of `own`, the spans that hold its next `need` records after the first `skip`.

    A span is [file, first record, record count, epoch, records of it already seen].
    """
    rows = np.array([shard.rows for shard in split.shards])
    total = split.rows

    @functools.cache
    def layout(epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.RandomState([seed, epoch]).permutation(len(rows))
        return order, np.cumsum(rows[order])

    def spans(lane: int) -> Iterator[list[int]]:
        # Lanes take the stretches in turn, so in `lanes` epochs each reads exactly `total` records.
        cycles, done = divmod(skip, total)
        left = need
        for epoch in itertools.count(cycles * lanes):
            turn = (lane + epoch) % lanes
            at, end = turn * total // lanes, (turn + 1) * total // lanes
            if done >= end - at:
                done -= end - at
                continue
            order, ends = layout(epoch)
            while at < end:
                i = int(np.searchsorted(ends, at, side="right"))
                count = min(end, int(ends[i])) - at
                if done < count:
                    yield [int(order[i]), at - int(ends[i] - rows[order[i]]), count, epoch, done]
                    left -= count - done
                    if left <= 0:
                        return
                done = max(0, done - count)
                at += count

    return [list(spans(lane)) for lane in own]
