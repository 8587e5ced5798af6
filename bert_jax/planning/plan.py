"""Estimates what a run will take on a TPU slice, before the slice is rented. Needs no libtpu."""

import itertools
import math
import re
import tempfile
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.corpus.recipe import Recipe
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.model.roles import roles
from bert_jax.planning import rereading, topology
from bert_jax.planning.outline import on_tpu, outline
from bert_jax.runner import defaults, fitting, memory, settings
from bert_jax.runtime import process
from bert_jax.runtime.hardware import TPUS
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.pretraining import mixture, pretrain_records
from bert_jax.tasks.registry import builder_of
from bert_jax.training.step import abstract_state
from bert_jax.training.task import Arrays, Task

# In percent. They are assumed, not measured.
_USUAL_MFU = {"v3": 30.0, "v4": 30.0, "v5e": 35.0, "v5p": 30.0, "v6e": 20.0, "tpu7x": 20.0}
# With fewer tokens for each chip in a step, sending the gradients takes longer than computing them.
_FEW_TOKENS = 1024
# The paper's corpus has 3.3 billion words. A record has 190 bytes of framing and feature names.
_CORPUS_TOKENS, _BYTES_OF_TOKEN, _BYTES_OF_ROW = 4.3e9, 5.3, 190
_SAMPLED_BATCHES = 20
_MUON_ITERATIONS = 5


