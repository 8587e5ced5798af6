"""Runs a config: resolves it, and then trains or evaluates."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import Diverged
from bert_jax.runner import earlier_settings, fitting, resolve, resume, settings
from bert_jax.runner.compilation import compile_evaluations, enough_memory
from bert_jax.runner.divergence import after_divergence
from bert_jax.runner.job import Job
from bert_jax.runner.start import starting_params
from bert_jax.runner.state import starting_state
from bert_jax.runner.train import train
from bert_jax.runtime import devices, hosts, process
from bert_jax.storage import workdir
from bert_jax.training.evaluation import make_eval_step, make_evaluator
from bert_jax.training.task import Results


def run(
    draft: Draft,
    workdir_path: paths.PathLike | None = None,
    examples: Mapping[str, Any] | None = None,
    arguments: Sequence[str] | None = None,
) -> Results:
    """See `bert_jax.run`. `arguments` are those of `main`, for a message that repeats them."""
    folder = checked_workdir(draft, workdir_path)
    process.tune(join_hosts=hosts.start)
    mesh = devices.make_mesh(draft["mesh.fsdp"])
    with hosts.first_then_others():
        resolve.locate(draft, folder, examples or {})

    def attempt() -> Results:
        try:
            with enough_memory(draft):
                return _in_workdir(draft, folder, mesh)
        except Diverged as error:
            raise after_divergence(error, draft.locked(), folder, arguments) from None

    # A step that does not fit in memory is tried again, in more chunks.
    with hosts.claim(folder):
        return fitting.until_it_fits(attempt, draft)


def _in_workdir(draft: Draft, folder: epath.Path, mesh: Mesh) -> Results:
    # This calls the task's `build`, which for pre-training is in tasks/pretraining/pretrain.py.
    job, resume_point = resolve.open_job(draft, folder, mesh)
    resolve.log_choices(draft)
    if job.config.mode != "train":
        return _evaluate(job)
    start = starting_state(job, resume_point)
    del resume_point  # The checkpoint's arrays are on the devices now.
    return train(job, start)


def checked_workdir(draft: Draft, path: paths.PathLike | None) -> epath.Path:
    """The run's folder, after the refusals that need no device."""
    folder = draft.workdir(path)
    workdir.check_path(folder)
    settings.check(draft)
    resume.check_new_workdir(folder, draft.locked())
    # The user's own optimizer does its own weight decay, unless the user asks for ours too, or the
    # run that is resumed has had ours from its start.
    if draft.code.optimizer:
        draft.set_default("optimizer.weight_decay", 0.0)
        if not workdir.read_description(folder):
            draft.choose("optimizer.weight_decay", 0.0, earlier_settings.OPTIMIZER_DECAYS)
    return folder


def _evaluate(job: Job) -> Results:
    if job.earlier and job.config.mode == "eval":
        resume.check_same_dev_data(job.folder, job.earlier, job.task)
    params, _ = starting_params(job.config, job.source, job.task, job.mesh)
    accumulation, file = job.config.train.accumulation, job.results_file
    step = make_eval_step(job.task, job.mesh, accumulation)
    compile_evaluations(job, step, params)
    before = paths.read_json(file) if job.earlier and file.exists() else {}
    hosts.wait("the others have read the workdir")
    if not job.earlier and hosts.is_first():
        job.describe()
    evaluate = make_evaluator(job.task, job.mesh, step, accumulation)
    results = before | evaluate(params, at_end=True)
    if hosts.is_first():
        job.write_results(results)
    return results
