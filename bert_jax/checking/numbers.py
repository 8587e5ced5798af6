"""Whether the devices compute the right thing: the kernel, and each phase's loss and gradient."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
import optax

from bert_jax import kernel_check
from bert_jax.checking.report import Report
from bert_jax.model.encoder import Batch
from bert_jax.runner.compilation import DoesNotFit, bytes_on_device, compile_step
from bert_jax.runner.job import Job
from bert_jax.runtime import compiler, hosts
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import State, TrainStep, make_gradients

# The greatest share by which the loss, and the gradient, may differ from the reference's.
_TOLERANCES = {"float32": (1e-3, 1e-2), "bfloat16": (2e-2, 0.2)}
_TRIES = 4


def check_attention(report: Report, job: Job) -> None:
    """A run goes on without a kernel that fails. A check says so, since that is slower."""
    encoder = job.source.config
    wanted = kernel_check.kernel_for(encoder) if job.config.train.fused_attention else ""
    if encoder.kernel:
        report.add("passed", f"The {wanted} kernel agrees with plain attention.", kernel=wanted)
    elif wanted:
        causes = hosts.from_all(kernel_check.fault(dataclasses.replace(encoder, kernel=wanted)))
        cause = next(filter(None, causes), "it failed once, and not a second time")
        text = (
            f"The {wanted} kernel is faulty: {cause}. A run would use plain attention, which is "
            "right but slower. Please report this. To check the rest without the kernel, add\n"
            "  --config.train.fused_attention=false"
        )
        report.add("failed", text, kernel=wanted)
    else:
        text = "It is plain, since no fused kernel applies to these devices and settings."
        report.add("skipped", text, kernel="")


@dataclasses.dataclass(frozen=True)
class _Comparison:
    loss: float
    plain_loss: float
    # As a share of the plain gradient's norm.
    gradient_error: float

    def is_close(self, dtype: str) -> bool:
        most_in_loss, most_in_gradient = _TOLERANCES[dtype]
        loss_error = abs(self.loss - self.plain_loss) / max(abs(self.plain_loss), 1)
        return loss_error <= most_in_loss and self.gradient_error <= most_in_gradient


def check_numbers(
    report: Report, job: Job, plain: Job, train_step: TrainStep, state: State, steps: range
) -> State:
    """Compares a phase's first real step with `plain`. It goes on to the next if they differ.

    On some batches, rounding alone moves a released ModernBERT's gradient by half, in torch too.
    A fault shows on all of them.
    """
    dtype, parts = job.source.config.dtype, job.config.train.accumulation
    rows = itertools.islice(job.task.batches(steps.start), len(steps[:_TRIES]))
    with on_devices(rows, job.mesh, parts) as batches:
        for batch in batches:
            try:
                state, found = _compare(job, plain, train_step, state, batch)
            except DoesNotFit as error:
                cause = str(error).partition("\n")[0]
                remedy = "A run does not need that step. To compare, check with fewer model.layers."
                report.add("warning", f"It was not compared. {cause} {remedy}")
                return state
            if found.is_close(dtype):
                break

    text = (
        f"The loss is {found.loss:.4f} in {dtype}, and {found.plain_loss:.4f} with plain attention "
        f"in float32. The gradients differ by {found.gradient_error:.2%}."
    )
    if not found.is_close(dtype):
        most_in_loss, most_in_gradient = _TOLERANCES[dtype]
        text += (
            f" On every batch that was tried, the loss is off by over {most_in_loss:.1%} or the "
            f"gradient by over {most_in_gradient:.0%}. Please report this. To find the cause, "
            "check again with each of\n  --config.train.fused_attention=false\n"
            "  --config.train.dtype=float32\n  --config.train.scan=true"
        )
    finite = {name: value if np.isfinite(value) else None for name, value in vars(found).items()}
    report.add("passed" if found.is_close(dtype) else "failed", text, **finite)
    return state


def _compare(
    job: Job, plain: Job, train_step: TrainStep, state: State, batch: Batch
) -> tuple[State, _Comparison]:
    """A step gives only its gradient's norm, so `job` computes the gradient once more.

    That may have its layers scanned, to compile sooner. `plain` takes one row at a time.
    """
    grads, _ = _gradients(job, state, batch, job.config.train.accumulation)
    in_device = len(batch["token_ids"]) // job.mesh.size
    plain_grads, plain_values = _gradients(plain, state, batch, in_device, bytes_on_device(grads))
    norm, distance = jax.device_get(_norm_and_distance(plain_grads, grads))
    del plain_grads, grads
    state, values = train_step(state, batch)
    # The real step's own gradient is at least as far off as its norm is.
    distance = np.maximum(distance, abs(float(values["gradient_norm"]) - norm))
    error = float(distance / norm) if distance else 0.0
    return state, _Comparison(float(values["loss"]), float(plain_values["loss"]), error)


def _gradients(job: Job, state: State, batch: Any, parts: int, also_held: int = 0) -> Any:
    gradients = make_gradients(job.task, job.mesh, state.params, job.config.seed, parts)
    jitted = jax.jit(gradients, compiler_options=compiler.options())
    also_held += bytes_on_device(state.optimizer)
    compile_step(job, jitted, state, batch, parts, "comparing", also_held)
    return jitted(state, batch)


@jax.jit
def _norm_and_distance(expected: Any, found: Any) -> tuple[jax.Array, jax.Array]:
    return optax.tree.norm(expected), optax.tree.norm(optax.tree.sub(found, expected))
