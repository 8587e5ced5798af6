"""The manual's commands, as they are written and on its example data, give models that have learnt.

With `-s`, each prints the output that its page quotes.
"""

import csv
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest
from support import json_lines, write_table

DOCS = pathlib.Path(__file__).parent.parent / "docs"
INTENTS = ("card_arrival", "card_linking", "exchange_rate")

pytestmark = pytest.mark.skipif(
    not os.environ.get("BERT_JAX_TEST_MANUAL"), reason="BERT_JAX_TEST_MANUAL is not set"
)


def rows_of(file, **options):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, **options))


@pytest.fixture
def run(real_data, hub, tmp_path):
    """Runs the commands of a page that have these words, where the example data is."""
    for name, source in {
        "glue_data": real_data / "glue",
        "annotations.jsonl": real_data / "ner_spans" / "prodigy_fashion_brands_training.jsonl",
        "articles.jsonl": real_data / "hyperpartisan" / "train.jsonl",
        "docs": DOCS,
    }.items():
        (tmp_path / name).symlink_to(source)
    for name, files in ("wikipedia", "wikipedia/AA/wiki_0[012]"), ("books", "books/1[1-4]*-0.txt"):
        (tmp_path / name).mkdir()
        for file in (real_data / "pretrain").glob(files):
            shutil.copy(file, tmp_path / name)
    for prefix, split, scored in ("", "train", "train"), ("new_", "test", "dev"):
        rows = [list(x.values()) for x in rows_of(real_data / "banking77" / f"{split}.csv")]
        some = [row for row in rows if row[1] in INTENTS]
        write_table(tmp_path / f"{prefix}queries.csv", [["text", "category"], *some])
        tickets = [[i, *row] for i, row in enumerate(rows)]
        write_table(tmp_path / f"{prefix}tickets.xlsx", [["Ticket", "Message", "Queue"], *tickets])
        if not prefix:
            few = [row for name in INTENTS for row in [x for x in some if x[1] == name][:12]]
            write_table(tmp_path / "few_tickets.csv", [["text", "category"], *few])
            pairs = [[text, intent.replace("_", " ")] for text, intent in rows[::10]]
            write_table(tmp_path / "pairs.csv", [["query", "positive"], *pairs])
            names = sorted({(name,) for _, name in pairs})
            write_table(tmp_path / "documents.jsonl", [["text"], *names])
        file = real_data / "glue" / "STS-B" / f"{scored}.tsv"
        rows = rows_of(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        similar = [[f"{x['sentence1']} {x['sentence2']}", x["score"]] for x in rows]
        write_table(tmp_path / f"{prefix}similar.csv", [["text", "value"], *similar])

    # The other tests' flags would slow the training.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    environment["PATH"] = f"{pathlib.Path(sys.executable).parent}:{environment['PATH']}"
    environment |= {"JAX_PLATFORMS": "cpu", "BERT_JAX_ROOT": str(tmp_path)}

    def run(page, *words):
        blocks = re.findall(r"^```bash\n(.*?)^```$", (DOCS / f"{page}.md").read_text(), re.S | re.M)
        lines = "".join(blocks).replace("\\\n", "").splitlines()
        for word in words:
            line = next(line for line in lines if word in line)
            print(f"\n$ {line}", flush=True)
            status = subprocess.run(line, shell=True, cwd=tmp_path, env=environment).returncode
            assert status == int(line.partition("# exits with ")[2] or 0)
        workdirs = re.findall(r"--workdir=(\S+)", line)
        return json.loads((tmp_path / workdirs[0] / "results.json").read_text()) if workdirs else {}

    return run


def assert_uses_context(results):
    assert results["dev"]["mask_loss"] < results["dev"]["unigram_loss"] - 0.2


def test_pretraining_on_prepared_records(run):
    run("how-to/prepare-corpus", "--output my_vocab", "--output records/small")
    assert_uses_context(run("how-to/pretrain", "runs/small"))
    assert_uses_context(run("how-to/resume", "runs/branch"))
    assert_uses_context(run("how-to/family", "runs/roberta"))


@pytest.mark.parametrize(
    ("page", "workdir"),
    [("how-to/optimizer", "lion"), ("extending", "z_loss"), ("extending", "relative")],
)
def test_pretraining_on_pythons_documentation(run, page, workdir):
    assert_uses_context(run(page, f"runs/{workdir}"))


def test_pretraining_in_german(run, real_data, tmp_path):
    folder = real_data / "multilingual"
    articles = json.loads((folder / "xquad" / "xquad.de.json").read_text())["data"]
    texts = [each["context"] for article in articles for each in article["paragraphs"]]
    texts += {
        x.split("\t")[0]: 0 for x in (folder / "xnli" / "dev-de.tsv").read_text().splitlines()
    }
    (tmp_path / "my_text").mkdir()
    write_table(tmp_path / "my_text" / "a.jsonl", [["text"], *([text] for text in texts)])
    assert_uses_context(run("how-to/own-language", "runs/german "))


def test_adapting(run, real_data, tmp_path):
    abstracts = json_lines(real_data / "scifact" / "corpus.jsonl")[:200]
    (tmp_path / "my_text").mkdir()
    write_table(tmp_path / "my_text" / "a.jsonl", [["text"], *([x["text"]] for x in abstracts)])
    results = run("how-to/adapt", "runs/adapted")
    assert results["dev"]["mask_loss"] < results["dev_at_start"]["mask_loss"]


@pytest.mark.parametrize(
    ("page", "workdir", "score", "baseline"),
    [
        # Each baseline is that of the commonest label, of a constant, or of finding no entity.
        ("how-to/fine-tune", "intents", "accuracy", 38),
        ("how-to/tickets", "tickets", "accuracy", 2),
        ("how-to/entities", "brands", "f1", 0),
        ("how-to/benchmarks", "mrpc", "accuracy", 68.4),
        ("how-to/long-documents", "windows", "accuracy", 63.1),
        ("extending", "lora", "accuracy", 38),
        ("extending", "interval", "pearson", 0),
    ],
)
def test_fine_tuning(run, page, workdir, score, baseline):
    assert run(page, f"runs/{workdir}")["dev"][score] > baseline + 2


def test_the_quickstart(run, tmp_path):
    code = re.search(r"```python\n(.*?)```", (DOCS / "quickstart.md").read_text(), re.S)[1]
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert run("quickstart", "runs/reviews")["dev"]["accuracy"] > 80
    run("quickstart", "bert-jax predict")


def test_search(run):
    results = run("how-to/search", "bert-jax mine", "--workdir=runs/search")
    before = max(results["dev"]["bm25_ndcg_at_10"], results["dev_at_start"]["ndcg_at_10"])
    assert results["dev"]["ndcg_at_10"] > before


def test_a_sweep(run, tmp_path):
    run("how-to/sweep", "--output runs/sweep", "bert-jax report")
    # That is the F1 of always giving MRPC's commonest label.
    assert float(rows_of(tmp_path / "sweep.csv")[0]["mean"]) > 81.22 + 1
