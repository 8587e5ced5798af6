"""Held-out loss against wall-clock time: the modern recipe, and BERT by RoBERTa's.

    python benchmarks/recipe.py TEXT... --output DIR [--stages ...]

It resumes. Run nothing beside it. The README here has the method.
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

# For each size of the baseline: its width, its steps, and the rates that it is tuned over.
RACES = {"tiny": (128, 3300, (2e-3, 4e-3, 8e-3)), "mini": (256, 700, (1.5e-3, 3e-3, 6e-3))}
STEP_TOKENS = 32 * 128
# The steps that fit in about the same time, and the change to the recipe.
_SHORT = {"train.phases": "0.6,0.4"}
ABLATIONS = {
    "adamw": (570, {"optimizer.name": "adamw", "optimizer.learning_rate": 4e-3}),
    "no_near_start": (500, {"train.near_start": False}),
    "narrow_start": (500, {"train.init_std": 0.02}),
    "masks_15": (640, {"data.mask_rate": 0.15}),
    "masks_80_10_10": (500, {"data.mask_shares": "0.8,0.1,0.1"}),
    "dropout": (440, {"model.dropout": 0.1}),
    "linear_decay": (500, {"optimizer.schedule": "linear", "optimizer.decay_share": 0.1}),
    "bert_layers": (420, {"model.family": "roberta", "model.mlp_width": 512}),
    "falling_masks": (500, {"data.final_mask_rate": 0.15}),
    "short_first": (460, _SHORT | {"train.phase_batches": "4,1"}),
    "short_first_growing": (590, _SHORT | {"train.phase_batches": "2,1"}),
}


def command(*words, **variables):
    line = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode not in (0, 3):  # A rate may be so high that the run diverges.
        sys.exit(f"{line}\n{done.stderr[-2000:]}")


def records(name="records", *flags):
    if not (vocab := args.output / "vocab").exists():
        own = "--type=bpe", "--no-lowercase", "--size=4096", f"--output={vocab}"
        command("bert_jax", "vocab", *args.text, *own)
    if not ((folder := args.output / name) / "manifest.json").exists():
        own = "--no-nsp", "--dupe-factor=1", "--held-out=0.006", *(flags or ["--max-length=128"])
        command("bert_jax", "prepare", *args.text, f"--vocab={vocab}", f"--output={folder}", *own)
    return folder


def run(name, spec, keys):
    """The loss, and the seconds of the whole process with nothing compiled beforehand."""
    folder = args.output / "runs" / name
    if not (file := folder / "timed.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        keys = {"checkpoint.every": 0, "checkpoint.export": False, "data.dir": records()} | keys
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        with tempfile.TemporaryDirectory() as cache:
            began = time.perf_counter()
            main = "bert_jax.main", f"--config={spec}", f"--workdir={folder}"
            command(*main, *flags, JAX_COMPILATION_CACHE_DIR=cache)
            seconds = time.perf_counter() - began
        results = folder / "results.json"
        loss = json.loads(results.read_text())["dev"]["mask_loss"] if results.exists() else 99
        file.write_text(json.dumps([loss, seconds]))
    loss, seconds = json.loads(file.read_text())
    print(f"{name}: {loss:.3f} in {seconds:.1f} s", flush=True)
    return loss, seconds


def race(size):
    """The recipe's run grows by a tenth until it reaches the loss of the baseline's best rate."""
    width, steps, rates = RACES[size]
    keys = {"model.size": size, "train.steps": steps, "optimizer.warmup": 0.2}
    goal, allowed = min(
        run(f"{size}_bert_{rate}", "roberta:small", keys | {"optimizer.learning_rate": rate})
        for rate in rates
    )
    steps, loss = args.first_steps or steps // 6, 99
    while loss > goal:
        keys = {"model.width": width, "train.tokens": steps * STEP_TOKENS}
        loss, seconds = run(f"{size}_modern_{steps}", "modern:small", keys)
        steps = round(steps * 1.1)
    print(f"At width {width}, the lead is {allowed / seconds:.1f}.")


def ablate():
    for name, (steps, keys) in {"unchanged": (500, {}), **ABLATIONS}.items():
        if "train.phases" in keys:
            keys = keys | {"data.dir": records("two", "--max-length=32,128", "--length-shares=1,1")}
        run(name, "modern:small", {"train.steps": steps} | keys)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="+")
parser.add_argument("--output", required=True, type=lambda path: pathlib.Path(path).absolute())
parser.add_argument("--stages", nargs="+", choices=[*RACES, "ablate"], default=[*RACES, "ablate"])
parser.add_argument("--first-steps", type=int, help="of the recipe; default: a sixth of BERT's")
args = parser.parse_args()
for stage in args.stages:
    race(stage) if stage in RACES else ablate()
