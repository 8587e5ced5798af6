"""The training loop of every task."""

import contextlib
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from bert_jax.errors import Diverged, Stopped
from bert_jax.model.encoder import Params
from bert_jax.runtime import signals
from bert_jax.storage.checkpoints import Metadata, compile_checksum
from bert_jax.training.checkpoint_keeper import CheckpointKeeper, saved_moments
from bert_jax.training.prefetch import on_devices
from bert_jax.training.progress import Progress
from bert_jax.training.settings import LoopSettings
from bert_jax.training.step import State, TrainStep
from bert_jax.training.task import Arrays, Results, Task

_MOST_DEFAULT_EVALUATIONS = 20


def train(
    task: Task,
    train_step: TrainStep,
    batches: Iterator[Arrays],
    state: State,
    metadata: Metadata,
    settings: LoopSettings,
    mesh: Mesh,
    folder: epath.Path,
    evaluate: Callable[[Params], Results],
    save_first: bool = False,
) -> Results:
    """Runs from the state's step to the task's last, and gives the last evaluation.

    `batches` are the task's from that step on. `metadata` is that of the checkpoint that the
    state came from. With `save_first`, the folder does not have that checkpoint yet.
    """
    start = int(state.step)
    eval_every = evaluation_interval(task, settings.eval_every)

    def due(step: int, *intervals: int) -> bool:
        return step == task.steps or any(every and step % every == 0 for every in intervals)

    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(signals.noted(mesh))
        keeper = stack.enter_context(
            contextlib.closing(CheckpointKeeper(folder, task, settings, metadata))
        )
        if save_first:
            keeper.save(start, state, {"dev": metadata.dev} if metadata.dev else {})
        if start == task.steps:
            return evaluate(state.params)
        _compile_saving(state)
        progress = Progress(folder, task, start, settings)
        stack.callback(progress.close)
        ready = stack.enter_context(on_devices(batches, mesh, settings.accumulation))

        pending = None  # Values are fetched a step late, so that the device never waits for them.
        for step in range(start + 1, task.steps + 1):
            if requests.profile or step == settings.profile_at:
                requests.profile = False
                progress.profile_from(step)
            with progress.waiting_for_input():
                batch = next(ready)
            state, values = train_step(state, batch)
            if pending is not None:
                progress.advance(step - 1, keeper.observe(step - 1, pending), {})
            pending = values

            # The number of a signal that any host got, such as the notice of a pre-emption.
            stop = requests.agreed_stop() if step < task.steps else 0
            save = stop or due(step, settings.checkpoint_every, settings.keep_every)
            # A stop is in a hurry, but must not change which checkpoint is the best.
            is_evaluated = due(step, eval_every) and (keeper.best_by or not stop)
            if not (save or is_evaluated):
                continue
            fetched, pending, results = keeper.observe(step, values), None, {}
            if not _all_finite(state.params):
                raise keeper.diverged(step, "a weight is not finite")
            if is_evaluated:
                with progress.paused():
                    try:
                        results = evaluate(state.params)
                    except Diverged as error:
                        raise keeper.diverged(step, error.cause) from None
            # Logging comes first: a resumed run does not come back to a step that was saved.
            progress.advance(step, fetched, results)
            if save or keeper.is_best(results):
                progress.flush()
                keeper.save(step, state, results)
            if stop:
                raise Stopped(f"Saved step {step} and stopped. Run again to resume.", stop)
    return results


def evaluation_interval(task: Task, asked: int) -> int:
    """In steps. Unless one is asked for, it is an epoch, or a few if there are many."""
    if asked or task.phase_ends or task.folds or not task.epoch_steps:
        return asked
    return task.epoch_steps * math.ceil(task.steps / task.epoch_steps / _MOST_DEFAULT_EVALUATIONS)


def _compile_saving(state: State) -> None:
    """So that the seconds of a pre-emption's notice go to writing."""
    _all_finite(state.params).block_until_ready()
    compile_checksum(state.params)
    compile_checksum(saved_moments(state))


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]))
