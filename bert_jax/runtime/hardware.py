"""What devices can do: TPUs by their published figures, and others by measurement."""

import dataclasses
import functools
import os
import pathlib
import time

import jax
import jax.numpy as jnp

# In the two versions of control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclasses.dataclass(frozen=True)
class Tpu:
    """The figures of one JAX device, from Google's TPU documentation."""

    # The spellings of `device_kind`.
    kinds: tuple[str, ...]
    # In bfloat16.
    teraflops: float
    # Of its matrix units: their number times their size times two.
    flops_in_cycle: int
    # Its high-bandwidth memory, less what the compiler reserves where that is known.
    memory_gib: float
    # The number in a slice's name counts cores or chips.
    named_for_each_chip: int
    # The axes of a slice.
    axes: int
    devices_on_chip: int = 1


TPUS = {
    "v3": Tpu(("TPU v3",), 61.5, 2 * 128**2 * 2, 15.5, 2, 2, devices_on_chip=2),
    "v4": Tpu(("TPU v4",), 275, 8 * 128**2 * 2, 30.7, 2, 3),
    "v5e": Tpu(("TPU v5 lite", "TPU v5e"), 197, 4 * 128**2 * 2, 15.7, 1, 2),
    "v5p": Tpu(("TPU v5", "TPU v5p"), 459, 8 * 128**2 * 2, 95, 2, 3),
    "v6e": Tpu(("TPU v6 lite", "TPU v6e"), 918, 4 * 256**2 * 2, 31.2, 1, 2),
    "tpu7x": Tpu(("TPU7x",), 1153.5, 2 * 256**2 * 2 * 2, 96, 2, 3, devices_on_chip=2),
}


def memory_capacity() -> int | None:
    """The bytes that one device may use, if that is known."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in map(pathlib.Path, _CONTAINER_LIMITS):
        if file.exists() and (limit := file.read_text().strip()).isdecimal():
            limits.append(int(limit))
    return min(limits) // jax.local_device_count()  # Simulated devices share it.


@functools.cache
def peak_flops(dtype: str) -> float | None:
    """The FLOP/s of all devices: as published for a TPU, and as measured for a GPU.

    A CPU has none. It is shared with other programs, so that a measurement can be far too low.
    """
    device = jax.local_devices()[0]
    for tpu in TPUS.values():
        if device.device_kind in tpu.kinds:
            return tpu.teraflops * 1e12 * jax.device_count()
    return None if device.platform == "cpu" else measure_matmul(dtype) * jax.device_count()


@jax.jit
def _square(x: jax.Array) -> jax.Array:
    # A CPU uses its bfloat16 instructions only for a float32 result.
    result = jnp.float32 if jax.default_backend() == "cpu" else None
    return jnp.dot(x, x, precision="highest", preferred_element_type=result)


def measure_matmul(dtype: str) -> float:
    """The FLOP/s of a large matrix multiplication on one device, at best of four."""
    device = jax.local_devices()[0]
    side = 1024 if device.platform == "cpu" else 8192
    matrix, seconds = jnp.ones((side, side), dtype, device=device), []
    for _ in range(4):
        began = time.perf_counter()
        _square(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)
