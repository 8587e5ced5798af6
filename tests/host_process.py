"""One host of a test's pod: `main`, noting its rows of each batch, and signalling itself on cue."""

import gc
import json
import os
import sys
import time

# As `python -m bert_jax.main` does, before the imports that it speeds up.
gc.set_threshold(200_000)

from jax._src import xla_bridge  # noqa: E402

from bert_jax.main import main  # noqa: E402
from bert_jax.training import loop  # noqa: E402

train, notes = loop.train, os.environ["NOTES"]
cue_step, cue_signal = map(int, os.environ.get("CUE", "0 0").split())

# On a pod, `jax.process_index()` follows the chips' wiring, and not the id at the coordinator.
make_client = xla_bridge.xla_client.make_cpu_client
xla_bridge.xla_client.make_cpu_client = lambda **options: make_client(
    **options | {"node_id": int(os.environ["PROCESS_INDEX"])}
)


def watched(task, train_step, *arguments):
    def run(state, batch):
        step = int(state.step) + 1
        shards = batch["token_ids"].addressable_shards
        with open(notes, "a") as file:
            file.writelines(
                json.dumps([step, s.index[0].start, s.data.tolist()]) + "\n" for s in shards
            )
        if step == cue_step:
            time.sleep(float(os.environ.get("CUE_DELAY", 0)))
            os.kill(os.getpid(), cue_signal)
            time.sleep(1)  # The others hear of it before the next step.
        return train_step(state, batch)

    return train(task, run, *arguments)


loop.train = watched
status = main()
gc.freeze()
sys.exit(status)
