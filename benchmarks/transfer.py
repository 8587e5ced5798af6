"""Judges small pre-trained models by fine-tuning them with the defaults, with three seeds each.

    python benchmarks/transfer.py SOURCE... --ud FILE --sst2 DIR --squad FILE --output DIR

It resumes. The README here has the method.
"""

import argparse
import csv
import json
import logging
import pathlib
import random
import re
import statistics

import bert_jax


def tagging():
    sentences = [
        [line.split("\t") for line in block.splitlines() if re.match(r"\d+\t", line)]
        for block in args.ud.read_text(encoding="utf-8").strip().split("\n\n")
    ]
    random.Random(0).shuffle(sentences)
    rows = [{"tokens": [x[1] for x in s], "tags": [x[3] for x in s]} for s in sentences]
    return "ner", "accuracy", rows[:600], rows[600:1600]


def sentiment():
    def rows(name):
        with open(args.sst2 / name, encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    return "classify", "accuracy", random.Random(0).sample(rows("train.tsv"), 5000), rows("dev.tsv")


def retrieval():
    """From a question to the sentence that has its answer. The test's articles are others."""
    pairs = []
    for article in json.loads(args.squad.read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            sentences = list(re.finditer(r".+?(\. |$)", paragraph["context"]))
            for question in paragraph["qas"]:
                start = question["answers"][0]["answer_start"]
                own = [x[0] for x in sentences if x.start() <= start < x.end() < x.start() + 250]
                pairs += [{"query": question["question"], "positive": x} for x in own]
    return "embedding", "ndcg_at_10", pairs[:6400], pairs[-1000:]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sources", nargs="+", type=pathlib.Path)
for flag in "--ud", "--sst2", "--squad", "--output":
    parser.add_argument(flag, required=True, type=pathlib.Path)
args = parser.parse_args()
for source in args.sources:
    for task in tagging, sentiment, retrieval:
        spec, score, *splits = task()
        (folder := args.output / source.name).mkdir(parents=True, exist_ok=True)
        files, found = [folder / f"{task.__name__}_{x}.jsonl" for x in ("train", "test")], []
        for file, rows in zip(files, splits, strict=True):
            file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        for seed in range(3):
            workdir = folder / f"{task.__name__}_{seed}"
            if not (workdir / "results.json").exists():
                config = bert_jax.get_config(spec)
                config.init, config.seed = str(source), seed
                config.data.train, config.data.test = map(str, files)
                logging.disable(logging.WARNING)
                bert_jax.run(config, workdir)
            found.append(json.loads((workdir / "results.json").read_text())["test"][score])
        spread = f"{statistics.fmean(found):.1f} ± {statistics.stdev(found):.1f}"
        print(f"| {source.name} | {task.__name__} | {spread} |", flush=True)
