"""Times the steps, their input and the evaluations."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from bert_jax.checking.report import Report, duration
from bert_jax.data.packing import Arrays
from bert_jax.runner.job import Job
from bert_jax.runtime import hosts, signals
from bert_jax.training.evaluation import EvalStep
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import State, TrainStep
from bert_jax.training.task import Evaluation

_STEP_SECONDS, _INPUT_SECONDS, _EVALUATION_SECONDS = 10.0, 2.0, 2.0
# The first few come from the queue of batches, however slow the input is.
_FEWEST_STEPS = 6
# Of a step's time.
_LONGEST_WAIT = 0.1


@dataclasses.dataclass(frozen=True)
class _Pace:
    """The means for one step."""

    seconds: float
    waiting_seconds: float
    tokens: float


def check_speed(
    report: Report, job: Job, train_step: TrainStep, state: State, steps: range, has_input: bool
) -> tuple[State, float]:
    """Trains on a phase's first batches. Gives the seconds of a step, with its wait for input."""

    def batches(count: int) -> Iterator[Arrays]:
        stream = job.task.batches(steps.start)
        return itertools.islice(stream, min(count, len(steps)))

    state, _ = _train(job, train_step, state, batches(3))  # It may compile, or fill caches.
    state, rough = _train(job, train_step, state, batches(3))
    count = max(_FEWEST_STEPS, math.ceil(_STEP_SECONDS / hosts.from_first(rough.seconds)))
    if not job.task.phase_ends:  # Fine-tuning's batches have several shapes to compile.
        state, _ = _train(job, train_step, state, batches(count))
    state, pace = _train(job, train_step, state, batches(count))
    seconds, tokens = hosts.from_first(pace.seconds), pace.tokens
    wait = max(hosts.from_all(pace.waiting_seconds / pace.seconds))
    if wait > _LONGEST_WAIT:  # A wait costs nothing while the devices work on the step before.
        state, fed = _train(job, train_step, state, iter(list(batches(_FEWEST_STEPS))))
        wait = min(wait, max(0, 1 - hosts.from_first(fed.seconds) / seconds))

    text = f"A step takes {duration(seconds)}."
    figures = {"steps": len(steps), "step_seconds": seconds}
    if has_input or job.task.phase_ends:  # Fine-tuning's made-up rows are mostly padding.
        text += f" That is {tokens / seconds:,.0f} tokens/s."
        figures["tokens_per_second"] = tokens / seconds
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


def _train(
    job: Job, train_step: TrainStep, state: State, batches: Iterator[Arrays]
) -> tuple[State, _Pace]:
    """The first step opens the files, so it is timed only if it is the only one."""
    requests = signals.Requests(job.mesh)
    with on_devices(batches, job.mesh, job.config.train.accumulation) as ready:
        first = next(ready)
        began = time.perf_counter()
        state, late = train_step(state, first)
        tokens = [int(late["tokens"])]
        first_seconds, began, waited = time.perf_counter() - began, time.perf_counter(), 0.0
        asked = began
        for batch in ready:
            waited += time.perf_counter() - asked
            state, values = train_step(state, batch)
            tokens.append(int(late["tokens"]))  # A step late, as in a run.
            requests.agreed_stop()  # In a run, the hosts take this vote at every step.
            late, asked = values, time.perf_counter()
        tokens.append(int(late["tokens"]))
    if not (timed := tokens[2:]):
        return state, _Pace(first_seconds, 0, tokens[0])
    seconds = time.perf_counter() - began
    return state, _Pace(seconds / len(timed), waited / len(timed), sum(timed) / len(timed))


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

    def timed(count: int) -> list[float]:
        """The seconds of the first batch, which opens the files, and the mean of the others."""
        began = time.perf_counter()
        batches = itertools.islice(evaluation.batches(), count)
        with on_devices(batches, job.mesh, job.config.train.accumulation) as ready:
            late = jax.block_until_ready(step(params, next(ready)))
            second = time.perf_counter()
            for batch in ready:
                previous, late = late, step(params, batch)
                jax.device_get(previous)
            jax.device_get(late)
        later = (time.perf_counter() - second) / max(1, count - 1)
        return hosts.from_first([second - began, later])

    with hosts.together():
        total = sum(1 for _ in evaluation.batches())
    _, rough = timed(min(total, 3))
    count = min(total, max(3, math.ceil(_EVALUATION_SECONDS / rough)))
    timed(count)  # It compiles any further shapes.
    first, later = timed(count)
    return first + (total - 1) * later
