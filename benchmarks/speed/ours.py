"""Our side: the real step on the real input pipeline, or a loaded model.

The arguments are CONFIG FLAG..., or encode MODEL TEXTS, or embed MODEL TEXTS LENGTH DTYPE.
Where the variable ROWS names an array file, the batches come from that.
"""

import itertools
import json
import os
import pathlib
import sys
import tempfile

import jax
import numpy as np
import turns

import bert_jax
from bert_jax import paths
from bert_jax.config import Draft, checked, with_flags
from bert_jax.model.flops import model_flops
from bert_jax.runner import settings
from bert_jax.runner.start import starting_params, with_run_settings
from bert_jax.runtime import devices, hardware
from bert_jax.tasks.registry import TASK_KINDS, build_task
from bert_jax.training import step
from bert_jax.training.prefetch import on_devices

ROWS = os.environ.get("ROWS")


def query(method, model, file, length=None, dtype="float32"):
    bert, texts = bert_jax.load(model, dtype=dtype), json.loads(pathlib.Path(file).read_text())
    keys = {"max_length": int(length)} if length else {}
    positions = np.concatenate(
        [np.arange(len(bert.tokenize(text).ids))[: keys.get("max_length")] for text in texts]
    )
    row = {"segment_ids": np.ones_like(positions), "positions": positions}
    flops = float(model_flops(bert.config, row)) / 3  # Forwards only.

    def work(steps):
        for _ in range(steps):
            getattr(bert, method)(texts, **keys)
        return {"tokens": steps * len(positions), "flops": steps * flops}

    serve(work, dtype)


def in_memory(size):
    rows = dict(np.load(ROWS))
    for start in itertools.cycle(range(0, len(rows["token_ids"]) - size + 1, size)):
        yield {key: value[start : start + size] for key, value in rows.items()}


def train(spec, *flags):
    config = checked(with_flags(bert_jax.get_config(spec), flags))
    mesh, source = (
        devices.make_mesh(),
        with_run_settings(TASK_KINDS[config.task].open_model(Draft(config), None), config),
    )
    task = build_task(config, source, paths.absolute(tempfile.gettempdir()))
    optimizer, chunks = settings.optimizer(config, task), config.train.accumulation
    params, _ = starting_params(config, source, task, mesh)
    state = step.initial_state(task, params, optimizer, mesh)
    train_step = step.make_train_step(task, optimizer, mesh, state, config.seed, chunks)

    def read():
        return in_memory(config.train.batch_size) if ROWS else task.batches(0)

    with on_devices(read(), mesh, chunks) as batches:  # No turn waits for the compiler.
        for batch in itertools.islice(batches, int(os.environ["STEPS"])):
            train_step.lower(state, batch).compile()
    with on_devices(read(), mesh, chunks) as batches:

        def work(steps):
            nonlocal state
            counted = []
            for _ in range(steps):
                state, values = train_step(state, next(batches))
                counted.append(values)
            jax.block_until_ready(state)
            counted = jax.device_get(counted)
            sums = {name: sum(v[name].item() for v in counted) for name in counted[0]}
            by_pair = {"tokens": sums["examples"], "unit": "pairs"}
            return sums | by_pair if config.task == "embedding" else sums

        serve(work, source.config.dtype)


def serve(work, dtype):
    def untimed():
        rate = {"matrix_rate": hardware.measure_matmul(dtype)}
        memory = jax.devices()[0].memory_stats()
        return rate | ({"peak": memory["peak_bytes_in_use"]} if memory else {})

    turns.serve(work, untimed)


bert_jax.tune_process()
if sys.argv[1] in ("encode", "embed"):
    query(*sys.argv[1:])
else:
    train(*sys.argv[1:])
