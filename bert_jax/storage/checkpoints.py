"""Orbax checkpoints, which pre-training and fine-tuning share.

`<folder>/<step>/` holds `params` and `moments` apart, so that the weights load alone, on any mesh.
`moments` is the optimizer's state, as a flat dict by each leaf's path. Orbax commits a checkpoint
only when it is whole, so a kill leaves no half of one. The metadata has a checksum of each part,
since Orbax does not notice changed bytes in an array.
"""

import contextlib
import dataclasses
import glob
import logging
import re
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from etils.epath import gpath
from flax import traverse_util
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint.metadata import get_step_metadata

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.runtime import hosts

FORMAT_VERSION = 2

# How TensorStore's messages, and the names of TensorFlow's errors, tell of trouble with a bucket.
_TRANSIENT = re.compile(
    "UNAVAILABLE|DEADLINE_?EXCEEDED|PERMISSION_?DENIED|UNAUTHENTICATED|RESOURCE_?EXHAUSTED|ABORTED"
    "|retry attempts|ConnectionError|TransportError",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What a checkpoint holds beside its arrays, as JSON values."""

    # Its scores, if it was evaluated.
    dev: dict[str, float] = dataclasses.field(default_factory=dict)
    # The "step" and the "score" of the best checkpoint so far.
    best: dict[str, Any] | None = None
    # The step at which the optimizer's state began.
    optimizer_start: int = 0
    # Whether the optimizer was given as a function, and not named by the config.
    custom_optimizer: bool = False
    # The state of the guard against divergence.
    guard: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    params: Params
    moments: dict[str, Any]
    metadata: Metadata


class _LiteralPath(gpath.PosixGPath):
    def glob(self, pattern: str) -> Iterator[Any]:
        return iter(paths.matching(self, pattern))


def _for_orbax(path: epath.Path) -> epath.Path:
    """Orbax finds each host's files with `glob`, and if it finds none, it commits all the same."""
    return _LiteralPath(path) if glob.has_magic(str(path)) else path


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the whole checkpoints, in order. Changes nothing on disk."""
    if not folder.exists():
        return []
    return sorted(found.step for found in ocp.path.step.standard_name_format().find_all(folder))


def default_step(folder: epath.Path) -> int:
    """The best checkpoint if the run kept one, else the last."""
    steps = saved_steps(folder)
    best = metadata(folder, steps[-1]).best
    return best["step"] if best and best["step"] in steps else steps[-1]


def metadata(folder: epath.Path, step: int) -> Metadata:
    with _reading(folder / str(step)) as stored:
        # Older checkpoints have a list of numbers for a custom optimizer.
        stored = {"custom_optimizer": bool(stored.get("optimizer_signature")), **stored}
        return Metadata(**{key: stored[key] for key in vars(Metadata()) if key in stored})


def load_params(folder: epath.Path, step: int) -> Params:
    """The weights, as NumPy arrays."""
    return _load(folder, step, ["params"])["params"]


def load(folder: epath.Path, step: int) -> Checkpoint:
    """Every host reads all of it, and so need not have the mesh of the run that saved it."""
    parts = _load(folder, step, ["params", "moments"])
    return Checkpoint(step, parts["params"], parts["moments"], metadata(folder, step))


def load_newest(folder: epath.Path) -> Checkpoint:
    """Passes over damaged checkpoints, with a warning, and changes nothing on disk."""
    errors = []
    for step in reversed(saved_steps(folder)):
        try:
            found = load(folder, step)
        except _Damaged as error:
            found = None
            errors.append(error)
        readers = hosts.count(found is not None)
        if found and readers == jax.process_count():
            for damage in errors:
                _log.warning("%s\nFalling back to step %d.", damage.cause, step)
            return found
        if readers:  # Then the fault lies with a host, and not with the checkpoint.
            cause = f"Another host cannot read {folder / str(step)}." if found else errors[-1].cause
            raise UserError(f"{cause}\nIt is whole, since some hosts read it. Run again.")
    raise errors[0]


def set_aside_after(folder: epath.Path, step: int, name: str) -> None:
    """Moves the later checkpoints to the folder of that name beside theirs. Nothing is deleted."""
    for later in (found for found in reversed(saved_steps(folder)) if found > step):
        target = folder.parent / name / f"{later}-{time.time_ns()}"
        target.parent.mkdir(exist_ok=True)
        (folder / str(later)).rename(target)
        _log.warning("The checkpoint of step %d is now in %s.", later, target)


def keep_only_weights(folder: epath.Path) -> None:
    """Leaves what `init` and `load` read: the default checkpoint, without the optimizer's state."""
    steps = saved_steps(folder)
    if steps and (folder / str(kept := default_step(folder)) / "moments").exists():
        # The newest says which is the best, so it goes last.
        for step in (step for step in steps if step != kept):
            (folder / str(step)).rmtree()
        (folder / str(kept) / "moments").rmtree()


def _load(folder: epath.Path, step: int, names: Sequence[str]) -> dict[str, Any]:
    # Each host reads for itself, and waits for no other. Orbax knows a host by its id at the
    # coordinator, which on a pod is not `jax.process_index()`.
    alone, path = ocp.Context(), folder / str(step)
    alone.multiprocessing.active_processes = {ocp.multihost.process_index()}
    alone.multiprocessing.primary_host = ocp.multihost.process_index()
    with alone, _reading(path) as about:
        shapes = ocp.checkpointables_metadata(path).metadata
        wanted = {
            name: jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes[name])
            for name in names
        }
        parts = ocp.load_checkpointables(path, wanted)
        for name, stored in about.get("checksums", {}).items():
            if name in parts and checksum(parts[name]) != stored:
                raise ValueError(f"its {name} do not have the checksum that they were saved with")
        if "moments" in parts and about["format_version"] == 1:
            adam = {"mu": parts["moments"]["mean"], "nu": parts["moments"]["square"]}
            parts["moments"] = traverse_util.flatten_dict(adam | {"count": np.int32(step)}, sep=".")
        return parts


