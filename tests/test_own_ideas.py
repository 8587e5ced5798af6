"""The one-file ideas of docs/examples, which use only documented names, and frozen layers."""

import csv
import dataclasses
import json
import pathlib
import re

import flax.linen as nn
import jax
import jax.extend
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType
from pod import pod
from scipy.special import softmax
from support import (
    DISTINCT,
    REFERENCE,
    abstract,
    assert_trees_close,
    configure,
    flags,
    forget_registered,
    logged,
    phrases,
    source_on_tpu,
    write_table,
)

import bert_jax
from bert_jax import UserError, cli, core
from bert_jax.config import checked, with_flags
from bert_jax.inference.bert import Bert
from bert_jax.main import main
from bert_jax.model.config import BLOCKS
from bert_jax.planning.outline import outline
from bert_jax.runner import settings
from bert_jax.runtime import devices
from bert_jax.storage.lookup import open_source
from bert_jax.training import step
from bert_jax.training.optimizer import flat_state, state_from

DOCS = pathlib.Path(__file__).parent.parent / "docs"
MODEL = REFERENCE / "pretraining"


def example(name):
    return str(DOCS / "examples" / f"{name}.py")


@pytest.fixture(autouse=True)
def in_a_new_process():
    yield
    forget_registered()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = [[f"{word} {x}", word] for word in DISTINCT[:4] for x in phrases(12)]
    return write_table(tmp_path_factory.mktemp("table") / "a.csv", [["text", "label"], *rows])


def test_the_examples_use_only_names_that_the_reference_has():
    reference = (DOCS / "reference" / "api.md").read_text()
    for file in (DOCS / "examples").glob("*.py"):
        code = file.read_text()
        assert set(re.findall(r"^from (bert_jax\S*) import (.*)", code, re.M)) <= {
            ("bert_jax", "core")
        }
        for name in re.findall(r"\b(?:core|bert_jax)\.\w+", code):
            assert f"### `{name}`" in reference, f"{file.name}: {name}"
        assert f"examples/{file.name}" in (DOCS / "extending.md").read_text()


def relative_by_hand(params, states):
    """The example's attention in NumPy, for one head."""
    layer, at = params["layer_0"]["attention"], np.arange(len(states))
    q, k, v = (states @ layer[x]["kernel"] + layer[x]["bias"] for x in ("query", "key", "value"))
    vectors = params["distances"]["embedding"][np.clip(at - at[:, None], -8, 8) + 8]
    scores = q @ k.T / np.sqrt(q.shape[1]) + np.einsum("qk,qlk->ql", q, vectors)
    return softmax(scores, 1) @ v @ layer["output"]["kernel"] + layer["output"]["bias"]


def test_an_attention_with_a_table_of_its_own_trains_and_reloads(pretraining, tmp_path):
    keys = pretraining | {"optimizer.learning_rate": 2e-2, "checkpoint.every": 0}
    bert_jax.run(configure(example("relative_attention"), keys), tmp_path)
    assert logged(tmp_path)[-1]["loss"] < logged(tmp_path)[0]["loss"]
    tables = [open_source(f"{tmp_path}@{x}").read_params()["encoder"]["distances"] for x in (6, 12)]
    assert np.abs(tables[0]["embedding"] - tables[1]["embedding"]).max() > 0.01

    forget_registered()
    with pytest.raises(UserError, match="has the blocks 'relative'.*--register"):
        bert_jax.load(tmp_path)
    bert_jax.get_config(example("relative_attention"))
    bert = bert_jax.load(tmp_path)
    params, text = jax.device_get(bert.params["encoder"]), "the cat sat on a mat"
    (embeddings,) = bert.encode([text], layers=0)
    ids = bert.tokenizer.piece_ids(["a dog", text])
    batch = core.lay_out([core.join(bert.tokenizer, x) for x in ids], [[0, 1]], 32, 2)
    # A kernel that is offered must not stand in for it.
    encoder = core.Encoder(dataclasses.replace(bert.config, kernel="interpreted"))
    _, sown = encoder.apply({"params": params}, batch, capture_intermediates=True)
    (found,) = sown["intermediates"]["layer_0"]["attention"]["__call__"]
    second = found[0][batch["segment_ids"][0] == 2]
    np.testing.assert_allclose(second, relative_by_hand(params, embeddings), atol=1e-5)
    with pytest.raises(UserError, match="family relative"):
        bert_jax.export(tmp_path, tmp_path / "export")


