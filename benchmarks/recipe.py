"""Held-out loss against wall-clock time: `modern:small`, and BERT by RoBERTa's recipe.

    python benchmarks/recipe.py TEXT... --output DIR --blimp DIR --ud DIR [--stages ...]

It resumes. Run nothing beside any stage but `tune` and `judge`. The README here has the method.
"""

import argparse
import collections
import json
import os
import pathlib
import queue
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent import futures

from bert_jax import paths

SIDES = {"baseline": "roberta:small", "modern": "modern:small"}
# The steps of the race. The modern side's take a third of the baseline's time.
STEPS = {"baseline": 2200, "modern": 500}
# Each side in the other's time, and the baseline in four times its own.
EXCHANGED = {"baseline": 660, "modern": 1750}
LONGER = {"baseline": 8800}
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
# Beside each config's own settings.
TRIALS = {
    "baseline": [
        {"optimizer.learning_rate": 2e-3, "optimizer.warmup": 0.05},
        {"optimizer.learning_rate": 4e-3, "optimizer.warmup": 0.05},
        {"optimizer.learning_rate": 4e-3, "optimizer.warmup": 0.2},
        {"optimizer.learning_rate": 8e-3, "optimizer.warmup": 0.2},
        {"optimizer.learning_rate": 3e-3, "optimizer.warmup": 0.05, "train.batch_size": 16},
    ],
    "modern": [
        {"optimizer.learning_rate": 7e-3, "optimizer.warmup_steps": 15},
        {"optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 15},
        {"optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 60},
        {"optimizer.learning_rate": 1.4e-2, "optimizer.warmup_steps": 60},
    ],
}


def command(*words, cores=None, **variables):
    pinned = ["taskset", "-c", str(cores)] if cores is not None else []
    line = [*pinned, sys.executable, "-m", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        sys.exit(f"{line}\n{done.stderr[-2000:]}")


def run(name, spec, keys, core=None):
    """The dev scores, and the seconds of the whole process with nothing compiled beforehand."""
    folder = args.output / "runs" / name
    if not (file := folder / "timed.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        flags = [f"--config={spec}", f"--workdir={folder}"]
        flags += [f"--config.{key}={value}" for key, value in keys.items()]
        with tempfile.TemporaryDirectory() as cache:
            began = time.perf_counter()
            command("bert_jax.main", *flags, cores=core, JAX_COMPILATION_CACHE_DIR=cache)
            seconds = time.perf_counter() - began
        scores = json.loads((folder / "results.json").read_text())["dev"]
        file.write_text(json.dumps(scores | {"seconds": seconds}))
    found = json.loads(file.read_text())
    score = found.get("mask_loss", found.get("accuracy"))
    print(f"{name}: {score:.3f} in {found['seconds']:.1f} s", flush=True)
    return found


def side_by_side(jobs):
    """Each on a core of its own."""
    free = queue.Queue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def pinned(job):
        core = free.get()
        try:
            return run(*job, core)
        finally:
            free.put(core)

    with futures.ThreadPoolExecutor(free.qsize()) as pool:
        return list(pool.map(pinned, jobs))


def records(part, *flags):
    """Every third file is for tuning, and for the vocabulary. The others are for the report."""
    files, vocab = paths.find_files(*args.text), args.output / "vocab"
    if not vocab.exists():
        own = "--type=bpe", "--no-lowercase", "--size=4096", f"--output={vocab}"
        command("bert_jax", "vocab", *files[::3], *own)
    if not ((folder := args.output / part) / "manifest.json").exists():
        some = files[::3] if part == "tune" else [x for i, x in enumerate(files) if i % 3]
        own = "--no-nsp", "--dupe-factor=1", "--held-out=0.015", *(flags or ["--max-length=128"])
        command("bert_jax", "prepare", *some, f"--vocab={vocab}", f"--output={folder}", *own)
    return folder


def pre_training(name, side, part, steps, keys):
    if side == "baseline":  # A smaller batch gets as many tokens.
        steps = steps * 32 // keys.get("train.batch_size", 32)
    plain = {"checkpoint.every": 0, "checkpoint.export": False, "train.steps": steps}
    return name, SIDES[side], plain | {"data.dir": records(part)} | keys


def trials(side):
    def named(keys):
        return f"tune_{side}_" + "_".join(map(str, keys.values()))

    return [pre_training(named(keys), side, "tune", STEPS[side], keys) for keys in TRIALS[side]]


def tune():
    side_by_side(trials("baseline") + trials("modern"))


def best(side):
    files = [args.output / "runs" / name / "timed.json" for name, *_ in trials(side)]
    losses = [json.loads(file.read_text())["mask_loss"] for file in files]
    return TRIALS[side][losses.index(min(losses))]


def timed(side, steps, seed=0):
    name = f"{side}_{steps}_seed{seed}"
    return run(*pre_training(name, side, "report", steps, best(side) | {"seed": seed}))


def race():
    for seed in range(3):
        for side, steps in STEPS.items():
            timed(side, steps, seed)
    for side, steps in EXCHANGED.items():
        timed(side, steps)


def longer():
    for side, steps in LONGER.items():
        timed(side, steps)


def ablate():
    for name, (steps, keys) in ABLATIONS.items():
        if "train.phases" in keys:
            keys = keys | {"data.dir": records("two", "--max-length=32,128", "--length-shares=1,1")}
        run(*pre_training(name, "modern", "report", steps, best("modern") | keys))


def judge():
    """BLiMP and tagging, for the two models that took the baseline's time."""
    jobs = []
    for side, steps in ("baseline", STEPS["baseline"]), ("modern", EXCHANGED["modern"]):
        init = {"init": args.output / "runs" / f"{side}_{steps}_seed0"}
        pairs = {"data.dev": args.blimp, "data.pairs_per_paradigm": 150}
        jobs.append((f"blimp_{side}", "blimp", init | pairs))
        keys = {f"data.{split}": next(args.ud.glob(f"*-{split}.*")) for split in ("train", "dev")}
        keys |= {"data.max_length": 128, "data.context": 0, "train.epochs": 1}
        keys |= {"optimizer.learning_rate": 2e-3}
        jobs += [(f"upos_{side}_seed{n}", "ner", init | keys | {"seed": n}) for n in range(3)]
    side_by_side(jobs)


def plot():
    """Each point is a run of its own, decayed to its end."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for side, label in ("baseline", "BERT by RoBERTa's recipe, tuned"), ("modern", "modern:small"):
        by_steps = collections.defaultdict(list)
        for file in args.output.glob(f"runs/{side}_*_seed*/timed.json"):
            found = json.loads(file.read_text())
            by_steps[file.parent.name.split("_")[1]].append((found["seconds"], found["mask_loss"]))
        points = sorted(
            tuple(map(statistics.fmean, zip(*x, strict=True))) for x in by_steps.values()
        )
        axes.semilogx(*zip(*points, strict=True), "o-", label=label)
    axes.set_xticks(ticks := [60, 120, 240, 480, 960], [str(tick // 60) for tick in ticks])
    axes.set(xlabel="Minutes, with start-up and compilation", ylabel="Held-out loss at [MASK]")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.output / "loss_against_time.png", dpi=110)


STAGES = {stage.__name__: stage for stage in (tune, race, longer, ablate, judge, plot)}
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="+")
parser.add_argument("--output", required=True, type=lambda path: pathlib.Path(path).absolute())
parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
parser.add_argument("--blimp", help="its folder, for judge")
parser.add_argument("--ud", type=pathlib.Path, help="a treebank's folder, for judge")
args = parser.parse_args()
for stage in args.stages:
    STAGES[stage]()
