import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from support import REFERENCE, assert_trees_close, configure, expected, reference_batch

from bert_jax import paths
from bert_jax.config import checked
from bert_jax.families import FAMILIES, preset
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.masked_lm import PretrainingModel
from bert_jax.heads.tagger import TokenClassifier
from bert_jax.model import attention
from bert_jax.model.attention import Layout
from bert_jax.model.config import SIZES
from bert_jax.model.dropout import dropout, fold, row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.model.layers import layer_norm
from bert_jax.model.pooling import by_example
from bert_jax.storage.lookup import open_source
from bert_jax.storage.tensor_names import Names
from bert_jax.tasks.pretraining import pretrain

LAYOUTS = {"unpacked": [[0], [1], [2]], "packed": [[2, 0, 1]], "empty row": [[1, 2], [], [0]]}
layouts = pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)


def run(model, params, batch, *args):
    return jax.jit(model.apply)({"params": params}, batch, *args)


def assert_tokens_match(ours, batch, theirs):
    for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
        own = np.asarray(ours)[row, batch["segment_ids"][row] == slot + 1]
        np.testing.assert_allclose(
            own, theirs[batch["example_ids"][row, slot], : len(own)], atol=2e-5
        )


def count(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("size", "body", "whole"),
    [
        ("tiny", 4_385_920, None),
        ("base", 109_482_240, 110_106_428),
        ("large", 335_141_888, 336_226_108),
    ],
)
def test_parameter_counts_are_the_published_ones(size, body, whole):
    model = PretrainingModel(preset(size))
    params = jax.eval_shape(model.init, jax.random.key(0), reference_batch([[0]]))["params"]
    assert count([params["encoder"], params["pooler"]]) == body
    assert whole in (None, count(params))


def test_the_24_small_sizes_have_heads_of_64():
    small = [preset(name) for name in SIZES if name.startswith("L-")]
    assert len(set(small)) == 24
    assert all(c.width == 64 * c.heads and c.mlp_width == 4 * c.width for c in small)


@layouts
@pytest.mark.parametrize("name", ["pretraining", "tagger", "distilled_span"])
def test_hidden_states_match_transformers(name, rows):
    source, batch = open_source(REFERENCE / name), reference_batch(rows)
    states = run(Encoder(source.config), source.read_params()["encoder"], batch)
    assert np.isfinite(states).all()
    assert_tokens_match(states, batch, expected()[f"{name}/hidden_states"][-1])


def test_chosen_layers_match_transformers():
    source, batch = open_source(REFERENCE / "pretraining"), reference_batch([[2, 0, 1]])
    encoder, params = (
        Encoder(dataclasses.replace(source.config, read_layers=(0, 2, 1))),
        source.read_params(),
    )
    theirs = np.concatenate(expected()["pretraining/hidden_states"][[0, 2, 1]], axis=-1)
    assert_tokens_match(run(encoder, params["encoder"], batch), batch, theirs)
    at_cls = run(encoder, params["encoder"], batch, None, batch["cls_places"])
    np.testing.assert_allclose(at_cls[0], theirs[[2, 0, 1], 0], atol=2e-5)


@layouts
def test_loss_and_gradients_match_transformers(rows, records, tmp_path):
    source, batch, known = open_source(REFERENCE / "pretraining"), reference_batch(rows), expected()
    task = pretrain.build(
        checked(configure("tiny_cpu", {"data.dir": records})), source, paths.absolute(tmp_path)
    )

    def loss(params):
        metrics, _ = task.apply(params, batch, None)
        return sum(metrics[name][0] / metrics[name][1] for name in task.losses)

    value, grads = jax.jit(jax.value_and_grad(loss))(source.read_params())
    assert value == pytest.approx(known["pretraining/loss"], abs=1e-5)
    ours, names = traverse_util.flatten_dict(grads, sep="/"), Names(FAMILIES["bert"], "classifier")
    theirs = {names.param_path(key[9:]): known[key] for key in known if key.startswith("gradient/")}
    theirs = {path: g.T if path.endswith("kernel") else g for path, g in theirs.items()}
    assert_trees_close(ours, theirs, atol=2e-5)


