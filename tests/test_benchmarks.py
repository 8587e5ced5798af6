"""The benchmarks still run, at a tiny size. No time is asserted."""

import ast
import os
import pathlib
import subprocess
import sys

import pytest
from support import REFERENCE, WORDS

import bert_jax

TOP = pathlib.Path(__file__).parent.parent


@pytest.mark.slow
def test_our_side_of_pre_training_and_of_fine_tuning_takes_its_turns(corpus, tmp_path):
    rows = "".join(f"{i % 2}\t{a}\t{a}\n" for i, a in enumerate(WORDS))
    for split in "train", "dev":
        (tmp_path / f"{split}.tsv").write_text(f"Quality\t#1 String\t#2 String\n{rows}")
    model = tmp_path / "model"  # The works need 128 positions.
    config = bert_jax.get_config("glue:mrpc")
    config.vocab, config.data.dir = str(REFERENCE / "pretraining"), str(tmp_path)
    config.model.layers, config.model.width, config.train.steps = 1, 16, 1
    bert_jax.run(config, model)

    command = [sys.executable, TOP / "benchmarks" / "speed", "--text", corpus, "--glue", tmp_path]
    command += [
        "--works",
        "pretrain-tiny-128",
        "finetune-base-mrpc",
        "--settings=none",
        "--turns=1",
    ]
    environment = os.environ | {"BERT_BASE": str(model), "JAX_NUM_CPU_DEVICES": "1"}
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [line.split(" | ")[:2] for line in lines[4:]] == [
        ["| pretrain-tiny-128", "bert_jax"],
        ["| finetune-base-mrpc", "bert_jax"],
    ]
    assert all("tokens/s" in line for line in lines[4:])


@pytest.mark.slow
def test_the_gpu_comparison_needs_no_data_and_goes_on_where_it_stopped(tmp_path):
    command = [sys.executable, TOP / "benchmarks" / "speed", "--gpu", "--small", "--minutes=0"]
    command += ["--works", "gpu-embed-base", "gpu-finetune-modernbert", "--settings=none"]
    command += ["--turns=1", f"--output={tmp_path / 'rows.md'}"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    assert [subprocess.run(command, env=environment).returncode for _ in range(2)] == [1, 0]
    rows = (tmp_path / "rows.md").read_text().splitlines()[4:]
    assert [row.split()[1] for row in rows] == ["gpu-embed-base", "gpu-finetune-modernbert"]


IMPORTING = [file for file in TOP.glob("benchmarks/*.py") if "from bert_jax" in file.read_text()]


@pytest.mark.parametrize("file", sorted(IMPORTING), ids=lambda file: file.name)
def test_the_other_benchmarks_find_what_they_use_of_the_package(file):
    tree, names = ast.parse(file.read_text()), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bert_jax"):
            exec(ast.unparse(node), names)
    assert set(names) - {"__builtins__"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in names:
            assert hasattr(names[node.value.id], node.attr), ast.unparse(node)
