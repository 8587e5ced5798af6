"""From the config to the small records that the code below the tasks takes."""

import dataclasses
import math
from typing import Any

import jax
from ml_collections import ConfigDict

from bert_jax.config import Draft, flatten
from bert_jax.errors import UserError
from bert_jax.runtime import devices
from bert_jax.training import named_optimizers
from bert_jax.training.named_optimizers import OptimizerSettings
from bert_jax.training.optimizer import MakeOptimizer, Optimizer
from bert_jax.training.schedule import Schedule
from bert_jax.training.settings import LoopSettings, OnLog
from bert_jax.training.task import Task

_LONG_RUN = 5000  # Steps.


def check(draft: Draft) -> None:
    """Refuses a setting of the user's that the run would not follow."""
    own, given = draft.locked().optimizer, draft.given
    names = [key.removeprefix("optimizer.") for key in given if key.startswith("optimizer.")]
    named_optimizers.check(_optimizer_settings(own), names, bool(draft.code.optimizer))
    if own.schedule != "wsd" and "optimizer.decay_share" in given:
        raise UserError("optimizer.decay_share goes with optimizer.schedule=wsd. Set that too.")
    if own.warmup_steps and own.get("phase_warmups"):
        raise UserError("Set optimizer.warmup_steps or optimizer.phase_warmups, not both.")
    shares = [0 if own.warmup_steps else own.warmup, *own.get("phase_warmups", ())]
    if own.schedule == "wsd" and max(shares) + own.decay_share > 1:
        raise UserError("optimizer.warmup and optimizer.decay_share add up to over 1. Lower one.")


def optimizer(config: ConfigDict, task: Task, custom: MakeOptimizer | None = None) -> Optimizer:
    schedule = Schedule.of(config.optimizer, task.steps, task.phase_ends)
    return Optimizer(_optimizer_settings(config.optimizer), schedule, task.encoder, custom)


def loop(
    config: ConfigDict, permanent_steps: tuple[int, ...], on_log: OnLog | None
) -> LoopSettings:
    return LoopSettings(
        seed=config.seed,
        accumulation=config.train.accumulation,
        spike_patience=config.train.spike_patience,
        log_every=config.log.every,
        profile_at=config.log.profile_at,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.every,
        keep=config.checkpoint.keep,
        keep_every=config.checkpoint.keep_every,
        keep_best=config.checkpoint.keep_best,
        permanent_steps=permanent_steps,
        on_log=on_log,
        hyperparameters=flatten(config),
    )


def compute(config: ConfigDict, platform: str = "") -> dict[str, Any]:
    """The encoder's `COMPUTE_FIELDS` but for its kernel. `platform` is for absent devices."""
    train, on_cpu = config.train, (platform or jax.default_backend()) == "cpu"
    scan = not (on_cpu or may_need_scan(config, platform)) if train.scan is None else train.scan
    return {
        "dtype": devices.compute_dtype(train.dtype, platform),
        "remat": train.remat,
        "scan": scan,
        "frozen": train.get("freeze_encoder", False),
        "frozen_layers": train.freeze_layers,
        "platform": platform,
    }


def may_need_scan(config: ConfigDict, platform: str = "") -> bool:
    """Whether the layers are unrolled on an accelerator only because `train.scan` is unset.

    Unrolled, a step is a good deal faster, takes more memory, and compiles for minutes. That pays
    in a long run that is not short of memory.
    """
    train, on_cpu = config.train, (platform or jax.default_backend()) == "cpu"
    # The rows' length is not known yet, and BERT's longest stands in for it.
    steps = train.tokens / (train.batch_size * 512) if train.get("tokens") else train.steps
    return train.scan is None and steps >= _LONG_RUN and not (train.remat or on_cpu)


def memory_remedies(config: ConfigDict, rows: int, device_count: int) -> list[str]:
    """For a step on so many rows that does not fit, the changes that the config has not made."""
    train = config.train
    if "phase_batches" in train:  # The chunks must divide the batch of every phase.
        rows = math.gcd(*(round(train.batch_size * x) for x in train.phase_batches or [1]))
    on_device = rows // device_count
    more = [n for n in range(2 * train.accumulation, on_device + 1) if on_device % n == 0]
    remedies = []
    if not train.remat:
        remedies.append("--config.train.remat=true keeps one layer's activations at a time")
    if train.scan is False or may_need_scan(config):
        remedies.append("--config.train.scan=true keeps fewer of each layer's values")
    if more:
        remedies.append(f"--config.train.accumulation={more[0]} takes fewer rows at a time")
    if config.mesh.fsdp == 1 and device_count > 1:
        remedies.append("--config.mesh.fsdp=-1 splits the weights and the optimizer's state")
    if train.dtype == "float32":
        remedies.append("--config.train.dtype=bfloat16 halves the activations")
    return [*remedies, "more devices, or devices with more memory"]


def _optimizer_settings(section: ConfigDict) -> OptimizerSettings:
    names = [field.name for field in dataclasses.fields(OptimizerSettings)]
    return OptimizerSettings(**{name: section[name] for name in names if name in section})
