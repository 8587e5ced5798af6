"""A training run from its starting state to its results."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import jax
from etils import epath

from bert_jax import paths
from bert_jax.runner import cross_validation, resume, settings
from bert_jax.runner.compilation import compile_run
from bert_jax.runner.job import Job
from bert_jax.runner.state import Start
from bert_jax.runner.underfit import warn_if_underfit
from bert_jax.runtime import hosts
from bert_jax.storage import checkpoints, workdir
from bert_jax.storage.export import export
from bert_jax.storage.lookup import open_source
from bert_jax.training import loop
from bert_jax.training.evaluation import Evaluator
from bert_jax.training.progress import log_results
from bert_jax.training.step import initial_params
from bert_jax.training.task import Results

_START_FILE = "results_at_start.json"

_log = logging.getLogger(__name__)


def train(job: Job, start: Start) -> Results:
    config, task, state, metadata = job.config, job.task, start.state, start.metadata
    # The step is that of `step.make_train_step`, and the batches are those of `task.batches`.
    train_step, eval_step, batches = compile_run(job, start.optimizer, state)
    evaluator_at = functools.partial(cross_validation.evaluator_at, job, eval_step)
    cross_validation.check_resumable(job)
    if job.earlier and job.earlier.code not in ("", job.code.fingerprint):
        _log.warning(
            f"This run began with the code {job.earlier.code}, and goes on with "
            f"{job.code.fingerprint or 'none of your own'}. If what it computes has changed, stop "
            "it and name another --workdir."
        )
    hosts.wait("the others have read the workdir")
    permanent_steps = hosts.from_first(_prepare_workdir(job, start) if hosts.is_first() else [])
    count = sum(leaf.size for leaf in jax.tree.leaves(task.trained(state.params)))
    _log.info(
        f"Training {count:,} parameters for {task.steps:,} steps on {job.mesh.size} x "
        f"{jax.devices()[0].device_kind} in {task.encoder.dtype}. Workdir: {job.folder}"
    )
    if not job.earlier:
        cross_validation.run_folds(job, start.optimizer, train_step, eval_step)
        before = _results_at_start(job, start, evaluator_at(0))
        if start.competes:
            metadata = dataclasses.replace(metadata, dev=before["dev"])

    is_branch = bool(config.resume_from) and not job.earlier
    results = loop.train(
        task,
        train_step,
        batches,
        state,
        metadata,
        settings.loop(config, tuple(permanent_steps), job.code.on_log),
        job.mesh,
        job.folder,
        evaluator_at(task.steps),
        save_first=is_branch or start.competes,
    )
    hosts.wait("the last checkpoint is whole")
    return _finish(job, results, evaluator_at)


def _prepare_workdir(job: Job, start: Start) -> list[int]:
    """Describes the run there. Gives the checkpoints that an earlier start kept for good."""
    folder, step, permanent = job.folder, int(start.state.step), list[int]()
    checkpoints.set_aside_after(folder / workdir.CHECKPOINTS, step, "damaged_checkpoints")
    if job.earlier:
        permanent = resume.permanent_steps(folder, job.earlier, job.config)
    job.describe(start.origins, tuple(permanent))
    # A finished run goes on for longer, or one that left no checkpoint is replaced.
    replaced = [] if job.earlier else [workdir.METRICS_FILE, "*predictions.*"]
    if step < job.task.steps:
        replaced.append(workdir.RESULTS_FILE)
    for file in [file for name in replaced for file in paths.matching(folder, name)]:
        if file.stat().length:
            paths.keep_copy(file)
    if step < job.task.steps:
        job.results_file.unlink(missing_ok=True)  # It marks a finished run.
    return permanent


def _results_at_start(job: Job, start: Start, evaluate: Evaluator) -> Results:
    is_asked, file = job.config.eval.at_start, job.folder / _START_FILE
    results = evaluate(start.state.params, at_end=is_asked) if is_asked or start.competes else {}
    log_results(int(start.state.step), results)
    if hosts.is_first():
        file.unlink(missing_ok=True)
        if results:
            paths.write_json(file, {f"{split}_at_start": x for split, x in results.items()})
    return results


def _finish(job: Job, results: Results, evaluator_at: Callable[[int], Evaluator]) -> Results:
    """The results and the prediction files are those of the checkpoint that `init` would take."""
    task, folder, saved = job.task, job.folder, job.folder / workdir.CHECKPOINTS
    chosen, last = checkpoints.default_step(saved), {}
    if chosen != task.steps:
        if chosen:
            _log.info("The best checkpoint is that of step %d.", chosen)
        elif not task.fitted:
            _log.warning("Training made the model no better on dev, so it stays as it was given.")
        else:
            _log.info("Tuning the layers did not help, so the model stays as it was fitted.")
        last = {f"{split}_last": scores for split, scores in results.items()}
    if chosen != task.steps or any(each.at_end for each in task.evaluations.values()):
        best = initial_params(task, checkpoints.load_params(saved, chosen), [], 0, job.mesh)
        results = evaluator_at(chosen)(best, at_end=True) | last
    if (folder / _START_FILE).exists():
        results |= paths.read_json(folder / _START_FILE)
    if hosts.is_first():
        if job.config.checkpoint.export:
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
