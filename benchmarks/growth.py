"""CPU seconds and peak memory of commands on inputs that are large in one way, at two sizes.

    python benchmarks/growth.py MODEL TEXTS

TEXTS has a short text on each line, such as Banking77's queries.
"""

import argparse
import csv
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any


def cases(model: str, texts: list[str]) -> Iterator[tuple[str, str, Any, str]]:
    """Each has a title, its input's name and rows, and the arguments of `python -m`."""

    def text(number: int) -> str:
        return f"{texts[number % len(texts)]} {number}"

    train = f"bert_jax.main --config=classify --config.init={model} --config.train.steps=2"
    train += " --config.data.train=in.csv"
    mine, pairs = "bert_jax mine bm25 in.csv --output=out.jsonl", ["query", "positive"]
    for n in 1000, 10_000:
        rows: list[Any] = [[text(i), f"c{i % n}"] for i in range(20_000)]
        yield f"{n} classes", "in.csv", [["text", "label"], *rows], train
        rows = [[text(i), json.dumps([f"c{i % n}", f"c{7 * i % n}"])] for i in range(20_000)]
        yield f"{n} labels", "in.csv", [["text", "label"], *rows], train
    for n in 300, 3000:
        rows = [[text(i), *(int(k % 200 == i) for k in range(n))] for i in range(200)]
        header = ["text", *(f"l{k}" for k in range(n))]
        yield (
            f"{n} columns of labels",
            "in.csv",
            [header, *rows],
            f"{train} --config.data.target=labels",
        )
    for n in 100, 1000:
        rows = [[text(2000 * i + k) for k in range(n + 2)] for i in range(20)]
        header = [*pairs, *(f"negative_{k}" for k in range(n))]
        yield f"{n} negatives", "in.csv", [header, *rows], mine
    for n in 50, 500:
        rows = [[text(i), text(10 + n * i + k)] for i in range(10) for k in range(n)]
        yield f"{n} positives", "in.csv", [pairs, *rows], mine
    for n in 2000, 20_000:
        yield (
            f"{n} pairs",
            "in.csv",
            [pairs, *([text(i), text(i + 30_001)] for i in range(n))],
            mine,
        )
    for n in 1, 60:
        line = " ".join(map(text, range(n * 30_000)))[: n * 10**6]
        yield f"a line of {n} MB", "in.txt", [[line]], f"bert_jax embed {model} in.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id, or an absolute path")
    parser.add_argument("texts", type=pathlib.Path)
    args = parser.parse_args()
    for title, name, rows, arguments in cases(args.model, args.texts.read_text().splitlines()):
        with tempfile.TemporaryDirectory() as folder:
            with open(pathlib.Path(folder, name), "w", newline="") as stream:
                csv.writer(stream).writerows(rows)
            command = [sys.executable, "-m", *arguments.split()]
            quiet = subprocess.DEVNULL
            child = subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet)
            _, status, used = os.wait4(child.pid, 0)
        figures = f"{used.ru_utime + used.ru_stime:.0f} s, {used.ru_maxrss / 1e6:.2f} GB"
        print(f"{title}: {'failed' if status else figures}", flush=True)


if __name__ == "__main__":
    main()
