"""Orbax checkpoints, which pre-training and fine-tuning share.

`<folder>/<step>/` holds `params` and `moments` apart, so that the weights load alone, on any mesh.
Orbax writes under a temporary name and renames, so a kill leaves no half checkpoint. Each one's
metadata has its dev scores, if it was evaluated, the step and score of the best so far, and a
checksum of each part, since Orbax does not notice changed bytes in an array.
"""

import contextlib
import logging
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict
from orbax.checkpoint import v1 as ocp

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.training import devices, hosts
from bert_jax.training.step import State
from bert_jax.training.task import Results

FORMAT_VERSION = 1

_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|retry attempts"
)

_log = logging.getLogger(__name__)


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the whole checkpoints, in order. Changes nothing on disk."""
    if not folder.exists():
        return []
    return sorted(found.step for found in ocp.path.step.standard_name_format().find_all(folder))


def default_step(folder: epath.Path) -> int:
    """The best checkpoint if the run kept one, else the last."""
    steps = saved_steps(folder)
    best = _metadata(folder, steps[-1]).get("best")
    return best["step"] if best and best["step"] in steps else steps[-1]


def dev_scores(folder: epath.Path, step: int) -> dict[str, float]:
    return _metadata(folder, step).get("dev", {})


def _metadata(folder: epath.Path, step: int) -> dict[str, Any]:
    with _reading(folder / str(step)) as about:
        return about.custom_metadata


def load_params(folder: epath.Path, step: int) -> Params:
    """The weights, as NumPy arrays."""
    return _load(folder / str(step), ["params"])["params"]


def newest_whole_state(folder: epath.Path, mesh: Mesh) -> State:
    """Passes over damaged checkpoints, with a warning, and changes nothing on disk.

    Every host reads all of it, so that they all meet the same damage and need not share a mesh
    with the run that saved it.
    """
    errors = []
    for step in reversed(saved_steps(folder)):
        try:
            parts = _load(folder / str(step), ["params", "moments"])
        except _Damaged as error:
            parts = {}
            errors.append(error)
        if hosts.everywhere(bool(parts)):
            for damage in errors:
                _log.warning("%s\nFalling back to step %d.", damage.cause, step)
            state = State(np.int32(step), parts["params"], parts["moments"])  # type: ignore[arg-type]
            return devices.put(state, devices.state_shardings(mesh, state))
    raise errors[0] if errors else UserError(f"Another host cannot read {folder}. See its log.")


def set_aside_after(folder: epath.Path, step: int) -> None:
    """Moves the checkpoints that a resume passed over out of the way. Nothing is deleted."""
    for later in (found for found in saved_steps(folder) if found > step):
        target = folder.parent / "damaged_checkpoints" / f"{later}-{time.time_ns()}"
        target.parent.mkdir(exist_ok=True)
        (folder / str(later)).rename(target)
        _log.warning("The checkpoint of step %d is now in %s.", later, target)


def keep_only_weights(folder: epath.Path) -> None:
    """Leaves what `init` and `load` read: the default checkpoint, without Adam's moments."""
    steps = saved_steps(folder)
    if steps and (folder / str(kept := default_step(folder)) / "moments").exists():
        # The newest says which is the best, so it goes last.
        for step in (step for step in steps if step != kept):
            (folder / str(step)).rmtree()
        (folder / str(kept) / "moments").rmtree()


def _load(path: epath.Path, names: Sequence[str]) -> dict[str, Any]:
    # Each host reads for itself, and waits for no other.
    alone = ocp.Context()
    alone.multiprocessing.active_processes = {jax.process_index()}
    alone.multiprocessing.primary_host = jax.process_index()
    with alone, _reading(path) as about:
        wanted = {
            name: jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), about.metadata[name])
            for name in names
        }
        parts = ocp.load_checkpointables(path, wanted)
        for name, stored in about.custom_metadata.get("checksums", {}).items():
            if name in parts and _checksum(parts[name], np) != stored:
                raise ValueError(f"its {name} do not have the checksum that they were saved with")
        return parts


def _checksum(tree: Any, numpy: Any) -> Any:
    """The bits as whole numbers, added modulo 2^32. That is exact in any order, so on any mesh."""
    sums = [leaf.view(np.uint32).sum(dtype=np.uint32) for leaf in jax.tree.leaves(tree)]
    return numpy.stack(sums).sum(dtype=np.uint32)


@jax.jit
def _checksums(parts: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: _checksum(part, jax.numpy) for name, part in parts.items()}


class _Damaged(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}\nCopy it again, or pick another step with WORKDIR@STEP.")
        self.cause = cause


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[Any]:
    try:
        about = ocp.checkpointables_metadata(path)
        custom: Any = about.custom_metadata
        paths.check_format(path, custom["format_version"], FORMAT_VERSION)
        yield about
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, the plain one included.
        cause = f"The checkpoint {path} cannot be read: {str(error)[:300] or repr(error)}"
        if isinstance(error, MemoryError | PermissionError | TimeoutError) or _PASSING.search(
            str(error)
        ):
            raise UserError(f"{cause}\nIt may well be whole. Mend that, and run again.") from error
        raise _Damaged(cause) from error


class Saver:
    """Saves in the background. A save that failed raises at the next save, or on leaving."""

    def __init__(self, folder: epath.Path, settings: ConfigDict, best_by: str = "") -> None:
        """`settings` is `config.checkpoint`. `best_by` names the dev score to keep the best of."""
        self._folder, self._best_by = folder, best_by
        steps = saved_steps(folder)
        self._best = _metadata(folder, steps[-1]).get("best") if steps and best_by else None
        policies = ocp.training.preservation_policies
        kept: list[Any] = [policies.LatestN(settings.keep), self]
        if settings.keep_every:
            kept.append(policies.EveryNSteps(settings.keep_every))
        self._checkpointer = ocp.training.Checkpointer(
            folder,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
        )

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this, as one of its policies."""
        return [bool(self._best and self._best["step"] == each.step) for each in checkpoints]

    def is_best(self, results: Results) -> bool:
        """A tie goes to the later step, which has trained for longer."""
        if not (self._best_by and results):
            return False
        return not self._best or results["dev"][self._best_by] >= self._best["score"]

    def save(self, step: int, state: State, results: Results) -> None:
        """Returns once the state has left the devices, so that the next step may donate it."""
        with self._writing():
            self._checkpointer.wait()
            if self.is_best(results):
                self._best = {"step": step, "score": results["dev"][self._best_by]}
            parts = {"params": state.params, "moments": state.moments}
            about: Any = {
                "format_version": FORMAT_VERSION,
                "dev": results.get("dev", {}),
                "best": self._best,
                "checksums": {name: int(value) for name, value in _checksums(parts).items()},
            }
            self._checkpointer.save_checkpointables_async(
                step, parts, force=True, custom_metadata=about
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
