"""Kills a run again and again, and checks that it ends with the weights of an unbroken one.

    python benchmarks/soak.py RECORDS [--kills 20]

A third of the kills come during a save, a third soon after one, and a third at any time from the
start on. The model has dropout, and is sharded over two simulated devices.
"""

import argparse
import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

from bert_jax.storage.lookup import open_source

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("records", help="a folder from bert-jax prepare")
parser.add_argument("--kills", type=int, default=20)
args = parser.parse_args()
SETTINGS = {
    "data.dir": args.records,
    "data.redraw_masks": True,
    "model.layers": 1,
    "model.width": 32,
    "model.dropout": 0.1,
    "mesh.fsdp": 2,
    "train.batch_size": 8,
    "train.steps": 40 * args.kills,
    "eval.at_start": False,
    "log.every": 1,
    "checkpoint.every": 10,
    "checkpoint.keep": 2,
}


def start(workdir):
    command = [sys.executable, "-m", "bert_jax.main", f"--workdir={workdir}"]
    command += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with (workdir.parent / "log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def newest(workdir):
    return max((int(p.name) for p in workdir.glob("checkpoints/*") if p.name.isdigit()), default=0)


def wait_for(process, condition):
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended by itself:\n{(scratch / 'log').read_text()[-3000:]}")
        time.sleep(0.002)


def kill_once(workdir, kind, rng, start_seconds):
    before, process = newest(workdir), start(workdir)
    if kind == "at any time":
        deadline = time.monotonic() + rng.uniform(0, 2 * start_seconds)
        wait_for(process, lambda: time.monotonic() > deadline or newest(workdir) > before + 10)
    else:
        wait_for(process, lambda: newest(workdir) > before)
        if kind == "during a save":
            wait_for(process, lambda: any(workdir.glob("checkpoints/*tmp*")))
        time.sleep(rng.uniform(0, 0.03))
    process.kill()
    process.wait()
    log = (scratch / "log").read_text()
    assert "warning:" not in log and "error:" not in log, log
    assert newest(workdir) >= before
    assert not before or "Training" not in log or f"Resuming at step {before} " in log, log
    unfinished = any(workdir.glob("checkpoints/*tmp*"))
    print(
        f"killed {kind}: step {before} to {newest(workdir)}{', mid-save' * unfinished}", flush=True
    )


def outcome(workdir):
    assert start(workdir).wait() == 0, (scratch / "log").read_text()[-3000:]
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    weights = jax.tree.leaves(open_source(workdir).read_params())
    return [(line["step"], line["loss"]) for line in lines], [
        np.asarray(w).tobytes() for w in weights
    ]


with tempfile.TemporaryDirectory() as folder:
    scratch, rng, seconds = pathlib.Path(folder), random.Random(0), 0
    unbroken = outcome(scratch / "unbroken")
    for number in range(args.kills):
        began, kind = time.monotonic(), ("during a save", "after a save", "at any time")[number % 3]
        kill_once(scratch / "broken", kind, rng, seconds)
        seconds = time.monotonic() - began
    assert outcome(scratch / "broken") == unbroken
    print(f"After {args.kills} kills, every loss and every bit of the weights is the same.")
