"""`bert-jax compile`, with the real TPU compiler where BERT_JAX_TEST_LIBTPU names its folder."""

import json
import os
import subprocess
import sys

import jax
import pytest
from support import REFERENCE, configure, initial_source

from bert_jax.cli import main
from bert_jax.config import checked
from bert_jax.planning import hlo, topology
from bert_jax.planning.outline import outline
from bert_jax.training import step

SMALL = [
    "--config=large_tpu",
    "--config.model.size=tiny",
    "--config.model.layers=3",
    "--length=128",
]
SMALL += [f"--config.vocab={REFERENCE / 'pretraining'}", "--config.mesh.fsdp=4"]


def compiled(*commands):
    if not os.environ.get("BERT_JAX_TEST_LIBTPU"):
        pytest.skip("BERT_JAX_TEST_LIBTPU does not name a folder with libtpu")
    environment = os.environ | {"PYTHONPATH": os.environ["BERT_JAX_TEST_LIBTPU"], "XLA_FLAGS": ""}
    start = [sys.executable, "-m", "bert_jax", "compile", "--json"]
    running = [
        subprocess.Popen(start + c, env=environment, stdout=subprocess.PIPE) for c in commands
    ]
    return [json.loads(process.communicate()[0]) for process in running]


def test_a_chips_work_does_not_depend_on_the_slice_and_too_much_does_not_fit():
    small, large, huge, fused = compiled(
        [*SMALL, "--topology=v5e-8", "--config.train.batch_size=16"],
        [*SMALL, "--topology=v5e-16", "--config.train.batch_size=32"],
        [*SMALL, "--topology=v5e-4", "--config.train.batch_size=262144"],
        [
            *SMALL,
            "--topology=v5e-4",
            "--config.model.attention_dropout=0",
            "--config.train.batch_size=8",
        ],
    )
    # Unrolled unless that does not fit. A kernel's work never passes for free.
    assert (small["scan"], huge["scan"], small["kernel"]) == (False, True, "")
    (phase,) = fused["phases"]
    assert (fused["kernel"], phase["kernel_calls"]) == ("splash", 4)
    assert fused["fits"] and phase["estimated_percent_of_peak"] is None
    assert small["fits"] and large["fits"] and (small["devices"], large["devices"]) == (8, 16)
    (small,), (large,) = small["phases"], large["phases"]
    for key in "memory_bytes", "estimated_cycles":
        assert 0 < small[key] == pytest.approx(large[key], rel=0.05)
    # The weights, once each: 128 x 128 x 12 in each layer as bfloat16, and the rest as float32.
    weights = 2 * 3 * 12 * 128**2 + 4 * 128 * (58 + 512 + 2 + 128 + 128 + 2)
    gathered = next(c["bytes"] for c in large["collectives"] if c["kind"] == "all-gather")
    assert 0.9 * weights < gathered <= weights
    assert not huge["fits"]
    assert any("train.accumulation" in remedy for remedy in huge["phases"][0]["advice"])


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("base_tpu", [(256, 128), (256, 512)]),
        ("roberta", [(2048, 512)]),
        ("albert", [(4096, 512)]),
        ("spanbert", [(256, 512)]),
        ("electra", [(256, 512)]),
        ("mbert", [(256, 128), (256, 512)]),
        ("ablation:two_way:small", [(32, 64)]),
        ("ablation:L6_H768_A3:small", [(32, 64)]),
        ("ablation:mask_0_20_80", [(256, 128), (256, 512)]),
        ("xnli", [(32, 128)]),
        ("adapt", [(32, 128)]),
        ("glue:stsb", [(32, 128)]),
        ("squad:v2.0", [(48, 384)]),
        ("swag", [(16, 512)]),
        ("ner", [(16, 256)]),
    ],
)
def test_every_task_has_an_outline_that_traces(spec, shapes):
    config = checked(configure(spec, {"vocab": REFERENCE / "pretraining", "model.layers": 1}))
    task, batches = outline(config, initial_source(config), 16)
    assert [batch["token_ids"].shape for batch in batches] == shapes
    metrics, _ = jax.eval_shape(task.apply, step.abstract_params(task), batches[-1], None)
    assert set(task.losses) <= set(metrics)


@pytest.mark.parametrize(
    ("name", "parsed"),
    [
        ("v4-32", ("v4", (2, 2, 4))),
        ("v4-128", ("v4", (4, 4, 4))),
        ("v5p-8", ("v5p", (2, 2, 1))),
        ("v5litepod-8", ("v5e", (2, 4))),
        ("v5e-256", ("v5e", (16, 16))),
        ("v6e-1", ("v6e", (1, 1))),
    ],
)
def test_slices_have_googles_shapes(name, parsed):
    assert topology.parse(name) == parsed


@pytest.mark.parametrize("topology", ["v9-8", "v5e-12", "4x4"])
def test_an_unknown_slice_is_refused(topology, capsys):
    assert main(["compile", "--config=base_tpu", f"--topology={topology}"]) == 1
    assert topology in capsys.readouterr().err


def test_a_loop_counts_for_each_turn_and_an_overlapped_collective_once():
    text = """\
%fused (p: f32[]) -> f32[] {
  %g = bf16[4,8]{1,0} all-gather(%p), frontend_attributes={chain_id="0"}
}
%until (p: s32[]) -> pred[] {
  %c = s32[] constant(5)
}
%body (p: s32[]) -> s32[] {
  %f = f32[] fusion(%p), calls=%fused, backend_config={"estimated_cycles":"10"}
  %r = (f32[3]{0}, f32[]) all-reduce(%p, %f)
}
ENTRY %main (p: s32[]) -> s32[] {
  %f = f32[] fusion(%p), calls=%fused, backend_config={"estimated_cycles":"7"}
  %k = f32[] custom-call(%p), custom_call_target="tpu_custom_call", frontend_attributes={a={
}}, metadata={}
  %w = s32[] while(%p), condition=%until, body=%body
}
"""
    expected = [hlo.Collectives("all-gather", 1, 64), hlo.Collectives("all-reduce", 5, 80)]
    assert hlo.costs(text) == (57, expected)
    assert hlo.kernel_calls(text) == 1
