"""The pre-training record: one row in a `tf.train.Example`.

The features are those of Google's create_pretraining_data.py. A packed row differs in two:
`input_mask` numbers the row's examples from 1, and `next_sentence_labels` has a slot for each.
So the original's records are packed rows with one slot, and one reader serves both.
"""

import dataclasses
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from bert_jax.data.packing import segment_layout
from bert_jax.errors import UserError
from bert_jax.runtime.process import tensorflow

# The record's feature for each key of a batch, and the field of `Shape` that is its size.
_FEATURES = {
    "token_ids": ("input_ids", "length"),
    "segment_ids": ("input_mask", "length"),
    "type_ids": ("segment_ids", "length"),
    "mlm_places": ("masked_lm_positions", "predictions"),
    "mlm_labels": ("masked_lm_ids", "predictions"),
    "mlm_weights": ("masked_lm_weights", "predictions"),
    "nsp_labels": ("next_sentence_labels", "slots"),  # 1 means that B is random
}


@dataclasses.dataclass(frozen=True)
class Shape:
    length: int
    predictions: int
    slots: int


@dataclasses.dataclass(frozen=True)
class Shard:
    path: str
    rows: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Split:
    """Files whose records have one shape."""

    shape: Shape
    shards: tuple[Shard, ...]
    # The positions that its documents are long enough to train. 0: it is not known.
    reach: int = 0
    # The share of the rows that is not padding.
    fill: float = 1.0

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


def write_shard(path: epath.Path, batches: Iterable[dict[str, np.ndarray]]) -> Shard:
    """Writes each row as a record, without TensorFlow, which would cost each worker 800 MB."""
    from tensorflow_datasets.proto import tf_example_pb2

    record = tf_example_pb2.Example()
    lists = [
        getattr(record.features.feature[name], "float_list" if "weights" in key else "int64_list")
        for key, (name, _) in _FEATURES.items()
    ]
    rows = 0
    with path.open("wb") as file:
        for batch in batches:
            framed: list[bytes] = []
            for row in zip(*(batch[key].tolist() for key in _FEATURES), strict=True):
                for values, numbers in zip(lists, row, strict=True):
                    del values.value[:]
                    values.value.extend(numbers)
                content = record.SerializeToString(deterministic=True)
                framed += _with_checksum(struct.pack("<Q", len(content))), _with_checksum(content)
            file.write(b"".join(framed))
            rows += len(batch["token_ids"])
    return Shard(str(path), rows, path.stat().length)


def _with_checksum(content: bytes) -> bytes:
    """TFRecord follows a length, and then its record, with a rotated and offset CRC-32C."""
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def parse(records: Any, shape: Shape) -> Iterator[dict[str, np.ndarray]]:
    """Turns a tf.data set of batched, serialised records into batches."""
    tf = tensorflow()
    spec = {
        name: tf.io.FixedLenFeature(
            [getattr(shape, size)], tf.float32 if key == "mlm_weights" else tf.int64
        )
        for key, (name, size) in _FEATURES.items()
    }
    options = tf.data.Options()
    # In TensorFlow 2.22 this pass crashes the process on a `skip` whose count is not a constant.
    options.experimental_optimization.noop_elimination = False
    # The loop prefetches to the devices. A second buffer would only warn whenever a step is slow.
    options.experimental_optimization.inject_prefetch = False
    # The tuner's thread can miss the end of a data set, which then waits for it for up to a minute.
    options.autotune.enabled = False
    parsed = records.map(lambda batch: tf.io.parse_example(batch, spec)).with_options(options)
    for features in parsed.as_numpy_iterator():
        yield _batch({key: features[name] for key, (name, _) in _FEATURES.items()}, shape)


def blank_batch(shape: Shape, rows: int) -> dict[str, np.ndarray]:
    sizes = {key: getattr(shape, size) for key, (_, size) in _FEATURES.items()}
    return _batch({key: np.zeros((rows, size), np.int8) for key, size in sizes.items()}, shape)


def _batch(stored: dict[str, np.ndarray], shape: Shape) -> dict[str, np.ndarray]:
    batch = {k: v.astype(np.float32 if k == "mlm_weights" else np.int32) for k, v in stored.items()}
    return batch | segment_layout(batch["segment_ids"], shape.slots)


def read_in_order(
    files: Sequence[str], shape: Shape, batch_size: int
) -> Iterator[dict[str, np.ndarray]]:
    """Every record once. A file that cannot be read is named in the error."""
    tf = tensorflow()
    for file in files:
        try:
            yield from parse(tf.data.TFRecordDataset(file).batch(batch_size), shape)
        except tf.errors.InvalidArgumentError:
            raise UserError(
                f"{file} has a record whose features are missing or not of {shape}. All the files "
                "of a split need one shape: remove this one, or write it again."
            ) from None
        except (tf.errors.OpError, IndexError) as error:
            raise _failure(file, error) from None


def count_records(file: str) -> int:
    """Verifies each record's checksum, and parses none."""
    tf = tensorflow()
    try:
        batches = tf.data.TFRecordDataset(file, buffer_size=2**20).batch(1024)
        return sum(len(batch) for batch in batches.as_numpy_iterator())
    except tf.errors.OpError as error:
        raise _failure(file, error) from None


def read_shape(file: str) -> Shape:
    """The shape of a file's first record."""
    tf = tensorflow()
    from google.protobuf.message import DecodeError

    try:
        first = next(tf.data.TFRecordDataset(file).take(1).as_numpy_iterator())
        features = tf.train.Example.FromString(first).features.feature
    except StopIteration:
        raise UserError(f"{file} has no records. Remove it, or write it again.") from None
    except (tf.errors.OpError, DecodeError) as error:
        raise _failure(file, error) from None
    if missing := [name for name, _ in _FEATURES.values() if name not in features]:
        raise UserError(
            f"{file} does not hold pre-training records: it lacks {', '.join(missing)}. "
            "Make records with `bert-jax prepare`."
        )
    sized_by = ("input_ids", "masked_lm_positions", "next_sentence_labels")
    return Shape(*(len(features[name].int64_list.value) for name in sized_by))


def unreadable(what: str, error: Exception) -> UserError:
    """For an error of the file system or the bucket, which says nothing of the contents."""
    return UserError(
        f"{what} could not be read ({type(error).__name__}: {_cause(error)}). See that it is there "
        "and that every host may read it. After an outage, run the command again to resume."
    )


def _failure(file: str, error: Exception) -> UserError:
    errors = tensorflow().errors
    if isinstance(error, errors.OpError) and not isinstance(error, errors.DataLossError):
        return unreadable(file, error)
    return UserError(
        f"{file} is truncated, damaged or not an uncompressed TFRecord file ({_cause(error)}). "
        "Copy it again, or make records from text with `bert-jax prepare`."
    )


def _cause(error: Exception) -> str:
    return str(error).split("}}")[-1].split("[Op:")[0].strip()[:300]
