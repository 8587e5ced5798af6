"""The update is the same however it is computed, and is the one that the papers describe."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from support import REFERENCE, assert_trees_close, configure, reference_batch

from bert_jax import paths
from bert_jax.data.manifest import Records
from bert_jax.data.tfrecords import Shape, Shard, Split
from bert_jax.model.config import preset
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.tasks import pretrain
from bert_jax.tasks import records as records_task
from bert_jax.training import devices, hardware, optimizer, step
from bert_jax.training.evaluation import make_evaluator
from bert_jax.weights.initial import with_run_settings
from bert_jax.weights.lookup import open_source

ROWS = [[0, 1, 2], [1], [], [2, 0], [0], [], [], [1]]  # Parts of 2 to 10 targets.


def mesh_of(count, fsdp=1):
    return Mesh(np.reshape(jax.devices()[:count], (-1, fsdp)), ("data", "fsdp"))


@pytest.fixture(scope="module")
def build(records):
    def build(settings):
        # With a large epsilon the update is proportional to the gradient, and so shows its scale.
        shared = {"optimizer.epsilon": 1, "optimizer.learning_rate": 1, "optimizer.warmup": 0}
        config = configure(
            "tiny_cpu", {"data.dir": records, "optimizer.clip_norm": 0} | shared | settings
        )
        source = with_run_settings(open_source(REFERENCE / "pretraining"), config)
        return config, source, pretrain.build(config, source, paths.absolute(records))

    return build


@pytest.fixture(scope="module")
def update(build):
    def update(mesh, settings, rows=ROWS):
        config, source, task = build(settings)
        state = step.initial_state(
            step.initial_params(task, source.read_params(), [], 0, mesh), mesh
        )
        batch = jax.device_put(reference_batch(rows), devices.by_rows(mesh))
        compiled = step.make_train_step(task, config, mesh, state).lower(state, batch).compile()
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
    assert_trees_close(state, desired, atol=1e-5)
    assert_trees_close(values, desired_values, atol=0, rtol=1e-5)
    for tree in state.params, state.moments["mean"]:
        assert tree["encoder"]["tokens"]["embedding"].addressable_shards[0].data.shape == (
            64 // fsdp,
            16,
        )


@pytest.mark.parametrize("changes", [{}, {"remat": True, "read_layers": (0, 2, 3)}])
def test_a_loop_over_the_layers_gives_the_same_gradients(changes):
    config = preset("tiny", layers=3, width=16, vocab_size=64, **changes)
    batch, seeds = reference_batch([[0, 1], [2]]), row_seeds(0, 0, 2)
    params = jax.jit(Encoder(config).init)(jax.random.key(0), batch)

    def gradients(scan):
        model = Encoder(dataclasses.replace(config, scan=scan))
        return jax.jit(jax.value_and_grad(lambda p: (model.apply(p, batch, seeds) ** 3).mean()))(
            params
        )

    assert_trees_close(gradients(True), gradients(False), atol=1e-5)


@pytest.mark.parametrize(
    ("size", "length", "predictions", "published"),
    [
        ("base", 128, 20, 69.9),
        ("base", 512, 80, 301),
        ("large", 128, 20, 241),
        ("large", 512, 80, 1021),
    ],
)
def test_model_flops_are_the_known_ones(size, length, predictions, published):
    row = {"segment_ids": np.ones(length), "positions": np.arange(length)}
    flops = hardware.model_flops(preset(size), row | {"mlm_weights": np.ones(predictions)})
    assert flops / 1e9 == pytest.approx(published, rel=2e-3)


def test_the_lamb_recipe_is_nvidias():
    config, shard = configure("large_tpu:lamb", {}), (Shard("", 1, 0),)
    found = Records(tuple(Split(Shape(length, 1, 1), shard) for length in (128, 512)))
    phases = records_task.phases(config, found, 256)
    assert [(p.batch_size, p.last - p.first) for p in phases] == [(65536, 7038), (32768, 1563)]
    rates = [
        optimizer.learning_rate(config.optimizer, 8601, step, [p.last for p in phases])
        for step in (1000, 3519, 7038, 7138, 8600)
    ]
    assert rates == pytest.approx([3e-3, 6e-3 * 0.5**0.5, 0, 2e-3, 4e-3 / 1563**0.5], rel=1e-3)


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
        results.append(make_evaluator(task, mesh_of(count))(params)["dev"])
    assert results[0] == pytest.approx(results[1], rel=1e-5)


def small_tree(seed):
    rng = np.random.RandomState(seed)
    layer = lambda: {"kernel": rng.randn(3, 4), "bias": rng.randn(4), "scale": rng.randn(4)}  # noqa: E731
    tree = {
        "encoder": {
            "tokens": {"embedding": rng.randn(5, 3)},
            "layer_0": layer(),
            "layer_1": layer(),
        }
    }
    return jax.tree.map(np.float32, tree | {"classifier": layer()})


def ours(settings, grads):
    config, params = configure("glue:rte", settings), small_tree(0)
    moments = optimizer.init_moments(params)
    update = jax.jit(lambda *args: optimizer.update(config, 0.1, *args))
    for count, each in enumerate(grads):
        params, moments = update(count, params, moments, each)
    return params


MATRICES = jax.tree.map(lambda leaf: leaf.ndim == 2, small_tree(0))
GRADS = [small_tree(seed) for seed in (1, 2, 3)]


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_optimizers_match_optax(name):
    on_matrices = getattr(optax, name)(0.1, eps=1e-6, weight_decay=0.01)
    theirs = optax.chain(
        optax.clip_by_global_norm(1),
        optax.partition({True: on_matrices, False: optax.adam(0.1, eps=1e-6)}, MATRICES),
    )
    params = small_tree(0)
    state = theirs.init(params)
    for grads in GRADS:
        updates, state = jax.jit(theirs.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
    assert_trees_close(ours({"optimizer.name": name}, GRADS), params, atol=1e-5)


def test_the_originals_adam_has_no_bias_correction():
    def by_hand(weight, *grads):
        m = v = 0
        for g in grads:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            weight = weight - 0.1 * (m / (np.sqrt(v) + 1e-6) + 0.01 * weight * (weight.ndim == 2))
        return weight

    actual = ours({"optimizer.bias_correction": False, "optimizer.clip_norm": 0}, GRADS)
    assert_trees_close(actual, jax.tree.map(by_hand, small_tree(0), *GRADS), atol=1e-5)


def test_a_zero_gradient_shrinks_only_matrices():
    desired = jax.tree.map(lambda w: w * (0.999 if w.ndim == 2 else 1), small_tree(0))
    assert_trees_close(ours({}, [jax.tree.map(np.zeros_like, small_tree(0))]), desired, atol=1e-6)


def test_layer_decay_halves_the_rate_at_each_layer_down():
    def moved(settings):
        return jax.tree.map(
            lambda a, b: np.abs(a - b).sum(), ours(settings, GRADS[:1]), small_tree(0)
        )

    shares = jax.tree.map(np.divide, moved({"optimizer.layer_decay": 0.5}), moved({}))
    found = [
        shares["classifier"],
        *(shares["encoder"][k] for k in ("layer_1", "layer_0", "tokens")),
    ]
    assert [jax.tree.leaves(part)[0] for part in found] == pytest.approx(
        [1, 0.5, 0.25, 0.125], rel=1e-3
    )


def test_the_schedule_is_the_originals():
    settings = configure("large_tpu", {}).optimizer
    rates = [
        optimizer.learning_rate(settings, 10**6, t) for t in (0, 5_000, 10_000, 500_000, 10**6)
    ]
    assert rates == pytest.approx([0, 5e-5, 0.99e-4, 5e-5, 0])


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
