"""A program that was written against commit 805c30d still works.

That commit wrote the snapshots, which are never remade. Additions pass. Only a line
in the changelog is a reason to edit these tests.
"""

import dataclasses
import pathlib
import runpy
import shutil
import subprocess
import sys

import pytest
from stored import observe

import bert_jax
from bert_jax import core
from bert_jax.config import as_default, checked
from bert_jax.main import main

pytestmark = pytest.mark.usefixtures("one_device")

RELEASE = pathlib.Path(__file__).parent / "stored" / "805c30d"
CONFIGS = observe.read(RELEASE / "expected" / "configs.json")
PYTHON = observe.read(RELEASE / "expected" / "python.json")
FLAGS = observe.read(RELEASE / "expected" / "flags.json")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(shutil.copytree(RELEASE / "exports" / "classifier", tmp_path / "model"))


# The changelog lists these defaults. They follow the model, the data or the devices, or have no
# value where they would have no effect.
CHOSEN = {
    *("optimizer.learning_rate", "optimizer.decay_share", "train.epochs", "train.accumulation"),
    *("data.max_length", "data.context", "data.dev_share"),
}

# The changelog lists the first three. The others follow other flags, and test_sweeps.py has them.
CHOSEN_FLAGS = "--rates", "--top-k", "--dupe-factor", "--batch-sizes", "--seeds", "--keep"


# The changelog lists these too.
GONE = {
    "data.nsp",
    *("bert_jax.core.Source", "bert_jax.core.Task", "Source.labels", "Source.pooling"),
    *("Task.labels", "Task.work"),
}


def assert_same_keys(config, changes, name, exempt=CHOSEN):
    """A config file's own values count in full."""
    stored = {k: v for k, v in CONFIGS["defaults"][changes["task"]].items() if k not in CHOSEN}
    stored |= {key: value for key, value in changes.items() if key not in exempt}
    if stored.pop("data.nsp", None) is False:
        stored["data.pairs"] = "none"
    found = observe.plain(observe.dotted(checked(config)))
    assert {key: found.get(key, "no such key") for key in stored} == stored, name


def assert_takes_the_same_calls(function, stored, name):
    found = observe.parameters(function)
    by_name = {each["name"]: each for each in found}
    for index, old in enumerate(stored):
        about = f"{name}: {old['name']}"
        assert old["name"] in by_name, f"{about} is gone"
        new = by_name.pop(old["name"])
        if old["kind"] in BY_POSITION:
            assert found.index(new) == index, f"{about} has moved"
        assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), about
        if "default" in old:
            assert new.get("default", "none at all") == old["default"], about
    required = [
        n for n, new in by_name.items() if "default" not in new and "VAR" not in new["kind"]
    ]
    assert not required, f"{name} has new parameters without a default"


def test_each_task_keeps_its_keys_and_defaults():
    for task in CONFIGS["defaults"]:
        config = bert_jax.default_config(task)
        config.train.steps = 1
        assert_same_keys(config, {"task": task, "train.steps": 1}, task)
    recipe = observe.imported("bert_jax.config.paper_recipe")()
    assert_same_keys(recipe, CONFIGS["paper_recipe"], "paper_recipe")


def test_each_shipped_config_keeps_its_values():
    for spec, changes in CONFIGS["shipped"].items():
        name, colon, argument = spec.partition(":")
        for spelling in name, f"{name}.py", f"configs/{name}.py":
            assert_same_keys(bert_jax.get_config(spelling + colon + argument), changes, spec)


def test_a_copy_of_each_released_config_file_gives_the_same_values():
    for spec, changes in CONFIGS["shipped"].items():
        name, colon, argument = spec.partition(":")
        if name == "ablation":  # It reads data.nsp.
            continue
        copy = f"{RELEASE / 'configs' / name}.py{colon}{argument}"
        assert_same_keys(bert_jax.get_config(copy), changes, spec, exempt={"train.accumulation"})
        assert main([f"--config={copy}", "--show"]) == 0, spec


@pytest.mark.parametrize("name", ["longer", "modern"])
def test_a_config_file_may_still_give_a_value_as_a_default(name):
    config = bert_jax.get_config(name)
    config.train.steps, config.train.epochs = as_default(3000), as_default(0.0)
    assert checked(config).train.steps == 3000
    config.train.epochs = 2
    assert (checked(config).train.steps, checked(config).train.epochs) == (0, 2)


