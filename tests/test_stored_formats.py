"""What a release stored opens, whole, in every later one.

`stored/805c30d` and `stored/4cea522` were written by those commits, and `stored/v1` before them.
None is ever remade. These tests use only the released surface, so that no change of the code is a
reason to edit them.
"""

import csv
import os
import pathlib
import shutil

import numpy as np
import pytest
from ml_collections import ConfigDict
from stored import observe

import bert_jax
from bert_jax import cli

STORED = pathlib.Path(__file__).parent / "stored"
RELEASES = ("805c30d", "4cea522")
# These name files, which have moved.
LOCATIONS = ("init", "data.dir", "data.train")
# `data.pairs` holds what it said.
GONE = ("data.nsp",)


def expected(release, name):
    return observe.read(STORED / release / "expected" / f"{name}.json")


def workdirs(release):
    return sorted(file.stem for file in (STORED / release / "expected" / "workdirs").iterdir())


def cases(names_in):
    return [(release, name) for release in RELEASES for name in names_in(release)]


def copy(release, *words):
    """Copies what the words name in the release's folder, and passes over any other word."""
    for word in (word for word in map(str, words) if not os.path.isabs(word)):
        if (source := STORED / release / word).is_dir():
            shutil.copytree(source, word, dirs_exist_ok=True)
        elif source.is_file():
            pathlib.Path(word).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, word)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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
    if stored["labels"] == ["Hund", "Kätzchen"]:  # Neither name says that it is the relevant one.
        stored = stored | {"answers": {k: v for k, v in stored["answers"].items() if k != "rank"}}
    assert_holds(observe.model(source, stored["answers"]), stored)


def assert_resumes(folder, stored, keys):
    before = observe.read_lines(folder / "metrics.jsonl")
    kept = sum(line["step"] <= stored["step"] for line in before)
    results = observe.run(stored["config"], keys, folder, **stored["examples"])
    log = observe.read_lines(folder / "metrics.jsonl")
    assert_holds(log[kept:], stored["log"], "metrics.jsonl")
    assert kept and log[:kept] == before[:kept]  # A fresh start would have logged other timings.
    on_a_cpu = {*observe.TIMINGS, "format_version"} - {"mfu"}
    assert all(on_a_cpu <= set(line) for line in log)
    assert_holds(results, stored["results"], "results")
    assert observe.read(folder / "results.json") == results
    assert set(stored["files"]) <= set(os.listdir(folder))
    assert not (folder / "damaged_checkpoints").exists()


