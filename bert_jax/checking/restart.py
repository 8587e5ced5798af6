"""Stops the real loop by SIGTERM, as a pre-emption does, and resumes from its checkpoint."""

import contextlib
import dataclasses
import itertools
import signal
import time
from typing import Any

import jax
import numpy as np

from bert_jax.checking.machines import room_warning
from bert_jax.checking.report import Report, Status, duration
from bert_jax.config import Draft, default_config, flatten
from bert_jax.data.packing import Arrays
from bert_jax.errors import Stopped
from bert_jax.planning.plan import kept_checkpoints
from bert_jax.runner import resume, settings
from bert_jax.runner.job import Job
from bert_jax.runner.memory import tree_bytes
from bert_jax.runner.state import find_resume_point, starting_state
from bert_jax.runtime import devices, hosts, process, signals
from bert_jax.storage import checkpoints, workdir
from bert_jax.storage.checkpoints import Checkpoint, Metadata
from bert_jax.training import loop
from bert_jax.training.checkpoint_keeper import saved_moments
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import State, TrainStep

# What Google gives a pre-empted VM between SIGTERM and the end.
_NOTICE_SECONDS = 30
# A run holds a new checkpoint, and the last healthy one, beside those that it keeps.
_MORE_CHECKPOINTS = 2


def check_restart(
    report: Report, job: Job, train_step: TrainStep, state: State, batch: Arrays
) -> float:
    """Gives the seconds for which a save holds up training. `job.folder` is a scratch folder."""
    kept = kept_checkpoints(job.config, job.task.steps) + _MORE_CHECKPOINTS
    size = tree_bytes(state)
    endless = dataclasses.replace(job.task, steps=2**30)
    job = dataclasses.replace(job, task=endless, earlier=None)
    with hosts.together():
        if hosts.is_first():
            job.describe()

    state, stop_seconds = _train_until_stopped(job, train_step, state, batch)
    checksum = checkpoints.checksum_of_state(state)
    jax.tree.map(lambda leaf: leaf.delete(), state)  # Two states may not fit.
    began = time.perf_counter()
    state = _resumed(job)
    resume_seconds = time.perf_counter() - began
    if checkpoints.checksum_of_state(state) != checksum:
        raise hosts.OnAllHosts(
            "After a resume, the weights or the optimizer's state are not those that were saved. "
            "Do not start a run that may be pre-empted, and please report this."
        )
    with on_devices(iter([batch]), job.mesh, job.config.train.accumulation) as ready:
        state, _ = jax.block_until_ready(train_step(state, next(ready)))
    pause_seconds = _save_again(job, state)

    status: Status = "passed"
    text = (
        f"After SIGTERM the run saved {size / 1e6:,.1f} MB and stopped in "
        f"{duration(stop_seconds)}. It resumed in {duration(resume_seconds)}, with the same "
        f"state to the bit. A save holds up training for {duration(pause_seconds)}."
    )
    if stop_seconds > _NOTICE_SECONDS:
        status = "warning"
        text += (
            f" A pre-emption gives about {_NOTICE_SECONDS} s, so it may lose the steps since the "
            "last checkpoint. Use a bucket in the hosts' region, or lower checkpoint.every."
        )
    if lack := hosts.by_first(lambda: room_warning(job.folder, kept * size)):
        status, text = "warning", f"{text} {lack}"
    seconds = {"stop_seconds": stop_seconds, "resume_seconds": resume_seconds}
    report.add(status, text, bytes=size, pause_seconds=pause_seconds, **seconds)
    return pause_seconds


def _train_until_stopped(
    job: Job, train_step: TrainStep, state: State, batch: Arrays
) -> tuple[State, float]:
    """Only the last host gets the signal. Gives the state that was saved, and the seconds."""
    latest = state._replace(step=devices.put(np.int32(0), devices.replicated(job.mesh)))
    signalled = 0.0

    def step_and_signal(state: State, batch: Any) -> Any:
        nonlocal latest, signalled
        if not signalled:
            signalled = time.perf_counter()
            if jax.process_index() == jax.process_count() - 1:
                signal.raise_signal(signal.SIGTERM)
            for number in signal.SIGINT, signal.SIGTERM:  # Any further one is the user's.
                signal.signal(number, defer)
        latest, values = train_step(state, batch)
        return latest, values

    own = dataclasses.replace(settings.loop(job.config, (), None), profile_at=0, keep_best=False)
    metadata = Metadata(custom_optimizer=bool(job.code.optimizer))
    arguments = itertools.repeat(batch), latest, metadata, own, job.mesh, job.folder
    with signals.deferred() as defer, process.quiet_logger("bert_jax"):
        try:
            loop.train(job.task, step_and_signal, *arguments, evaluate=lambda _: {})
        except Stopped as stop:
            if stop.signal_number != signal.SIGTERM:  # The user's came first.
                defer(stop.signal_number, None)
    hosts.wait("the checkpoint is whole")
    return latest, hosts.from_first(time.perf_counter() - signalled)


def _resumed(job: Job) -> State:
    with process.quiet_logger("bert_jax"):
        config, values = default_config(job.config.task), flatten(job.config)
        config.update_from_flattened_dict({key: values[key] for key in job.given})
        earlier = resume.earlier_run(job.folder, draft := Draft(config))
        past = find_resume_point(job.folder, draft, earlier)
        return starting_state(dataclasses.replace(job, earlier=earlier), past).state


def _save_again(job: Job, state: State) -> float:
    """This one is saved in the background, and must delete the first."""
    folder, step = job.folder / workdir.CHECKPOINTS, int(state.step)
    # Orbax would go on writing while the folder is removed.
    with signals.deferred(), contextlib.closing(checkpoints.Saver(folder, 1, 0)) as saver:
        began = time.perf_counter()
        saver.save(Checkpoint(step, state.params, saved_moments(state), Metadata()), also_keep=())
        seconds = time.perf_counter() - began
    hosts.wait("the second checkpoint is whole")
    if hosts.by_first(lambda: checkpoints.saved_steps(folder)) != [step]:
        raise hosts.OnAllHosts(
            f"An old checkpoint could not be deleted from {job.folder.parent}. Let the hosts "
            "delete files there, or name another --workdir."
        )
    return hosts.from_first(seconds)
