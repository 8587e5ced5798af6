"""How inference lays out its work: shapes, devices, portions and precision."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, phrases

import bert_jax
from bert_jax import UserError, core
from bert_jax.cli import main
from bert_jax.data.batching import few_sizes
from bert_jax.data.packing import Example
from bert_jax.inference import weights
from bert_jax.inference.batches import Shapes
from bert_jax.model import kernels, tuning

MODEL = REFERENCE / "pretraining"
TEXTS = phrases(150)


def examples_of(sizes):
    return [Example(np.ones(n, np.int32), n) for n in sizes]


@pytest.mark.parametrize(
    ("shapes", "most"), [(Shapes(), 25), (Shapes(compile_cost=100), 45), (Shapes(False, 8), 10)]
)
def test_texts_of_any_length_and_number_have_few_shapes(shapes, most):
    rng, found = np.random.RandomState(0), set()
    for _ in range(100):
        sizes = rng.randint(2, rng.choice([20, 100, 512]), rng.randint(1, 60))
        batches = list(shapes.batches(examples_of(sizes)))
        found |= {(*b["token_ids"].shape, b["cls_places"].shape[1]) for b in batches}
        seen = np.concatenate([b["example_ids"][b["example_weights"] > 0] for b in batches])
        assert sorted(seen) == list(range(len(sizes)))
        assert sum((b["segment_ids"] > 0).sum() for b in batches) == sizes.sum()
    assert len(found) <= most


def test_many_sentences_fill_their_rows_and_an_accelerators_batches():
    sizes = np.random.default_rng(0).normal(27, 7, 20_000).clip(8, 60).astype(int)
    assert sizes.sum() > 0.95 * sum(
        b["token_ids"].size for b in Shapes().batches(examples_of(sizes))
    )
    batches = Shapes(False, 4).batches(examples_of(sizes))
    assert {batch["token_ids"].shape for batch in batches} == {(512, 128)}


def test_a_further_size_is_compiled_only_if_it_pays():
    needed = np.array([4] * 6 + [5] * 3 + [9])  # 5 saves 4.5 in the mean, and then 4 saves 0.6.
    found = [few_sizes(needed, 10, compile_cost) for compile_cost in (5, 1, 0.5, 0)]
    assert found == [[10], [5, 10], [4, 5, 10], [4, 5, 9, 10]]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_all_devices_give_what_one_gives_for_each_text(on_cpu, monkeypatch):
    bert, texts = bert_jax.load(MODEL), [f"{text} [MASK] a [MASK]" for text in TEXTS]
    some = range(0, len(texts), 30)
    alone = [
        (bert.embed([texts[i]]), bert.encode([texts[i]]), bert.predict([texts[i]])) for i in some
    ]
    monkeypatch.setattr(Shapes, "tokens", 256)
    monkeypatch.setattr(Shapes, "portion", 4000)
    bert._engine.shapes, spread, apply = Shapes(on_cpu, 4), set(), weights.Replicas.apply

    def watched(*arguments):
        spread.add(len((output := apply(*arguments)).sharding.device_set))
        return output

    monkeypatch.setattr(weights.Replicas, "apply", watched)
    vectors, states, fills = bert.embed(texts), bert.encode(texts), bert.predict(texts)
    assert spread == {4}
    for i, ((vector,), (own,), (masks,)) in zip(some, alone, strict=True):
        np.testing.assert_allclose(vectors[i], vector, atol=1e-5)
        np.testing.assert_allclose(states[i], own, atol=1e-5)
        assert [m[0].score for m in fills[i]] == pytest.approx([m[0].score for m in masks], 1e-4)


def test_full_batches_alone_take_the_fused_kernel(monkeypatch):
    bert, rows = bert_jax.load(MODEL), set()
    plain = bert.embed(TEXTS)

    def stand_in(config, q, k, v, segments, visible, window):
        rows.add(segments.size)
        return jax.nn.dot_product_attention(q, k, v, mask=visible)

    monkeypatch.setattr(kernels, "attend", stand_in)
    bert._engine._kernel = "cudnn"
    bert.embed(TEXTS[:1])
    assert not rows
    np.testing.assert_allclose(bert.embed(TEXTS), plain, atol=1e-5)
    assert rows == {Shapes().tokens}


def test_a_second_call_compiles_nothing():
    bert, events = bert_jax.load(MODEL), []

    def calls(text):
        return bert.embed([text]), bert.encode([text]), bert.fill_mask(f"{text} [MASK]")

    def listener(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        jax.clear_caches()
        calls("one text")
        assert any("compile" in event for event in events)
        events.clear()
        calls("another")
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not events


def test_params_are_the_usual_tree_and_a_change_to_them_counts():
    bert = bert_jax.load(MODEL)
    before, ids = bert.embed(TEXTS), np.array([bert.tokenize(TEXTS[0]).ids])
    batch = {"token_ids": ids, "type_ids": 0 * ids, "segment_ids": 0 * ids + 1}
    batch["positions"] = np.arange(ids.size)[None]
    states = core.Encoder(bert.config).apply({"params": bert.params["encoder"]}, batch)
    np.testing.assert_allclose(states[0].mean(0), before[0], atol=1e-5)
    np.testing.assert_allclose(bert.embed(TEXTS), before, atol=1e-5)
    bert.params["encoder"]["layer_0"]["mlp_out"]["kernel"] *= -9
    assert np.abs(bert.embed(TEXTS) - before).max(1).min() > 1e-3


def test_bfloat16_is_near_float32_and_only_if_asked(tmp_path, capsys):
    exact, rounded = bert_jax.load(MODEL), bert_jax.load(MODEL, dtype="bfloat16")
    vectors = rounded.embed(TEXTS[:3])
    assert vectors.dtype == rounded.encode(["a"])[0].dtype == np.float32
    assert 1e-4 < np.abs(vectors - exact.embed(TEXTS[:3])).max() < 0.1
    np.testing.assert_allclose(
        rounded.attention("a").weights, exact.attention("a").weights, atol=0.1
    )
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS[:3]))
    assert main(["embed", str(MODEL), str(file), "--dtype=bfloat16"]) == 0
    found = [json.loads(line)["embedding"] for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(found, vectors, atol=1e-5)
    rounded.search(["a"], TEXTS[:3], vectors=tmp_path / "vectors")
    with pytest.raises(UserError, match="computed in bfloat16"):
        exact.search(["a"], TEXTS[:3], vectors=tmp_path / "vectors")
    with pytest.raises(UserError, match="dtype is 'int8'"):
        bert_jax.load(MODEL, dtype="int8")
    assert main(["search", "bm25", str(file), str(file), "--dtype=bfloat16"]) == 1
    assert "--dtype does not apply" in capsys.readouterr().err


def test_a_cpu_multiplies_bfloat16_into_float32_in_the_gradient_too():
    draw = np.random.default_rng(0).normal
    x, kernel, slope = (jnp.array(draw(size=s), "bfloat16") for s in ((2, 5, 8), (8, 3), (2, 5, 3)))

    def gradients(multiply, x, kernel):
        return jax.vjp(multiply, x, kernel)[1](slope.astype(x.dtype))

    ours = jax.jit(lambda *inputs: gradients(lambda *a: tuning.flat_matmul(*a, 0, None), *inputs))
    wide = gradients(jnp.matmul, x.astype("float32"), kernel.astype("float32"))
    for found, wanted in zip(ours(x, kernel), wide, strict=True):
        np.testing.assert_array_equal(found, wanted.astype("bfloat16"))
    dots = [line for line in ours.lower(x, kernel).as_text().splitlines() if "dot_general" in line]
    assert dots and all(line.count("xbf16>") == 2 and line.endswith("xf32>") for line in dots)


def test_a_warning_of_truncation_points_at_the_caller():
    bert = bert_jax.load(REFERENCE / "distilled_classifier")
    for method in bert.encode, bert.embed, bert.classify, bert.predict:
        with pytest.warns(UserWarning, match="truncated") as caught:
            method(["a " * 100])
        assert [each.filename for each in caught] == [__file__]