def assert_resumes_as_it_began(folder, stored, keys):
    """The default learning rates are so low that the losses alone would hide a change."""

    def settings():
        config = observe.dotted(observe.read(folder / "config.json")["config"])
        return {key: value for key, value in config.items() if key not in LOCATIONS + GONE}

    began, records = settings(), contents(folder / "records")
    before = observe.weights(f"{folder}@{stored['step']}")
    assert_resumes(folder, stored, keys)
    assert {key: value for key, value in settings().items() if key in began} == began
    after = observe.weights(f"{folder}@{stored['log'][-1]['step']}")
    assert observe.distance(before, after) == pytest.approx(stored["distance"], rel=1e-3)
    directions = observe.directions(before, after)
    for path, direction in stored["directions"].items():
        assert directions[path] == pytest.approx(direction, abs=stored["distance"] / 1000), path
    assert records.items() <= contents(folder / "records").items()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    """The stored commands have relative paths, and a later release may write where it reads."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("release", "count"), [("805c30d", 10), ("4cea522", 7)])
def test_no_stored_run_is_missing(release, count):
    names = workdirs(release)
    assert names == sorted(os.listdir(STORED / release / "workdirs")) and len(names) == count


@pytest.mark.parametrize(("release", "name"), cases(workdirs))
def test_a_workdir_gives_the_same_weights_and_predictions(release, name):
    copy(release, f"workdirs/{name}")
    assert_same_model(f"workdirs/{name}", expected(release, f"workdirs/{name}")["model"])


@pytest.mark.parametrize("name", workdirs("805c30d"))
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_end(name):
    """Its data has moved, and its `init`, teacher or `vocab` has been deleted.

    It began with a plan of fewer steps, so a fresh start would not come by the same weights.
    """
    stored, folder = expected("805c30d", f"workdirs/{name}"), pathlib.Path("workdirs", name)
    copy("805c30d", folder, *stored["keys"].values())
    assert_resumes(folder, stored, stored["keys"])


@pytest.mark.parametrize("name", workdirs("4cea522"))
@pytest.mark.slow
def test_a_killed_run_keeps_the_defaults_that_it_began_with(name):
    """Its data has moved, raw text too, and its `init` has moved or has been deleted."""
    stored, folder = expected("4cea522", f"workdirs/{name}"), pathlib.Path("workdirs", name)
    keys = dict(stored["keys"])
    if "data.train" in keys:
        keys["data.train"] = keys["data.train"].removeprefix(f"{observe.HERE}/")
    copy("4cea522", folder, *keys.values())
    assert_resumes_as_it_began(folder, stored, keys)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir(observe.HERE), reason=f"There is no {observe.HERE}")
@pytest.mark.parametrize("name", ["modern", "longer"])
def test_a_killed_run_whose_text_is_untouched_goes_on_with_its_own_records(name):
    stored, folder = expected("4cea522", f"workdirs/{name}"), pathlib.Path("workdirs", name)
    text = stored["keys"]["data.train"].removeprefix(f"{observe.HERE}/")
    copy("4cea522", folder, text)
    os.utime(text, ns=(observe.MTIME_NS, observe.MTIME_NS))
    records = set(folder.glob("records/*/manifest.json"))
    assert_resumes_as_it_began(folder, stored, stored["keys"])
    assert records and set(folder.glob("records/*/manifest.json")) == records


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


@pytest.mark.parametrize(("release", "name"), cases(lambda release: expected(release, "exports")))
def test_an_export_opens_and_its_workdir_exports_the_same_again(release, name):
    stored = expected(release, "exports")[name]
    copy(release, f"exports/{name}", f"workdirs/{name}")
    assert_same_model(f"exports/{name}", stored["model"])
    assert bert_jax.export(f"workdirs/{name}", "again") == stored["class"]
    assert_same_model("again", stored["model"])


@pytest.mark.parametrize("name", expected("4cea522", "sources"))
def test_an_export_whose_workdir_is_gone_opens(name):
    copy("4cea522", f"exports/{name}")
    assert_same_model(f"exports/{name}", expected("4cea522", "sources")[name])


@pytest.mark.parametrize("spec", expected("805c30d", "evaluations"))
def test_a_stored_model_gets_the_same_scores_as_an_init(spec):
    stored = expected("805c30d", "evaluations")[spec]
    copy("805c30d", *stored["keys"].values())
    assert_holds(observe.run(spec, stored["keys"], "evaluation"), stored["results"])


def test_records_with_a_learnt_bpe_vocabulary_get_the_same_scores():
    copy("4cea522", "records", "exports/base")
    for split, stored in expected("4cea522", "records").items():
        assert_holds(observe.run("modern:small", stored["keys"], split), stored["results"], split)


def test_the_verbs_print_the_same_for_a_stored_model():
    for number, (line, stored) in enumerate(expected("805c30d", "printed").items()):
        copy("805c30d", *line.split())
        assert cli.main([*line.split(), f"--output={number}.jsonl"]) == 0
        assert_holds(observe.read_lines(f"{number}.jsonl"), stored, line)


@pytest.mark.parametrize("name", expected("4cea522", "vectors"))
def test_a_search_reads_the_saved_vectors(name):
    stored = expected("4cea522", "vectors")[name]
    copy("4cea522", *stored["command"].split())

    def search(output):
        whole = "--passage-length=0"  # The upgrade step, for documents longer than the model reads.
        assert cli.main([*stored["command"].split(), whole, f"--output={output}"]) == 0
        return observe.read_lines(output)

    assert_holds(search("found.jsonl"), stored["lines"])
    assert_holds(search("upgraded.jsonl"), stored["lines"])
    # A search that embedded the documents again would take no notice of this.
    shutil.rmtree("vectors")
    copy("4cea522", f"vectors/{name}")
    file = f"vectors/{name}/vectors.npy"
    np.save(file, -np.load(file))
    for line, before in zip(search("negated.jsonl"), stored["lines"], strict=True):
        assert line["results"][0]["id"] == before["results"][-1]["id"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_sweep_finds_its_trials_done_and_reports_them(release):
    stored = expected(release, "sweep")
    copy(release, *stored["command"].replace("=", " ").split())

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
