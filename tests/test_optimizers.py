"""Optimizers and schedules against optax and the papers, and their resuming in whole runs."""

import dataclasses
import inspect
import shutil

import jax
import numpy as np
import optax
import pytest
from support import assert_trees_close, configure, logged, losses

import bert_jax
from bert_jax import UserError
from bert_jax.config import checked
from bert_jax.data.manifest import Records
from bert_jax.data.tfrecords import Shape, Shard, Split
from bert_jax.families import preset
from bert_jax.runner import settings
from bert_jax.tasks.pretraining import pretrain_records
from bert_jax.training import named_optimizers
from bert_jax.training.named_optimizers import OptimizerSettings
from bert_jax.training.optimizer import Optimizer, flat_state, state_from
from bert_jax.training.schedule import Schedule

ENCODER = preset("tiny")
CONSTANT = Schedule(10, 0.1, warmup=0, decay_power=0)


def small_tree(seed):
    rng = np.random.RandomState(seed)

    def layer():
        return {"kernel": rng.randn(3, 4), "bias": rng.randn(4), "scale": rng.randn(4)}

    encoder = {"tokens": {"embedding": rng.randn(5, 3)}, "layer_0": layer(), "layer_1": layer()}
    tree = {"encoder": encoder | {"final_norm": {"scale": rng.randn(4)}}, "classifier": layer()}
    return jax.tree.map(np.float32, tree)


MATRICES = jax.tree.map(lambda leaf: leaf.ndim == 2, small_tree(0))
GRADS = [small_tree(seed) for seed in (1, 2, 3)]


def optimizer_settings(**changes):
    """As a run resolves them."""
    config = bert_jax.default_config("classify")
    config.optimizer.update(changes)
    section = {"embedding_factor": 1.0, **checked(config).optimizer}
    return OptimizerSettings(
        **{f.name: section[f.name] for f in dataclasses.fields(OptimizerSettings)}
    )


def ours(grads=GRADS, custom=None, **changes):
    optimizer = Optimizer(optimizer_settings(**changes), CONSTANT, ENCODER, custom)
    params, state, update = small_tree(0), optimizer.init(small_tree(0)), jax.jit(optimizer.update)
    for step, each in enumerate(grads):
        params, state = update(step, params, state, each, 1.0)
    return params


def theirs(transformation):
    transformation = optax.chain(optax.clip_by_global_norm(1), transformation)
    params, update = small_tree(0), jax.jit(transformation.update)
    state = transformation.init(params)
    for grads in GRADS:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


def on_matrices(transformation):
    return optax.partition({True: transformation, False: optax.adam(0.1, eps=1e-6)}, MATRICES)


@pytest.mark.parametrize(
    ("changes", "reference"),
    [
        ({"name": "adamw"}, on_matrices(optax.adamw(0.1, eps=1e-6, weight_decay=0.01))),
        ({"name": "lamb"}, on_matrices(optax.lamb(0.1, eps=1e-6, weight_decay=0.01))),
        # What is unset is optax's own.
        ({"name": "adam"}, optax.adam(0.1)),
        ({"name": "lion"}, optax.lion(0.1, mask=MATRICES)),
        ({"name": "sgd"}, optax.sgd(0.1)),
        (
            {"name": "adam", "epsilon": 1e-2, "weight_decay": 0.01},
            optax.adamw(0.1, eps=1e-2, weight_decay=0.01, mask=MATRICES),
        ),
        (
            {"name": "lion", "beta2": 0.5, "weight_decay": 0.01},
            optax.lion(0.1, b2=0.5, weight_decay=0.01, mask=MATRICES),
        ),
        (
            {"name": "adafactor", "weight_decay": 0.01},
            optax.adafactor(0.1, weight_decay_rate=1e-3, weight_decay_mask=MATRICES),
        ),
        (
            {"custom": lambda schedule: optax.lion(schedule, weight_decay=0), "weight_decay": 0.01},
            optax.lion(0.1, weight_decay=0.01, mask=MATRICES),
        ),
    ],
)
def test_updates_match_optax_with_clipping_and_masked_decay(changes, reference):
    assert_trees_close(ours(**changes), theirs(reference), atol=1e-5)


