"""Compiles every step of a run before the first, so that one which does not fit shows at once."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax
from ml_collections import ConfigDict

from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.runner import settings
from bert_jax.runner.job import Job
from bert_jax.runtime import devices, hardware, hosts
from bert_jax.training import chunks
from bert_jax.training.evaluation import EvalStep, make_eval_step
from bert_jax.training.optimizer import Optimizer
from bert_jax.training.step import State, TrainStep, make_train_step
from bert_jax.training.task import Arrays

# Fine-tuning's batches have a few heights, of which the greatest is among the first batches.
_SAMPLED_BATCHES, _SAMPLED_TOKENS = 64, 2**22


class DoesNotFit(hosts.OnAllHosts):
    """A step on so many rows cannot be compiled, or needs more memory than a device has."""

    def __init__(self, message: str, rows: int) -> None:
        super().__init__(message)
        self.rows = rows


@dataclasses.dataclass(frozen=True)
class Compiled:
    seconds: float
    # On one device.
    memory_bytes: int


def compile_run(
    job: Job, optimizer: Optimizer, state: State
) -> tuple[TrainStep, EvalStep, Iterator[Arrays]]:
    """The steps, compiled for each phase that is still to come and for each evaluation.

    It has begun to read the training batches, and gives them too, from the state's step on.
    """
    config, task, start = job.config, job.task, int(state.step)
    parts = config.train.accumulation
    train_step = make_train_step(task, optimizer, job.mesh, state, config.seed, parts)
    from_start: Iterator[Arrays] = iter(())
    with _in_background() as start_compiling:
        for phase in task.phases():
            if steps := range(max(start, phase.start), phase.stop):
                (largest, *smaller), batches = batch_shapes(job, steps)
                for batch in smaller:
                    start_compiling(train_step, state, _shapes(job, batch, parts))
                compile_step(job, train_step, state, largest, parts)
                if steps.start == start:
                    from_start = batches
        eval_step = make_eval_step(task, job.mesh, parts)
        compile_evaluations(job, eval_step, state.params, bytes_on_device(state.optimizer))
    return train_step, eval_step, from_start


@contextlib.contextmanager
def _in_background() -> Iterator[Callable[..., None]]:
    """Much of compiling runs on one core, so a second thread takes the smaller shapes.

    One that fails there fails again at its first step. Several hosts must compile in one order.
    """
    pool = futures.ThreadPoolExecutor(1, "compile")

    def start(step: Any, *arguments: Any) -> None:
        if jax.process_count() == 1:
            pool.submit(step.lower(*arguments).compile)

    try:
        yield start
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)


def batch_shapes(job: Job, steps: range) -> tuple[list[Arrays], Iterator[Arrays]]:
    """A batch of each shape that these steps of one phase begin with, the largest first.

    It also gives all batches from the first of the steps on, and shows that they can be read.
    """
    with hosts.together():
        batches = job.task.batches(steps.start)
        sample = [next(batches)]
        if not job.task.phase_ends:
            tokens = sample[0]["token_ids"].size
            count = min(len(steps), _SAMPLED_BATCHES, _SAMPLED_TOKENS // tokens)
            sample += itertools.islice(batches, max(0, count - 1))
    by_shape = {batch["token_ids"].shape: batch for batch in reversed(sample)}
    each = sorted(by_shape.values(), key=lambda batch: -batch["token_ids"].size)
    return each, itertools.chain(sample, batches)


def compile_evaluations(
    job: Job, eval_step: EvalStep, params: Params, also_held: int = 0
) -> list[Compiled]:
    with hosts.together():
        batches = [next(each.batches()) for each in job.task.evaluations.values()]
    parts = job.config.train.accumulation
    return [
        compile_step(job, eval_step, params, batch, parts, "evaluation", also_held)
        for batch in batches
    ]


def compile_step(
    job: Job,
    step: Any,
    first_argument: Any,
    batch: Arrays,
    parts: int = 1,
    what: str = "training",
    also_held: int = 0,
) -> Compiled:
    """JAX keeps the result for the jitted step's first call.

    `also_held` is the bytes that a device holds meanwhile, beside the step's arguments.
    """
    began, shapes = time.perf_counter(), _shapes(job, batch, parts)
    rows, length = shapes["token_ids"].shape
    lowered, needed, cause = step.lower(first_argument, shapes), 0, ""
    # A TPU's compiler refuses a step that is too large, in words that change between releases.
    # Any failure is therefore taken for that. The others compile it, and give its size.
    try:
        needed = memory_bytes(lowered.compile()) + also_held
    except jax.errors.JaxRuntimeError as error:
        cause = f"it could not be compiled ({_first_line(error)})"
    capacity = hardware.memory_capacity()
    # The size can be too high, so a step that a TPU's compiler has accepted is not refused for it.
    if capacity and needed > capacity and jax.default_backend() != "tpu":
        cause = f"it needs {needed / 2**30:.2f} GiB on a device that has {capacity / 2**30:.2f}"
    if causes := [each for each in hosts.from_all(cause) if each]:
        raise DoesNotFit(
            f"The {what} step on {rows:,} rows of {length} tokens does not fit in memory: "
            f"{causes[0]}.\n{_advice(job.config, rows)}",
            rows,
        )
    return Compiled(time.perf_counter() - began, needed)


def _shapes(job: Job, batch: Arrays, parts: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Of the batch as a step gets it."""
    rows = chunks.padded_rows(len(batch["token_ids"]), job.mesh.size, parts)
    return {
        key: jax.ShapeDtypeStruct(
            (rows, *value.shape[1:]),
            jax.dtypes.canonicalize_dtype(value.dtype),
            sharding=devices.by_rows(job.mesh),
        )
        for key, value in batch.items()
    }


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """What a program needs on each device, by the compiler's account. 0 if it gives none."""
    if (memory := compiled.memory_analysis()) is None:
        return 0
    # The new state takes the place of the old.
    held = memory.argument_size_in_bytes + memory.generated_code_size_in_bytes
    held += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)


def bytes_on_device(tree: Any) -> int:
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def enough_memory(draft: Draft) -> Iterator[None]:
    """For memory that runs out all the same, as when another program takes some."""
    try:
        yield
    # After a step's first call, JAX raises the second kind.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        rows = draft["train.batch_size"]
        message = (
            f"A device ran out of memory: {_first_line(error)}\n{_advice(draft.locked(), rows)}"
        )
        # It may have run out on one host alone, which can then only end.
        raise (
            DoesNotFit(message, rows) if jax.process_count() == 1 else UserError(message)
        ) from None


def _advice(config: ConfigDict, rows: int) -> str:
    remedies = settings.memory_remedies(config, rows, jax.device_count())
    listed = "".join(f"\n  {remedy}" for remedy in remedies)
    return f"Run it again with one of these, and it resumes with the same batches:{listed}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
