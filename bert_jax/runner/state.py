"""The state that training starts from: fresh, from a checkpoint, or from another run's step."""

import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.runner import resume, settings
from bert_jax.runner.job import Job
from bert_jax.runner.start import starting_params
from bert_jax.runtime import devices
from bert_jax.storage import checkpoints, workdir
from bert_jax.storage.checkpoints import Checkpoint, Metadata
from bert_jax.storage.export import class_for
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training.guard import Guard
from bert_jax.training.optimizer import Optimizer, state_from
from bert_jax.training.schedule import Schedule
from bert_jax.training.step import State, abstract_params, initial_params, initial_state

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a run goes on from, in its own workdir or in that of `resume_from`."""

    folder: epath.Path
    description: workdir.Description
    checkpoint: Checkpoint


@dataclasses.dataclass(frozen=True)
class Start:
    state: State
    optimizer: Optimizer
    metadata: Metadata
    origins: dict[str, str]
    # Whether the model has its head already, and so is scored as a checkpoint of step 0.
    competes: bool = False


def find_resume_point(
    folder: epath.Path, draft: Draft, earlier: workdir.Description | None
) -> ResumePoint | None:
    if earlier and draft["mode"] == "train":
        return ResumePoint(folder, earlier, checkpoints.load_newest(folder / workdir.CHECKPOINTS))
    if draft["resume_from"] and not earlier:
        origin, step, parent = resume.branch_point(draft)
        return ResumePoint(origin, parent, checkpoints.load(origin / workdir.CHECKPOINTS, step))
    return None


def starting_state(job: Job, point: ResumePoint | None) -> Start:
    config, task, mesh, custom = job.config, job.task, job.mesh, job.code.optimizer
    optimizer, shapes = settings.optimizer(config, task, custom), abstract_params(task)
    if not (trained := task.trained(shapes)):
        raise UserError("No weight would be trained. Check train.freeze_layers and Task.trainable.")
    optimizer.check(trained)
    if config.checkpoint.export:
        class_for(job.source, shapes)  # It refuses now what it would refuse at the end.
    if point is None:
        params, drawn = starting_params(config, job.source, task, mesh, shapes)
        metadata = Metadata(custom_optimizer=bool(custom))
        return Start(
            initial_state(task, params, optimizer, mesh),
            optimizer,
            metadata,
            resume.origins(config, strict=True),
            competes=bool(task.best_by and config.checkpoint.keep_best and not drawn),
        )

    saved, step = point.checkpoint.metadata, point.checkpoint.step
    if job.earlier or TASK_KINDS[config.task].fine_tunes:
        resume.check_same_data(point.folder, point.description, config, task)
    elif task.fingerprint != point.description.data_fingerprint:
        _log.warning("This branch reads other records than %s did.", point.folder)
    if jax.tree.map(np.shape, point.checkpoint.params) != jax.tree.map(np.shape, shapes):
        raise UserError(f"{point.folder} holds the weights of another model. Name another workdir.")
    if step > task.steps:
        raise UserError(
            f"{point.folder} is at step {step}, past the {task.steps} that train.steps, "
            "train.epochs or train.tokens asks for. Raise that, or name another --workdir."
        )
    optimizer_state = state_from(point.checkpoint.moments, jax.eval_shape(optimizer.init, trained))
    same = point.description.config["optimizer"]["name"] == config.optimizer.name
    same = same and saved.custom_optimizer == bool(custom) and optimizer_state is not None
    if job.earlier and not same:
        was = "a function" if saved.custom_optimizer else config.optimizer.name
        resume.refuse(
            point.folder, [f"the optimizer was {was}, and is now another, or trains other weights"]
        )

    _warn_of_jump(config, point, optimizer.schedule)
    guard = saved.guard if job.earlier and saved.guard else _first_guard(point)
    metadata = dataclasses.replace(
        saved,
        best=saved.best if job.earlier else None,
        optimizer_start=saved.optimizer_start if same else step,
        custom_optimizer=bool(custom),
        guard=guard,
    )
    optimizer = dataclasses.replace(optimizer, start=metadata.optimizer_start)
    params = initial_params(task, point.checkpoint.params, [], config.seed, mesh)
    if same:
        counted, optimizer_state = devices.put_state((np.int32(step), optimizer_state), mesh)
        state = State(counted, params, optimizer_state)
    else:
        _log.warning("The optimizer is not that of %s, so its state starts fresh.", point.folder)
        state = initial_state(task, params, optimizer, mesh)
    origin = "" if job.earlier else f" from {point.folder}"
    _log.info("Resuming at step %d of %d%s.", step, task.steps, origin)
    # What a branch's `init` holds by now is of no account.
    return Start(state, optimizer, metadata, job.earlier.origins if job.earlier else {})


def _warn_of_jump(config: ConfigDict, point: ResumePoint, schedule: Schedule) -> None:
    """A run of another length is one that was planned so only if it parts in the stable part."""
    before, now, step = point.description.config["train"], config.train, point.checkpoint.step
    is_held = schedule.schedule == "wsd" and schedule.decay_share < 1 and not schedule.phase_rates
    if not is_held or all(before.get(k, 0) == now.get(k, 0) for k in ("steps", "epochs", "tokens")):
        return
    steps = 0 if before.get("tokens") or before["epochs"] else before["steps"]
    if before.get("tokens") and now.get("tokens"):
        steps = round(schedule.steps * before["tokens"] / now.tokens)
    if (
        steps
        and (start := Schedule.of(point.description.config["optimizer"], steps).decay_start) < step
    ):
        _log.warning(
            f"Step {step:,} lies in the earlier run's decay, so the learning rate jumps. To go on "
            f"smoothly, set resume_from to a step up to {start:,}."
        )
    elif schedule.decay_start < step < schedule.steps:
        _log.warning(
            f"This run's decay begins at step {schedule.decay_start:,}, before step {step:,}, so "
            "it equals no run that was planned this way. For a whole decay from here, set "
            f"train.steps={math.ceil(step / (1 - schedule.decay_share))}"
            f"{', and remove train.tokens' * bool(now.get('tokens'))}."
        )


def _first_guard(point: ResumePoint) -> dict[str, Any]:
    """For a branch, which has none of its parent's checkpoints, or for a workdir of format 1."""
    guard, step = Guard(**point.checkpoint.metadata.guard or {}), point.checkpoint.step
    if not guard.is_calm:
        _log.warning(
            f"The loss was high at step {step}. The last checkpoint of {point.folder} that was "
            f"seen to be healthy is that of step {guard.healthy_step}."
        )
    own = {"healthy_step": step if guard.is_calm else None, "earlier_healthy_step": None}
    # As a new phase, it finds its own level of the loss, since its data may be harder.
    return vars(guard) | own | {"spike_step": None, "raised_step": None, "phase": -1}
