"""The speed and the memory of `bert-jax prepare`, and the speed of the reader.

    python benchmarks/prepare.py speed WIKIEXTRACTOR_OUTPUT
    python benchmarks/prepare.py memory WIKIEXTRACTOR_OUTPUT

Times are those of the whole command. Memory is the resident size of all its processes together.
"""

import argparse
import json
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import time

import psutil

from bert_jax import paths
from bert_jax.corpus.documents import read_documents
from bert_jax.data import manifest, stream
from bert_jax.storage.locations import open_tokenizer


def prepare(text, output, *flags):
    """Gives seconds and peak bytes."""
    command = [sys.executable, "-m", "bert_jax", "prepare", text, "--vocab", args.vocab]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, "--output", output, *flags], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.1)
    if process.returncode:
        sys.exit("prepare failed.")
    return time.perf_counter() - began, peak


def speed(documents, scratch):
    (scratch / "lines").write_text("\n\n".join(map("\n".join, documents)))
    five_passes = ["--max-length=128", "--dupe-factor=5"]
    cases = {
        "a sentence a line, length 128, 5 passes": (scratch / "lines", five_passes),
        "raw prose, length 128, 5 passes": (args.text, five_passes),
        "raw prose, the default recipe": (args.text, []),
    }
    if args.dump:
        cases["a compressed XML dump, length 128, 5 passes"] = (args.dump, five_passes)
    for number, (name, (text, flags)) in enumerate(cases.items()):
        size = sum(file.stat().length for file in paths.find_files(text))
        seconds, peak = prepare(text, scratch / str(number), *flags)
        written = sum(file.stat().st_size for file in (scratch / str(number)).iterdir())
        summary = json.loads((scratch / str(number) / "manifest.json").read_text())["summary"]
        fills = [f"{v:.1f}" for k, v in summary.items() if k.startswith("% fill of train")]
        print(
            f"{name}: {size / 1e6:.1f} MB in {seconds:.1f} s, {size / 1e6 / seconds:.2f} MB/s, "
            f"{peak / 1e9:.2f} GB, output {written / size:.1f} times the input, % full {fills}. "
            f"At that rate 16 GB would take {16e9 / size * seconds / 3600:.1f} hours.",
            flush=True,
        )

    found = manifest.read_manifest(paths.absolute(scratch / "0"), open_tokenizer(args.vocab))
    batches = stream.training_batches(found.train[0], 256, 0, 0, 1001)
    next(batches)
    began = time.perf_counter()
    rows = sum(len(batch["token_ids"]) for batch in batches)
    print(f"The reader: {rows / (time.perf_counter() - began):,.0f} records of 128 a second.")


def memory(documents, scratch):
    sentences = [sentence for document in documents for sentence in document]
    for name, within, between in ("a sentence a line", "\n", "\n\n"), ("one line", " ", " "):
        for megabytes in 50, 500:
            rng = random.Random(0)
            with (scratch / "text").open("wb") as file:
                while file.tell() < megabytes * 1e6:
                    document = within.join(rng.choices(sentences, k=rng.randint(5, 100)))
                    file.write(f"{document}{between}".encode())
            flags = "--max-length=128", "--dupe-factor=1"
            seconds, peak = prepare(scratch / "text", scratch / "out", *flags)
            print(f"{name}, {megabytes} MB: {peak / 1e9:.3f} GB, {seconds:.0f} s", flush=True)
            shutil.rmtree(scratch / "out")


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("what", choices=["speed", "memory"])
parser.add_argument("text", help="some 40 MB")
parser.add_argument("--dump", help="a MediaWiki dump, to time as well")
parser.add_argument("--vocab", default="google-bert/bert-base-uncased")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    measure = {"speed": speed, "memory": memory}[args.what]
    measure(list(read_documents([args.text])), pathlib.Path(folder))
