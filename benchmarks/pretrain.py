"""Pre-training speed, side by side with transformers on torch.

    python benchmarks/pretrain.py TEXT...

Both sides train on the same examples, in float32, with dropout 0.1, gradient clipping and AdamW.
They live in separate processes and take turns, so that a noisy machine is noisy for both. The peer
is installed in `.venv-peer` on first use, unless `--peer-python` names an interpreter that has it.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

import numpy as np

from bert_jax import paths
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, tfrecords
from bert_jax.weights.locations import open_tokenizer

HERE = pathlib.Path(__file__).parent
LENGTH = 128
# Size: (rows in a batch, steps in a turn).
WORK = {"tiny": (32, 8), "base": (8, 1)}
SETTINGS = ["eager", "compiled", "eager+onednn"]  # The last does not compile.


def peer_python():
    venv = HERE.parent / ".venv-peer"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        wanted = ["torch==2.13.0", "transformers>=5.27,<6"]
        subprocess.run([venv / "bin/python", "-m", "pip", "install", "-q", *wanted], check=True)
        (venv / "installed").touch()
    return str(venv / "bin/python")


def make_records(inputs, folder):
    """Our packed records, and the same examples one to a row, as an array file for the peer."""
    tokenizer = open_tokenizer("google-bert/bert-base-uncased")
    for name, packed in (("packed", True), ("plain", False)):
        prepare(inputs, tokenizer, folder / name, Recipe((LENGTH,), 1, 0, packed))
    split = manifest.read_manifest(paths.absolute(folder / "plain"), tokenizer).train[0]
    rows = next(tfrecords.read_in_order([split.shards[0].path], split.shape, 4096))
    np.savez(folder / "plain.npz", **rows)


def take_turn(process, steps):
    process.stdin.write(f"{steps}\n")
    process.stdin.flush()
    if not (line := process.stdout.readline()):
        sys.exit(f"{process.args} failed.")
    return json.loads(line)


def compare(size, folder, peer, settings, turns):
    rows, steps = WORK[size]
    ours = [sys.executable, HERE / "pretrain_ours.py", size, str(rows), folder / "packed"]
    theirs = [peer, HERE / "pretrain_peer.py", size, str(rows), folder / "plain.npz"]
    # bert_jax has glibc keep freed memory. The peer gets the same from its environment.
    env = os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    commands = {"bert_jax": (ours, None)}
    commands |= {f"transformers, {how}": ([*theirs, how], env) for how in settings}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = {name: subprocess.Popen(c, env=e, **pipes) for name, (c, e) in commands.items()}
    speeds = {name: [] for name in sides}
    try:
        for process in sides.values():
            take_turn(process, 2)  # Compiles and warms up.
        for _ in range(turns):
            for name, process in sides.items():
                turn = take_turn(process, steps)
                speeds[name].append(turn["tokens"] / turn["seconds"])
    finally:
        for process in sides.values():
            process.kill()
    best_peer = max(statistics.median(v) for name, v in speeds.items() if name != "bert_jax")
    for name, values in speeds.items():
        median = statistics.median(values)
        print(
            f"| {size}, batch {rows} | {name} | {median:,.0f} | "
            f"{min(values):,.0f} to {max(values):,.0f} | {median / best_peer:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="+", metavar="TEXT", help="2 MB or more, as for prepare")
    parser.add_argument("--sizes", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--peer-python")
    args = parser.parse_args()
    peer = args.peer_python or peer_python()
    with tempfile.TemporaryDirectory() as scratch:
        make_records(args.inputs, pathlib.Path(scratch))
        print("| Model | Side | Real tokens/s, median | Range | Against the best peer |")
        print("|---|---|---|---|---|")
        for size in args.sizes:
            compare(size, pathlib.Path(scratch), peer, args.settings, args.turns)


if __name__ == "__main__":
    main()
