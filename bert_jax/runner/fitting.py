"""Chooses the settings that make a step fit in memory. None of them changes an update."""

import dataclasses
import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.model.tuning import on_cpu
from bert_jax.runner import memory, settings
from bert_jax.runner.compilation import DoesNotFit
from bert_jax.runner.job import Job
from bert_jax.runtime import hardware, hosts
from bert_jax.tasks.pretraining.pretrain_records import batch_misfit
from bert_jax.training import chunks
from bert_jax.training.step import State, abstract_params
from bert_jax.training.task import Arrays, Task

Outcome = TypeVar("Outcome")

FOR_DEVICES = "for the devices' memory"
_DID_NOT_FIT = "a step did not fit without it"
_USABLE_SHARE = 0.9
# Of activations. That is enough to keep a CPU's cores busy, and other programs need memory too.
_MOST_BYTES_ON_CPU = 2**29

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Devices:
    count: int
    fsdp: int
    # The bytes of each, if that is known.
    capacity: int | None


def fit_to_devices(draft: Draft, job: Job) -> bool:
    """`fit`, for the devices and the batches of a job."""
    task = job.task
    if job.config.mode != "train":
        with hosts.together():
            batches = [next(each.batches()) for each in task.evaluations.values()]
    elif task.largest_batches:
        batches = task.largest_batches()
    else:
        return False
    capacities = hosts.from_all(hardware.memory_capacity())
    capacity = None if None in capacities else min(capacities)
    is_stale = fit(draft, task, batches, Devices(job.mesh.size, job.mesh.shape["fsdp"], capacity))
    if job.config.mode == "train" and task.phase_ends and not is_stale:
        size, accumulation = draft["train.batch_size"], draft["train.accumulation"]
        sizes = [len(batch["token_ids"]) for batch in batches]
        if misfit := batch_misfit(size, sizes, job.mesh.size, accumulation):
            raise UserError(misfit)
    return is_stale


def fit(draft: Draft, task: Task, batches: Sequence[Arrays], devices: Devices) -> bool:
    """By an estimate, which compiling puts to the test. Gives whether the task must be made anew.

    `batches` has the largest of each phase, or for an evaluation that of each split.
    """
    is_training, accumulation = draft["mode"] == "train", draft["train.accumulation"]
    if "train.accumulation" in draft.given:
        return False
    sizes, needed = [len(batch["token_ids"]) for batch in batches], accumulation
    for size, most in zip(sizes, _rows_that_fit(task, batches, devices, is_training), strict=True):
        if not most and is_training and draft.is_unset("train.remat"):
            draft.choose("train.remat", True, FOR_DEVICES)
            return True
        needed = max(needed, -(-size // (devices.count * max(most, 1))))
    # Pre-training's hosts each read their own rows, which padding would move.
    if is_training and task.phase_ends and not any(size % devices.count for size in sizes):
        while any(chunks.padded_rows(size, devices.count, needed) > size for size in sizes):
            needed += 1
    if needed != accumulation:
        is_second_try = draft.reasons.get("train.accumulation") == _DID_NOT_FIT
        draft.change("train.accumulation", needed, _DID_NOT_FIT if is_second_try else FOR_DEVICES)
    return False


def _rows_that_fit(
    task: Task, batches: Sequence[Arrays], devices: Devices, is_training: bool
) -> list[int]:
    """For each batch, the most rows in a chunk."""
    if devices.capacity is None:
        return [len(batch["token_ids"]) for batch in batches]
    params = abstract_params(task)
    moments = (task.trained(params),) * (2 if is_training else 0)  # As Adam's.
    state = State(jax.ShapeDtypeStruct((), "int32"), params, moments)
    found = []
    for batch in batches:
        parts = memory.chip_memory(task, state, batch, 1, devices.fsdp, 2, is_training)
        of_row = parts.pop("activations")
        room = _USABLE_SHARE * devices.capacity - sum(parts.values())
        if on_cpu(task.encoder):  # One row may take more, before its layers are computed twice.
            room = min(room, max(_MOST_BYTES_ON_CPU, min(of_row, 4 * _MOST_BYTES_ON_CPU)))
        found.append(max(0, int(room // of_row)))
    return found


def shrink(draft: Draft, rows_on_device: int, platform: str = "") -> str:
    """After a step that did not fit: takes the next remedy that is open, and names it."""
    accumulation, is_training = draft["train.accumulation"], draft["mode"] == "train"
    value: int | bool
    if "train.accumulation" not in draft.given and accumulation < rows_on_device:
        key, value = "train.accumulation", min(2 * accumulation, rows_on_device)
    elif is_training and settings.may_need_scan(draft.locked(), platform):
        key, value = "train.scan", True
    elif is_training and "train.remat" not in draft.given and not draft["train.remat"]:
        key, value = "train.remat", True
    else:
        return ""
    draft.change(key, value, _DID_NOT_FIT)
    return f"{key}={str(value).lower()}"


def until_it_fits(attempt: Callable[[], Outcome], draft: Draft) -> Outcome:
    """`attempt` opens its job from the draft each time."""
    while True:
        try:
            return attempt()
        except DoesNotFit as error:
            if not (remedy := shrink(draft, -(-error.rows // jax.device_count()))):
                raise
            _log.info("%s Going on with %s.", str(error).partition("\n")[0], remedy)
        gc.collect()  # The state of the last attempt.
