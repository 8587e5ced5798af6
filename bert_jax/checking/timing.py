"""Times the steps, their input and the evaluations."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from bert_jax.checking.report import Report, duration
from bert_jax.data.packing import Arrays
from bert_jax.runner.job import Job
from bert_jax.runtime import hosts
from bert_jax.training import loop
from bert_jax.training.evaluation import EvalStep
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import State, TrainStep
from bert_jax.training.task import Evaluation

_STEP_SECONDS, _INPUT_SECONDS, _EVALUATION_SECONDS = 10.0, 2.0, 2.0
# The first few come from the queue of batches, however slow the input is.
_FEWEST_STEPS = 6
# Of a step's time.
_LONGEST_WAIT = 0.1


def check_speed(
    report: Report, job: Job, train_step: TrainStep, state: State, steps: range, has_input: bool
) -> tuple[State, float]:
    """Trains on a phase's first batches. Gives the seconds of a step, with its wait for input."""

    def batches(count: int) -> Iterator[Arrays]:
        return itertools.islice(loop.own_batches(job.task, job.mesh, steps.start), count)

    def train(state: State, count: int) -> tuple[State, float, float, float]:
        """The mean seconds, seconds of waiting and tokens. The first step only opens the files."""
        with on_devices(batches(count), job.mesh, job.config.train.accumulation) as ready:
            first = next(ready)
            began, waited, tokens = time.perf_counter(), 0.0, 0
            state, late = train_step(state, first)
            if count > 1:
                jax.block_until_ready(late)
                began = time.perf_counter()
            for _ in range(count - 1):
                asked = time.perf_counter()
                batch = next(ready)
                waited += time.perf_counter() - asked
                state, values = train_step(state, batch)
                tokens += int(jax.device_get(late)["tokens"])  # A step late, as in a run.
                late = values
            tokens += int(jax.device_get(late)["tokens"])
        timed = max(1, count - 1)
        return state, (time.perf_counter() - began) / timed, waited / timed, tokens / count

    count = min(len(steps), 2)
    state, *_ = train(state, count)
    state, rough, *_ = train(state, count)
    count = min(len(steps), max(_FEWEST_STEPS, math.ceil(_STEP_SECONDS / hosts.from_first(rough))))
    if not job.task.phase_ends:  # Fine-tuning's batches have several shapes to compile.
        state, *_ = train(state, count)
    state, seconds, waited, tokens = train(state, count)
    seconds, wait = hosts.from_first(seconds), max(hosts.from_all(waited / seconds))

    text = f"A step takes {duration(seconds)}, which is {tokens / seconds:,.0f} tokens/s."
    figures = {"steps": len(steps), "step_seconds": seconds, "tokens_per_second": tokens / seconds}
    is_starved = has_input and wait > _LONGEST_WAIT
    if has_input:
        batch_seconds = max(hosts.from_all(_seconds_for_batch(batches(count))))
        text += (
            f" A host reads a batch in {duration(batch_seconds)}, and waits {wait:.0%} of the time."
        )
        figures |= {"batch_seconds": batch_seconds, "input_wait": wait}
    if is_starved:
        text += (
            " The input is too slow for the devices. Keep the records on a local disk or in a "
            "bucket in the hosts' region, end other work on the hosts, and use the stored masks "
            "if the config draws new ones."
        )
    report.add("warning" if is_starved else "passed", text, **figures)
    return state, seconds


def _seconds_for_batch(batches: Iterator[Arrays]) -> float:
    times = [time.perf_counter()]
    for _ in batches:
        times.append(time.perf_counter())
        if len(times) > 3 and times[-1] > times[1] + _INPUT_SECONDS:
            break
    times = times[1:] if len(times) > 2 else times  # The first batch opens the files.
    return (times[-1] - times[0]) / (len(times) - 1)


def evaluation_seconds(job: Job, step: EvalStep, params: Any, evaluation: Evaluation) -> float:
    """Of the model's work on the whole split, from its first batches. Scoring is left out."""

    def mean_seconds(count: int) -> float:
        with on_devices(itertools.islice(evaluation.batches(), count), job.mesh) as ready:
            began, late = time.perf_counter(), None
            for batch in ready:
                previous, late = late, step(params, batch)
                jax.device_get(previous)
            jax.device_get(late)
        return hosts.from_first((time.perf_counter() - began) / count)

    with hosts.together():
        total = sum(1 for _ in evaluation.batches())
    count = min(total, math.ceil(_EVALUATION_SECONDS / mean_seconds(1)))
    mean_seconds(count)  # It compiles any further shapes.
    return total * mean_seconds(count)
