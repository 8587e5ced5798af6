"""Orbax checkpoints, which pre-training and fine-tuning share.

`<folder>/<step>/` holds `params` and `moments` apart, so that the weights load alone, on any mesh.
Orbax writes under a temporary name and renames, so a kill leaves no half checkpoint. Each one's
metadata has its dev scores, if it was evaluated, and the step and score of the best so far.
"""

import contextlib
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
from bert_jax.training import devices
from bert_jax.training.step import State
from bert_jax.training.task import Results

FORMAT_VERSION = 1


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
    with _reading(folder / str(step)) as about:
        wanted = jax.tree.map(
            lambda leaf: np.empty(leaf.shape, leaf.dtype), about.metadata["params"]
        )
        return ocp.load_checkpointables(folder / str(step), {"params": wanted})["params"]


def load_state(folder: epath.Path, step: int, params: Params, mesh: Mesh) -> State:
    """The state on this mesh. `params` gives the shapes to expect."""
    wanted = jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        params,
        devices.state_shardings(mesh, params),
    )
    with _reading(folder / str(step)):
        loaded = ocp.load_checkpointables(
            folder / str(step), {"params": wanted, "moments": {"mean": wanted, "square": wanted}}
        )
    count = jax.device_put(np.int32(step), devices.replicated(mesh))
    return State(count, loaded["params"], loaded["moments"])


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[Any]:
    try:
        about = ocp.checkpointables_metadata(path)
        custom: Any = about.custom_metadata or {}
        paths.check_format(path, custom.get("format_version"), FORMAT_VERSION)
        yield about
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, the plain one included.
        raise UserError(
            f"The checkpoint {path} cannot be read: {str(error)[:300]}\n"
            "Copy it again, or move it away to use the one before it."
        ) from error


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
            about: Any = {"dev": results.get("dev", {}), "best": self._best}
            self._checkpointer.save_checkpointables_async(
                step,
                {"params": state.params, "moments": state.moments},
                force=True,
                custom_metadata={"format_version": FORMAT_VERSION, **about},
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
