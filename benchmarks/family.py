"""Pre-trains each objective small, and compares three of them at equal FLOPs after fine-tuning.

    python benchmarks/family.py TEXT... --sst2 DIR --ner DIR --output DIR

It resumes. docs/family.md has the method.
"""

import argparse
import functools
import itertools
import json
import operator
import pathlib
import subprocess
import sys
from concurrent import futures

import jax
import numpy as np
from scipy.special import entr

import bert_jax
from bert_jax import paths
from bert_jax.config import checked, with_flags
from bert_jax.objectives.objective import filled_in
from bert_jax.tasks import pretrain
from bert_jax.weights.initial import initial_source
from bert_jax.weights.lookup import open_source

COMPARED = ["ablation:bert", "ablation:left_to_right", "electra"]
# The others, and the records that each reads.
OTHERS = {"roberta": "single", "albert": "order", "spanbert": "single", "ablation:two_way": "pairs"}
RECORDS = {"pairs": [], "single": ["--no-nsp"], "order": ["--sentence-order"]}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
add = parser.add_argument
add("text", nargs="+")
for name in "--sst2", "--ner", "--output":
    add(name, required=True, type=lambda path: pathlib.Path(path).absolute())
add("--steps", type=int, default=6000, help="BERT's; the other two get as many FLOPs")
add("--other-steps", type=int, default=800, help="for each objective that is not compared")
add("--others", nargs="*", choices=OTHERS, default=list(OTHERS))
add("--length", default="64")
add("--vocab-size", default="4096")
add("--rate", default="3e-4", help="of fine-tuning")
add("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="for every pre-training")
add("--jobs", type=int, default=1)
args = parser.parse_args()
out = args.output
jax.config.update("jax_platforms", "cpu")  # For this process. The runs take any accelerator.


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command}\n{done.stderr[-2000:]}")
    return done.stdout


def in_parallel(function, items):
    with futures.ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(function, items))


def keys(kind, *more):
    return [f"data.dir={out / kind}", *args.keys, *more]


def configured(spec, own):
    return checked(with_flags(bert_jax.get_config(f"{spec}:small"), [f"--config.{k}" for k in own]))


def home(spec, compared=True):
    return out / ("compared" if compared else "others") / configured(spec, []).name / "pretrained"


def prepare(kind):
    if not (out / kind / "manifest.json").exists():
        own = ["--max-length", args.length, "--dupe-factor", 1, "--output", out / kind]
        run("bert_jax", "prepare", *args.text, "--vocab", out / "vocab", *own, *RECORDS[kind])


def step_flops(spec):
    config = configured(spec, keys("pairs"))
    task = pretrain.build(config, initial_source(config), paths.absolute(out))
    return float(task.count_flops(next(task.batches(0))))


def train(job):
    spec, folder, own = job
    if not (folder / "results.json").exists():
        flags = [f"--config.{key}" for key in own]
        run("bert_jax.main", f"--config={spec}:small", f"--workdir={folder}", *flags)
    scores = json.loads((folder / "results.json").read_text())["dev"]
    print(spec, own[-1], {name: round(value, 3) for name, value in scores.items()}, flush=True)


def fine_tune(task, seed, init):
    spec, data, epochs = task
    folder = (init.parent if init else out / "compared" / "random") / f"{spec[-4:]}_seed{seed}"
    own = [f"data.dir={data}", f"train.epochs={epochs}", f"seed={seed}", "checkpoint.keep_best=0"]
    own += [f"optimizer.learning_rate={args.rate}", "checkpoint.every=0", "eval.every=1000000"]
    shape = [key for key in args.keys if key.startswith("model.size")] or ["model.size=tiny"]
    own += [f"init={init}"] if init else [f"vocab={out / 'vocab'}", *shape]
    if not (folder / "results.json").exists():
        flags = [f"--config.{key}" for key in own]
        run("bert_jax.main", f"--config={spec}", f"--workdir={folder}", *flags)


def detection_floor():
    """The held-out loss of the best detector that sees one token, fitted on that very text."""
    config, source = configured("electra", keys("pairs")), open_source(home("electra"))
    task = pretrain.build(config, source, paths.absolute(out))
    params, forge = source.read_params(), jax.jit(task.model.apply)
    counts = np.zeros((source.config.vocab_size, 2))
    for batch in task.evaluations["dev"].batches():
        forged, real = np.asarray(forge({"params": params}, batch)[1]), batch["segment_ids"] > 0
        replaced = forged != np.asarray(filled_in(batch, batch["mlm_labels"]))
        np.add.at(counts, (forged[real], replaced[real].astype(int)), 1)
    seen = counts.sum(1, keepdims=True)
    return (seen * entr(counts / np.maximum(seen, 1))).sum() / seen.sum()


if not (out / "vocab" / "vocab.txt").exists():
    run("bert_jax", "vocab", *args.text, "--size", args.vocab_size, "--output", out / "vocab")
in_parallel(prepare, RECORDS)
costs = [step_flops(spec) for spec in COMPARED]
print(f"Each of {COMPARED} gets {args.steps * costs[0]:.3g} FLOPs.")
short = f"train.steps={args.other_steps}"
jobs = [
    (spec, home(spec), keys("pairs", f"train.steps={round(args.steps * costs[0] / cost)}"))
    for spec, cost in zip(COMPARED, costs, strict=True)
]
in_parallel(train, jobs + [(s, home(s, False), keys(OTHERS[s], short)) for s in args.others])
teacher = f"objective.teacher={home(COMPARED[0])}"
later = [
    functools.partial(
        train, ("distilbert", home("distilbert", False), keys("single", teacher, short))
    )
]
later += [lambda: print(f"Detection without context: {detection_floor():.3f}", flush=True)]
tasks = [("glue:sst2", args.sst2, 1), ("ner", args.ner, 8)]
for init, seed, task in itertools.product([*map(home, COMPARED), None], range(3), tasks):
    later.append(functools.partial(fine_tune, task, seed, init))
in_parallel(operator.call, later)
print(run("bert_jax", "report", out / "compared"))
