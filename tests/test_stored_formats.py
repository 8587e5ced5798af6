"""`stored/v1` is what format version 1 wrote. Every later release must open it: never remake it."""

import json
import pathlib
import shutil

import pytest
from ml_collections import ConfigDict
from support import losses

import bert_jax

STORED = pathlib.Path(__file__).parent / "stored" / "v1"


def test_records_and_a_workdir_of_version_1_resume_to_the_same_end(tmp_path):
    run = shutil.copytree(STORED / "workdir", tmp_path / "run")
    config = ConfigDict(json.loads((run / "config.json").read_text())["config"])
    config.data.dir = str(STORED / "records")
    config.train.phases = tuple(config.train.phases)
    # The workdir has the checkpoint of step 2, and the log and the results of all four steps.
    results = bert_jax.run(config, run)
    assert dict(losses(run)) == pytest.approx(dict(losses(STORED / "workdir")), rel=1e-5)
    stored = json.loads((STORED / "workdir" / "results.json").read_text())
    assert results["dev"] == pytest.approx(stored["dev"], rel=1e-5)
