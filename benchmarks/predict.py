"""The time and the peak memory of `bert-jax predict` on tables of growing length.

python benchmarks/predict.py MODEL --rows 100000 1000000 --formats csv parquet xlsx
"""

import argparse
import pathlib
import random
import sys
import tempfile

from speed import turns

from bert_jax.io.table_writers import WRITERS
from bert_jax.io.tables import Table

TEXT = "my card has not come yet how do I top up why was the payment declined fee"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a classifier")
parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--formats", nargs="+", default=["csv"])
args = parser.parse_args()

print("| Format | Rows | Seconds | Peak GB |\n|---|---|---|---|")
for kind in args.formats:
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            file, rng = pathlib.Path(scratch, f"in.{kind}"), random.Random(0)
            rows = ([f"{i:07}", " ".join(rng.choices(TEXT.split(), k=6))] for i in range(count))
            with file.open("wb") as stream:
                WRITERS[kind](stream, Table(file, "text", ("id", "text"), list, ""), {}, rows)
            command = [sys.executable, "-m", "bert_jax", "predict", args.model, file, "--text=text"]
            run = turns.whole([*command, f"--output={scratch}/out.{kind}"], {})
        print(
            f"| {kind} | {count:,} | {run['seconds']:.0f} | {run['peak'] / 1e9:.2f} |", flush=True
        )