def test_every_optimizer_of_optax_runs_and_is_stored_or_is_refused_by_name():
    with pytest.raises(UserError, match="must be an optimizer of optax"):
        named_optimizers.check(optimizer_settings(name="adamn"), (), custom=False)
    names, refused = [], []
    for name, value in (vars(optax.contrib) | vars(optax)).items():
        is_function = inspect.isfunction(value) and not name.startswith(("_", "scale_by"))
        if is_function and "learning_rate" in inspect.signature(value).parameters:
            names.append(name)
    for name in names:
        optimizer = Optimizer(optimizer_settings(name=name), CONSTANT, ENCODER)
        try:
            optimizer.check(small_tree(0))
        except UserError as error:
            assert "optimizer.name" in str(error) and name in str(error)
            refused.append(name)
            continue
        like = jax.eval_shape(optimizer.init, small_tree(0))
        stored = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(flat_state, like)
        )
        assert len(stored) == len(jax.tree.leaves(like))
        assert jax.eval_shape(lambda s=stored, like=like: state_from(s, like)) == like
    # These need the loss as a function, arguments without a default, or other weights to evaluate.
    unusable = {"lbfgs", "sophia", "dpsgd", "rprop"}
    assert len(names) > 35 and {x for x in refused if "schedule_free" not in x} <= unusable


@pytest.mark.parametrize("name", ["adabelief", "lars", "prodigy", "rmsprop", "sgd"])
def test_an_optimizer_of_optax_moves_against_the_gradient(name):
    moved = jax.tree.map(np.subtract, ours(GRADS[:1], name=name, weight_decay=0), small_tree(0))
    assert optax.tree.vdot(moved, GRADS[0]) < 0


def test_muon_orthogonalises_the_layers_matrices_alone():
    moved = jax.tree.map(np.subtract, ours(GRADS[:1], name="muon", weight_decay=0), small_tree(0))
    singular = np.linalg.svd(moved["encoder"]["layer_0"]["kernel"], compute_uv=False)
    assert singular.max() < 2 * singular.min()
    for by_adam in moved["encoder"]["tokens"]["embedding"], moved["classifier"]["kernel"]:
        assert np.ptp(np.abs(by_adam)) < 1e-3  # Adam's first update is the gradient's sign.


def test_the_originals_adam_has_no_bias_correction():
    def by_hand(weight, *grads):
        m = v = 0
        for g in grads:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            weight = weight - 0.1 * (m / (np.sqrt(v) + 1e-6) + 0.01 * weight * (weight.ndim == 2))
        return weight

    actual = ours(bias_correction=False, clip_norm=0)
    assert_trees_close(actual, jax.tree.map(by_hand, small_tree(0), *GRADS), atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "novograd", "adabelief"])
def test_a_zero_gradient_shrinks_only_matrices(name):
    desired = jax.tree.map(lambda w: w * (0.999 if w.ndim == 2 else 1), small_tree(0))
    actual = ours([jax.tree.map(np.zeros_like, small_tree(0))], name=name, weight_decay=0.01)
    assert_trees_close(actual, desired, atol=1e-6)


@pytest.mark.parametrize("which", [{}, {"name": "lion"}, {"custom": optax.sgd}])
def test_layer_decay_halves_the_rate_at_each_layer_down(which):
    def moved(**changes):
        after = ours(GRADS[:1], **which, **changes)
        return jax.tree.map(lambda a, b: np.abs(a - b).sum(), after, small_tree(0))

    shares = jax.tree.map(np.divide, moved(layer_decay=0.5), moved())
    parts = [shares["encoder"][k] for k in ("final_norm", "layer_1", "layer_0", "tokens")]
    found = [jax.tree.leaves(part)[0] for part in (shares["classifier"], *parts)]
    assert found == pytest.approx([1, 1, 0.5, 0.25, 0.125], rel=1e-3)


def schedule_of(spec, steps, phase_ends=()):
    task = dataclasses.make_dataclass("Task", ["steps", "phase_ends", "encoder"])
    return settings.optimizer(configure(spec, {}), task(steps, phase_ends, ENCODER)).schedule


def test_the_schedule_is_the_originals():
    rates = map(schedule_of("large_tpu", 10**6), (0, 5_000, 10_000, 500_000, 10**6))
    assert list(rates) == pytest.approx([0, 5e-5, 0.99e-4, 5e-5, 0])


def test_the_lamb_recipe_is_nvidias():
    config, shard = configure("large_tpu:lamb", {}), (Shard("", 1, 0),)
    found = Records(tuple(Split(Shape(length, 1, 1), shard) for length in (128, 512)))
    phases = pretrain_records.phases(config, found, 256)
    assert [(p.batch_size, p.last - p.first) for p in phases] == [(65536, 7038), (32768, 1563)]
    schedule = schedule_of("large_tpu:lamb", 8601, [p.last for p in phases])
    rates = list(map(schedule, (1000, 3519, 7038, 7138, 8600)))
    assert rates == pytest.approx([3e-3, 6e-3 * 0.5**0.5, 0, 2e-3, 4e-3 / 1563**0.5], rel=1e-3)


