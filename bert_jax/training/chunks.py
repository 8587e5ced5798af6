"""Splits a device's rows into equal chunks, which are computed one after another.

`accumulation` is the most chunks that there may be. There are fewer where that needs less padding.
"""

from typing import Any

import jax

from bert_jax.data.packing import round_up


def rows_in_chunk(rows: int, device_count: int, accumulation: int) -> int:
    return -(-rows // (device_count * accumulation))


def padded_rows(rows: int, device_count: int, accumulation: int) -> int:
    """Of a batch of so many rows, once every device has whole chunks."""
    return round_up(rows, device_count * rows_in_chunk(rows, device_count, accumulation))


def count(rows_on_device: int, accumulation: int) -> int:
    """Of the chunks in a device's part of a padded batch."""
    return rows_on_device // rows_in_chunk(rows_on_device, 1, accumulation)


def split(tree: Any, chunks: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(chunks, len(x) // chunks, *x.shape[1:]), tree)


def joined(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
