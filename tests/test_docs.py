"""The manual: its generated pages are current, its links resolve, and its examples run."""

import bz2
import functools
import gc
import io
import json
import os
import pathlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import safetensors.numpy
from support import REFERENCE, WORDS, forget_registered, phrases, write_table

import bert_jax
from bert_jax import cli, main
from bert_jax.config import with_flags

pytestmark = pytest.mark.usefixtures("one_device")

TOP = pathlib.Path(__file__).parent.parent
DOCS = TOP / "docs"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def test_the_generated_reference_is_current():
    for name, text in runpy.run_path(str(DOCS / "reference" / "generate.py"))["pages"]().items():
        stored = (DOCS / "reference" / name).read_text(encoding="utf-8")
        assert stored == text, f"{name} is stale. Run python docs/reference/generate.py"


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for target in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_resolves():
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in [*TOP.glob("*.md"), *DOCS.rglob("*.md"), TOP / "benchmarks" / "README.md"]
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(DOCS.resolve().rglob("*.md")) <= {file for file, _ in links(TOP / "README.md")}


def test_the_reading_path_is_short_and_starts_where_it_says():
    rows = re.findall(r"^\| \[.*\]\((\S+)\) \| `(\w+)`", prose(DOCS / "read-the-code.md"), re.M)
    sources = [(DOCS / file).read_text() for file, _ in rows]
    assert 10 < len(rows) <= 15 and sum(x.count("\n") for x in sources) <= 2000
    for source, (_, name) in zip(sources, rows, strict=True):
        assert re.search(rf"^(def|class) {name}\b", source, re.M), name


# Other pages use what these leave behind.
FIRST = ["prepare-corpus.md", "pretrain.md", "fine-tune.md"]
# What is too large in the pages, and what takes its place.
SMALLER = {
    r"sentence-transformers/[\w-]+(?=.*\n?.*(--labels|few_tickets))": "embedder",
    r"keep_layers=3": "keep_layers=1",
    r"(answerdotai|cross-encoder|distilbert|google(-bert)?|sentence-transformers)/[\w-]+": "model",
    r"uncased_L-12_H-768_A-12/": "model",
    r"--size 4096": "--size 40",
    r"--size 8192": "--size 270",
    r"--length-shares \S+": "",
    r"--max-length [\d,]+": "--max-length 32",
    r"--weights [\d.,]+": r"\g<0> --max-length 32 --dupe-factor 1",
    r"--layers=-1,-2": "--layers=-1,0",
    r"@800\b": "@2",
    r"learning_rate=10\b": "learning_rate=1e30",  # It has two steps in which to diverge.
    r"--rates \S+ --seeds \S+": "--rates 1e-4",
    r"held_out.tfrecord": "records/pretrain/dev-*.tfrecord",
}


def small_keys(config):
    if config.task == "blimp":
        return []
    keys = {"train.steps": 4, "train.epochs": 0}
    if not config.init:
        keys |= {"model.layers": 1, "model.width": 16, "model.max_positions": 64}
    if config.task != "pretrain" or config.data.raw_text:
        keys["data.max_length"] = 96 if config.model.get("lengthen") else 48
    if config.task == "pretrain":
        keys |= {"train.batch_size": 32, "eval.at_start": False, "checkpoint.every": 2}
    if config.data.get("vocab_size"):
        keys |= {"data.vocab_size": 270, "model.mlp_width": 16}
    if "stride" in config.data:
        keys |= {"data.max_question_length": 8, "data.stride": 16}
    if "context" in config.data:
        keys["data.context"] = 4
    return [f"--config.{key}={value}" for key, value in keys.items()]


