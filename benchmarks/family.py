"""Pre-trains each objective small, and compares three of them at equal FLOPs after fine-tuning.

    python benchmarks/family.py TEXT... --sst2 DIR --ner DIR --output DIR

It resumes. The README here has the method.
"""

import argparse
import itertools
import json
import pathlib
import subprocess
import sys
from concurrent import futures

import jax
import numpy as np

import bert_jax
from bert_jax import paths
from bert_jax.config import Draft, checked, with_flags
from bert_jax.objectives.objective import filled_in
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.pretraining import pretrain
from bert_jax.tasks.registry import TASK_KINDS

COMPARED = ["ablation:bert", "ablation:left_to_right", "electra"]
# The others, and the records that each reads.
OTHERS = {"roberta": "single", "albert": "order", "spanbert": "single", "ablation:two_way": "pairs"}
RECORDS = {"pairs": [], "single": ["--no-nsp"], "order": ["--sentence-order"]}
# Each task's config, its epochs and its learning rate.
TASKS = {"sst2": ("glue:sst2", 1, 3e-4), "ner": ("ner", 10, 1e-3)}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
add = parser.add_argument
add("text", nargs="+")
for name in "--sst2", "--ner", "--output":
    add(name, required=True, type=lambda path: pathlib.Path(path).absolute())
add("--steps", type=int, default=12000, help="BERT's; the other two get as many FLOPs")
add("--other-steps", type=int, default=800, help="for each objective that is not compared")
add("--others", nargs="*", choices=OTHERS, default=list(OTHERS))
add("--length", default="64")
add("--vocab-size", default="4096")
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


def in_parallel(function, jobs):
    with futures.ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: function(*job), jobs))


def keys(kind, *more):
    return [f"data.dir={out / kind}", *args.keys, *more]


def configured(spec, own):
    return checked(with_flags(bert_jax.get_config(f"{spec}:small"), [f"--config.{k}" for k in own]))


def home(spec):
    group = "compared" if spec in COMPARED else "others"
    return out / group / configured(spec, []).name / "pretrained"


def prepare(kind):
    if not (out / kind / "manifest.json").exists():
        own = ["--max-length", args.length, "--dupe-factor", 1, "--output", out / kind]
        run("bert_jax", "prepare", *args.text, "--vocab", out / "vocab", *own, *RECORDS[kind])


def step_flops(spec):
    config = configured(spec, keys("pairs"))
    task = pretrain.build(
        config, TASK_KINDS[config.task].open_model(Draft(config), None), paths.absolute(out)
    )
    return float(task.count_flops(next(task.batches(0))))


def train(spec, folder, own):
    if not (folder / "results.json").exists():
        flags = [f"--config.{key}" for key in own]
        run("bert_jax.main", f"--config={spec}", f"--workdir={folder}", *flags)
    scores = json.loads((folder / "results.json").read_text())["dev"]
    rounded = {name: round(value, 3) for name, value in scores.items() if "/" not in name}
    print(folder.relative_to(out), rounded, flush=True)


def pre_train(spec, kind, steps, *more):
    train(f"{spec}:small", home(spec), keys(kind, f"train.steps={steps}", *more))


def fine_tune(task, seed, init):
    spec, epochs, rate = TASKS[task]
    own = [f"data.dir={getattr(args, task)}", f"train.epochs={epochs}", f"seed={seed}"]
    own += [f"optimizer.learning_rate={rate}", "checkpoint.keep_best=0", "checkpoint.every=0"]
    own += ["eval.every=1000000"]
    if task == "ner":  # Its usual windows reach positions that pre-training never saw.
        own += [f"data.max_length={args.length}", f"data.context={int(args.length) // 4}"]
    shape = [key for key in args.keys if key.startswith("model.size")] or ["model.size=tiny"]
    own += [f"init={init}"] if init else [f"vocab={out / 'vocab'}", *shape]
    train(spec, (init.parent if init else out / "compared" / "random") / f"{task}_seed{seed}", own)


def detection_floor():
    """The held-out loss of a detector that sees one token, and knows how often each is forged."""
    config, source = configured("electra", keys("pairs")), open_source(home("electra"))
    task = pretrain.build(config, source, paths.absolute(out))
    params, forge = source.read_params(), jax.jit(task.model.apply)

    def counted(batches):
        counts = np.zeros((source.config.vocab_size, 2))
        for batch in batches:
            forged = np.asarray(forge({"params": params}, batch)[1])
            replaced = forged != np.asarray(filled_in(batch, batch["mlm_labels"]))
            real = batch["segment_ids"] > 0
            np.add.at(counts, (forged[real], replaced[real].astype(int)), 1)
        return counts

    def loss(counts, fitted):
        fitted = fitted + 10 * fitted.sum(0) / fitted.sum()  # Rare tokens lean on the average.
        return -(counts * np.log(fitted / fitted.sum(1, keepdims=True))).sum() / counts.sum()

    held_out = counted(task.evaluations["dev"].batches())
    trained = counted(itertools.islice(task.batches(0), 500))
    # The truth lies between: a fit to the held-out text itself is too good, and the other too poor.
    return loss(held_out, held_out), loss(held_out, trained)


if not (out / "vocab" / "vocab.txt").exists():
    run("bert_jax", "vocab", *args.text, "--size", args.vocab_size, "--output", out / "vocab")
in_parallel(prepare, zip({"pairs", "single", *(OTHERS[spec] for spec in args.others)}))
costs = [step_flops(spec) for spec in COMPARED]
steps = [50 * round(args.steps * costs[0] / cost / 50) for cost in costs]
for spec, count, cost in zip(COMPARED, steps, costs, strict=True):
    print(f"{spec}: {count:,} steps, {count * cost:.3g} FLOPs", flush=True)
jobs = [(spec, "pairs", count) for spec, count in zip(COMPARED, steps, strict=True)]
in_parallel(pre_train, jobs + [(spec, OTHERS[spec], args.other_steps) for spec in args.others])
pre_train("distilbert", "single", args.other_steps, f"objective.teacher={home(COMPARED[0])}")
print("Detection without context: {:.3f} to {:.3f}".format(*detection_floor()), flush=True)
in_parallel(fine_tune, itertools.product(TASKS, range(3), [*map(home, COMPARED), None]))
print(run("bert_jax", "report", out / "compared"))
