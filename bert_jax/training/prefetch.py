"""Prepares batches and moves them to the devices while the previous step runs."""

import contextlib
from collections.abc import Iterator
from concurrent import futures

from jax.sharding import Mesh

from bert_jax.data.ahead import fetched_ahead
from bert_jax.data.packing import pad_rows
from bert_jax.model.encoder import Batch
from bert_jax.runtime import devices
from bert_jax.training import chunks
from bert_jax.training.task import Arrays

_DEPTH = 2


@contextlib.contextmanager
def on_devices(
    batches: Iterator[Arrays], mesh: Mesh, accumulation: int = 1
) -> Iterator[Iterator[Batch]]:
    """Pads with empty rows until each device has equal chunks. Errors reach the reader."""

    def fetch() -> Batch | None:
        if (batch := next(batches, None)) is None:
            return None
        rows = chunks.padded_rows(len(batch["token_ids"]), mesh.size, accumulation)
        return devices.put(pad_rows(batch, rows), devices.by_rows(mesh))

    with futures.ThreadPoolExecutor(1, "prefetch") as pool:
        yield fetched_ahead(fetch, pool, _DEPTH)