def test_that_attention_keeps_its_term_when_it_is_lowered_for_a_tpu():
    def lowered(family):
        keys = {"model.family": family, "model.attention_dropout": 0, "model.layers": 2}
        config = checked(configure("base_tpu", keys | {"vocab": MODEL}))
        task, (batch, _) = outline(config, source_on_tpu(config), 16)
        mesh = AbstractMesh((16, 1), devices.AXES, (AxisType.Auto,) * 2)
        state = step.abstract_state(task, settings.optimizer(config, task))
        state = abstract(state, devices.state_shardings(mesh, state))
        gradients = jax.jit(step.make_gradients(task, mesh, state.params, 0, 1))
        batch = abstract(batch, devices.by_rows(mesh))
        exported = jax.export.export(gradients, platforms=["tpu"])(state, batch)
        names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
        read = [names[i] for i in exported.module_kept_var_idx if i < len(names)]
        return "tpu_custom_call" in exported.mlir_module(), any("distances" in x for x in read)

    bert_jax.get_config(example("relative_attention"))
    assert lowered("bert") == (True, False) and lowered("relative") == (False, True)


def test_an_mlp_of_ones_own_takes_the_place_of_the_built_in_one():
    class Doubling(nn.Module):
        config: core.EncoderConfig

        @nn.compact
        def __call__(self, x):
            return x * self.param("gain", nn.initializers.constant(2), (self.config.width,))

    config = core.preset("tiny", width=16, vocab_size=8, blocks=core.Blocks("own", mlp=Doubling))
    batch = core.lay_out([core.Example(np.arange(4, dtype=np.int32), 4)], [[0]], 4, 1)
    params = jax.eval_shape(core.Encoder(config).init, jax.random.key(0), batch)["params"]
    assert set(params["layer_1"]) == {"attention", "attention_norm", "mlp", "mlp_norm"}


@pytest.mark.slow
def test_a_head_with_its_own_columns_is_swept_reported_and_predicts(tmp_path, capsys):
    rows = [[f"{word} {x}", 100 + 10 * i] for i, word in enumerate("abcd") for x in phrases(12)]
    file = write_table(tmp_path / "a.csv", [["text", "value"], *rows])
    keys = {"data.train": file, "data.dev": file, "train.steps": 60, "eval.every": 60}
    sweep = ["sweep", f"--init={MODEL}", f"--tasks={example('interval')}", "--rates=1e-6,3e-3"]
    own = [f"--config.{key}={value}" for key, value in keys.items()]
    assert cli.main([*sweep, f"--output={tmp_path / 'sweep'}", *own]) == 0
    assert cli.main(["report", str(tmp_path / "sweep"), f"--csv={tmp_path / 'report.csv'}"]) == 0
    best, worst = csv.DictReader((tmp_path / "report.csv").open())
    assert (best["metric"], best["optimizer.learning_rate"]) == ("loss", "0.003")
    assert float(best["mean"]) < float(worst["mean"]) and float(best["dev/pearson"]) > 90

    forget_registered()
    model = tmp_path / "sweep" / "interval" / "lr0.003_batch32_seed0"
    predict = ["predict", str(model), str(file), f"--output={tmp_path / 'out.csv'}"]
    assert cli.main(predict) == 1 and "--register" in capsys.readouterr().err
    assert cli.main([*predict, f"--register={example('interval')}"]) == 0
    predicted = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert list(predicted[0]) == ["text", "value", "estimate", "low", "high"]
    inside = [float(x["low"]) <= float(x["value"]) <= float(x["high"]) for x in predicted]
    assert 100 * np.mean(inside) == pytest.approx(float(best["dev/coverage"]))


@pytest.mark.slow
def test_a_pretraining_loss_with_a_custom_key_runs_on_two_hosts(pretraining, tmp_path, capsys):
    keys, run = pretraining | {"custom.z_weight": 0.5, "checkpoint.every": 0}, tmp_path / "run"
    statuses, logs = pod(2, flags(example("z_loss"), keys, run), tmp_path)
    assert statuses == [0, 0], logs
    for line in logged(run):
        assert line["loss"] == pytest.approx(line["mlm_loss"] + 0.5 * line["z_loss"], rel=1e-5)
    assert json.loads((run / "config.json").read_text())["config"]["custom"] == {"z_weight": 0.5}

    assert main(flags(example("z_loss"), keys | {"custom.z_weight": 0.25}, run)) == 1
    assert "custom.z_weight was 0.5, is now 0.25" in capsys.readouterr().err
    del keys["custom.z_weight"]
    assert main(flags("tiny_cpu", keys, run)) == 1
    assert "custom.z_weight was 0.5, is now unset" in capsys.readouterr().err


def test_custom_keys_are_checked_like_any_other():
    assert checked(configure(example("z_loss"), {"custom.z_weight": -2})).custom.z_weight == -2
    with pytest.raises(UserError, match="Did you mean custom.z_weight"):
        configure(example("z_loss"), {"custom.z_wieght": 1})
    with pytest.raises(UserError, match="custom.z_weight is 'much'. It must be a number"):
        configure(example("z_loss"), {"custom.z_weight": "much"})


