"""The FLOP count against XLA's, and `bert-jax plan` against the TPU compiler's figures."""

import inspect
import json
import pathlib
import re
import types

import jax
import numpy as np
import optax
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import REFERENCE, WORDS, abstract, configure, initial_source, logged

import bert_jax
from bert_jax.cli import main
from bert_jax.config import checked
from bert_jax.families import preset
from bert_jax.model.dropout import row_seeds
from bert_jax.model.flops import model_flops
from bert_jax.planning.outline import outline, stand_in_tokenizer
from bert_jax.planning.plan import full_row_flops, muon_flops
from bert_jax.runner import settings
from bert_jax.runtime import devices, hardware
from bert_jax.tasks.pretraining.pretrain_records import batch_misfit
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece
from bert_jax.training.step import abstract_params, abstract_state

BERTS_SIZE = WordPiece([*SPECIAL_TOKENS, *map(str, range(30522 - len(SPECIAL_TOKENS)))], True)


@pytest.mark.parametrize(
    ("size", "length", "predictions", "published"),
    [
        ("base", 128, 20, 69.9),
        ("base", 512, 80, 301),
        ("large", 128, 20, 241),
        ("large", 512, 80, 1021),
    ],
)
def test_with_the_whole_last_layer_it_is_the_usual_count(size, length, predictions, published):
    row = {"segment_ids": np.ones(length), "positions": np.arange(length)}
    assert model_flops(preset(size), row, predictions) / 1e9 == pytest.approx(published, rel=2e-3)


@pytest.mark.parametrize(
    ("spec", "size", "phase"),
    [
        ("base_tpu", "tiny", 0),
        ("base_tpu", "base", 0),
        ("base_tpu", "base", 1),
        ("glue:mrpc", "mini", 0),
    ],
)
def test_the_count_is_within_a_tenth_of_xlas(spec, size, phase):
    config = checked(configure(spec, {"model.size": size, "train.batch_size": 8}))
    task, batches = outline(config, initial_source(config, BERTS_SIZE), 1)

    def loss(params, batch):
        metrics, _ = task.apply(params, batch, row_seeds(0, 0, 8))
        return sum(metrics[name][0] for name in task.losses)

    lowered = jax.jit(jax.grad(loss)).lower(abstract_params(task), batches[phase])
    ratio = full_row_flops(task, batches[phase]) / lowered.cost_analysis()["flops"]
    assert 0.9 < ratio <= 1, ratio  # XLA also counts what is no matrix multiplication.


@pytest.mark.parametrize(
    ("platform", "kind", "peak"),
    [("cpu", "cpu", None), ("gpu", "NVIDIA H100", 4 * 5.0), ("tpu", "TPU v5 lite", 4 * 197e12)],
)
def test_the_peak_is_published_or_measured_and_a_cpu_has_none(platform, kind, peak, monkeypatch):
    device = types.SimpleNamespace(platform=platform, device_kind=kind)
    monkeypatch.setattr(hardware, "measure_matmul", lambda _: 5.0)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert hardware.peak_flops.__wrapped__("bfloat16") == peak


