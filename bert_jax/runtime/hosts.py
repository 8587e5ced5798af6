"""Several processes in one run: starting them, and the few things that they must agree on."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from etils import epath
from jax._src import hardware_utils
from jax.experimental import multihost_utils

from bert_jax import paths
from bert_jax.errors import Stopped, UserError, failure_status, is_for_user

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_SHARED_FILE_SECONDS = 10
_JOIN_SECONDS = "300"


class OnAllHosts(UserError):
    """Every host raises it at the same point, so that they can still act together."""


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
    has_chips = wants_tpu and hardware_utils.num_available_tpu_chips_and_device_id()[0]
    # JAX would ask the metadata server all the same, and take Kaggle's "local" for a host's name.
    return {} if has_chips and _named_tpu_hosts(environment) != 1 else None


def _named_tpu_hosts(environment: Mapping[str, str]) -> int:
    """How many the variables of GKE, Kaggle or Colab name. 0 if there are no such variables."""
    names = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    slices = int(environment.get("MEGASCALE_NUM_SLICES") or 1)
    return len(names.split(",")) * slices if names else 0


def leave(error: BaseException) -> NoReturn:
    """Ends the process at once. On a normal exit it would wait for the hosts that wait for it."""
    if is_for_user(error):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(1)  # Hosts that fail for the same cause get to say so.
    os._exit(failure_status(error))


def start(if_missing: Callable[[UserError], NoReturn] = leave) -> None:
    """Joins the other hosts, if there are any. Call it before the first use of a device.

    When a host does not come, JAX aborts the process and raises nothing. Before it would,
    `if_missing` is called in another thread.
    """
    if jax.distributed.is_initialized() or (arguments := cluster(os.environ)) is None:
        return
    if not (seconds := os.environ.get("BERT_JAX_JOIN_SECONDS", _JOIN_SECONDS)).isdigit():
        raise UserError(f"BERT_JAX_JOIN_SECONDS is {seconds!r}. It must be a whole number.")
    missing = UserError(
        f"A host is missing: not all of them joined within {seconds} s. Start the same command on "
        "every host at once, see that each can reach the first one's port, and read the others' "
        "logs. To wait longer, set BERT_JAX_JOIN_SECONDS."
    )
    alarm = threading.Timer(int(seconds), if_missing, [missing])
    alarm.start()
    try:
        _join(arguments, int(seconds) + 30)
    finally:
        alarm.cancel()


def _join(arguments: dict[str, Any], seconds: int) -> None:
    try:
        jax.distributed.initialize(
            **arguments, initialization_timeout=seconds, heartbeat_timeout_seconds=30
        )
    except (
        ValueError,
        OSError,
    ) as error:  # The second is that of a metadata server that is absent.
        # Otherwise there are TPU chips, but they are part of no cluster.
        if arguments or _named_tpu_hosts(os.environ):
            raise UserError(
                f"The other hosts were not found: {error}. To name them yourself, set "
                f"{', '.join(_BY_HAND)}."
            ) from None
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        # A notebook has used JAX already, which a slice of one host allows.
        if arguments or jax.process_count() > 1:
            raise UserError(f"{error} Call bert_jax.run first.") from None


def name() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"


def is_first() -> bool:
    """Whether this is the host that writes everything but the checkpoints."""
    return jax.process_index() == 0


def wait(barrier: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier)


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


def from_all(value: Any) -> list[Any]:
    """Each host's small JSON value, in the order of `jax.process_index`."""
    if jax.process_count() == 1:
        return [value]
    content = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(content))).max())
    padded = content.ljust(1 << longest.bit_length())  # Each size is compiled.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8).astype(np.int32))
    return [json.loads(np.asarray(row, np.uint8).tobytes()) for row in rows]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """For work without collectives: if it fails on any host, all of them raise the error."""
    message = ""
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1 or not is_for_user(error):
            raise
        message = str(error) or repr(error)
    failures = [each for each in from_all(message and [name(), message]) if each]
    if failures:
        where = "" if len(failures) == jax.process_count() else f"On {failures[0][0]}: "
        raise OnAllHosts(where + failures[0][1])


def by_first(work: Callable[[], Any]) -> Any:
    """Only the first host does the work. All get its JSON value, or its error."""
    value = None
    with together():
        if is_first():
            value = work()
    return from_first(value)


@contextlib.contextmanager
def first_then_others() -> Iterator[None]:
    """For work that leaves a cache, which the other hosts then find."""
    for is_turn in is_first(), not is_first():
        with together():
            if is_turn:
                yield


@contextlib.contextmanager
def claim(folder: epath.Path) -> Iterator[None]:
    """The first host makes and locks the workdir, and all check that they can use it."""
    with contextlib.ExitStack() as stack:
        with together():
            if is_first():
                stack.enter_context(paths.exclusive(folder))
        if jax.process_count() > 1:
            check_shared(folder)
        yield
        wait("end")


def check_shared(folder: epath.Path, workdir: epath.Path | None = None) -> None:
    """Every host must see the first one's files, and write its own. Errors name `workdir`."""
    stem, workdir = from_first(f".shared-{uuid.uuid4().hex}"), workdir or folder
    first, own = folder / f"{stem}-0", folder / f"{stem}-{jax.process_index()}"
    try:
        with first_then_others():
            if not (is_first() or _appears(first)):
                raise UserError(
                    f"The {jax.process_count()} hosts do not share the workdir {workdir}, and each "
                    "must write its part of a checkpoint there. Set --workdir or BERT_JAX_ROOT to "
                    "a gs:// bucket or a shared file system."
                )
            with writable(workdir):
                own.write_text("")
    finally:
        if own.exists():
            own.unlink()


@contextlib.contextmanager
def writable(workdir: epath.Path) -> Iterator[None]:
    """Names the remedy in the error of a first write."""
    try:
        yield
    except Exception as error:
        if not is_for_user(error):
            raise
        who = "the hosts' service account" if paths.is_remote(workdir) else "this user"
        raise UserError(
            f"The workdir {workdir} cannot be written: {str(error)[:300]}. Let {who} create and "
            "delete files there, or name another --workdir."
        ) from None


def _appears(file: epath.Path) -> bool:
    deadline = time.monotonic() + _SHARED_FILE_SECONDS  # NFS takes a moment.
    while not (seen := file.exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return seen


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, Stopped) or not jax.distributed.is_initialized():
            raise
        leave(error)
