"""One host of a test's pod: `main`, noting its rows of each batch, and signalling itself on cue."""

import gc
import json
import os
import sys
import time

gc.set_threshold(
    200_000
)  # As `python -m bert_jax.main` does, before the imports that it speeds up.

from bert_jax.main import main  # noqa: E402
from bert_jax.training import loop  # noqa: E402

make_train_step, notes = loop.make_train_step, os.environ["NOTES"]
cue_step, cue_signal = map(int, os.environ.get("CUE", "0 0").split())


def watched(*arguments):
    train_step = make_train_step(*arguments)

    def run(state, batch):
        step = int(state.step) + 1
        shards = batch["token_ids"].addressable_shards
        with open(notes, "a") as file:
            file.writelines(
                json.dumps([step, s.index[0].start, s.data.tolist()]) + "\n" for s in shards
            )
        if step == cue_step:
            os.kill(os.getpid(), cue_signal)
            time.sleep(1)  # The others hear of it before the next step.
        return train_step(state, batch)

    return run


loop.make_train_step = watched
status = main()
gc.freeze()
sys.exit(status)