@pytest.fixture
def plan(capsys):
    def plan(spec, slice_name, *flags):
        assert main(["plan", f"--config={spec}", f"--topology={slice_name}", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_the_papers_run_adds_up(plan, capsys):
    found = plan("large_tpu", "v5e-16", "--price=1.2", "--mfu=50")
    assert found["tokens"] == 256 * (900_000 * 128 + 100_000 * 512)
    assert found["parameters"] == 336_226_108  # As transformers' BertForPreTraining has.
    # The published count for a row, less most of the last of 24 layers.
    assert found["flops"] == pytest.approx(256 * (900_000 * 241e9 + 100_000 * 1021e9) * 0.97, 0.01)
    assert found["hours"] == pytest.approx(found["flops"] / (16 * 197e12 / 2) / 3600)
    assert found["price"] == pytest.approx(found["hours"] * 16 * 1.2)
    assert found["checkpoints"] == 10 + 2
    assert found["checkpoint_bytes"] == pytest.approx(12 * 3 * 4 * found["parameters"])
    assert found["fits"] and found["warnings"] == []
    assert main(["plan", "--config=base_tpu", "--topology=v4-8", "--config.model.layers=1"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Estimates for base_tpu") and "No TPU was timed" in out


@pytest.mark.parametrize(
    ("slice_name", "flags", "warning"),
    [
        ("v5e-256", [], "only 128 tokens in a step"),
        ("v5e-16", ["--config.train.batch_size=200"], "multiple of 16"),
        ("v5e-16", ["--config.mesh.fsdp=3"], "mesh.fsdp is 3"),
        (
            "v5e-4",
            [
                "--config.train.batch_size=8192",
                "--config.train.accumulation=1",
                "--config.train.remat=false",
            ],
            "fit in memory. Try: --config.train.remat",
        ),
    ],
)
def test_what_does_not_suit_the_slice_gets_a_warning(plan, slice_name, flags, warning):
    found = plan("large_tpu", slice_name, "--config.model.layers=1", *flags)
    assert any(warning in each for each in found["warnings"])


def test_a_budget_that_reads_its_text_very_often_gets_a_warning(plan, records, corpus):
    def warnings(spec, *keys):
        found = plan(spec, "v5e-1", "--config.model.layers=1", *(f"--config.{k}" for k in keys))
        return " ".join(found["warnings"])

    (split,) = json.loads((records / "manifest.json").read_text())["train"]
    keys = f"data.dir={records}", f"train.batch_size={sum(s['rows'] for s in split['shards'])}"
    # A step is one pass over the records, which hold the text three times.
    assert "about 300 times" in warnings("tiny_cpu", *keys, "train.steps=100")
    assert "times" not in warnings("tiny_cpu", *keys, "train.steps=13")
    assert "by heart" in warnings("modern:small", f"data.train={corpus}")
    assert "by heart" not in warnings("modern:small", f"data.train={corpus}", "train.steps=1")


@pytest.mark.parametrize(("fsdp", "most"), [(1, 1), (4, 1.35)])
def test_muons_work_on_a_device_is_near_xlas_count(fsdp, most):
    keys = {"model.layers": 2, "model.width": 256, "model.mlp_width": 512, "data.vocab_size": 300}
    config = checked(configure("modern:small", keys))
    task, _ = outline(config, initial_source(config, stand_in_tokenizer(config)), 1)
    optimizer, mesh = settings.optimizer(config, task), devices.make_mesh(fsdp)
    state = abstract_state(task, optimizer)
    state = abstract(state, devices.state_shardings(mesh, state))
    arguments = state.step, state.params, state.optimizer, state.params, 0.0
    compiled = jax.jit(optimizer.update).lower(*arguments).compile()
    # XLA counts the body of a loop once.
    turns = inspect.signature(optax.contrib.muon).parameters["ns_steps"].default
    counted = turns * compiled.cost_analysis()["flops"]
    assert 0.95 < muon_flops(task, state.params, fsdp) / counted < most


def test_muon_adds_to_the_hours_unless_a_measured_mfu_has_it_already(plan):
    keys = "modern", "v5e-16", "--config.model.layers=3"
    assumed, measured = plan(*keys), plan(*keys, "--mfu=35")
    assert assumed["mfu"] == 35 and assumed["optimizer_flops"] > 0
    assert assumed["hours"] / measured["hours"] == pytest.approx(
        1 + assumed["optimizer_flops"] / assumed["flops"]
    )


def test_a_tpu7x_chip_is_two_devices(plan):
    found = plan("base_tpu", "tpu7x-8", "--config.model.layers=1", "--mfu=50")
    assert (found["chips"], found["capacity_bytes"]) == (4, 96 * 2**30)
    assert found["hours"] == pytest.approx(found["flops"] / (4 * 2307e12 / 2) / 3600)


@given(
    st.integers(1, 600),
    st.lists(st.sampled_from([1, 2, 1 / 2, 1 / 4, 1 / 32]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 4, 8, 12]),
    st.integers(1, 8),
)
def test_the_remedy_for_a_batch_that_does_not_divide_mends_it(batch, factors, count, parts):
    def misfit(batch, parts):
        return batch_misfit(batch, [round(batch * x) for x in factors], count, parts)

    assume(all((batch * x).is_integer() for x in map(float, factors)))
    message = misfit(batch, parts)
    assert bool(misfit(batch, 1)) == any(batch * x % count for x in factors)
    assert not message or any(batch * x % (count * parts) for x in factors)
    if "Leave train.accumulation unset" in message:
        assert not misfit(batch, 1)
    elif message:
        multiple = int(re.search(r"train.batch_size a multiple of (\d+)", message)[1])
        assert not misfit(multiple, parts) and not misfit(3 * multiple, parts)


def test_it_counts_the_records_and_the_examples_that_are_there(
    plan, pretraining, trained, records, tmp_path
):
    found = plan("tiny_cpu", "v5e-4", *(f"--config.{k}={v}" for k, v in pretraining.items()))
    assert found["records_bytes"] == sum(f.stat().st_size for f in records.glob("*.tfrecord"))
    assert found["checkpoints"] == len(list((trained / "checkpoints").iterdir()))
    assert 0.7 < sum(line["tokens"] for line in logged(trained)) / found["tokens"] <= 1

    (tmp_path / "t.csv").write_text("".join(["text,label\n", *(f"cat,{w}\n" for w in WORDS * 8)]))
    keys = [f"--config.init={REFERENCE / 'pretraining'}", "--config.data.max_length=16"]
    assert main(["plan", "--config=classify", "--topology=v5e-4", *keys]) == 1
    keys += [f"--config.data.{split}={tmp_path / 't.csv'}" for split in ("train", "dev")]
    found = plan("classify", "v5e-4", *keys)
    assert (found["steps"], found["tokens"]) == (50, 50 * 32 * 5)  # Twenty epochs of 80, by 32.


def test_a_budget_in_tokens_sets_the_steps_of_every_phase(plan, pretraining, tmp_path):
    # The paper's million steps are nine tenths at 256 x 128, and one tenth at 256 x 512.
    half = 256 * (900_000 * 128 + 100_000 * 512) // 2
    keys = ["--config.model.layers=1", f"--config.train.tokens={half:e}"]
    found = plan("base_tpu", "v5e-16", *keys, "--config.train.steps=0")
    assert [phase["steps"] for phase in found["phases"]] == [450_000, 50_000]
    assert found["tokens"] == half
    bert_jax.run(configure("tiny_cpu", pretraining | {"train.tokens": 2 * 8 * 32 + 1}), tmp_path)
    assert logged(tmp_path)[-1]["step"] == 3


@pytest.mark.parametrize(("config", "is_fused"), [("ner", True), ("glue:mnli", False)])
def test_a_head_with_global_tokens_is_planned_without_splash(plan, config, is_fused):
    keys = ["model.family=longformer", "model.size=tiny", "model.dropout=0", "train.steps=1"]
    keys = [f"--config.{key}" for key in [*keys, "data.max_length=1024"]]
    on, off = (plan(config, "v5e-4", *keys, f"--config.train.fused_attention={x}") for x in (1, 0))
    assert (on["memory_bytes"] < off["memory_bytes"]) == is_fused


@pytest.mark.slow
def test_the_manuals_table_is_what_plan_gives_and_is_near_the_compilers(plan, hub):
    page = (pathlib.Path(__file__).parent.parent / "benchmarks" / "README.md").read_text()
    section = page.partition("## Planning estimates")[2].partition("\n## ")[0]
    rows = re.findall(
        r"^\| `(\S+)`(.*?) \| (v\S+) \| (\d+) \| ([\d.]+) \| ([\d.]+) \|", section, re.M
    )
    assert {"large_tpu", "roberta", "ablation:two_way"} <= {row[0] for row in rows}
    for spec, keys, slice_name, length, compiler, ours in rows:
        flags = [f"--config.{key}" for key in re.findall(r"`(\S+)`", keys)]
        phases = plan(spec, slice_name, *flags)["phases"]
        (found,) = (p["memory_bytes"] / 2**30 for p in phases if p["length"] == int(length))
        assert found == pytest.approx(float(ours), abs=0.06)
        assert found == pytest.approx(float(compiler), rel=0.25)
