"""Scores a task that holds nothing out, by first training a model without each of its folds.

Each row's dev output is then that of the model which did not see it. There is one for the start of
training and one for its end, and they stand for the run's own checkpoints of those two steps.
"""

import dataclasses
import io
import itertools
import logging

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.runner.job import Job
from bert_jax.runner.start import starting_params
from bert_jax.runtime import hosts, process
from bert_jax.training.evaluation import EvalStep, Evaluator, make_evaluator
from bert_jax.training.folds import Fold
from bert_jax.training.optimizer import Optimizer
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import TrainStep, initial_state
from bert_jax.training.task import Arrays, Evaluation, Results

_FILE = "out_of_fold.npz"

_log = logging.getLogger(__name__)


def run_folds(job: Job, optimizer: Optimizer, train_step: TrainStep, eval_step: EvalStep) -> None:
    """With the run's own compiled steps. The workdir keeps the outputs, for a resume."""
    task, accumulation = job.task, job.config.train.accumulation
    outputs: dict[int, list[np.ndarray]] = {0: [], task.steps: []}

    def note_outputs(step: int, fold: Fold, params: Params) -> None:
        def keep(means: dict[str, float], found: Arrays) -> dict[str, float]:
            outputs[step].append(found["output"])
            return {}

        only = dataclasses.replace(task, evaluations={"dev": Evaluation(fold.held_out, keep)})
        make_evaluator(only, job.mesh, eval_step, accumulation)(params)

    for number, fold in enumerate(task.folds, 1):
        _log.info(f"Cross-validation: fold {number} of {len(task.folds)}.")
        own = dataclasses.replace(task, fitted=fold.fitted)
        with process.quiet_logger("bert_jax"):
            params, _ = starting_params(job.config, job.source, own, job.mesh)
        note_outputs(0, fold, params)
        state = initial_state(task, params, optimizer, job.mesh)
        with on_devices(fold.batches(), job.mesh, accumulation) as batches:
            for batch in itertools.islice(batches, task.steps):
                state, _ = train_step(state, batch)
        note_outputs(task.steps, fold, state.params)
        del params, state
    if task.folds and hosts.is_first():
        order = np.argsort(np.concatenate([fold.rows for fold in task.folds]))
        by_step = {str(step): np.concatenate(parts)[order] for step, parts in outputs.items()}
        np.savez(stream := io.BytesIO(), allow_pickle=False, **by_step)
        paths.write_bytes(job.folder / _FILE, stream.getvalue())


def check_resumable(job: Job) -> None:
    goes_on = job.task.folds and (job.earlier or job.config.resume_from)
    if goes_on and str(job.task.steps) not in (_stored(job) if job.earlier else {}):
        raise UserError(
            "The scores of data.folds are those of models that trained for as long as the first "
            "run, so it cannot be extended or branched. Start it again in a new --workdir."
        )


def evaluator_at(job: Job, eval_step: EvalStep, step: int) -> Evaluator:
    """For the checkpoint of that step. Without folds, it is the same for every step."""
    task, accumulation = job.task, job.config.train.accumulation
    if not task.folds:
        return make_evaluator(task, job.mesh, eval_step, accumulation)
    others = {split: each for split, each in task.evaluations.items() if split != "dev"}
    evaluate_others = make_evaluator(
        dataclasses.replace(task, evaluations=others), job.mesh, eval_step, accumulation
    )

    def score() -> dict[str, float]:
        scores = task.evaluations["dev"].score({}, {"output": _stored(job)[str(step)]})
        return scores | {"folds": len(task.folds)}

    def evaluate(params: Params, at_end: bool = False) -> Results:
        return {"dev": hosts.by_first(score)} | evaluate_others(params, at_end)

    return evaluate


def _stored(job: Job) -> Arrays:
    file = job.folder / _FILE
    return dict(np.load(io.BytesIO(file.read_bytes()))) if file.exists() else {}