def write_data(corpus):
    """The files that the pages name, in the current folder."""

    def write(name, text):
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text(text)

    # With one layer, and on one device, there is less to compile.
    shutil.copytree(REFERENCE / "pretraining", "model")
    shape = json.loads(pathlib.Path("model/config.json").read_text())
    write("model/config.json", json.dumps(shape | {"num_hidden_layers": 1}))
    weights = safetensors.numpy.load_file("model/model.safetensors")
    kept = {name: tensor for name, tensor in weights.items() if ".layer.1." not in name}
    safetensors.numpy.save_file(kept, "model/model.safetensors")

    documents = corpus.read_text().split("\n\n")
    write("wikipedia/text.txt", "\n\n".join(documents[:20]))
    write("books/text.txt", "\n\n".join(documents[20:]))
    articles = "".join(
        f"<page><title>{i}</title><ns>0</ns><revision><text>{text}</text></revision></page>\n"
        for i, text in enumerate(" ".join(each.title().split() * 3) for each in documents[:20])
    )
    dump = bz2.compress(f"<mediawiki>\n{articles}</mediawiki>\n".encode())
    pathlib.Path("enwiki-latest-pages-articles.xml.bz2").write_bytes(dump)
    write("my_text/text.txt", corpus.read_text())
    shutil.copytree(DOCS / "examples", "docs/examples")
    for name in "similar.csv", "new_similar.csv":
        write_table(pathlib.Path(name), [["text", "value"], *([x, len(x)] for x in phrases(20))])
    write("texts.txt", "a cat\na dog\n")
    shutil.copytree("books", "articles")
    write("questions.txt", "a cat\n")
    write_table(pathlib.Path("documents.jsonl"), [["text"], *([x] for x in phrases(30))])
    write_table(
        pathlib.Path("pairs.csv"), [["query", "positive"], *zip(WORDS, phrases(10), strict=True)]
    )
    write("blimp/data/order.csv", "sentence_good,sentence_bad\na cat,cat a\n")
    rows = "".join(f"{a} {b},{a}\n" for a in WORDS[:2] for b in WORDS)
    for name in "queries.csv", "new_queries.csv", "few_tickets.csv":
        write(name, f"text,category\n{rows}")
    rows = [
        ["Ticket", "Message", "Queue"],
        *([i, f"{a} {b}", a] for a in WORDS[:2] for i, b in enumerate(WORDS)),
    ]
    write_table(pathlib.Path("tickets.xlsx"), rows)
    write_table(pathlib.Path("new_tickets.xlsx"), [row[:2] for row in rows])
    write(
        "moods.csv",
        "text,labels\n" + "".join(f"{x},{'ab'[i % 2]};c\n" for i, x in enumerate(WORDS)),
    )
    rows = [["text", "label"], *([f"{word} " * 70, i % 2] for i, word in enumerate(WORDS))]
    write_table(pathlib.Path("articles.jsonl"), rows)
    spans = [["text", "label"], *([f"cat {word}", [[0, 3, "PET"]]] for word in WORDS)]
    write_table(pathlib.Path("annotations.jsonl"), spans)
    rows = "".join(f"{word},cat,dog,mat,log,{i % 4}\n" for i, word in enumerate(WORDS))
    for name in "train", "val":
        write(f"swag/{name}.csv", f"startphrase,ending0,ending1,ending2,ending3,label\n{rows}")

    stored = TOP / "tests" / "stored" / "805c30d" / "data"
    for name, copies in {
        "glue/MRPC/dev.tsv": [f"glue_data/MRPC/{s}.tsv" for s in ("train", "dev", "test")],
        "glue/MNLI/train.tsv": ["glue_data/MNLI/train.tsv"],
        "xquad/xquad.en.json": ["squad/train-v1.1.json", "squad/dev-v1.1.json"],
        "tags.conll": ["wnut17/train.conll", "wnut17/dev.conll"],
    }.items():
        for copy in copies:
            write(copy, (stored / name).read_text())
    for name in "xnli", "xquad":
        shutil.copytree(stored / name, name)


def run_command(line, monkeypatch):
    """Gives the exit status. Nothing here is installed, rented or read from a bucket."""
    words = shlex.split(line, comments=True)
    if words[0] == "echo":
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(words[1].encode())))
        )
        words = words[3:]
    match words:
        case ["source" | "pip", *_]:
            return 0
        case ["export", *variables]:
            for variable in variables:
                monkeypatch.setenv(*variable.split("="))
            return 0
        case [script, *rest] if script.startswith("launch/tpu/"):
            return subprocess.run([TOP / script, "--dry-run", *rest]).returncode
        case ["launch/run.sh", *rest] | ["python", "-m", "bert_jax.main", *rest]:
            args, flags = main.make_parser().parse_known_args(rest)
            return main.main(rest + small_keys(with_flags(bert_jax.get_config(args.config), flags)))
        case ["bert-jax", verb, *rest] if verb in ("compile", "scale") or re.search(
            "gs://|hf://", line
        ):
            _, keys = cli.make_parser().parse_known_args([verb, *rest])
            with_flags(bert_jax.default_config("pretrain"), keys)
            return 0
        case ["bert-jax", verb, *rest]:
            more = {
                "prepare": ["--workers=1"],
                "check": [
                    "--config.data.dir=records/small",
                    *small_keys(bert_jax.get_config("tiny_cpu")),
                ],
                "plan": ["--config.model.layers=1", "--config.vocab=model"],
                # Each trial is a process, so only the small sweep trains.
                "sweep": [
                    "--config.data.max_length=48"
                    if "--rates" in rest and "--pretrain" not in rest
                    else "--dry-run"
                ],
            }
            return cli.main([verb, *rest, *more.get(verb, ())])
    pytest.fail(f"This test does not know how to run: {line}")


@pytest.mark.slow
def test_the_quickstart_and_the_how_tos_run(corpus, embedder, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BERT_JAX_ROOT", os.getcwd())
    request.addfinalizer(forget_registered)
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(200_000)  # As `python -m bert_jax.main` does.
    write_data(corpus)
    shutil.copytree(embedder, "embedder")
    run = bert_jax.run

    def small_run(config, *arguments, **keywords):
        return run(with_flags(config, small_keys(config)), *arguments, **keywords)

    monkeypatch.setattr(bert_jax, "run", small_run)
    names = dict.fromkeys(FIRST + sorted(page.name for page in (DOCS / "how-to").iterdir()))
    pages = ["quickstart.md", *(f"how-to/{name}" for name in names), "extending.md"]
    for page in map(DOCS.joinpath, pages):
        namespace = {}
        for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
            assert language in ("bash", "python", "text"), page.name
            for pattern, smaller in SMALLER.items():
                code = re.sub(pattern, smaller, code)
            if language == "python":
                exec(compile(code, f"<{page.name}>", "exec"), namespace)
            for line in code.replace("\\\n", "").splitlines() * (language == "bash"):
                status = re.search(r"# exits with (\d+)", line)
                expected = int(status[1]) if status else 0
                assert run_command(line, monkeypatch) == expected, f"{page.name}: {line}"
