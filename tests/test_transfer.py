"""XNLI and XQuAD: each language is read and scored apart."""

import json

import pytest
from support import REFERENCE, configure

import bert_jax
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.io.datasets.nli import read_nli
from bert_jax.io.tables import File

pytestmark = pytest.mark.usefixtures("one_device")

ROWS = [("the cat sat", "a cat", "entailment"), ("a dog ran", "by", "contradiction")] * 4
FLIPPED = [(a, b, "neutral" if i < 2 else label) for i, (a, b, label) in enumerate(ROWS)]


def table(rows, *header, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in [*[header] * bool(header), *rows])


def test_the_official_file_and_xtremes_give_the_same_rows(tmp_path):
    official = [(code, c, a, b) for code in ("de", "ZH") for a, b, c in ROWS]
    files = {
        "xnli.dev.tsv": table(official, "language", "gold_label", "sentence1", "sentence2"),
        "dev-de.tsv": table(ROWS),
        "dev_de.csv": table(ROWS, "Premise", "Hypothesis", "Label", separator=";"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        found = read_nli(File(paths.absolute(tmp_path / name)))
        assert [tuple(row.fields) for row in found["de"]] == ROWS
        assert set(found) == ({"de", "zh"} if "xnli" in name else {"de"})


@pytest.mark.slow
def test_xnli_trains_in_english_and_scores_each_language(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    (train := tmp_path / "train.tsv").write_text(
        table(ROWS, "sentence1", "sentence2", "gold_label")
    )
    for name, rows in {"dev-en": ROWS, "dev-de": FLIPPED, "test-de": ROWS}.items():
        (data / f"{name}.tsv").write_text(table(rows))
    keys = {"vocab": REFERENCE / "pretraining", "model.layers": 1, "model.width": 16}
    keys |= {"data.train": train, "data.dir": data, "train.batch_size": 8, "train.steps": 40}
    keys |= {"optimizer.learning_rate": 0.01, "model.dropout": 0, "eval.every": 40}
    results = bert_jax.run(configure("xnli", keys), tmp_path / "run")
    assert {name: r["accuracy"] for name, r in results.items()} == {"dev": 100, "dev_de": 75}

    keys = {"init": tmp_path / "run", "mode": "eval", "data.dev": data / "test-*.tsv"}
    keys |= {"train.batch_size": 8}
    assert bert_jax.run(configure("xnli", keys), tmp_path / "test")["dev_de"]["accuracy"] == 100
    assert main(["report", str(tmp_path / "test")]) == 0  # It has no English.
    assert capsys.readouterr().out.splitlines()[-1].split()[:4] == [
        "xnli",
        "1",
        "accuracy",
        "100.00",
    ]
    with pytest.raises(UserError, match="has sw. The files have only: de"):
        bert_jax.run(configure("xnli", keys | {"data.languages": "sw"}), tmp_path / "none")


def test_xquad_scores_each_language_as_squad_would(tmp_path):
    source, context = REFERENCE / "distilled_span", "the cat sat on a mat"
    given = bert_jax.load(source).answer("who", context).text
    for code, answer in {"en": given, "de": "zebra"}.items():
        asked = {"id": "same", "question": "who", "answers": [{"text": answer, "answer_start": 0}]}
        data = {"data": [{"paragraphs": [{"context": context, "qas": [asked]}]}]}
        (tmp_path / f"xquad.{code}.json").write_text(json.dumps(data))
    keys = {"init": source, "data.dev": tmp_path / "*.json"}
    keys |= {"data.max_length": 32, "data.max_question_length": 8}
    results = bert_jax.run(configure("xquad", keys), tmp_path / "run")
    assert {name: r["exact_match"] for name, r in results.items()} == {"dev": 100, "dev_de": 0}
    written = (tmp_path / "run" / "predictions" / "dev_de" / "predictions.json").read_text()
    assert json.loads(written) == {"same": given}
