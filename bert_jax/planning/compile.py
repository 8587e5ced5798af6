"""Compiles a config's train step, in each of its shapes, and says whether it fits."""

import dataclasses
import re
import time
from concurrent import futures
from typing import Any

import jax
from jax.sharding import Mesh

from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.planning import hlo, topology
from bert_jax.planning.outline import on_tpu, outline
from bert_jax.planning.plan import full_row_flops
from bert_jax.runner import fitting, settings
from bert_jax.runner.compilation import memory_bytes
from bert_jax.runtime import devices, hardware, process
from bert_jax.training import chunks, step
from bert_jax.training.task import Arrays, Task

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@process.tpu_compiler_without_a_tpu()
def compile_config(draft: Draft, name: str, length: int = 0) -> dict[str, Any]:
    """The report, as JSON values. With `length`, only rows of that length are compiled."""
    tpu, chips = topology.devices_of(name)
    mesh = devices.make_mesh(draft["mesh.fsdp"], chips)
    capacity = mesh.devices.flat[0].device_memory_bytes_limit
    source, _, _ = on_tpu(draft, fitting.Devices(mesh.size, mesh.shape["fsdp"], capacity))
    config = draft.locked()
    task, batches = outline(config, source, mesh.size, draft.code.build)
    by_length = {batch["token_ids"].shape[1]: batch for batch in batches}
    if length and length not in by_length:
        raise UserError(f"--length is {length}. Give one of {list(by_length)}, or none.")
    chosen = [by_length[length]] if length else batches
    with futures.ThreadPoolExecutor() as pool:
        phases = list(pool.map(lambda batch: _compile(draft, task, batch, mesh, tpu), chosen))
    fits = all(phase["fits"] for phase in phases)
    most_rows = max(phase["rows"] for phase in phases) // mesh.size
    if not fits and fitting.shrink(draft, most_rows, "tpu"):  # As a run would.
        return compile_config(draft, name, length)
    how: dict[str, Any] = {"scan": source.config.scan, "kernel": source.config.kernel}
    how |= {"vocab_size": source.config.vocab_size, "accumulation": config.train.accumulation}
    return {"topology": name, "devices": mesh.size, "fits": fits, **how, "phases": phases}


def _compile(
    draft: Draft, task: Task, batch: Arrays, mesh: Mesh, tpu: hardware.Tpu
) -> dict[str, Any]:
    config = draft.locked()
    optimizer = settings.optimizer(config, task, draft.code.optimizer)
    state = step.abstract_state(task, optimizer)
    rows, length = batch["token_ids"].shape
    padded = chunks.padded_rows(rows, mesh.size, config.train.accumulation)
    shapes = {k: jax.ShapeDtypeStruct((padded, *v.shape[1:]), v.dtype) for k, v in batch.items()}
    capacity = mesh.devices.flat[0].device_memory_bytes_limit
    report: dict[str, Any] = {"rows": rows, "length": length, "capacity_bytes": capacity}

    began = time.perf_counter()
    train_step: Any = step.make_train_step(
        task, optimizer, mesh, state, config.seed, config.train.accumulation
    )
    try:
        compiled = train_step.lower(state, shapes).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used|temporaries \() ?([\d.]+)([KMGT])", str(error))
        report["memory_bytes"] = round(float(used[1]) * _UNITS[used[2]]) if used else None
        report["fits"] = False
    else:
        report["memory_bytes"], text = memory_bytes(compiled), compiled.as_text()
        report["fits"] = report["memory_bytes"] <= capacity
        cycles, collectives = hlo.costs(text)
        # A kernel has no estimate, so the sum leaves its work out, and gives no share of the peak.
        kernels = hlo.kernel_calls(text)
        ideal = full_row_flops(task, batch) / mesh.size / tpu.flops_in_cycle
        report |= {
            "collectives": [dataclasses.asdict(each) for each in collectives],
            "estimated_cycles": cycles,
            "estimated_percent_of_peak": 100 * ideal / cycles if cycles and not kernels else None,
            "kernel_calls": kernels,
        }
    report["compile_seconds"] = time.perf_counter() - began
    if not report["fits"]:
        report["advice"] = settings.memory_remedies(config, rows, mesh.size)
    return report