def _check_merged(part: epath.Path) -> None:
    """Earlier releases saved no merged manifest in a folder whose path had brackets."""
    if not (part / "manifest.ocdbt").exists() and (part / "ocdbt.process_0").exists():
        raise ValueError(
            "it has no params/manifest.ocdbt, as when an earlier bert_jax saved it under a path "
            "with [...]. If one host saved it, mend it: in params/ and in moments/, run "
            "`cp -r ocdbt.process_0/* .`"
        )


def checksum(tree: Any) -> Any:
    """The bits as whole numbers, added modulo 2^32. That is exact in any order, so on any mesh."""
    total: Any = np.zeros(1, np.uint32)
    for leaf in jax.tree.leaves(tree):
        total = total + leaf.view(f"uint{8 * leaf.dtype.itemsize}").sum(dtype=np.uint32)
    return total[0]


def checksum_of_state(tree: Any) -> int:
    return int(checksum(jax.device_get(tree)) if _is_one_cpu() else jax.jit(checksum)(tree))


def compile_checksum(tree: Any) -> None:
    """Compiles whatever `checksum_of_state` will need for this tree."""
    if not _is_one_cpu():
        jax.jit(checksum)(tree).block_until_ready()


def _is_one_cpu() -> bool:
    """NumPy reads one CPU's arrays in place, sooner than anything could be compiled."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


class _Damaged(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}\nCopy it again, or pick another step with WORKDIR@STEP.")
        self.cause = cause


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[Any]:
    """Gives what was saved beside the arrays, and opens none of those."""
    try:
        _check_merged(path / "params")
        about: Any = get_step_metadata(path).custom_metadata
        paths.check_format(path, about["format_version"], FORMAT_VERSION)
        yield about
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, the plain one included.
        cause = f"The checkpoint {path} cannot be read: {str(error)[:300] or repr(error)}"
        transient = isinstance(
            error, MemoryError | PermissionError | TimeoutError | ConnectionError
        )
        if transient or _TRANSIENT.search(repr(error).replace(str(path), "")):
            raise UserError(f"{cause}\nIt may well be whole. Mend that, and run again.") from error
        raise _Damaged(cause) from error


def _agree_on_operation_number() -> None:
    """Orbax names a save's barriers by a count of the process's loads and saves.

    A host that has loaded a checkpoint alone is ahead, and the others would wait for it for ever.
    """
    own = int(OperationIdGenerator.get_current_operation_id())
    for _ in range(max(hosts.from_all(own)) - own):
        OperationIdGenerator.next_operation_id()


class Saver:
    """Saves in the background. A save that failed raises at the next save, or on closing."""

    def __init__(self, folder: epath.Path, keep: int, keep_every: int) -> None:
        _agree_on_operation_number()
        self._folder = folder
        self._also_keep: Collection[int | None] = ()
        policies = ocp.training.preservation_policies
        kept: list[Any] = [policies.LatestN(keep), self]
        if keep_every:
            kept.append(policies.EveryNSteps(keep_every))
        # Slicing a replicated array shares its writing between hosts, and only slows one alone.
        context = ocp.Context()
        context.array.saving.use_replica_parallel = jax.process_count() > 1
        self._checkpointer = ocp.training.Checkpointer(
            _for_orbax(folder),
            context=context,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
        )

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this, as one of its policies."""
        return [each.step in self._also_keep for each in checkpoints]

    def save(self, checkpoint: Checkpoint, also_keep: Collection[int | None]) -> None:
        """Returns once the arrays have left the devices, so that the next step may donate them."""
        with self._writing():
            self._checkpointer.wait()
            self._also_keep = also_keep
            parts = {"params": checkpoint.params, "moments": checkpoint.moments}
            about: Any = dataclasses.asdict(checkpoint.metadata) | {
                "format_version": FORMAT_VERSION,
                "checksums": {k: checksum_of_state(part) for k, part in parts.items()},
            }
            self._checkpointer.save_checkpointables_async(
                checkpoint.step, parts, force=True, custom_metadata=about
            )

    def close(self) -> None:
        with self._writing():
            self._checkpointer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"Saving a checkpoint in {self._folder} failed: {str(error)[:300]}\n"
                "The earlier ones are whole. Check space and permissions, then run again to resume."
            ) from error
