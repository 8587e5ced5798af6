"""Our side of pretrain.py: the real step, fed by the real input pipeline."""

import json
import sys
import time

import jax

from bert_jax import paths
from bert_jax.config import paper_recipe
from bert_jax.tasks import pretrain
from bert_jax.training import devices, step
from bert_jax.training.prefetch import on_devices
from bert_jax.weights.initial import initial_source, with_run_settings

size, rows, records = sys.argv[1:]
config = paper_recipe()
config.model.size, config.train.batch_size, config.data.dir = size, int(rows), records
config.train.dtype = "float32"

devices.set_up()
mesh = devices.make_mesh()
source = with_run_settings(initial_source(config), config)
task = pretrain.build(config, source, paths.absolute(records))
params = step.initial_params(task, {}, list(step.abstract_params(task)), config.seed, mesh)
state = step.initial_state(params, mesh)
train_step = step.make_train_step(task, config, mesh, state)

with on_devices(task.batches(0), mesh) as batches:
    for line in sys.stdin:
        began, tokens = time.perf_counter(), 0
        for _ in range(int(line)):
            state, values = train_step(state, next(batches))
            tokens += int(values["tokens"])
        jax.block_until_ready(state)
        print(json.dumps({"tokens": tokens, "seconds": time.perf_counter() - began}), flush=True)
