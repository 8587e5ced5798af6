"""Time and peak memory from an MNLI-sized file to the first training batch.

python benchmarks/features.py MNLI/train.tsv

The file's rows are repeated until there are 400,000.
"""

import itertools
import pathlib
import resource
import sys
import tempfile
import time

import bert_jax
from bert_jax import paths
from bert_jax.config import checked
from bert_jax.storage.lookup import open_source
from bert_jax.tasks import glue

PAIRS = 400_000

with tempfile.TemporaryDirectory() as scratch:
    file = pathlib.Path(scratch, "train.tsv")
    with open(sys.argv[1], "rb") as given, file.open("wb") as out:
        out.write(next(given))
        out.writelines(itertools.islice(itertools.cycle(given), PAIRS))
    config = bert_jax.get_config("glue:mnli")
    config.data.train, config.data.dev_share = str(file), 0
    source = open_source("google-bert/bert-base-uncased")

    began = time.perf_counter()
    next(glue.build(checked(config), source, paths.absolute(scratch)).batches(0))
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kB.
    print(f"{PAIRS:,} pairs, {file.stat().st_size / 1e6:.0f} MB: {seconds:.0f} s, {peak:.2f} GB")
