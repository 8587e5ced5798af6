"""Whether the hosts, their devices and the workdir can work together."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax._src import hardware_utils
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.checking.report import Report, versions
from bert_jax.config import flatten
from bert_jax.errors import UserError
from bert_jax.runtime import devices, hosts

_NAMED_HOSTS = 4


def check_hosts(report: Report, config: ConfigDict) -> None:
    """Hosts that differ would compile different programs, and wait for each other for ever."""
    own = versions() | {f"config.{key}": repr(value) for key, value in flatten(config).items()}
    names, first = hosts.from_all(hosts.name()), hosts.from_first(own)
    with hosts.together():
        if key := next((key for key in first | own if own.get(key) != first.get(key)), None):
            raise UserError(
                f"{key} is {own.get(key)}, and on {names[0]} it is {first.get(key)}. Give every "
                "host the same installation and the same command."
            )
    listed = ", ".join(names[:_NAMED_HOSTS])
    if len(names) > _NAMED_HOSTS:
        listed += f" and {len(names) - _NAMED_HOSTS} more"
    report.add("passed", f"{len(names)} joined: {listed}.", hosts=names)


def check_devices(report: Report, mesh: Mesh) -> None:
    with hosts.together():
        _check_accelerator_is_used()
    own_numbers = devices.put(np.arange(1, mesh.size + 1, dtype=np.int32), devices.by_rows(mesh))
    total = int(jax.jit(jnp.sum, out_shardings=devices.replicated(mesh))(own_numbers))
    if not hosts.everywhere(total == mesh.size * (mesh.size + 1) // 2):
        raise hosts.OnAllHosts(
            "A sum over all devices came out wrong, so a device or a link between them is faulty. "
            "Delete the slice and create it again."
        )
    kind, shape = jax.devices()[0].device_kind, json.dumps(dict(mesh.shape))
    text = f"{mesh.size} x {kind}, in a mesh of {shape}. A sum over all of them is right."
    report.add("passed", text, devices=mesh.size, kind=kind, mesh=dict(mesh.shape))


def _check_accelerator_is_used() -> None:
    if jax.default_backend() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0]
    if has_tpu or hardware_utils.has_visible_nvidia_gpu():
        hardware, extra = ("TPU", "tpu") if has_tpu else ("GPU", "cuda")
        raise UserError(
            f"This machine has a {hardware}, and JAX sees only the CPU. Install bert_jax with the "
            f'extra "{extra}", and end any other program that holds the {hardware}. If you do '
            "want the CPU, set JAX_PLATFORMS=cpu."
        )


@contextlib.contextmanager
def scratch_in(workdir: epath.Path) -> Iterator[epath.Path]:
    """A folder that every host can write. Afterwards the workdir is as it was, or is absent again.

    A host that fails alone removes it too, since the first may not outlive that.
    """
    scratch = workdir / hosts.from_first(f".check-{uuid.uuid4().hex}")
    new_folders: list[epath.Path] = []
    is_alone = True
    try:
        with hosts.together(), hosts.writable(workdir):
            levels = [workdir, *workdir.parents]
            if paths.is_remote(workdir):  # To ask about the bucket itself takes a further right.
                levels = levels[: str(workdir).partition("://")[2].count("/")]
            new_folders = [folder for folder in levels if not folder.exists()]
        with hosts.together(), hosts.writable(workdir):
            if hosts.is_first():
                scratch.mkdir(parents=True)
        hosts.check_shared(scratch, workdir)
        yield scratch
        hosts.wait("no host needs the scratch folder")
        is_alone = False
    except hosts.OnAllHosts:
        is_alone = False
        raise
    finally:
        if is_alone or hosts.is_first():
            with contextlib.suppress(Exception):  # It must not hide the error that led here.
                scratch.rmtree(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()  # Only if it is empty.


def room_warning(scratch: epath.Path, needed_bytes: int) -> str:
    """If a local disk is too small for the run's checkpoints."""
    free = needed_bytes if paths.is_remote(scratch) else shutil.disk_usage(scratch).free
    if free >= needed_bytes:
        return ""
    return (
        f"The run's checkpoints will take {needed_bytes / 1e9:,.1f} GB, and the disk has "
        f"{free / 1e9:,.1f} GB free. Make room, or keep fewer by checkpoint.keep and "
        "checkpoint.keep_every."
    )
