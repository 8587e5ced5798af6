"""One host of a test's pod: `main` or `check`, with the faults that these variables ask for.

CUE                   a step, and the signals that the host sends itself there
CUE_DELAY             the seconds that it waits before that
FAILED_READ           which of its batches cannot be read, as in a bucket's outage
AS_ON_AN_ACCELERATOR  it falls back to scanned layers if unrolled ones do not fit
REFUSE_UNROLLED       its compiler refuses unrolled layers, in words of its own
It notes its rows of each batch in the file `rows`, and each shard that it checks in `checked`.
"""

import gc
import json
import os
import sys
import time

# As `python -m bert_jax.main` does, before the imports that it speeds up.
gc.set_threshold(200_000)

import jax  # noqa: E402
from jax._src import xla_bridge  # noqa: E402

from bert_jax import cli, main  # noqa: E402
from bert_jax.checking import timing  # noqa: E402
from bert_jax.data import manifest, stream  # noqa: E402
from bert_jax.runner import compilation, settings  # noqa: E402
from bert_jax.runtime import process  # noqa: E402
from bert_jax.training import loop  # noqa: E402

cue_step, *cue_signals = map(int, os.environ.get("CUE", "0").split())
train, parse, check_size = loop.train, stream.parse, manifest._check_size
compile_step, memory_bytes = compilation.compile_step, compilation.memory_bytes

# On a pod, `jax.process_index()` follows the chips' wiring, and not the id at the coordinator.
make_client = xla_bridge.xla_client.make_cpu_client
xla_bridge.xla_client.make_cpu_client = lambda **options: make_client(
    **options | {"node_id": int(os.environ.get("PROCESS_INDEX", 0))}
)


def watched(task, train_step, *arguments, **options):
    def run(state, batch):
        step = int(state.step) + 1
        shards = batch["token_ids"].addressable_shards
        with open("rows", "a") as file:
            file.writelines(
                json.dumps([step, s.index[0].start, s.data.tolist()]) + "\n" for s in shards
            )
        if step == cue_step:
            time.sleep(float(os.environ.get("CUE_DELAY", 0)))
            for number in cue_signals:
                os.kill(os.getpid(), number)
            time.sleep(1)  # The others hear of it before the next step.
        return train_step(state, batch)

    return train(task, run, *arguments, **options)


def noting_check(shard):
    with open("checked", "a") as file:
        print(shard.path, file=file)
    check_size(shard)


def failing_parse(*arguments):
    for count, batch in enumerate(parse(*arguments), 1):
        if count == int(os.environ["FAILED_READ"]):
            raise process.tensorflow().errors.UnavailableError(None, None, "503 from the bucket")
        yield batch


def refusing_compile(job, step, state, batch, *arguments, **options):
    def refuse(_):
        raise jax.errors.JaxRuntimeError("INTERNAL: words that no release has used yet")

    compilation.memory_bytes = memory_bytes if job.task.encoder.scan else refuse
    return compile_step(job, step, state, batch, *arguments, **options)


loop.train, manifest._check_size = watched, noting_check
timing._STEP_SECONDS = timing._EVALUATION_SECONDS = 0.1
if "FAILED_READ" in os.environ:
    stream.parse = failing_parse
if "REFUSE_UNROLLED" in os.environ:
    compilation.compile_step = refusing_compile
if "AS_ON_AN_ACCELERATOR" in os.environ:
    settings.may_need_scan = lambda config, *_: config.train.scan is None
status = (cli if sys.argv[1] == "check" else main).main()
gc.freeze()
sys.exit(status)
