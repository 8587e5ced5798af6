"""A training run from its start, a checkpoint or another run's step, to its results."""

import dataclasses
import itertools
import logging
import math
import shlex
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import Diverged, UserError
from bert_jax.model.roles import trainable
from bert_jax.runner import resume, settings
from bert_jax.runner.compilation import compile_run
from bert_jax.runner.job import Job
from bert_jax.runner.start import starting_params
from bert_jax.runner.underfit import warn_if_underfit
from bert_jax.runtime import devices, hosts
from bert_jax.storage import checkpoints, workdir
from bert_jax.storage.checkpoints import Checkpoint, Metadata
from bert_jax.storage.export import class_for, export
from bert_jax.storage.lookup import open_source
from bert_jax.training import loop
from bert_jax.training.evaluation import make_evaluator
from bert_jax.training.guard import Guard
from bert_jax.training.optimizer import MakeOptimizer, Optimizer, state_from
from bert_jax.training.progress import log_results
from bert_jax.training.schedule import Schedule
from bert_jax.training.step import State, abstract_params, initial_params, initial_state
from bert_jax.training.task import Results

_START_FILE = "results_at_start.json"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Past:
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


def find_past(folder: epath.Path, draft: Draft, earlier: workdir.Description | None) -> Past | None:
    if earlier and draft["mode"] == "train":
        return Past(folder, earlier, checkpoints.load_newest(folder / workdir.CHECKPOINTS))
    if draft["resume_from"] and not earlier:
        origin, step, parent = resume.branch_point(draft)
        return Past(origin, parent, checkpoints.load(origin / workdir.CHECKPOINTS, step))
    return None


def starting_state(job: Job, past: Past | None, custom: MakeOptimizer | None) -> Start:
    config, task, mesh = job.config, job.task, job.mesh
    optimizer, shapes = settings.optimizer(config, task, custom), abstract_params(task)
    optimizer.check(trained := trainable(shapes, task.encoder))
    if config.checkpoint.export:
        class_for(job.source, shapes)  # It refuses now what it would refuse at the end.
    signature = optimizer.signature(trained)
    if past is None:
        params, drawn = starting_params(config, job.source, task, mesh, shapes)
        metadata = Metadata(optimizer_signature=signature)
        return Start(
            initial_state(params, optimizer, mesh),
            optimizer,
            metadata,
            resume.origins(config, strict=True),
            competes=bool(task.best_by and config.checkpoint.keep_best and not drawn),
        )

    saved, step = past.checkpoint.metadata, past.checkpoint.step
    resume.check_same_data(past.folder, past.description, config, task)
    if jax.tree.map(np.shape, past.checkpoint.params) != jax.tree.map(np.shape, shapes):
        raise UserError(f"{past.folder} holds the weights of another model. Name another workdir.")
    if step > task.steps:
        raise UserError(
            f"{past.folder} is at step {step}, past the {task.steps} that train.steps, "
            "train.epochs or train.tokens asks for. Raise that, or name another --workdir."
        )
    own = state_from(past.checkpoint.moments, jax.eval_shape(optimizer.init, trained))
    same = past.description.config["optimizer"]["name"] == config.optimizer.name
    same &= len(signature) == len(saved.optimizer_signature)
    same = same and own is not None and np.allclose(signature, saved.optimizer_signature, 1e-3)
    if job.earlier and not same:
        was = "given to bert_jax.run" if saved.optimizer_signature else config.optimizer.name
        resume.refuse(past.folder, [f"the optimizer was {was}, and is now another"])

    _warn_of_jump(config, past, optimizer.schedule)
    guard = saved.guard if job.earlier and saved.guard else _first_guard(past)
    metadata = dataclasses.replace(
        saved,
        best=saved.best if job.earlier else None,
        optimizer_start=saved.optimizer_start if same else step,
        optimizer_signature=signature,
        guard=guard,
    )
    optimizer = dataclasses.replace(optimizer, start=metadata.optimizer_start)
    params = initial_params(task, past.checkpoint.params, [], config.seed, mesh)
    if same:
        counted, own = devices.put_state((np.int32(step), own), mesh)
        state = State(counted, params, own)
    else:
        _log.warning("The optimizer is not that of %s, so its state starts fresh.", past.folder)
        state = initial_state(params, optimizer, mesh)
    origin = "" if job.earlier else f" from {past.folder}"
    _log.info("Resuming at step %d of %d%s.", step, task.steps, origin)
    # What a branch's `init` holds by now is of no account.
    return Start(state, optimizer, metadata, job.earlier.origins if job.earlier else {})


