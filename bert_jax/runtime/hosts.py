"""Several processes in one run: starting them, and the few things that they must agree on."""

import contextlib
import json
import os
import sys
import time
import traceback
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax._src import hardware_utils
from jax.experimental import multihost_utils

from bert_jax import paths
from bert_jax.errors import Stopped, UserError, failure_status, is_for_user

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_SHARED_FILE_SECONDS = 10


def cluster(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """The arguments for `jax.distributed`, or None to run alone. It asks no server."""
    if environment.get("BERT_JAX_DISTRIBUTED") == "0":
        return None
    address, size, index = map(environment.get, _BY_HAND)
    if size or index:
        if not (address and size and index and size.isdigit() and index.isdigit()):
            raise UserError(f"Set all of {', '.join(_BY_HAND)}, as in HOST:PORT, 4 and 0.")
        if int(index) >= int(size):
            raise UserError(f"JAX_PROCESS_ID is {index}. It counts from 0 to below {size}.")
        return {
            "coordinator_address": address,
            "num_processes": int(size),
            "process_id": int(index),
            "cluster_detection_method": "deactivate",
        }
    # srun sets this. A batch script that starts Python itself has SLURM_NTASKS, but is alone.
    if "SLURM_STEP_NODELIST" in environment and environment.get("SLURM_NTASKS", "1") != "1":
        return {"cluster_detection_method": "slurm"}
    wants_tpu = "tpu" in (environment.get("JAX_PLATFORMS") or "tpu")
    if wants_tpu and hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return {}
    return None


def start() -> None:
    """Joins the other hosts, if there are any. Call it before the first use of a device."""
    if not jax.distributed.is_initialized() and (arguments := cluster(os.environ)) is not None:
        try:
            jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=30)
        except ValueError as error:
            if arguments:  # Otherwise there are TPU chips, but they are part of no cluster.
                raise UserError(f"The other hosts were not found: {error}") from None
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            # A notebook has used JAX already, which a slice of one host allows.
            if arguments or jax.process_count() > 1:
                raise UserError(f"{error} Call bert_jax.run first.") from None


def is_first() -> bool:
    """Whether this is the host that writes everything but the checkpoints."""
    return jax.process_index() == 0


def wait(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def count(holds: bool) -> int:
    """The number of hosts on which it holds."""
    if jax.process_count() == 1:
        return int(holds)
    return int(multihost_utils.process_allgather(np.int32(holds)).sum())


def everywhere(holds: bool) -> bool:
    return count(holds) == jax.process_count()


def from_first(value: Any) -> Any:
    """The first host's JSON value."""
    if jax.process_count() == 1:
        return value
    content = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int32)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(content, size))
    return json.loads(np.asarray(shared, np.uint8).tobytes())


@contextlib.contextmanager
def first_then_others(name: str) -> Iterator[None]:
    """For work that leaves a cache, which the other hosts then find."""
    if not is_first():
        wait(name)
    yield
    if is_first():
        wait(name)


@contextlib.contextmanager
def claim(folder: epath.Path) -> Iterator[None]:
    """The first host makes and locks the workdir, and the others check that they see it."""
    with paths.exclusive(folder) if is_first() else contextlib.nullcontext():
        if jax.process_count() > 1:
            _check_shared(folder)
        yield
        wait("end")


def _check_shared(folder: epath.Path) -> None:
    name = f".shared-{uuid.uuid4().hex}"
    if is_first():
        paths.write_text(folder / name, "")
    mark, deadline = folder / from_first(name), time.monotonic() + _SHARED_FILE_SECONDS
    while not (seen := mark.exists()) and time.monotonic() < deadline:  # NFS takes a moment.
        time.sleep(0.5)
    seen = everywhere(seen)
    if is_first():
        mark.unlink()
    if not seen:
        raise UserError(
            f"The {jax.process_count()} hosts do not share the workdir {folder}, and each must "
            "write its part of a checkpoint there. Set --workdir or BERT_JAX_ROOT to a gs:// "
            "bucket or a shared file system."
        )


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """Ends the process at once. On a normal exit it would wait for the hosts that wait for it."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Stopped) or not jax.distributed.is_initialized():
            raise
        if is_for_user(error):
            print(f"error: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        sys.stderr.flush()
        time.sleep(1)  # Hosts that fail for the same cause get to say so.
        os._exit(failure_status(error))
