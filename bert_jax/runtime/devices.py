"""The mesh, and what is sharded over it."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bert_jax.errors import UserError

AXES = ("data", "fsdp")


def make_mesh(fsdp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """All devices split the batch. Groups of `fsdp` of them (-1: a slice) also split the state.

    A group stays inside one TPU slice or GPU node, since it gathers the weights in every step.
    """
    slices = collections.defaultdict(list)
    for device in devices or jax.devices():
        slices[getattr(device, "slice_index", 0)].append(device)
    sizes = [len(members) for members in slices.values()]
    fsdp = int(np.gcd.reduce(sizes)) if fsdp == -1 else fsdp
    if fsdp < 1 or any(size % fsdp for size in sizes):
        where = " of a slice or node" if len(sizes) > 1 else ""
        raise UserError(
            f"mesh.fsdp is {fsdp}, which does not divide the "
            f"{' or '.join(map(str, sorted(set(sizes))))} device(s){where}. "
            "Use 1 for none, -1 for all, or a divisor."
        )
    # jax.make_mesh refuses several slices, and splits an axis of the torus only on v5e.
    grids = [
        mesh_utils.create_device_mesh(
            (len(members) // fsdp, fsdp), members, allow_split_physical_axes=True
        )
        for _, members in sorted(slices.items())
    ]
    return Mesh(np.concatenate(grids), AXES, axis_types=(AxisType.Auto,) * 2)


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


def host_rows(fsdp: int, batch_size: int) -> np.ndarray:
    """The rows of a batch that this host's devices hold, in a run with this `mesh.fsdp`."""
    if jax.process_count() == 1:
        return np.arange(batch_size)
    return own_rows(make_mesh(fsdp), batch_size)


def put(tree: Any, shardings: Any) -> Any:
    """Each host puts its own devices' parts of arrays that it has whole. It reads no others."""
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)

    def one(leaf: Any, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(one, tree, jax.tree.broadcast(shardings, tree))


def put_state(tree: Any, mesh: Mesh) -> Any:
    """In memory that a step can update in place. A CPU's array may only borrow NumPy's."""

    def own(leaf: Any, sharding: NamedSharding) -> jax.Array:
        return jax.device_put(put(leaf, sharding), may_alias=False).block_until_ready()

    shardings = state_shardings(mesh, tree)
    one_cpu_host = jax.default_backend() == "cpu" and jax.process_count() == 1
    return jax.tree.map(own, tree, shardings) if one_cpu_host else put(tree, shardings)


def compute_dtype(choice: str, platform: str = "") -> str:
    """Resolves "auto": bfloat16 on TPUs and on GPUs from Ampere on, else float32."""
    if choice != "auto" or platform == "tpu":
        return choice.replace("auto", "bfloat16")
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    modern_gpu = capability.isdigit() and int(capability) >= 8
    return "bfloat16" if device.platform == "tpu" or modern_gpu else "float32"
