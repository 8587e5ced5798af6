"""Minimal pairs by pseudo-log-likelihood, against a scorer on transformers."""

import json
import os
import pathlib
import subprocess

import numpy as np
import pytest
from support import REFERENCE, WORDS, configure, flags, json_lines, write_table

import bert_jax
from bert_jax.main import main

MODEL = REFERENCE / "pretraining"
COLUMNS = ["sentence_good", "sentence_bad"]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Three paradigms of unequal size, of which one is named by its file and has only a tie."""
    folder = tmp_path_factory.mktemp("pairs")
    rows = [[f"{a} {b}", f"{b} {a}", "order"] for a, b in zip(WORDS, WORDS[1:], strict=False)]
    rows += [[word, f"the {word} sat on", "length"] for word in WORDS[:3]]
    write_table(folder / "both.jsonl", [[*COLUMNS, "UID"], *rows])
    write_table(folder / "tie.csv", [COLUMNS, ["a", "a"]])
    keys = {"init": MODEL, "data.dev": folder, "data.pairs_per_paradigm": 8, "train.batch_size": 32}
    run = tmp_path_factory.mktemp("blimp")
    results = bert_jax.run(configure("blimp", keys), run)
    return results["dev"], json_lines(run / "dev_predictions.jsonl")


def test_each_paradigm_has_a_score_and_counts_equally(scored):
    results, lines = scored
    assert [line["UID"] for line in lines] == ["order"] * 8 + ["length"] * 3 + ["tie"]
    order = 100 * np.mean([line["good"] > line["bad"] for line in lines[:8]])
    each = {"accuracy/order": order, "accuracy/length": 100, "accuracy/tie": 0}
    assert results == {"examples": 12, "accuracy": pytest.approx((order + 100) / 3), **each}


def test_every_score_is_that_of_transformers(scored):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    script, lines = pathlib.Path(__file__).with_name("peer_blimp.py"), scored[1]
    sentences = [line[column] for line in lines for column in COLUMNS]
    theirs = json.loads(subprocess.check_output([peer, script, MODEL, *sentences]))
    assert [line[key] for line in lines for key in ("good", "bad")] == pytest.approx(
        theirs, abs=1e-3
    )


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([COLUMNS, ["a", "b"], ["a", " "]], {}, "line 3: a sentence has 0 tokens"),
        ([COLUMNS, ["a " * 900, "b"]], {}, "line 2: a sentence has 900 tokens"),
        ([["good", "bad"], ["a", "b"]], {}, "no header with sentence_good and sentence_bad"),
        ([COLUMNS, ["a", "b"]], {"mode": "train", "train.steps": 1}, "blimp only evaluates"),
        ([COLUMNS, ["a", "b"]], {"data.train": "x"}, "reads data.dev alone"),
    ],
)
def test_a_mistake_ends_with_a_message(rows, keys, message, tmp_path, capsys):
    keys = {"init": MODEL, "data.dev": write_table(tmp_path / "a.csv", rows), **keys}
    assert main(flags("blimp", keys, tmp_path / "run")) == 1
    assert message in capsys.readouterr().err
