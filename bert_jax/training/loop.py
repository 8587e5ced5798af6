"""The training loop of every task."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from bert_jax.errors import Diverged, Stopped, UserError
from bert_jax.model.encoder import Params
from bert_jax.runtime import devices, signals
from bert_jax.storage.checkpoints import Metadata
from bert_jax.training.keeper import Keeper, LoopSettings
from bert_jax.training.optimizer import Optimizer
from bert_jax.training.prefetch import on_devices
from bert_jax.training.progress import Progress
from bert_jax.training.step import State, make_train_step
from bert_jax.training.task import Results, Task

_MOST_DEFAULT_EVALUATIONS = 20


class OutOfMemory(UserError):
    """The step does not fit on a device."""


def train(
    task: Task,
    optimizer: Optimizer,
    state: State,
    metadata: Metadata,
    settings: LoopSettings,
    mesh: Mesh,
    folder: epath.Path,
    evaluate: Callable[[Params], Results],
    save_first: bool = False,
) -> Results:
    """Runs from the state's step to the task's last, and gives the last evaluation.

    `metadata` is that of the checkpoint that the state came from. With `save_first`, the folder
    does not have that checkpoint yet.
    """
    start = int(state.step)
    train_step = make_train_step(task, optimizer, mesh, state, settings.seed, settings.accumulation)
    eval_every = settings.eval_every
    if not eval_every and task.epoch_steps:  # Each epoch, or every few if there are many.
        epochs = math.ceil(task.steps / task.epoch_steps / _MOST_DEFAULT_EVALUATIONS)
        eval_every = epochs * task.epoch_steps

    def due(step: int, *intervals: int) -> bool:
        return step == task.steps or any(every and step % every == 0 for every in intervals)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_enough_memory())
        requests = stack.enter_context(signals.noted(mesh))
        keeper = stack.enter_context(contextlib.closing(Keeper(folder, task, settings, metadata)))
        if save_first:
            keeper.save(start, state, {"dev": metadata.dev} if metadata.dev else {})
        if start == task.steps:
            return evaluate(state.params)
        progress = Progress(folder, task, start, settings.log_every)
        stack.callback(progress.close)
        own_rows = functools.partial(devices.own_rows, mesh)
        by_host = task.host_batches if jax.process_count() > 1 else None
        read = by_host(start, own_rows) if by_host else task.batches(start)
        batches = stack.enter_context(on_devices(read, mesh, settings.accumulation))

        late = None  # Values are fetched a step late, so that the device never waits for them.
        for step in range(start + 1, task.steps + 1):
            if requests.profile or step == settings.profile_at:
                requests.profile = False
                progress.profile_from(step)
            with progress.waiting_for_input():
                batch = next(batches)
            state, values = train_step(state, batch)
            if late is not None:
                progress.advance(step - 1, keeper.observe(step - 1, late), {})
            late = values

            stop = requests.agreed_stop() if step < task.steps else 0
            save = stop or due(step, settings.checkpoint_every, settings.keep_every)
            # A stop is in a hurry, but must not change which checkpoint is the best.
            test = due(step, eval_every) and (keeper.best_by or not stop)
            if not (save or test):
                continue
            fetched, late, results = keeper.observe(step, values), None, {}
            if not _all_finite(state.params):
                raise keeper.diverged(step, "a weight is not finite")
            if test:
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


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]))


@contextlib.contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0][:300]
        raise OutOfMemory(
            f"The step does not fit in a device's memory: {cause}\n"
            "Run again with --config.train.remat=true, or a higher --config.train.accumulation. "
            "Neither changes the update, and the run resumes."
        ) from None