HOOKS = """
import json, optax, runpy
own = runpy.run_path({example!r})
get_config, build = own["get_config"], own["build"]

def optimizer(schedule):
    return optax.set_to_zero()

def on_log(step, values):
    print(json.dumps([step, values["z_loss"]]))
"""


@pytest.mark.slow
def test_main_plan_and_check_take_a_config_files_functions(pretraining, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(HOOKS.format(example=example("z_loss")))
    config, workdir, *keys = flags(file, pretraining, run := tmp_path / "run")
    assert cli.main(["plan", config, *keys, "--topology=v5e-8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert cli.main(["check", config, workdir, *keys]) == 0
    capsys.readouterr()

    assert main([config, workdir, *keys]) == 0
    printed = [json.loads(x) for x in capsys.readouterr().out.splitlines() if x.startswith("[")]
    assert printed == [[line["step"], line["z_loss"]] for line in logged(run)]
    first, last = (open_source(f"{run}@{x}").read_params() for x in (6, 12))
    assert_trees_close(first, last, atol=0)
    assert report["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(last))


def test_lora_trains_and_load_uses_it(table, tmp_path):
    keys = {"init": MODEL, "data.train": table, "data.dev": table, "model.dropout": 0}
    keys |= {"train.steps": 150, "eval.every": 150, "optimizer.learning_rate": 2e-2}
    assert bert_jax.run(configure(example("lora"), keys), tmp_path)["dev"]["accuracy"] > 90
    tuned, before = (open_source(x).read_params()["encoder"] for x in (tmp_path, MODEL))
    merged = jax.tree.map(np.copy, tuned)
    for layer, name in ((x, y) for x in ("layer_0", "layer_1") for y in ("query", "value")):
        adapted = merged[layer]["attention"][name]
        down, up = adapted.pop("lora_down"), adapted.pop("lora_up")
        np.testing.assert_array_equal(adapted["kernel"], before[layer]["attention"][name]["kernel"])
        adapted["kernel"] += down @ up

    bert, plain = bert_jax.load(tmp_path), bert_jax.load(MODEL)
    (states,), (unadapted,) = bert.encode(["a cat"]), plain.encode(["a cat"])
    plain.params["encoder"] = merged
    np.testing.assert_allclose(states, plain.encode(["a cat"])[0], atol=1e-4)
    assert np.abs(states - unadapted).max() > 0.1
    with pytest.raises(UserError, match="has the blocks 'lora', which Bert lacks"):
        bert_jax.export(tmp_path, tmp_path / "export")


def test_blocks_need_a_name_and_say_which_weights_they_replace(table, tmp_path, messages):
    class Nothing(nn.Module):
        config: core.EncoderConfig

        def __call__(self, x):
            return x

    def run(blocks):
        def build(config, source, workdir):
            encoder = dataclasses.replace(source.config, blocks=blocks)
            return core.build_task(config, dataclasses.replace(source, config=encoder), workdir)

        keys = {"init": MODEL, "data.train": table, "train.steps": 1}
        bert_jax.run(configure("classify", keys), tmp_path, build=build)

    with pytest.raises(UserError, match="blocks without a name"):
        run(core.Blocks(mlp=Nothing))
    run(core.register_blocks(core.Blocks("nothing", mlp=Nothing)))
    assert "no place for 8 weights" in messages.text


def test_a_sweep_tells_its_trials_of_the_file_that_it_pretrains(capsys):
    file = example("relative_attention")
    assert cli.main(["sweep", f"--pretrain={file}", "--tasks=rte", "--dry-run"]) == 0
    *_, trial = capsys.readouterr().out.splitlines()
    forget_registered()
    with_flags(bert_jax.get_config("glue:rte"), [x for x in trial.split() if "register" in x])
    assert "relative" in BLOCKS


def test_an_optimizers_state_may_have_a_field_named_step():
    state = {"step": np.int32(3), "mu": np.ones(2, np.float32)}
    assert state_from(flat_state(state), jax.eval_shape(lambda: state))["step"] == 3
    assert state_from(flat_state(state), optax.EmptyState()) is None


def test_weights_for_the_encoder_that_lie_outside_it_are_refused():
    source = open_source(MODEL)
    adapters = {"adapters": {"layer_0": {"attention": {"down": np.zeros((16, 2))}}}}
    source = dataclasses.replace(
        source, read_params=lambda: open_source(MODEL).read_params() | adapters
    )
    with pytest.raises(UserError, match="adapters/layer_0/attention/down.*would be skipped"):
        Bert(source)


def prepared(folder, corpus, *more):
    arguments = [f"--vocab={MODEL}", "--max-length=32", "--dupe-factor=1", f"--output={folder}"]
    assert cli.main(["prepare", str(corpus), *arguments, *more]) == 0
    summary = json.loads((folder / "manifest.json").read_text())["summary"]
    return summary, {file.name: file.read_bytes() for file in folder.glob("*.tfrecord")}


def test_a_corpus_filter_runs_on_workers_and_on_beam(corpus, tmp_path, monkeypatch):
    documents = corpus.read_text().split("\n\n")
    long = [text for text in documents if len(text.split()) >= 16]
    (by_hand := tmp_path / "long.txt").write_text("\n\n".join(long))
    (linked := tmp_path / "linked.txt").write_text("\n\n".join(f"a://b.\n{x}" for x in documents))
    steps = [f"--step={example('corpus_steps')}:{x}" for x in ("without_links", "long_enough")]
    _, expected = prepared(tmp_path / "by_hand", by_hand)
    monkeypatch.setattr("bert_jax.corpus.tokenized.CHUNK_CHARACTERS", 2000)
    for name, how in ("local", "--workers=2"), ("beam", "--beam=--runner=FnApiRunner"):
        summary, records = prepared(tmp_path / name, linked, *steps, how)
        assert summary["dropped: documents, by long_enough"] == len(documents) - len(long) > 0
        assert records == expected


def test_a_restart_with_a_changed_step_does_not_use_the_work_of_the_old_one(corpus, tmp_path):
    file, folder = tmp_path / "steps.py", tmp_path / "records"
    arguments = [f"--vocab={MODEL}", f"--output={folder}", f"--step={file}:keep"]
    file.write_text("LEAST = 99\nkeep = lambda x: x if len(x.text.splitlines()) >= LEAST else None")
    assert cli.main(["prepare", str(corpus), *arguments]) == 1  # Nothing is left.
    assert list((folder / ".scratch" / "chunks").iterdir())
    file.write_text(file.read_text().replace("99", "1"))
    assert prepared(folder, corpus, arguments[-1])[0]["documents"] == 40


def multiply_adds(jaxpr):
    total = 0
    for operation in jaxpr.eqns:
        if operation.primitive.name == "dot_general":
            (summed, _), _ = operation.params["dimension_numbers"]
            sides = [operation.invars[0].aval.shape[axis] for axis in summed]
            total += operation.outvars[0].aval.size * np.prod(sides)
        for inner in jax.extend.core.jaxprs_in_params(operation.params):
            total += operation.params.get("length", 1) * multiply_adds(inner)
    return total


@pytest.mark.parametrize("scan", [False, True])
def test_frozen_layers_take_no_part_in_the_backward_pass(scan):
    batch = core.lay_out([core.Example(np.ones(8, np.int32), 8)], [[0]], 8, 1)

    def work(frozen_layers):
        config = core.preset("tiny", layers=8, width=32, scan=scan, frozen_layers=frozen_layers)
        model = core.TokenClassifier(config, 2)

        def apply(params, batch, seeds):
            return {"loss": (model.apply({"params": params}, batch).sum(), 1)}, {}

        task = core.Task(model, batch, apply, {"loss": 1}, 1, None, {}, "")
        params, mesh = step.abstract_params(task), devices.make_mesh(1, jax.devices()[:1])
        gradients = step.make_gradients(task, mesh, params, 0, 1)
        traced = jax.make_jaxpr(gradients)(step.State(0, params, None), batch)
        return multiply_adds(traced.jaxpr), float(task.count_flops(batch))

    (whole, counted), (half, counted_half) = work(None), work(4)
    # A layer's backward pass is two of its three passes.
    assert half / whole == pytest.approx(2 / 3, abs=0.02)
    assert counted_half / counted == pytest.approx(2 / 3)


def test_frozen_layers_stay_as_they_were_to_the_bit(table, tmp_path):
    keys = {"init": MODEL, "data.train": table, "train.steps": 3, "optimizer.weight_decay": 0.5}
    bert_jax.run(configure("classify", keys | {"train.freeze_layers": 1}), tmp_path / "run")
    after, before = (open_source(x).read_params()["encoder"] for x in (tmp_path / "run", MODEL))
    moved = jax.tree.map(lambda a, b: a.tobytes() != b.tobytes(), after, before)
    assert [name for name in moved if any(jax.tree.leaves(moved[name]))] == ["layer_1"]
    with pytest.raises(UserError, match="train.freeze_layers is 3, and the model has 2"):
        bert_jax.run(configure("classify", keys | {"train.freeze_layers": 3}), tmp_path / "more")
