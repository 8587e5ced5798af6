"""The update is the same however it is computed, and is the one that the papers describe."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from support import (
    REFERENCE,
    assert_gradients_close,
    assert_trees_close,
    configure,
    reference_batch,
)

from bert_jax import paths
from bert_jax.config import checked
from bert_jax.families import preset
from bert_jax.model.config import LayerKind
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.runner import settings as run_settings
from bert_jax.runner.start import with_run_settings
from bert_jax.runtime import devices
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import expected_params
from bert_jax.tasks.pretraining import pretrain
from bert_jax.training import step
from bert_jax.training.evaluation import make_eval_step, make_evaluator

ROWS = [[0, 1, 2], [1], [], [2, 0], [0], [], [], [1]]  # Parts of 2 to 10 targets.


def mesh_of(count, fsdp=1):
    return Mesh(np.reshape(jax.devices()[:count], (-1, fsdp)), ("data", "fsdp"))


@pytest.fixture(scope="module")
def build(records):
    def build(settings):
        # With a large epsilon the update is proportional to the gradient, and so shows its scale.
        shared = {"optimizer.epsilon": 1, "optimizer.learning_rate": 1, "optimizer.warmup": 0}
        keys = {"data.dir": records, "optimizer.clip_norm": 0} | shared | settings
        config = checked(configure("tiny_cpu", keys))
        source = with_run_settings(open_source(REFERENCE / "pretraining"), config)
        return config, source, pretrain.build(config, source, paths.absolute(records))

    return build


@pytest.fixture(scope="module")
def update(build):
    def update(mesh, settings, rows=ROWS):
        config, source, task = build(settings)
        params = step.initial_params(task, source.read_params(), [], 0, mesh)
        state = step.initial_state(task, params, own := run_settings.optimizer(config, task), mesh)
        batch = jax.device_put(reference_batch(rows), devices.by_rows(mesh))
        compiled = (
            step.make_train_step(task, own, mesh, state, 0, config.train.accumulation)
            .lower(state, batch)
            .compile()
        )
        with jax.transfer_guard("disallow"):
            new, values = compiled(state, batch)
        assert state.params["encoder"]["tokens"]["embedding"].is_deleted()
        return new, values, compiled.as_text()

    return update


@pytest.fixture(scope="module")
def plain(update):
    return {rate: update(mesh_of(1), {"model.dropout": rate}) for rate in (0, 0.1)}


@pytest.mark.parametrize(
    ("count", "fsdp", "settings", "rows"),
    [
        (4, 1, {}, ROWS),
        (4, 4, {}, ROWS),
        (1, 1, {"train.accumulation": 4}, ROWS),
        (1, 1, {}, [[index] for row in ROWS for index in row]),
        (4, 2, {"train.accumulation": 2, "train.remat": True, "model.dropout": 0.1}, ROWS),
    ],
    ids=["four devices", "fsdp", "accumulation", "unpacked", "all of them, with dropout"],
)
def test_the_update_is_the_same(plain, update, count, fsdp, settings, rows):
    desired, desired_values, _ = plain[settings.get("model.dropout", 0)]
    state, values, _ = update(mesh_of(count, fsdp), settings, rows)
    assert_trees_close(state.params, desired.params, atol=1e-5)
    assert_gradients_close(state.optimizer.mu, desired.optimizer.mu)
    assert_trees_close(values, desired_values, atol=0, rtol=1e-5)
    for tree in state.params, state.optimizer.mu:
        assert tree["encoder"]["tokens"]["embedding"].addressable_shards[0].data.shape == (
            64 // fsdp,
            16,
        )


TWO_KINDS = (LayerKind("pre", "gated", "rotary", window=2), LayerKind("pre"))


@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 3},
        {"layers": 3, "remat": True, "read_layers": (0, 2, 3)},
        {"layers": 6, "layer_kinds": TWO_KINDS, "final_norm": True, "read_layers": (1, 4, 6)},
    ],
)
@pytest.mark.slow
def test_a_loop_over_the_layers_gives_the_same_gradients(changes):
    config = preset("tiny", width=16, vocab_size=64, **changes)
    batch, seeds = reference_batch([[0, 1], [2]]), row_seeds(0, 0, 2)
    # Drawn wide, so that attention is far from uniform and its gradients are not negligible.
    rng, shapes = np.random.default_rng(0), expected_params(Encoder(config))
    params = {"params": jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), shapes)}

    def gradients(scan):
        model = Encoder(dataclasses.replace(config, scan=scan))
        return jax.jit(jax.value_and_grad(lambda p: (model.apply(p, batch, seeds) ** 3).mean()))(
            params
        )

    (looped, looped_grads), (unrolled, unrolled_grads) = gradients(True), gradients(False)
    assert float(looped) == pytest.approx(float(unrolled), rel=1e-5)
    assert_gradients_close(looped_grads, unrolled_grads)


def test_dropout_changes_the_loss_and_needs_no_collective(plain, update):
    assert abs(plain[0][1]["loss"] - plain[0.1][1]["loss"]) > 1e-3
    program = update(mesh_of(4), {"model.dropout": 0.1})[2]
    assert set(re.findall(r"all-reduce|all-gather|all-to-all|collective-permute", program)) == {
        "all-reduce"
    }
    assert "u32[8," not in program  # No device works on the whole batch's bits.


def test_evaluation_is_exact_for_any_batch_and_mesh(build):
    results = []
    for count, size in (1, 64), (4, 12):
        _, source, task = build({"train.batch_size": size})
        params = step.initial_params(task, source.read_params(), [], 0, mesh_of(count))
        mesh = mesh_of(count)
        results.append(make_evaluator(task, mesh, make_eval_step(task, mesh))(params)["dev"])
    assert results[0] == pytest.approx(results[1], rel=1e-5)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [
        ("tpu", "", "bfloat16"),
        ("gpu", "10.0", "bfloat16"),
        ("gpu", "7.5", "float32"),
        ("cpu", "", "float32"),
    ],
)
def test_bfloat16_where_the_device_has_it(monkeypatch, platform, capability, dtype):
    device = dataclasses.make_dataclass("Device", ["platform", "compute_capability"])(
        platform, capability
    )
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert devices.compute_dtype("auto") == dtype


def test_a_step_can_update_in_place_what_came_from_numpy():
    block = np.ones(2**16 + 16, np.float32)
    aligned = block[-block.ctypes.data % 64 // 4 :][: 2**16]  # A CPU would borrow this.
    placed = devices.put_state(aligned, devices.make_mesh(1, jax.devices()[:1]))
    address = placed.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(placed).unsafe_buffer_pointer() == address
