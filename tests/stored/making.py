"""What the scripts that write a release's folder share. It must import with each of those releases.

Never remake a release's folder with later code: the tests would then compare that code with itself.
A later release adds a folder and a script of its own.
"""

import contextlib
import json
import os
import pathlib
import random
import re
import shutil
import subprocess

# The tests have four devices, so they also resume on another number than wrote the checkpoints.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", BERT_JAX_OFFLINE="1")
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")

import observe  # noqa: E402

import bert_jax  # noqa: E402
from bert_jax import cli  # noqa: E402

RELEASE = pathlib.Path(bert_jax.__file__).resolve().parents[1]
# A workdir stores absolute paths, so they are made in a place that names no one's machine.
PLACE = pathlib.Path("/tmp/stored")
# The sources in here are deleted, and the workdirs that began with them must go on without them.
# While a script is running they are back with other weights, and tests that name them may fail.
GONE = PLACE / "gone"

PETS, NAMES, VERBS, THINGS = ("cat", "dog"), ("tom", "ann"), ("sat", "ran"), ("mat", "log")
PLACES = ("on a", "by the", "by the old")
WORDS = [*PETS, *NAMES, *VERBS, *THINGS, "the", "a", "on", "by", "in", "old", "rome", "who"]
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", "##s", "text", "another", *WORDS]
RANDOM = random.Random(0)


def sentence(who):
    pick = RANDOM.choice
    return f"{who} {pick(VERBS)} {pick(PLACES)} {pick(THINGS)}."


def write(file, text):
    pathlib.Path(file).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(file).write_text(text, encoding="utf-8")


def write_json(file, value):
    # A list of numbers stays on one line.
    text = json.dumps(value, indent=1, ensure_ascii=False)
    write(file, re.sub(r"\[[-\d.e,\s]+\]", lambda m: json.dumps(json.loads(m[0])), text) + "\n")


def table(file, rows):
    write(file, "".join("\t".join(map(str, row)) + "\n" for row in rows))


def command(line):
    assert cli.main(line.split()) == 0


def outcome(folder, step, results):
    """What a run that resumed at this step has left in its workdir."""
    log = [line for line in observe.read_lines(folder / "metrics.jsonl") if line["step"] > step]
    for line in log:
        assert set(observe.TIMINGS) <= set(line)
        for key in (*observe.TIMINGS, "format_version"):
            del line[key]
    files = sorted(file.name for file in [*folder.glob("*predictions*"), *folder.glob("null_*")])
    return {"log": log, "results": results, "files": files}


def export_workdirs(asked):
    """`asked` has the queries for the name of each workdir."""
    found = {}
    for name, queries in asked.items():
        kind = bert_jax.export(f"workdirs/{name}", f"exports/{name}")
        found[name] = {"class": kind, "model": observe.model(f"exports/{name}", queries)}
    return found


def run_sweep(line):
    """The command's output must be `sweep`."""
    command(line)
    command("report sweep --csv scratch/report.csv")
    (best,) = (str(folder.parent) for folder in pathlib.Path("sweep").glob("*/*/checkpoints"))
    report = pathlib.Path("scratch/report.csv").read_text().splitlines()
    model = observe.model(best, ["classify"])
    return {"command": line, "report": report, "best": best, "model": model}


@contextlib.contextmanager
def freezing(commit):
    """Works in `PLACE`, and then makes what is there the release's folder."""
    output = pathlib.Path(__file__).resolve().parent / commit
    head = subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"], text=True)
    assert head.startswith(commit), f"bert_jax comes from {RELEASE}, which is not at {commit}."
    assert not output.exists(), f"{output} is frozen."
    PLACE.mkdir()
    os.chdir(PLACE)
    yield
    unwanted = shutil.ignore_patterns("scratch", "tensorboard", "log.txt", ".*", "__pycache__")
    shutil.copytree(PLACE, output, ignore=unwanted, copy_function=shutil.copyfile)
    shutil.rmtree(PLACE)
