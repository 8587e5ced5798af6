"""The speed and the memory of `bert-jax prepare`, and the speed of the reader.

    python benchmarks/prepare.py speed WIKIEXTRACTOR_OUTPUT
    python benchmarks/prepare.py memory WIKIEXTRACTOR_OUTPUT
    python benchmarks/prepare.py peers WIKIEXTRACTOR_OUTPUT --vocab BPE --datatrove PYTHON
    python benchmarks/prepare.py growth WIKIEXTRACTOR_OUTPUT --vocab BPE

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
from bert_jax.corpus.documents import as_text, read_documents, read_pieces
from bert_jax.corpus.inputs import find_units
from bert_jax.corpus.text_layouts import Reading
from bert_jax.data import manifest, stream
from bert_jax.storage.locations import open_tokenizer

MODERN = "--no-nsp", "--dupe-factor=1", "--max-length=128,1024,8192", "--length-shares=8,3,1"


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


def speed(scratch):
    documents = read_documents([args.text])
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


def memory(scratch):
    sentences = [sentence for document in read_documents([args.text]) for sentence in document]
    for name, within, between in ("a sentence a line", "\n", "\n\n"), ("one line", " ", " "):
        for megabytes in 50, 500:
            rng = random.Random(0)
            with (scratch / "text").open("wb") as file:
                while file.tell() < megabytes * 1e6:
                    document = within.join(rng.choices(sentences, k=rng.randint(5, 100)))
                    file.write(f"{document}{between}".encode())
            flags = "--max-length=128", "--dupe-factor=1", "--no-dedup"  # Its sentences repeat.
            seconds, peak = prepare(scratch / "text", scratch / "out", *flags)
            print(f"{name}, {megabytes} MB: {peak / 1e9:.3f} GB, {seconds:.0f} s", flush=True)
            shutil.rmtree(scratch / "out")


def as_json_lines(texts, folder):
    """Two files, since datatrove gives each of its tasks a file."""
    folder.mkdir()
    with (folder / "0.jsonl").open("w") as even, (folder / "1.jsonl").open("w") as odd:
        for number, text in enumerate(texts):
            (odd if number % 2 else even).write(json.dumps({"text": text}) + "\n")
    return folder


def peers(scratch):
    text = as_json_lines(
        map(as_text, read_pieces(find_units([args.text]), Reading())), scratch / "text"
    )
    script = pathlib.Path(__file__).with_name("corpus_peers.py")
    commands = {"tokenizers": [sys.executable, script, "tokenizers", text, args.vocab]}
    if args.datatrove:
        commands["datatrove"] = [args.datatrove, script, "datatrove", text, scratch / "datatrove"]
    for turn in range(2):
        seconds, peak = prepare(text, scratch / str(turn), *MODERN)
        print(f"prepare: {seconds:.1f} s, {peak / 1e9:.2f} GB", flush=True)
        for name, command in list(commands.items())[: 2 - turn]:
            began = time.perf_counter()
            subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
            print(f"{name}: {time.perf_counter() - began:.1f} s", flush=True)


def growth(scratch):
    """Copies of the text differ in the order of each line's words, so none is a near-duplicate."""
    texts = [*map(as_text, read_pieces(find_units([args.text]), Reading()))]

    def shuffled(copies):
        rng = random.Random(0)
        for text in texts * copies:
            lines = [line.split(" ") for line in text.split("\n")]
            yield "\n".join(" ".join(rng.sample(words, len(words))) for words in lines)

    for copies in 1, 10:
        text = as_json_lines(shuffled(copies), scratch / f"text{copies}")
        size = sum(file.stat().st_size for file in text.iterdir())
        seconds, peak = prepare(text, output := scratch / str(copies), *MODERN)
        written = sum(file.stat().st_size for file in output.iterdir())
        summary = json.loads((output / "manifest.json").read_text())["summary"]
        print(
            f"{size / 1e6:,.0f} MB: {seconds:.0f} s, {peak / 1e9:.2f} GB, {written / size:.1f} "
            f"times the input, {summary['training tokens']:,} tokens",
            flush=True,
        )


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("what", choices=["speed", "memory", "peers", "growth"])
parser.add_argument("--datatrove", help="a Python with datatrove[processing] and spacy")
parser.add_argument("text", help="40 to 100 MB")
parser.add_argument("--dump", help="a MediaWiki dump, to time as well")
parser.add_argument("--vocab", default="google-bert/bert-base-uncased")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    measure = {"speed": speed, "memory": memory, "peers": peers, "growth": growth}[args.what]
    measure(pathlib.Path(folder))
