"""Compiles a config's train step, in each of its shapes, and says whether it fits."""

import dataclasses
import logging
import re
import time
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax.compiling import program, slices
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.tasks import finetuning
from bert_jax.tasks.kinds import OUTLINES
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece
from bert_jax.training import devices, hardware, optimizer, step
from bert_jax.training.task import Arrays, Task
from bert_jax.weights.initial import initial_source, with_run_settings

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def compile_config(config: ConfigDict, topology: str, length: int = 0) -> dict[str, Any]:
    """The report, as JSON values. With `length`, only rows of that length are compiled."""
    tpu, chips = slices.devices_of(topology)
    mesh = devices.make_mesh(config.mesh.fsdp, chips)
    # What a run on that slice would choose.
    config.train.dtype = config.train.dtype.replace("auto", "bfloat16")
    if not (config.init or config.vocab or config.data.dir or config.data.get("embedded")):
        config.vocab = config.data.get("usual_vocab", "")  # Else it has the size of BERT's.
    blanks = map(str, range(EncoderConfig.vocab_size - len(SPECIAL_TOKENS)))
    source = with_run_settings(
        initial_source(config, WordPiece([*SPECIAL_TOKENS, *blanks], True)), config, "tpu"
    )
    finetuning.check_length(config, source)
    logging.getLogger(finetuning.__name__).setLevel(logging.WARNING)  # It would count the examples.
    task, batches = OUTLINES[config.task](config, source, mesh.size)
    by_length = {batch["token_ids"].shape[1]: batch for batch in batches}
    if length and length not in by_length:
        raise UserError(f"--length is {length}. Give one of {list(by_length)}, or none.")
    chosen = [by_length[length]] if length else batches
    with futures.ThreadPoolExecutor() as pool:
        phases = list(pool.map(lambda batch: _compile(config, task, batch, mesh, tpu), chosen))
    fits = all(phase["fits"] for phase in phases)
    if not fits and devices.may_need_scan(config, "tpu"):  # As a run would.
        config.train.scan = True
        return compile_config(config, topology, length)
    how: dict[str, Any] = {"scan": source.config.scan, "kernel": source.config.kernel}
    how["vocab_size"] = source.config.vocab_size
    return {"topology": topology, "devices": mesh.size, "fits": fits, **how, "phases": phases}


def _compile(
    config: ConfigDict, task: Task, batch: Arrays, mesh: Mesh, tpu: hardware.Tpu
) -> dict[str, Any]:
    params = step.abstract_params(task)
    moments = jax.eval_shape(optimizer.init_moments, params)
    state = step.State(jax.ShapeDtypeStruct((), np.int32), params, moments)  # type: ignore[arg-type]
    shapes = {key: jax.ShapeDtypeStruct(value.shape, value.dtype) for key, value in batch.items()}
    rows, length = batch["token_ids"].shape
    capacity = mesh.devices.flat[0].device_memory_bytes_limit
    report: dict[str, Any] = {"rows": rows, "length": length, "capacity_bytes": capacity}

    began = time.perf_counter()
    train_step: Any = step.make_train_step(task, config, mesh, state)
    try:
        compiled = train_step.lower(state, shapes).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used|temporaries \() ?([\d.]+)([KMGT])", str(error))
        report["memory_bytes"] = round(float(used[1]) * _UNITS[used[2]]) if used else None
        report["fits"] = False
    else:
        memory, text = compiled.memory_analysis(), compiled.as_text()
        # The new state takes the place of the old.
        held = memory.argument_size_in_bytes + memory.generated_code_size_in_bytes
        held += memory.output_size_in_bytes - memory.alias_size_in_bytes
        report["memory_bytes"] = max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)
        report["fits"] = report["memory_bytes"] <= capacity
        cycles, collectives = program.costs(text)
        # A kernel has no estimate, so the sum leaves its work out, and gives no share of the peak.
        kernels = program.kernel_calls(text)
        ideal = _flops(task, batch) / mesh.size / tpu.flops_in_cycle
        report |= {
            "collectives": [dataclasses.asdict(each) for each in collectives],
            "estimated_cycles": cycles,
            "estimated_percent_of_peak": 100 * ideal / cycles if cycles and not kernels else None,
            "kernel_calls": kernels,
        }
    report["compile_seconds"] = time.perf_counter() - began
    return report if report["fits"] else report | {"advice": _advice(config, rows // mesh.size)}


def _flops(task: Task, batch: Arrays) -> float:
    """Of the batch if every row were one full example."""
    rows, length = batch["token_ids"].shape
    row = {"segment_ids": np.ones(length), "positions": np.arange(length)}
    if "mlm_weights" in batch:
        row["mlm_weights"] = np.ones(batch["mlm_weights"].shape[1])
    return rows * float(task.count_flops(row))


def _advice(config: ConfigDict, rows_on_chip: int) -> list[str]:
    parts = config.train.accumulation
    more_parts = next((n for n in range(2 * parts, rows_on_chip + 1) if rows_on_chip % n == 0), 0)
    remedies = {
        "--config.train.remat=true keeps one layer's activations at a time": not config.train.remat,
        f"--config.train.accumulation={more_parts} takes fewer rows at a time": more_parts,
        "--config.mesh.fsdp=-1 splits the weights and Adam's moments": config.mesh.fsdp == 1,
        "--config.train.dtype=bfloat16 halves the activations": config.train.dtype == "float32",
        "a larger slice, or chips with more memory (v4, v5p, v6e)": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
