"""The mesh, what is sharded over it, and the settings that follow from the hardware."""

import ctypes
import os
import pathlib
import platform
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from bert_jax.errors import UserError
from bert_jax.training import hosts

AXES = ("data", "fsdp")

_LONG_RUN = 5000  # Steps.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.


def make_mesh(fsdp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """All devices split the batch. Groups of `fsdp` of them (-1: all) also split the state."""
    count = len(devices or jax.devices())
    fsdp = count if fsdp == -1 else fsdp
    if fsdp < 1 or count % fsdp:
        raise UserError(
            f"mesh.fsdp is {fsdp}, which does not divide the {count} device(s). "
            "Use 1 for none, -1 for all, or a divisor."
        )
    return jax.make_mesh((count // fsdp, fsdp), AXES, (AxisType.Auto,) * 2, devices=devices)


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def state_shardings(mesh: Mesh, tree: Any) -> Any:
    """Splits each matrix along its longest axis that divides. Vectors stay whole."""
    ways = mesh.shape["fsdp"]

    def sharding(leaf: Any) -> NamedSharding:
        axes = [axis for axis, size in enumerate(leaf.shape) if size % ways == 0]
        if ways == 1 or leaf.ndim < 2 or not axes:
            return replicated(mesh)
        longest = max(axes, key=lambda axis: leaf.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, "fsdp"))

    return jax.tree.map(sharding, tree)


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """The rows of a batch that this host's devices hold."""
    indices = by_rows(mesh).addressable_devices_indices_map((rows,)).values()
    return np.sort(np.concatenate([np.arange(rows)[index] for index in indices]))


def put(tree: Any, shardings: Any) -> Any:
    """Each host puts its own devices' parts of arrays that it has whole. It reads no others."""
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)

    def one(leaf: Any, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(one, tree, jax.tree.broadcast(shardings, tree))


def compute_dtype(choice: str) -> str:
    """Resolves "auto": bfloat16 on TPUs and on GPUs from Ampere on, else float32."""
    if choice != "auto":
        return choice
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    modern_gpu = capability.isdigit() and int(capability) >= 8
    return "bfloat16" if device.platform == "tpu" or modern_gpu else "float32"


def may_need_scan(config: ConfigDict, platform: str = "") -> bool:
    """Whether the layers are unrolled on an accelerator only because `train.scan` is unset.

    Unrolled, a step is a good deal faster, takes more memory, and compiles for minutes. That pays
    in a long run that is not short of memory.
    """
    train, on_cpu = config.train, (platform or jax.default_backend()) == "cpu"
    return train.scan is None and train.steps >= _LONG_RUN and not (train.remat or on_cpu)


def set_up(join_hosts: bool = False) -> None:
    """Process-wide settings. Call it before the first use of a device."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "bert_jax" / "xla"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

    # XLA leaves half of AVX-512's width unused unless it is told otherwise.
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if "prefer_vector_width" not in flags and flags[:1] in ("", "-"):  # Or it names a file.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()

    # On a CPU, XLA allocates its scratch memory anew for every step, and glibc gives large blocks
    # back to the kernel, so a third of a small step goes to page faults. glibc can keep them only
    # for the main thread, which therefore runs the steps. Accelerators are not affected.
    if tune := "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if join_hosts:
        hosts.start()
    if tune and jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
