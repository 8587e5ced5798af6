"""What a release stored opens, whole, in every later one.

`stored/805c30d` was written by that commit, and `stored/v1` before it. Neither is ever remade.
These tests use only the released surface, so that no change of the code is a reason to edit them.
"""

import csv
import os
import pathlib
import shutil

import pytest
from ml_collections import ConfigDict
from stored import observe

import bert_jax
from bert_jax import cli

STORED = pathlib.Path(__file__).parent / "stored"
EXPECTED = STORED / "805c30d" / "expected"
WORKDIRS = {file.stem: observe.read(file) for file in sorted(EXPECTED.glob("workdirs/*.json"))}
EXPORTS = observe.read(EXPECTED / "exports.json")
EVALUATIONS = observe.read(EXPECTED / "evaluations.json")


def assert_holds(found, stored, path=""):
    """All that was stored is there, to rounding. A later release may add names beside it."""
    if isinstance(stored, dict):
        for key, inner in stored.items():
            assert key in found, f"{path}/{key} is gone"
            assert_holds(found[key], inner, f"{path}/{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), path
        for index, inner in enumerate(stored):
            assert_holds(found[index], inner, f"{path}/{index}")
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=1e-4, abs=1e-5), path
    else:
        assert found == stored, path


def assert_same_model(source, stored):
    assert_holds(observe.model(source, stored["answers"]), stored)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The stored commands have relative paths, and a later release may write where it reads."""
    monkeypatch.chdir(shutil.copytree(STORED / "805c30d", tmp_path / "copy"))


def test_no_stored_run_is_missing():
    assert set(WORKDIRS) == set(os.listdir("workdirs")) and len(WORKDIRS) == 10


@pytest.mark.parametrize("name", WORKDIRS)
def test_a_workdir_gives_the_same_weights_and_predictions(name):
    assert_same_model(f"workdirs/{name}", WORKDIRS[name]["model"])


@pytest.mark.parametrize("name", WORKDIRS)
def test_a_killed_run_resumes_to_the_same_end(name):
    """Its data has moved, and its `init`, teacher or `vocab` has been deleted.

    It began with a plan of fewer steps, so a fresh start would not come by the same weights.
    """
    stored, folder = WORKDIRS[name], pathlib.Path("workdirs", name)
    step = stored["step"]
    before = observe.read_lines(folder / "metrics.jsonl")
    results = observe.run(stored["config"], stored["keys"], folder, **stored["examples"])
    log = observe.read_lines(folder / "metrics.jsonl")
    assert_holds(log[step:], stored["log"], "metrics.jsonl")
    assert log[:step] == before[:step]
    assert all(set(observe.TIMINGS) | {"format_version"} <= set(line) for line in log)
    assert_holds(results, stored["results"], "results")
    assert observe.read(folder / "results.json") == results
    assert set(stored["files"]) <= set(os.listdir(folder))
    assert not (folder / "damaged_checkpoints").exists()


def test_records_and_a_workdir_from_before_the_release_resume_to_the_same_end():
    old = shutil.copytree(STORED / "v1", pathlib.Path("v1"))
    folder = old / "workdir"
    config = ConfigDict(observe.read(folder / "config.json")["config"])
    config.data.dir = str(old / "records")
    config.train.phases = tuple(config.train.phases)
    # The workdir has the checkpoint of step 2, and the log and the results of all four steps.
    before, stored = (
        observe.read_lines(folder / "metrics.jsonl"),
        observe.read(folder / "results.json"),
    )
    assert_holds(bert_jax.run(config, folder), stored)
    log = observe.read_lines(folder / "metrics.jsonl")
    assert_holds([line["loss"] for line in log], [line["loss"] for line in before])
    # A fresh start would have the same losses, and other timings.
    assert log[:2] == before[:2] and log[2:] != before[2:]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_opens_and_its_workdir_exports_the_same_again(name):
    assert_same_model(f"exports/{name}", EXPORTS[name]["model"])
    assert bert_jax.export(f"workdirs/{name}", "again") == EXPORTS[name]["class"]
    assert_same_model("again", EXPORTS[name]["model"])


@pytest.mark.parametrize("spec", EVALUATIONS)
def test_a_stored_model_gets_the_same_scores_as_an_init(spec):
    stored = EVALUATIONS[spec]
    assert_holds(observe.run(spec, stored["keys"], "evaluation"), stored["results"])


def test_the_verbs_print_the_same_for_a_stored_model():
    for number, (line, stored) in enumerate(observe.read(EXPECTED / "printed.json").items()):
        assert cli.main([*line.split(), f"--output={number}.jsonl"]) == 0
        assert_holds(observe.read_lines(f"{number}.jsonl"), stored, line)


def test_a_sweep_finds_its_trials_done_and_reports_them():
    stored = observe.read(EXPECTED / "sweep.json")

    def logs():
        return {file: file.read_text() for file in pathlib.Path("sweep").rglob("metrics.jsonl")}

    def rows(lines):
        return [
            {name: float(cell) if cell[:1].isdigit() else cell for name, cell in row.items()}
            for row in csv.DictReader(lines)
        ]

    before = logs()
    assert cli.main(stored["command"].split()) == 0
    assert logs() == before  # A trial that ran again would have logged other timings.
    # The sweep kept this checkpoint without the optimizer's state.
    assert_same_model(stored["best"], stored["model"])
    assert cli.main(["report", "sweep", "--csv=report.csv"]) == 0
    assert_holds(rows(pathlib.Path("report.csv").read_text().splitlines()), rows(stored["report"]))
