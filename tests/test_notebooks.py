"""The notebooks at a small size, one after another in one real kernel."""

import importlib.metadata
import importlib.util
import pathlib
import re
import shlex
import subprocess
import types

import nbclient
import nbformat
import pytest
from packaging.requirements import Requirement
from support import REFERENCE

import bert_jax
from bert_jax import cli
from bert_jax.config import with_flags

pytestmark = pytest.mark.usefixtures("one_device")

TOP = pathlib.Path(__file__).parent.parent
INTERRUPT = """
import signal
from bert_jax.training.progress import Progress

advance = Progress.advance
def interrupting(*arguments):
    Progress.advance = advance
    signal.raise_signal(signal.SIGINT)
    advance(*arguments)

Progress.advance = interrupting
try:
    bert_jax.run(table_config, "runs/interrupted", train=rows)
except bert_jax.Stopped as stop:
    print(stop)
assert bert_jax.run(table_config, "runs/interrupted", train=rows) == results
"""


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", ())


@pytest.mark.slow
def test_the_notebooks_run_in_one_kernel_and_an_interrupt_saves(corpus, embedder, tmp_path):
    folders = {"BERT": "pretraining", "MODEL": "pretraining"}
    folders |= {"SENTIMENT": "distilled_classifier", "READER": "distilled_span", "TAGGER": "tagger"}
    small = {name: str(REFERENCE / folder) for name, folder in folders.items()}
    small |= {"TEXT": str(corpus), "VOCABULARY": 45, "PASSES": 1, "STEPS": 2}
    small["EMBEDDER"] = str(embedder)
    sources = []
    for name in "use_and_inspect", "few_labels", "fine_tune", "pretrain", "search":
        for cell in nbformat.read(TOP / "notebooks" / f"{name}.ipynb", 4).cells:
            # A check takes minutes, and a shell command that fails does not stop a kernel.
            if cell.cell_type == "code" and not has_tag(cell, "check"):
                sources.append(cell.source)
            if has_tag(cell, "parameters"):
                sources.append(f"globals().update({small})")
        sources += ["table_config = config"] * (name == "fine_tune")
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, [*sources, INTERRUPT]))
    )
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    printed = "".join(output.get("text", "") for output in outputs)
    assert "error:" not in printed and "After training" in printed and "⟦[MASK]→" in printed
    assert re.search(r"Saved step \d+ and stopped", printed) and "Resuming at step" in printed
    assert (tmp_path / "my_model" / "model.safetensors").exists()
    assert re.search(r"Queues: \['\w+', '\w+'\]", printed)


@pytest.mark.parametrize("name", ["fine_tune", "pretrain", "search"])
def test_a_notebook_that_trains_first_offers_a_check_of_its_own_config(name):
    cells = nbformat.read(TOP / "notebooks" / f"{name}.ipynb", 4).cells
    _, parameters, check, *later = [cell for cell in cells if cell.cell_type == "code"]
    assert has_tag(check, "check") and "import" not in parameters.source
    exec(parameters.source, values := {})
    program, verb, *arguments = shlex.split(check.source.format(**values))
    assert (program, verb) == ("!bert-jax", "check")
    args, flags = cli.make_parser().parse_known_args([verb, *arguments])
    with_flags(bert_jax.get_config(args.config), flags)  # It refuses a key that the config lacks.
    assert any(f'get_config("{args.config}")' in cell.source for cell in later)


@pytest.fixture
def colab(monkeypatch):
    """Runs the set-up cell, with stand-ins for pip and for what is installed."""
    (cell,) = {nbformat.read(file, 4).cells[1].source for file in TOP.glob("notebooks/*.ipynb")}
    colab = types.SimpleNamespace(installed={"jax": "0.7.2"}, asked=[], pip_error="")

    def pip(command, **_):
        colab.asked.append(command)
        if not colab.pip_error:
            colab.installed |= {"bert_jax": "0.1.0", "jax": "0.12.1"}
        return subprocess.CompletedProcess(command, bool(colab.pip_error), "", colab.pip_error)

    def distributions():
        return [types.SimpleNamespace(name=n, version=v) for n, v in colab.installed.items()]

    def find_spec(name):
        """Until the package is installed, a clone's folder is found in its place."""
        return types.SimpleNamespace(origin=colab.installed.get(name))

    def run(kernel):
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.metadata, "distributions", distributions)
            patch.setattr(importlib.util, "find_spec", find_spec)
            exec(cell.replace('REPOSITORY = ""', 'REPOSITORY = "address"'), kernel)

    colab.run = run
    return colab


@pytest.mark.parametrize(
    ("plugin", "wanted"),
    [("jax-cuda12-plugin", "cuda12"), ("jax_cuda13_plugin", "cuda13"), ("libtpu", "tpu"), ("", "")],
)
def test_the_set_up_cell_upgrades_the_plugin_and_stops_until_a_restart(colab, plugin, wanted):
    colab.installed[plugin or "numpy"] = "0.1"
    kernel = {}
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Restart"):
            colab.run(kernel)
    colab.run({})
    (asked,) = colab.asked
    extra = re.fullmatch(r"bert-jax(?:\[(\w+)\])? @ git\+address", asked[-1])[1]
    assert bool(extra) == bool(wanted) and "transformers" not in asked
    if wanted:
        required = map(Requirement, importlib.metadata.requires("bert-jax"))
        added = [
            each for each in required if each.marker and each.marker.evaluate({"extra": extra})
        ]
        assert {wanted} in [each.extras for each in added if each.name == "jax"]
        assert wanted in importlib.metadata.metadata("jax").get_all("Provides-Extra")


def test_the_set_up_cell_upgrades_transformers_in_the_same_resolution(colab):
    colab.installed["transformers"] = "5.15.0"
    with pytest.raises(RuntimeError, match="Restart"):
        colab.run({})
    (asked,) = colab.asked
    assert asked[-3:] == ["--upgrade", "transformers", "bert-jax @ git+address"]


def test_the_set_up_cell_shows_a_failure_of_pip_and_asks_for_no_needless_restart(colab):
    colab.installed["jax"], colab.pip_error, kernel = "0.12.1", "No such repository", {}
    with pytest.raises(RuntimeError, match=colab.pip_error):
        colab.run(kernel)
    colab.pip_error = ""
    colab.run(kernel)
    assert "bert_jax" in colab.installed