def test_fine_tuned_heads_match_transformers():
    batch, known = reference_batch([[2, 0, 1]]), expected()
    source = open_source(REFERENCE / "distilled_classifier")
    assert source.head.labels == ("POSITIVE", "NEGATIVE")
    logits = run(Classifier(source.config, 2), source.read_params(), batch)
    np.testing.assert_allclose(
        logits[0], known["distilled_classifier/logits"][[2, 0, 1]], atol=2e-5
    )

    source = open_source(REFERENCE / "tagger")
    logits = run(TokenClassifier(source.config, 3, "tagger"), source.read_params(), batch)
    assert_tokens_match(logits, batch, known["tagger/logits"])

    source = open_source(REFERENCE / "distilled_span")
    logits = run(TokenClassifier(source.config, 2, "span"), source.read_params(), batch)
    theirs = np.stack([known[f"distilled_span/{end}_logits"] for end in ("start", "end")], -1)
    unpacked, inside = map(np.asarray, by_example(logits, batch))
    for slot, index in enumerate([2, 0, 1]):
        own = unpacked[0, slot][inside[0, slot]]
        np.testing.assert_allclose(own, theirs[index, : known["lengths"][index]], atol=2e-5)


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
def test_relative_positions_see_distances_only(positions):
    config = preset("tiny", width=16, heads=2, positions=positions)
    module, x = attention.Attention(config), np.random.RandomState(0).randn(1, 8, 16)
    segments, places = np.ones((1, 8), int), np.arange(8)[None]
    params = jax.tree.map(
        lambda w: 20 * w, module.init(jax.random.key(0), x, Layout(segments, places), None, None)
    )
    at = jax.jit(lambda places: module.apply(params, x, Layout(segments, places), None, None))
    np.testing.assert_allclose(at(places), at(places + 37), atol=1e-4)
    assert np.abs(at(places) - at(2 * places)).max() > 0.1


def test_rotary_is_multiplication_by_a_complex_phase():
    x = np.random.RandomState(0).randn(1, 5, 1, 4).astype(np.float32)
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(5)[:, None, None] * [1, 0.01])
    row = jnp.ones((1, 5), int), jnp.arange(5)[None]
    angles = attention.rotary_angles(preset("tiny", width=4), attention.LayerKind(), *row)
    ours = attention.rotated(jnp.asarray(x), angles)
    np.testing.assert_allclose(ours, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)


def test_initial_weights_are_a_normal_cut_at_two_sigma():
    encoder = Encoder(preset("tiny", layers=1, vocab_size=2000))
    params = jax.jit(encoder.init)(jax.random.key(0), reference_batch([[0]]))["params"]
    for weights in params["tokens"]["embedding"], params["layer_0"]["mlp_in"]["kernel"]:
        assert np.abs(weights).max() <= 0.04
        assert np.std(weights) == pytest.approx(0.02 * 0.8796, rel=0.02)


def test_layer_norm_of_a_large_nearly_constant_input():
    x = (1e4 + np.random.RandomState(0).randn(2, 64)).astype(np.float32)
    y, _ = layer_norm(preset("tiny"), "norm").init_with_output(jax.random.key(0), x)
    x = x.astype(np.float64)
    np.testing.assert_allclose(
        y, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), atol=0.01
    )


def test_bfloat16_is_close_and_finite_with_an_empty_row():
    source, batch = open_source(REFERENCE / "pretraining"), reference_batch(LAYOUTS["empty row"])
    model, params = (
        PretrainingModel(dataclasses.replace(source.config, dtype="bfloat16")),
        source.read_params(),
    )
    exact = run(PretrainingModel(source.config), params, batch)[0]
    assert 1e-4 < np.abs(run(model, params, batch)[0] - exact).max() < 0.3
    grads = jax.jit(
        jax.grad(lambda p: model.apply({"params": p}, batch, row_seeds(0, 0, 3))[0].mean())
    )
    assert all(
        g.dtype == np.float32 and np.isfinite(g).all() for g in jax.tree.leaves(grads(params))
    )


def test_dropout_has_the_rate_and_no_visible_pattern():
    def dropped(seed=0, step=0, site=0):
        return np.asarray(
            dropout(jnp.ones((16, 256, 256)), 0.1, fold(row_seeds(seed, step, 16), site))
        )

    values = dropped()
    assert np.unique(values) == pytest.approx([0, 1 / 0.9])
    mask, sigma = values == 0, 1 / 1024  # Of a correlation over 2^20 elements.
    assert abs(mask.mean() - 0.1) < 4 * 0.3 * sigma
    others = [dropped(seed=1) == 0, dropped(step=1) == 0, dropped(site=1) == 0]
    others += [np.roll(mask, lag, axis) for axis in (0, 1, 2) for lag in (1, 2, 3, 8)]
    for other in others:
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 4.5 * sigma
    for axis in (1, 2):  # Sums along a line spread as a binomial's do.
        assert mask.sum(axis).var() == pytest.approx(256 * 0.09, rel=0.1)


def test_a_rows_seed_does_not_depend_on_the_rows_after_it():
    np.testing.assert_array_equal(row_seeds(3, 7, 5), row_seeds(3, 7, 64)[:5])