def _warn_of_jump(config: ConfigDict, past: Past, schedule: Schedule) -> None:
    """A run of another length is one that was planned so only if it parts in the stable part."""
    before, now, step = past.description.config["train"], config.train, past.checkpoint.step
    is_held = schedule.schedule == "wsd" and schedule.decay_share < 1 and not schedule.phase_rates
    if not is_held or all(before.get(k, 0) == now.get(k, 0) for k in ("steps", "epochs", "tokens")):
        return
    steps = 0 if before.get("tokens") or before["epochs"] else before["steps"]
    if before.get("tokens") and now.get("tokens"):
        steps = round(schedule.steps * before["tokens"] / now.tokens)
    if (
        steps
        and (start := Schedule.of(past.description.config["optimizer"], steps).decay_start) < step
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


def _first_guard(past: Past) -> dict[str, Any]:
    """For a branch, which has none of its parent's checkpoints, or for a workdir of format 1."""
    guard, step = Guard(**past.checkpoint.metadata.guard or {}), past.checkpoint.step
    if not guard.is_calm:
        _log.warning(
            f"The loss was high at step {step}. The last checkpoint of {past.folder} that was seen "
            f"to be healthy is that of step {guard.healthy_step}."
        )
    own = {"healthy_step": step if guard.is_calm else None, "earlier_healthy_step": None}
    return vars(guard) | own | {"spike_step": None, "raised_step": None}


def train(job: Job, start: Start) -> Results:
    config, folder, task, state = job.config, job.folder, job.task, start.state
    saved, step = folder / workdir.CHECKPOINTS, int(state.step)
    train_step, eval_step, batches = compile_run(job, start.optimizer, state)
    hosts.wait("the others have read the workdir")
    permanent: list[int] = []
    if hosts.is_first():
        checkpoints.set_aside_after(saved, step, "damaged_checkpoints")
        if job.earlier:
            permanent = resume.permanent_steps(folder, job.earlier, config)
        job.describe(start.origins, tuple(permanent))
        # A finished run goes on for longer, or one that left no checkpoint is replaced.
        names = [workdir.RESULTS_FILE] * (step < task.steps)
        names += [workdir.METRICS_FILE, "*predictions.*"] * (not job.earlier)
        for file in [file for name in names for file in paths.matching(folder, name)]:
            if file.stat().length:
                paths.keep_copy(file)
        if step < task.steps:
            job.results_file.unlink(missing_ok=True)  # It marks a finished run.
    loop_settings = settings.loop(config, tuple(hosts.from_first(permanent)))
    count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    _log.info(
        f"Training {count:,} parameters for {task.steps:,} steps on {job.mesh.size} x "
        f"{jax.devices()[0].device_kind} in {job.source.config.dtype}. Workdir: {folder}"
    )

    evaluate = make_evaluator(task, job.mesh, eval_step, config.train.accumulation)
    metadata = start.metadata
    if not job.earlier:
        is_scored = config.eval.at_start or start.competes
        before = evaluate(state.params, at_end=config.eval.at_start) if is_scored else {}
        log_results(step, before)
        if start.competes:
            metadata = dataclasses.replace(metadata, dev=before["dev"])
        if hosts.is_first():
            (folder / _START_FILE).unlink(missing_ok=True)
            if before:
                named = {f"{split}_at_start": scores for split, scores in before.items()}
                paths.write_json(folder / _START_FILE, named)
    is_branch = bool(config.resume_from) and not job.earlier
    results = loop.train(
        task,
        train_step,
        batches,
        state,
        metadata,
        loop_settings,
        job.mesh,
        folder,
        evaluate,
        is_branch or start.competes,
    )
    hosts.wait("the last checkpoint is whole")

    # The results and the prediction files are those of the checkpoint that `init` would take.
    chosen, last = checkpoints.default_step(saved), {}
    if chosen != task.steps:
        if chosen:
            _log.info("The best checkpoint is that of step %d.", chosen)
        else:
            _log.warning("Training made the model no better on dev, so it stays as it was given.")
        last = {f"{split}_last": scores for split, scores in results.items()}
    if chosen != task.steps or any(each.at_end for each in task.evaluations.values()):
        best = initial_params(task, checkpoints.load_params(saved, chosen), [], 0, job.mesh)
        results = evaluate(best, at_end=True) | last
    if (folder / _START_FILE).exists():
        results |= paths.read_json(folder / _START_FILE)
    if hosts.is_first():
        if config.checkpoint.export:
            _export(folder, chosen)
        job.write_results(results)
        warn_if_underfit(job, results)
    return results


def _export(folder: epath.Path, step: int) -> None:
    output = folder / workdir.EXPORTS / str(step)
    if not (output / "config.json").exists():  # An export writes that last.
        output.rmtree(missing_ok=True)
        kind = export(open_source(f"{folder}@{step}"), output)
        _log.info("Load it with transformers.%s.from_pretrained(%r)", kind, str(output))


def after_divergence(
    error: Diverged, config: ConfigDict, folder: epath.Path, arguments: Sequence[str] | None
) -> UserError:
    """Leaves the workdir at its last healthy checkpoint, and gives the error that says so."""
    if not error.step:  # In an evaluation of the source's own weights.
        return UserError(f"{error.cause[0].upper()}{error.cause[1:]}.")
    healthy = error.healthy_step
    if hosts.is_first():
        last = max(healthy or 0, error.best_step or 0)
        checkpoints.set_aside_after(folder / workdir.CHECKPOINTS, last, "diverged_checkpoints")
    changes = {"config.optimizer.learning_rate": f"{config.optimizer.learning_rate / 3:.2g}"}
    names = (f"{folder}_retry{n if n > 1 else ''}" for n in itertools.count(1))
    changes["workdir"] = next(name for name in names if not paths.absolute(name).exists())
    advice = "No checkpoint was seen to be healthy. To start again with a lower rate"
    if healthy is not None:
        changes["config.resume_from"] = f"{folder}@{healthy}"
        advice = (
            f"The last healthy checkpoint, of step {healthy}, is kept. To go on from it with a "
            "lower rate (another seed would give other batches)"
        )
    if error.best_step:
        advice = f"The best checkpoint, of step {error.best_step}, stays in {folder}. {advice}"
    flags = [f"--{key}={value}" for key, value in changes.items()]
    if arguments is None:
        command = f"run again with\n  {shlex.join(flags)}"
    else:
        kept = [
            word
            for word in arguments
            if word[2:].partition("=")[0] not in changes or "=" not in word
        ]
        command = f"run\n  python -m bert_jax.main {shlex.join([*kept, *flags])}"
    message = f"Training diverged at step {error.step}: {error.cause}.\n{advice}, {command}"
    hosts.wait("the diverged checkpoints are set aside")
    return Diverged(message, error.step, healthy, error.best_step)
