"""Reads from tensorflow-datasets: a corpus, or the split of a task that names no files."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import filelock
import numpy as np

from bert_jax.errors import UserError
from bert_jax.io.rows import Row
from bert_jax.runtime.process import tensorflow

_CORPUS_REMEDY = "Check the name and the split, or give files."

_log = logging.getLogger(__name__)


def tensorflow_datasets() -> Any:
    """Imports TFDS, with TensorFlow kept off the accelerators."""
    tensorflow()
    import tensorflow_datasets as tfds

    return tfds


@contextlib.contextmanager
def _builder(name: str, remedy: str) -> Iterator[Any]:
    """It is kept in `TFDS_DATA_DIR`, and downloaded unless `BERT_JAX_OFFLINE` is set."""
    offline = os.environ.get("BERT_JAX_OFFLINE", "") not in ("", "0")
    try:
        tfds = tensorflow_datasets()
        # The trials of a sweep start together, and only one may download.
        lock = f"{tempfile.gettempdir()}/bert_jax_tfds_{os.getuid()}.lock"
        with filelock.FileLock(lock):
            builder = tfds.builder(name)
            if isinstance(builder, tfds.core.BeamBasedBuilder) and not builder.is_prepared():
                raise UserError(
                    f"{name} is not prepared in {builder.data_dir}. Preparing it is an Apache Beam "
                    "job, often for a cluster, which bert_jax does not start. Set TFDS_DATA_DIR to "
                    "a folder that has a prepared copy, or give files."
                )
            if not offline:
                builder.download_and_prepare()
            elif not builder.is_prepared():
                raise FileNotFoundError(f"it is not in {builder.data_dir}")
        yield builder
    except UserError:
        raise
    except Exception as error:  # TFDS passes on the errors of whatever it calls.
        raise UserError(
            f"tensorflow-datasets did not give {name}{' (BERT_JAX_OFFLINE is set)' * offline}: "
            f"{str(error).partition(chr(10))[0][:200]}\n{remedy}"
        ) from error


def count_shards(name: str, split: str) -> int:
    with _builder(name, _CORPUS_REMEDY) as builder:
        return builder.info.splits[split].num_shards


def stream_split(name: str, split: str, remedy: str = _CORPUS_REMEDY) -> Iterator[dict[str, Any]]:
    """The examples as Python values, with class labels by name ("" where there is none)."""
    tfds = tensorflow_datasets()
    with _builder(name, remedy) as builder:
        uncached = tfds.ReadConfig(try_autocache=False, skip_prefetch=True)
        for example in tfds.as_numpy(builder.as_dataset(split=split, read_config=uncached)):
            yield _plain(example, builder.info.features, tfds)


def read_split(name: str, split: str) -> list[dict[str, Any]]:
    _log.info("No files are named, so %s (%s) comes from tensorflow-datasets.", name, split)
    return list(stream_split(name, split, "Name the task's files with --config.data.dir."))


def read_rows(name: str, split: str, columns: Sequence[str]) -> list[Row]:
    """A GLUE split in the order of its official file. TFDS stores it shuffled."""
    examples = sorted(read_split(name, split), key=lambda example: example["idx"])
    return [
        Row(f"{name} {split}", e["idx"], [str(e[c]).strip() for c in columns]) for e in examples
    ]


def _plain(value: Any, feature: Any, tfds: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item, feature[key], tfds) for key, item in value.items()}
    if np.ndim(value):
        inner = feature.feature if isinstance(feature, tfds.features.Sequence) else feature
        return [_plain(item, inner, tfds) for item in value]
    if isinstance(feature, tfds.features.ClassLabel):
        return feature.int2str(value) if value >= 0 else ""
    return value.decode() if isinstance(value, bytes) else value.item()