def plan(
    draft: Draft, name: str, price: float | None = None, mfu: float | None = None
) -> dict[str, Any]:
    """The report, as JSON values. `price` is that of a chip for an hour."""
    generation, sides = topology.parse(name)
    tpu, chips = TPUS[generation], math.prod(sides)
    count, is_measured = chips * tpu.devices_on_chip, mfu is not None
    mfu = mfu or _USUAL_MFU[generation]
    warnings: list[str] = []
    fsdp = count if draft["mesh.fsdp"] == -1 else draft["mesh.fsdp"]
    if not fsdp or count % fsdp:
        warnings.append(
            f"mesh.fsdp is {fsdp}, which does not divide the {count} devices, so the run would be "
            "refused. Use 1 for none, -1 for all, or a divisor."
        )
        fsdp = math.gcd(fsdp or 1, count)

    capacity = round(tpu.memory_gib * 2**30)
    source, task, batches = on_tpu(draft, fitting.Devices(count, fsdp, capacity))
    work = _work(draft, source, task, batches)
    config = draft.locked()
    chunks = config.train.accumulation
    state = abstract_state(task, settings.optimizer(config, task, draft.code.optimizer))
    muon = count * muon_flops(task, state.params, fsdp) if config.optimizer.name == "muon" else 0
    # A run's log has the model's FLOPs alone, so an MFU from there has Muon's time in it already.
    unseen = 0 if is_measured else muon
    speed = count * tpu.teraflops * 1e12 * mfu / 100
    phases = []
    for batch, (steps, tokens, flops) in zip(batches, work, strict=True):
        rows, length = batch["token_ids"].shape
        parts = memory.chip_memory(task, state, batch, -(-rows // (count * chunks)), fsdp, chunks)
        phase = {"steps": steps, "rows": rows, "length": length, "tokens": round(steps * tokens)}
        phase |= {"flops": steps * flops, "memory_bytes": sum(parts.values()), "memory": parts}
        phase["optimizer_flops"] = steps * muon
        phase["hours"] = steps * (flops + unseen) / speed / 3600
        phases.append(phase | {"fits": phase["memory_bytes"] <= capacity})
        warnings += _phase_warnings(config, phases[-1], tokens, count)
    warnings += _batch_warnings(config, phases, count) + rereading.warnings(config, phases)
    fits = all(phase["fits"] for phase in phases)
    most_rows = -(-max(phase["rows"] for phase in phases) // count)
    if not fits and fitting.shrink(draft, most_rows, "tpu"):  # As a run would.
        return plan(draft, name, price, mfu if is_measured else None)

    summed = "steps", "tokens", "flops", "optimizer_flops", "hours"
    totals = {key: sum(phase[key] for phase in phases) for key in summed}
    kept = kept_checkpoints(config, totals["steps"])
    records, about_records = _records(config, source, batches)
    layers = "scanned" if source.config.scan else "unrolled"
    return {
        "estimate": True,
        "topology": name,
        "chips": chips,
        "parameters": memory.tree_bytes(state.params) // 4,
        **totals,
        "chip_hours": chips * totals["hours"],
        "price": None if price is None else price * chips * totals["hours"],
        "mfu": mfu,
        "memory_bytes": max(phase["memory_bytes"] for phase in phases),
        "capacity_bytes": capacity,
        "fits": fits,
        "accumulation": chunks,
        "phases": phases,
        "checkpoints": kept,
        "checkpoint_bytes": kept * memory.tree_bytes(state),
        "records_bytes": records,
        "warnings": list(dict.fromkeys(warnings)),
        "assumptions": [
            f"The chips reach {mfu:g}% of their published peak of "
            f"{tpu.teraflops * tpu.devices_on_chip:g} TFLOP/s each. No TPU was timed for this: put "
            "the MFU that a short run logs in --mfu.",
            "The hours leave out set-up, compilation, evaluation and steps lost to pre-emption.",
            f"Memory is for {layers} layers in {source.config.dtype}, with "
            f"train.accumulation={chunks}, a vocabulary of "
            f"{source.config.vocab_size:,} and full rows. It can be off by a quarter; bert-jax "
            "compile asks the compiler.",
            *about_records,
        ],
    }


def flops_in_chip_hour(name: str, mfu: float | None = None) -> float:
    generation = topology.parse(name)[0]
    peak = TPUS[generation].teraflops * 1e12 * TPUS[generation].devices_on_chip
    return peak * (mfu or _USUAL_MFU[generation]) / 100 * 3600


def full_row_flops(task: Task, batch: Arrays) -> float:
    """Of the batch if every row were one full example."""
    rows, length = batch["token_ids"].shape
    row = {key: np.ones_like(value[:1]) for key, value in batch.items()}
    row["positions"], row["example_weights"][:, 1:] = np.arange(length)[None], 0
    return rows * float(task.count_flops(row))


def muon_flops(task: Task, params: Params, fsdp: int) -> float:
    """What one device spends in a step on making the layers' updates orthogonal.

    Each iteration on an m x n matrix has two products with it, which the devices of an fsdp group
    share, and one of m x m matrices, which each device may have to compute whole.
    """
    trained = task.trained(params)
    pairs = zip(*map(jax.tree.leaves, (trained, roles(trained, task.encoder))), strict=True)
    shapes = [sorted(leaf.shape) for leaf, role in pairs if role.in_layer and role.is_matrix]
    return _MUON_ITERATIONS * sum(4 * m * m * n / fsdp + 2 * m**3 for m, n in shapes)


def _work(
    draft: Draft, source: Source, task: Task, batches: list[Arrays]
) -> list[tuple[int, float, float]]:
    """For each phase: its steps, and the tokens and the FLOPs of one."""
    config, build = draft.locked(), builder_of(draft)
    if not task.phase_ends and (draft.code.build or finetuning.names_files(config)):
        with tempfile.TemporaryDirectory() as scratch:
            real = build(config, source, paths.absolute(scratch))
            if defaults.follow_size_of_data(draft, source, real):
                with process.quiet_logger("bert_jax"):
                    real = build(draft.locked(), source, paths.absolute(scratch))
        some = list(itertools.islice(real.batches(0), _SAMPLED_BATCHES))
        tokens = np.mean([np.sum(batch["segment_ids"] > 0) for batch in some])
        return [(real.steps, float(tokens), float(np.mean(list(map(real.count_flops, some)))))]
    has_records = task.phase_ends and pretrain_records.existing_folders(config)
    if pretrain_records.is_by_epochs(config) and not has_records:
        raise UserError(
            "The run's length is in train.epochs, and there is no data to count. Name the data "
            "with data.dir or data.train, or set train.steps."
        )
    if task.phase_ends and defaults.follow_size_of_data(draft, source, task):
        task, _ = outline(draft.locked(), source, 1, draft.code.build)
    return [
        (len(steps), batch["token_ids"].size, full_row_flops(task, batch))
        for steps, batch in zip(task.phases(), batches, strict=True)
    ]


def _batch_warnings(config: ConfigDict, phases: list[dict[str, Any]], count: int) -> list[str]:
    sizes, parts = [phase["rows"] for phase in phases], config.train.accumulation
    if not (misfit := pretrain_records.batch_misfit(config.train.batch_size, sizes, count, parts)):
        return []
    fate = "The run would be refused" if "phases" in config.train else "Some devices would idle"
    return [f"{fate}: {misfit}"]


def _phase_warnings(
    config: ConfigDict, phase: dict[str, Any], tokens: float, count: int
) -> list[str]:
    warnings = []
    if count > 1 and tokens / count < _FEW_TOKENS:
        warnings.append(
            f"At length {phase['length']}, a device has only {tokens / count:,.0f} tokens in a "
            "step, so it will mostly wait for the gradients of the others, and the hours will be "
            "more. Raise train.batch_size, or take a smaller slice."
        )
    if not phase["fits"]:
        warnings.append(
            f"At length {phase['length']}, the step is unlikely to fit in memory. Try: "
            f"{'; '.join(settings.memory_remedies(config, phase['rows'], count))}."
        )
    return warnings


def kept_checkpoints(config: ConfigDict, steps: int) -> int:
    """At the end. While a run goes on, it holds one or two more."""
    every, permanent = config.checkpoint.every, config.checkpoint.keep_every
    lasting = range(permanent, steps + 1, permanent) if permanent else range(0)
    periodic = range(every, steps + 1, every) if every else range(0)
    keep = config.checkpoint.keep
    recent = sorted({steps, *periodic[-keep:], *lasting[-keep:]})[-keep:]
    return len(lasting) + sum(step not in lasting for step in recent)


def _records(config: ConfigDict, source: Source, batches: list[Arrays]) -> tuple[int, list[str]]:
    """Their bytes, and what was assumed for that."""
    if "phases" not in config.train:
        return 0, []
    if folders := pretrain_records.existing_folders(config):
        found = mixture.read(config, folders, source.tokenizer)
        shards = [shard for split in found.train + found.dev for shard in split.shards]
        return sum(shard.bytes for shard in shards), []
    if config.data.raw_text or config.data.embedded:
        return 0, ["The run makes its own records, whose size is left out."]
    flag = re.search(r"--dupe-factor[ =](\d+)", config.data.usual_flags)
    passes = int(flag[1]) if flag else Recipe().dupe_factor
    of_token = sum(
        _BYTES_OF_TOKEN + _BYTES_OF_ROW / batch["token_ids"].shape[1] for batch in batches
    )
    return round(passes * _CORPUS_TOKENS * of_token), [
        f"There are no records yet, so theirs is the size of {passes} pass(es) over the paper's "
        f"corpus of {_CORPUS_TOKENS / 1e9:g} billion tokens, at each length."
    ]