def test_each_key_and_each_of_its_choices_is_still_a_flag():
    samples = {"int": "64", "float": "0.25", "bool": "true"}
    one_for_each_task = {changes["task"]: spec for spec, changes in CONFIGS["shipped"].items()}
    for task, spec in one_for_each_task.items():
        values = CONFIGS["defaults"][task] | CONFIGS["shipped"][spec]
        for key, value in values.items():
            if key in GONE:
                continue
            if value is None:
                value = samples[CONFIGS["types_of_unset"][key]]
            for choice in CONFIGS["choices"].get(key, [value]):
                flag = f"--config.{key}={choice}"
                assert main([f"--config={spec}", flag, "--show"]) == 0, f"{spec} {flag}"


@pytest.mark.parametrize("verb", FLAGS, ids=lambda verb: verb or "bert-jax")
def test_a_command_takes_the_same_arguments(verb):
    found = observe.arguments(verb)
    for name, old in FLAGS[verb].items():
        assert name in found, f"{name} is gone"
        new = found.pop(name)
        wider = {None: ("?", "+", "*"), "+": ("*",)}.get(old["nargs"], ())
        assert new["nargs"] in (old["nargs"], *wider), name
        if not old["required"]:
            assert not new["required"], name
            if name not in CHOSEN_FLAGS:
                assert new["default"] == old.get("default", new["default"]), name
        if new["choices"]:
            assert old["choices"] and set(old["choices"]) <= set(new["choices"]), name
    assert not [name for name, new in found.items() if new["required"]]


def test_each_name_is_at_its_import_path_and_takes_the_same_calls():
    for name, stored in PYTHON["names"].items():
        found = observe.imported(name)
        if stored is not None and name not in GONE:
            assert_takes_the_same_calls(found, stored, name)
    # The notebook on pre-training joins each document's sentences.
    document = next(iter(observe.imported("bert_jax.corpus.embedded.python_documents")()))
    assert len("\n".join(document).splitlines()) == len(document) > 0


def test_what_they_return_keeps_its_methods_and_fields(model):
    """Of those that the manual shows. The snapshot has all that the objects happened to have."""
    objects, manual = (
        observe.objects(model),
        (RELEASE.parents[2] / "docs/reference/api.md").read_text(),
    )
    for kind, members in PYTHON["members"].items():
        for name, stored in members.items():
            if f"{kind}.{name}" in GONE or f"`{name}" not in manual and f".{name}" not in manual:
                continue
            assert hasattr(objects[kind], name), f"{kind}.{name} is gone"
            if stored is not None:
                assert_takes_the_same_calls(getattr(objects[kind], name), stored, f"{kind}.{name}")


def test_the_core_gives_the_same_shapes_and_batches(model):
    for size, stored in PYTHON["presets"].items():
        assert {field: getattr(core.preset(size), field) for field in stored} == stored, size
    batch = observe.layout(model)
    assert {key: batch.get(key) for key in PYTHON["batch"]} == PYTHON["batch"]


def test_the_manuals_example_of_the_encoder_runs_unchanged(model):
    shutil.copytree(model, "google-bert/bert-base-uncased")  # A folder comes before a Hub id.
    assert runpy.run_path(str(RELEASE / "examples" / "encoder.py"))["states"].shape == (1, 16, 8)


def test_the_manuals_own_task_runs_unchanged_and_keeps_its_notes_and_labels(model, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["topics.py", model, "run"])
    example = runpy.run_path(str(RELEASE / "examples" / "topics.py"))
    dev = example["results"]["dev"]
    assert dev["accuracy"] > 80  # Saying the same of every text gives 56.
    assert "topics" in bert_jax.load("run").params

    sources = []

    def build(config, source, workdir):
        sources.append(source)
        task = example["build"](config, source, workdir)
        head = dataclasses.replace(task.head, labels=("cat", "dog"))
        return dataclasses.replace(task, head=head, notes={"own": [1.5]})

    config = example["config"]
    config.train.steps = 2
    dev = bert_jax.run(config, "noted", build=build)["dev"]
    config.init, config.mode = "noted", "eval"
    assert bert_jax.run(config, "scored", build=build)["dev"] == pytest.approx(dev, rel=1e-4)
    assert (sources[-1].notes["own"], sources[-1].head.max_length) == ([1.5], 16)
    assert sources[-1].head.labels == bert_jax.load("noted").labels == ("cat", "dog")


def test_importing_the_package_and_reading_a_config_load_no_jax():
    program = """
import sys, bert_jax, bert_jax.main
assert bert_jax.main.main(["--config=albert:small", "--show"]) == 0
assert not (found := {"jax", "flax", "tensorflow"} & set(sys.modules)), found
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("module", ["bert_jax", "bert_jax.main"])
def test_a_command_runs_as_a_module(module):
    assert "usage:" in subprocess.check_output([sys.executable, "-m", module, "--help"], text=True)
