"""Whether the devices compute the right thing: the kernel, and each phase's loss and gradient."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from bert_jax.checking.report import Report
from bert_jax.data.packing import Arrays
from bert_jax.runner.compilation import DoesNotFit, bytes_on_device, compile_step
from bert_jax.runner.job import Job
from bert_jax.runtime import compiler, hosts
from bert_jax.training import kernel_check
from bert_jax.training.prefetch import on_devices
from bert_jax.training.step import State, TrainStep, make_gradients

# The greatest share by which the loss, and the gradient, may differ from the reference's.
_TOLERANCES = {"float32": (1e-3, 1e-2), "bfloat16": (2e-2, 0.2)}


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


def check_numbers(
    report: Report, job: Job, plain: Job, train_step: TrainStep, state: State, rows: Arrays
) -> State:
    """Takes one real step, and compares it with `plain`, which takes one row at a time.

    A step gives no gradient, but only its norm. So `job`, which may have its layers scanned to
    compile sooner, computes that once more.
    """
    parts, mesh = job.config.train.accumulation, job.mesh
    with on_devices(iter([rows]), mesh, parts) as batches:
        batch = next(batches)
    try:
        grads, _ = _gradients(job, state, batch, parts)
        in_device = len(batch["token_ids"]) // mesh.size
        expected_grads, expected = _gradients(
            plain, state, batch, in_device, bytes_on_device(grads)
        )
    except DoesNotFit as error:
        cause = str(error).partition("\n")[0]
        text = f"It was not compared. {cause} A run does not need that step. To compare, check "
        report.add("warning", f"{text}again with fewer model.layers.")
        return state
    norm, distance = jax.device_get(_norm_and_distance(expected_grads, grads))
    del expected_grads, grads
    state, values = train_step(state, batch)

    loss, expected_loss = float(values["loss"]), float(expected["loss"])
    loss_error = abs(loss - expected_loss) / max(abs(expected_loss), 1)
    # The real step's own gradient is at least as far off as its norm is.
    distance = np.maximum(distance, abs(float(values["gradient_norm"]) - norm))
    gradient_error = float(distance / norm) if distance else 0.0
    dtype = job.source.config.dtype
    most_in_loss, most_in_gradient = _TOLERANCES[dtype]
    text = (
        f"The loss is {loss:.4f} in {dtype}, and {expected_loss:.4f} with plain attention in "
        f"float32. The gradients differ by {gradient_error:.2%}."
    )
    is_close = loss_error <= most_in_loss and gradient_error <= most_in_gradient
    if not is_close:
        text += (
            f" Rounding explains at most {most_in_loss:.1%} of the loss and {most_in_gradient:.0%} "
            "of the gradient. Please report this. To find the cause, check again with each of\n"
            "  --config.train.fused_attention=false\n  --config.train.dtype=float32\n"
            "  --config.train.scan=true"
        )
    figures = {"loss": loss, "plain_loss": expected_loss, "gradient_error": gradient_error}
    finite = {name: value if np.isfinite(value) else None for name, value in figures.items()}
    report.add("passed" if is_close else "failed", text, **finite)
    return state


def _gradients(job: Job, state: State, batch: Any, parts: int, also_held: int = 0) -> Any:
    gradients = make_gradients(job.task, job.mesh, state.params, job.config.seed, parts)
    jitted = jax.jit(gradients, compiler_options=compiler.options())
    also_held += bytes_on_device(state.optimizer)
    compile_step(job, jitted, state, batch, parts, "comparing", also_held)
    return jitted(state, batch)


@jax.jit
def _norm_and_distance(expected: Any, found: Any) -> tuple[jax.Array, jax.Array]:
    return optax.tree.norm(expected), optax.tree.norm(optax.tree.sub(found, expected))
