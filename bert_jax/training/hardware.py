"""What devices can do, and how much of it a model needs: the two sides of FLOPs utilisation."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Batch


@dataclasses.dataclass(frozen=True)
class Tpu:
    """The figures of one JAX device, from Google's TPU documentation."""

    kind: str
    # In bfloat16.
    teraflops: float
    # Of its matrix units: their number times their size times two.
    flops_in_cycle: int
    # The number in a slice's name counts cores or chips.
    named_for_each_chip: int
    # The axes of a slice.
    axes: int


TPUS = {
    "v3": Tpu("TPU v3", 61.5, 2 * 128**2 * 2, 2, 2),
    "v4": Tpu("TPU v4", 275, 8 * 128**2 * 2, 2, 3),
    "v5e": Tpu("TPU v5 lite", 197, 4 * 128**2 * 2, 1, 2),
    "v5p": Tpu("TPU v5", 459, 8 * 128**2 * 2, 2, 3),
    "v6e": Tpu("TPU v6 lite", 918, 4 * 256**2 * 2, 1, 2),
}


@functools.cache
def peak_flops(dtype: str) -> float:
    """FLOPs a second of all devices: a TPU's published peak, or else a measured matrix rate."""
    device = jax.local_devices()[0]
    for tpu in TPUS.values():
        if tpu.kind == device.device_kind:
            return tpu.teraflops * 1e12 * jax.device_count()
    on_cpu = device.platform == "cpu"
    side = 1024 if on_cpu else 8192
    square = jax.device_put(jnp.ones((side, side), dtype), device)
    product = jax.jit(lambda x: jnp.dot(x, x, precision="highest"))
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        product(square).block_until_ready()
        seconds.append(time.perf_counter() - began)
    # The simulated devices of one process share its cores.
    return 2 * side**3 / min(seconds) * (jax.process_count() if on_cpu else jax.device_count())


def model_flops(
    config: EncoderConfig, batch: Batch, predictions: ArrayLike | None = None
) -> jax.Array:
    """The matrix products that training on the batch's real tokens takes, by the usual count.

    Padding and rematerialisation add nothing, and what the last layer skips is not taken off.
    `predictions` over the vocabulary are by default those of the batch's masks.
    """
    real = (batch["segment_ids"] > 0).astype(jnp.float32)
    layers = config.layers * len(config.stacks)
    weights = layers * config.width * (4 * config.width + 2 * config.mlp_width)
    weights += config.embedding_width * config.width
    # The odd numbers up to an example's last position add up to the square of its length.
    pairs = jnp.sum(real * (2 * batch["positions"] + 1))
    forward = 2.0 * weights * real.sum() + 4.0 * layers * config.width * pairs
    if predictions is None:
        predictions = batch["mlm_weights"].sum() if "mlm_weights" in batch else 0
    forward += 2.0 * config.table_width * (config.width + config.vocab_size) * predictions
    return forward * (1 if config.frozen else 3)
