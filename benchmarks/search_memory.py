"""Peak memory as a search gets more queries, and as a cached batch of training gets more pairs.

python benchmarks/search_memory.py --vectors 1000000 --queries 512 4096
python benchmarks/search_memory.py --pairs PAIRS --batches 64 4096
"""

import argparse
import hashlib
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import numpy as np

import bert_jax
from bert_jax import paths
from bert_jax.inference import vectors

MINILM, TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
CHUNK = 16


def measured(title, *arguments):
    """Pages of a mapped file are left out, since the system takes them back at need."""
    began, most = time.perf_counter(), 0
    command = [sys.executable, "-m", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
        most = max([most, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
        time.sleep(0.02)
    assert process.returncode == 0, command
    print(f"{title}: {most * 1024 / 1e9:.2f} GB, {time.perf_counter() - began:.0f} s", flush=True)


def search(folder):
    """Random vectors stand in for the model's, which would take hours."""
    documents, engine = (
        [f"document {i}" for i in range(args.vectors)],
        bert_jax.load(MINILM)._engine,
    )
    (folder / "documents.txt").write_text("\n".join(documents))
    (saved := folder / "vectors").mkdir()
    shape = args.vectors, engine.config.width
    np.save(saved / vectors.VECTORS_FILE, np.random.default_rng(0).random(shape, "f4") - 0.5)
    about = vectors.description(engine, None)
    # As format 1, which the first search upgrades.
    texts = "".join(f"{len(text)} {text}" for text in documents)
    about |= {"format_version": 1, "documents": hashlib.sha256(texts.encode()).hexdigest()}
    paths.write_json(paths.absolute(saved / vectors.ABOUT_FILE), about)
    for count in args.queries:
        (folder / "queries.txt").write_text("\n".join(f"query {i}" for i in range(count)))
        files = folder / "documents.txt", folder / "queries.txt", f"--vectors={saved}"
        measured(f"{count:,} queries", "bert_jax", "search", MINILM, *files)


def train(folder):
    for size in args.batches:
        keys = {"init": TINY, "data.train": args.pairs, "data.max_length": 256, "train.steps": 2}
        keys |= {"train.batch_size": size, "train.accumulation": size // CHUNK}
        flags = (f"--config.{key}={value}" for key, value in keys.items())
        own = "--config=embedding", f"--workdir={folder}/{size}"
        measured(f"A batch of {size:,}", "bert_jax.main", *own, *flags)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--vectors", type=int)
parser.add_argument("--queries", type=int, nargs="+", default=(512, 4096))
parser.add_argument("--pairs", help="a table with query and positive")
parser.add_argument("--batches", type=int, nargs="+", default=(64, 4096))
args = parser.parse_args()
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # So that every run compiles.
with tempfile.TemporaryDirectory() as scratch:
    if args.vectors:
        search(pathlib.Path(scratch))
    if args.pairs:
        train(pathlib.Path(scratch))
