"""Exact evaluation: every example counts once, whatever the mesh and the batch size."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tqdm
from jax.sharding import Mesh

from bert_jax.errors import Diverged
from bert_jax.model.encoder import Batch, Params
from bert_jax.runtime import compiler, devices, hosts
from bert_jax.training import chunks
from bert_jax.training.gradients import gather_rows
from bert_jax.training.prefetch import on_devices
from bert_jax.training.task import Evaluation, Metrics, Results, Task

EvalStep = Callable[[Params, Batch], Any]
# It takes the weights, and with `at_end=True` also scores the splits that wait for the end.
Evaluator = Callable[..., Results]


def for_scoring(task: Task, params: Params, batch: Batch, metrics: Metrics, outputs: Any) -> Any:
    """A whole batch's metrics, and each slot's outputs, example id and whether it is filled."""
    if task.batch_loss:
        more, outputs = task.batch_loss(params, outputs, batch)
        metrics = metrics | more
    return metrics, (outputs, batch.get("example_ids"), batch["example_weights"] > 0)


def make_eval_step(task: Task, mesh: Mesh, accumulation: int = 1) -> EvalStep:
    """It gives what `for_scoring` does."""
    options = compiler.options(task.encoder.platform)

    def in_chunks(params: Params, batch: Batch) -> Any:
        if (count := chunks.count(len(batch["token_ids"]), accumulation)) == 1:
            return task.apply(params, batch, None)
        parts = chunks.split(batch, count)
        metrics, outputs = jax.lax.map(lambda part: task.apply(params, part, None), parts)
        return jax.tree.map(lambda each: each.sum(0), metrics), chunks.joined(outputs)

    # Every host gets all the outputs, since one of them scores.
    @functools.partial(jax.jit, out_shardings=devices.replicated(mesh), compiler_options=options)
    @jax.shard_map(
        mesh=mesh,
        in_specs=(jax.P(), devices.by_rows(mesh).spec),
        out_specs=jax.P(),
        check_vma=False,
    )
    def step(params: Params, batch: Batch) -> Any:
        metrics, outputs = in_chunks(params, batch)
        metrics, (outputs, batch) = (
            jax.lax.psum(metrics, devices.AXES),
            gather_rows((outputs, batch)),
        )
        return for_scoring(task, params, batch, metrics, outputs)

    return step


def make_evaluator(task: Task, mesh: Mesh, step: EvalStep, accumulation: int = 1) -> Evaluator:
    """A function that runs the task's evaluations. `accumulation` is that of the step."""

    def evaluate(params: Params, split: str, evaluation: Evaluation) -> dict[str, float]:
        sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2, np.float64))
        kept, ids = collections.defaultdict(list), []

        def collect(result: Any) -> None:
            metrics, (outputs, example_ids, filled) = jax.device_get(result)
            for name, pair in metrics.items():
                sums[name] += pair
            for name, output in outputs.items():
                kept[name].append(output[filled])
            if outputs:
                ids.append(example_ids[filled])

        with on_devices(evaluation.batches(), mesh, accumulation) as batches:
            late = None  # Fetched a batch late, so that the device does not wait for the host.
            for batch in tqdm.tqdm(batches, split, leave=False, unit=" batches", disable=None):
                previous, late = late, step(params, batch)
                if previous is not None:
                    collect(previous)
            collect(late)

        means = {name: float(total / count) for name, (total, count) in sums.items() if count}
        if not np.isfinite(list(means.values())).all():
            raise Diverged(f"the loss on {split} is not finite, so the weights are damaged")
        if not hosts.is_first():  # Scoring writes the predictions.
            return {}
        return evaluation.score(
            means, {name: _in_order(parts, ids) for name, parts in kept.items()}
        )

    def evaluate_all(params: Params, at_end: bool = False) -> Results:
        due = {split: e for split, e in task.evaluations.items() if at_end or not e.at_end}
        return hosts.from_first({split: evaluate(params, split, e) for split, e in due.items()})

    return evaluate_all


def _in_order(parts: list[np.ndarray], ids: list[np.ndarray]) -> np.ndarray:
    """Joins the batches' outputs by their examples' ids. It empties `parts`, which may be large."""
    places = np.argsort(np.argsort(np.concatenate(ids)))
    whole, end = np.empty((len(places), *parts[0].shape[1:]), parts[0].dtype), len(places)
    while parts:
        part = parts.pop()
        whole[places[end - len(part) : end]] = part
        end -= len(part)
    return whole