def test_cosine_and_wsd_match_optax():
    rise, fall = optax.linear_schedule(0, 2, 10), optax.linear_schedule(2, 0, 30)
    references = {
        "cosine": optax.warmup_cosine_decay_schedule(0, 2, 10, 100),
        "wsd": optax.join_schedules([rise, fall], [70]),
    }
    for name, reference in references.items():
        found = Schedule(100, 2.0, name, warmup=0.1, decay_share=0.3)(np.arange(101))
        np.testing.assert_allclose(found, reference(np.arange(101)), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "custom", "message"),
    [
        ({"optimizer.name": "sgd", "optimizer.beta2": 0.9}, None, "optimizer.beta2 is 0.9"),
        ({"optimizer.name": "adafactor", "optimizer.epsilon": 1e-3}, None, "optimizer.epsilon"),
        ({"optimizer.name": "yogi", "optimizer.bias_correction": False}, None, "bias_correction"),
        ({"optimizer.name": "rprop"}, None, "follows no schedule"),
        ({"optimizer.name": "lamb"}, optax.sgd, "optimizer.name is lamb"),
        ({"optimizer.decay_share": 0.5}, None, "optimizer.schedule=wsd"),
        ({"optimizer.schedule": "wsd", "optimizer.decay_share": 1}, None, "add up to over 1"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, changes, custom, message):
    with pytest.raises(UserError, match=message):
        bert_jax.run(configure("tiny_cpu", changes), tmp_path, optimizer=custom)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.name": "adabelief", "optimizer.schedule": "cosine"},
        {"optimizer.name": "sgd", "optimizer.learning_rate": 0.3},
        # Adafactor factors only matrices with two sides of 128 or more.
        {"optimizer.name": "adafactor", "mesh.fsdp": 4, "model.width": 128, "model.mlp_width": 128},
    ],
    ids=lambda changes: changes["optimizer.name"],
)
@pytest.mark.slow
def test_a_branch_repeats_the_losses_of_any_optimizer(pretraining, trained, tmp_path, changes):
    own = pretraining | changes | {"checkpoint.every": 0}
    bert_jax.run(configure("tiny_cpu", own), tmp_path / "a")
    bert_jax.run(configure("tiny_cpu", own | {"resume_from": tmp_path / "a@6"}), tmp_path / "b")
    assert losses(tmp_path / "b") == losses(tmp_path / "a")[6:] != losses(trained)[6:]
    first, last = (logged(tmp_path / "a")[i]["loss"] for i in (0, -1))
    assert last < first


@pytest.mark.slow
def test_lion_from_python_resumes_exactly_and_no_other_takes_its_place(
    pretraining, tmp_path, messages
):
    def lion(schedule):  # A bfloat16 leaf, and a count of its own for the schedule.
        return optax.lion(schedule, mu_dtype="bfloat16", weight_decay=0)

    config, whole, run = configure("tiny_cpu", pretraining), tmp_path / "whole", tmp_path / "run"
    bert_jax.run(config, whole, optimizer=lion)
    shutil.rmtree(shutil.copytree(whole, run) / "checkpoints" / "12")

    for other in None, optax.adam:
        with pytest.raises(UserError, match="the optimizer was a function, and is now another"):
            bert_jax.run(config, run, optimizer=other)
    assert not (run / "damaged_checkpoints").exists()
    bert_jax.run(config, run, optimizer=lion)
    assert "Resuming at step 10" in messages.text and losses(run) == losses(whole)
    assert_trees_close(*(bert_jax.load(each).params for each in (run, whole)), atol=0)


def test_a_fresh_optimizer_follows_the_schedule_from_the_step_where_it_starts():
    schedule = Schedule(10, 1.0, warmup=0)
    optimizer = Optimizer(
        optimizer_settings(weight_decay=0, clip_norm=0), schedule, ENCODER, optax.sgd, 6
    )
    params, _ = optimizer.update(6, small_tree(0), optimizer.init(small_tree(0)), GRADS[0], 1.0)
    assert_trees_close(
        params, jax.tree.map(lambda w, g: w - 0.4 * g, small_tree(0), GRADS[0]), 1e-6
    )
