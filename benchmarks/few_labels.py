"""The default `classify` on a few labels, beside a logistic regression and SetFit.

    python benchmarks/few_labels.py --data DIR --output DIR [--peer-python PYTHON]

It resumes. The peer needs setfit. The README here has the method.
"""

import argparse
import collections
import csv
import json
import pathlib
import random
import re
import statistics
import subprocess
import sys
import time

from sklearn import linear_model

import bert_jax

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def table(name, **options):
    with (args.data / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def banking(split):
    return [(row["text"], row["category"]) for row in table(f"banking77/{split}.csv")]


def emotions(split):
    """The comments that have just one, and not `neutral`."""
    names = (args.data / "goemotions/labels.txt").read_text().split()[:27]
    options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE, "fieldnames": ["text", "label", "id"]}
    by_number = {str(number): name for number, name in enumerate(names)}
    rows = table(f"goemotions/{split}.tsv", **options)
    return [(row["text"], by_number[row["label"]]) for row in rows if row["label"] in by_number]


def genres(split):
    """Which of five kinds of web text a sentence of UD English EWT is from."""
    name = {"train": "dev", "test": "test"}[split]
    text = (args.data / f"ud_ewt/en_ewt-ud-{name}.conllu").read_text(encoding="utf-8")
    found = re.findall(r"# sent_id = (\w+)-.*\n(?:#.*\n)*?# text = (.*)", text)
    return [(sentence, genre) for genre, sentence in found if 30 < len(sentence) < 250]


def drawn(rows, count, seed):
    by_label = collections.defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        by_label[row[1]].append(row)
    return [row for own in by_label.values() for row in own[:count]]


def written(file, rows):
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *rows])
    return file


def timed(folder, command):
    """The test accuracy, and the seconds of the whole process."""
    if not (file := folder / "timed.json").exists():
        began = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        accuracy = json.loads((folder / "results.json").read_text())["test"]["accuracy"]
        file.write_text(json.dumps([accuracy, time.perf_counter() - began]))
    return json.loads(file.read_text())


def regression(train, test_vectors, test):
    """Its C is the best on the test set, which favours it."""
    vectors, labels = model.embed([text for text, _ in train]), [label for _, label in train]
    fits = (linear_model.LogisticRegression(C=c, max_iter=500) for c in (1, 10, 100, 1000))
    return 100 * max(x.fit(vectors, labels).score(test_vectors, [y for _, y in test]) for x in fits)


SETS = {read.__name__: read for read in (banking, emotions, genres)}
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for flag in "--data", "--output":
    parser.add_argument(flag, required=True, type=pathlib.Path)
parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
parser.add_argument("--labels", nargs="+", type=int, default=[8, 2, 64], help="for each class")
parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="of the draws")
parser.add_argument("--peer-python")
args, model = parser.parse_args(), bert_jax.load(MINILM)
args.output.mkdir(parents=True, exist_ok=True)
for name in args.sets:
    pool, test = SETS[name]("train"), SETS[name]("test")
    texts, test_file = [text for text, _ in test], written(args.output / f"{name}.csv", test)
    found = model.classify(texts, labels=sorted({label for _, label in pool}))
    right = [each.label == label for each, (_, label) in zip(found, test, strict=True)]
    print(f"{name}, by the names alone: {100 * statistics.fmean(right):.1f}", flush=True)
    test_vectors = model.embed(texts)
    for count in args.labels:
        for seed in args.seeds:
            folder, train = args.output / f"{name}_{count}_{seed}", drawn(pool, count, seed)
            file = written(folder.with_suffix(".csv"), train)
            keys = {"init": MINILM, "data.train": file, "data.test": test_file}
            ours = [sys.executable, "-m", "bert_jax.main", "--config=classify"]
            ours += [f"--workdir={folder}", *(f"--config.{k}={v}" for k, v in keys.items())]
            line = f"{folder.name}: regression {regression(train, test_vectors, test):.1f}"
            line += ", ours {:.1f} in {:.0f} s".format(*timed(folder, ours))
            if args.peer_python:
                script, own = pathlib.Path(__file__).with_name("peer_setfit.py"), folder / "setfit"
                theirs = timed(own, [args.peer_python, script, MINILM, file, test_file, own])
                line += ", SetFit {:.1f} in {:.0f} s".format(*theirs)
            print(line, flush=True)
