"""Runs a config: resolves it, and then trains or evaluates."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft, get_config
from bert_jax.errors import Diverged
from bert_jax.runner import fitting, inherit, resolve, resume, settings
from bert_jax.runner.compilation import compile_evaluations, enough_memory
from bert_jax.runner.job import Job
from bert_jax.runner.resolve import Builder as Builder
from bert_jax.runner.start import starting_params
from bert_jax.runner.train import after_divergence, starting_state, train
from bert_jax.runtime import devices, hosts, process
from bert_jax.storage import workdir
from bert_jax.training.evaluation import make_eval_step, make_evaluator
from bert_jax.training.optimizer import MakeOptimizer
from bert_jax.training.task import Results


def run(
    config: ConfigDict | str,
    workdir_path: paths.PathLike | None = None,
    examples: Mapping[str, Any] | None = None,
    build: Builder | None = None,
    optimizer: MakeOptimizer | None = None,
    arguments: Sequence[str] | None = None,
) -> Results:
    """See `bert_jax.run`. `arguments` are those of `main`, for a message that repeats them."""
    draft = Draft(get_config(config) if isinstance(config, str) else config)
    folder = checked_workdir(draft, workdir_path, custom_optimizer=optimizer is not None)
    if optimizer:
        _leave_decay_to_optimizer(draft, folder)
    process.tune(join_hosts=hosts.start)
    mesh = devices.make_mesh(draft["mesh.fsdp"])
    with hosts.first_then_others():
        resolve.locate(draft, folder, examples or {})

    def attempt() -> Results:
        try:
            with enough_memory(draft):
                return _in_workdir(draft, folder, mesh, build, optimizer)
        except Diverged as error:
            raise after_divergence(error, draft.locked(), folder, arguments) from None

    with hosts.claim(folder):
        return fitting.until_it_fits(attempt, draft)


def checked_workdir(
    draft: Draft, path: paths.PathLike | None, custom_optimizer: bool
) -> epath.Path:
    """The run's folder, after the refusals that need no device and no file."""
    folder = draft.workdir(path)
    workdir.check_path(folder)
    settings.check(draft, custom_optimizer)
    resume.check_new_workdir(folder, draft.locked())
    return folder


def _leave_decay_to_optimizer(draft: Draft, folder: epath.Path) -> None:
    """Unless the user asks for ours too, or the run that is resumed has had it from its start."""
    draft.set_default("optimizer.weight_decay", 0.0)
    if not workdir.read_description(folder):
        draft.choose("optimizer.weight_decay", 0.0, inherit.OPTIMIZER_DECAYS)


def _in_workdir(
    draft: Draft,
    folder: epath.Path,
    mesh: Mesh,
    build: Builder | None,
    optimizer: MakeOptimizer | None,
) -> Results:
    job, past = resolve.open_job(draft, folder, mesh, build)
    resolve.log_choices(draft)
    if job.config.mode != "train":
        return _evaluate(job)
    start = starting_state(job, past, optimizer)
    del past  # The checkpoint's arrays are on the devices now.
    return train(job, start)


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
