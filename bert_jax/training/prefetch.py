"""Prepares batches and moves them to the devices while the previous step runs."""

import contextlib
from collections.abc import Iterator
from concurrent import futures

from jax.sharding import Mesh

from bert_jax.data.ahead import fetched_ahead
from bert_jax.data.packing import pad_rows, round_up
from bert_jax.model.encoder import Batch
from bert_jax.runtime import devices
from bert_jax.training.task import Arrays

_DEPTH = 2


@contextlib.contextmanager
def on_devices(batches: Iterator[Arrays], mesh: Mesh, parts: int = 1) -> Iterator[Iterator[Batch]]:
    """Pads with empty rows until each device has `parts` equal parts. Errors reach the reader."""

    def fetch() -> Batch | None:
        if (batch := next(batches, None)) is None:
            return None
        rows = round_up(len(batch["token_ids"]), mesh.size * parts)
        return devices.put(pad_rows(batch, rows), devices.by_rows(mesh))

    with futures.ThreadPoolExecutor(1, "prefetch") as pool:
        yield fetched_ahead(fetch, pool, _DEPTH)
