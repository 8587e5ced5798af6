"""The training loop of every task."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax.errors import Stopped, UserError
from bert_jax.model.encoder import Params
from bert_jax.training import signals
from bert_jax.training.checkpoints import Saver
from bert_jax.training.prefetch import on_devices
from bert_jax.training.progress import Progress
from bert_jax.training.step import State, make_train_step
from bert_jax.training.task import Results, Task
from bert_jax.training.workdir import CHECKPOINTS

_MOST_DEFAULT_EVALUATIONS = 20


class OutOfMemory(UserError):
    """The step does not fit on a device."""


def train(
    task: Task,
    state: State,
    config: ConfigDict,
    mesh: Mesh,
    folder: epath.Path,
    evaluate: Callable[[Params], Results],
) -> Results:
    """Runs from the state's step to the task's last, and gives the last evaluation."""
    start = int(state.step)
    if start == task.steps:
        return evaluate(state.params)
    train_step = make_train_step(task, config, mesh, state)
    best_by = task.best_by if config.checkpoint.keep_best else ""
    eval_every = config.eval.every
    if not eval_every and task.epoch_steps:  # Each epoch, or every few if there are many.
        epochs = math.ceil(task.steps / task.epoch_steps / _MOST_DEFAULT_EVALUATIONS)
        eval_every = epochs * task.epoch_steps
    results: Results = {}

    def due(step: int, *intervals: int) -> bool:
        return step == task.steps or any(every and step % every == 0 for every in intervals)

    with (
        _enough_memory(),
        signals.noted(mesh) as requests,
        contextlib.closing(Saver(folder / CHECKPOINTS, config.checkpoint, best_by)) as saver,
        contextlib.closing(Progress(folder, task, start, config.log.every)) as progress,
        on_devices(task.batches(start), mesh, config.train.accumulation) as batches,
    ):
        late = None  # Values are fetched a step late, so that the device never waits for them.
        for step in range(start + 1, task.steps + 1):
            if requests.profile or step == config.log.profile_at:
                requests.profile = False
                progress.profile_from(step)
            with progress.waiting_for_input():
                batch = next(batches)
            state, values = train_step(state, batch)
            if late is not None:
                progress.advance(step - 1, _fetch(step - 1, late), {})
            late = values

            stop = requests.agreed_stop() if step < task.steps else 0
            save = stop or due(step, config.checkpoint.every, config.checkpoint.keep_every)
            # A stop is in a hurry, but must not change which checkpoint is the best.
            test = due(step, eval_every) and (best_by or not stop)
            if not (save or test):
                continue
            fetched, late, results = _fetch(step, values), None, {}
            if not _all_finite(state.params):
                raise _diverged(step, "a weight is not finite")
            if test:
                began = time.perf_counter()
                results = evaluate(state.params)
                progress.leave_out(time.perf_counter() - began)
            # Logging comes first: a resumed run does not come back to a step that was saved.
            progress.advance(step, fetched, results)
            if save or saver.is_best(results):
                progress.flush()
                saver.save(step, state, results)
            if stop:
                raise Stopped(f"Saved step {step} and stopped. Run again to resume.", stop)
    return results


def _fetch(step: int, values: dict[str, jax.Array]) -> dict[str, float]:
    fetched = {name: value.item() for name, value in jax.device_get(values).items()}
    for name in ("loss", "gradient_norm"):
        if not math.isfinite(fetched[name]):
            raise _diverged(step, f"the {name} is not finite ({fetched[name]})")
    return fetched


@jax.jit
def _all_finite(params: Params) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]))


def _diverged(step: int, cause: str) -> UserError:
    return UserError(
        f"Training diverged at step {step}: {cause}. This step was not saved, and the earlier "
        "checkpoints are kept. Lower optimizer.learning_rate or raise optimizer.warmup in a new "
        "workdir; --config.init=WORKDIR@STEP starts it from one of those checkpoints."
    )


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
