"""Decides which checkpoints stay: the recent ones, the best one and the last healthy one."""

import dataclasses
import math
from typing import Any

import jax
from etils import epath

from bert_jax.errors import Diverged
from bert_jax.storage.checkpoints import Checkpoint, Metadata, Saver
from bert_jax.storage.workdir import CHECKPOINTS
from bert_jax.training.guard import Guard, default_patience
from bert_jax.training.optimizer import NO_STATE, flat_state
from bert_jax.training.settings import LoopSettings
from bert_jax.training.step import State
from bert_jax.training.task import Results, Task, merit


def saved_moments(state: State) -> dict[str, Any]:
    return flat_state(state.optimizer) or {NO_STATE: state.step}


class CheckpointKeeper:
    """Watches the loss and the dev score, and so knows which checkpoints must stay."""

    def __init__(
        self, folder: epath.Path, task: Task, settings: LoopSettings, metadata: Metadata
    ) -> None:
        self._task, self._settings, self._metadata = task, settings, metadata
        self._guard = Guard(**metadata.guard or {})
        patience = settings.spike_patience
        self._patience = default_patience(task.steps) if patience is None else patience
        self.best_by = task.best_by if settings.keep_best else ""
        self._best = metadata.best if self.best_by else None
        self._saver = Saver(folder / CHECKPOINTS, settings.keep, settings.keep_every)

    def observe(self, step: int, values: dict[str, jax.Array]) -> dict[str, float]:
        """Fetches a step's values. All hosts have the same, and so stop together."""
        fetched = {name: value.item() for name, value in jax.device_get(values).items()}
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(fetched[name]):
                raise self.diverged(step, f"the {name} is not finite ({fetched[name]})")
        guard, task = self._guard, self._task
        phase = sum(end < step for end in (*task.phase_ends, *task.data_changes))
        guard.observe(step, fetched["loss"], fetched.pop("targets"), phase)
        ends_in_spike = step == self._task.steps and self._patience and guard.is_far_above
        if ends_in_spike or guard.has_lasted(step, self._patience):
            raise self.diverged(
                step,
                f"the loss has been far above its earlier level of {guard.baseline:.4g} since "
                f"step {guard.spike_step or guard.raised_step}, and is now {fetched['loss']:.4g} "
                "(if that is to be expected, set train.spike_patience=0)",
            )
        return fetched

    def diverged(self, step: int, cause: str) -> Diverged:
        best = self._best["step"] if self._best else None
        return Diverged(cause, step, self._guard.healthy_step, best)

    def is_best(self, results: Results) -> bool:
        """A tie goes to the later step, which has trained for longer."""
        if not (self.best_by and results):
            return False
        name, best = self.best_by, self._best
        return not best or merit(name, results["dev"][name]) >= merit(name, best["score"])

    def save(self, step: int, state: State, results: Results) -> None:
        if self.is_best(results):
            self._best = {"step": step, "score": results["dev"][self.best_by]}
        guard = self._guard
        guard.saved_step = step
        if step == self._task.steps and guard.is_calm:  # No later step will vouch for it.
            guard.healthy_step = step
        metadata = dataclasses.replace(
            self._metadata,
            dev=results.get("dev", {}),
            best=self._best,
            guard=dataclasses.asdict(guard),
        )
        best = self._best["step"] if self._best else None
        healthy = guard.healthy_step, guard.earlier_healthy_step
        self._saver.save(
            Checkpoint(step, state.params, saved_moments(state), metadata),
            also_keep={best, *healthy, *self._settings.permanent_steps},
        )

    def close(self) -> None:
        self._saver.close()
