"""ModernBERT and MPNet against transformers, and long rows against dense attention."""

import dataclasses
import os
import pathlib
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, assert_gradients_close, assert_trees_close, configure

import bert_jax
from bert_jax.data.packing import Example, lay_out
from bert_jax.families import family_of, preset
from bert_jax.model import softmax_attention
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.model.heads import Classifier, MaskedLM, TokenClassifier
from bert_jax.model.softmax_attention import Rules, Side
from bert_jax.runner.start import given_params
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source, expected_params
from bert_jax.storage.tensor_names import Names

MODELS = {
    "MaskedLM": MaskedLM,
    "SequenceClassification": lambda c: Classifier(c, 2),
    "MultipleChoice": lambda c: Classifier(c, 1, "chooser"),
    "TokenClassification": lambda c: TokenClassifier(c, 2, "tagger"),
    "QuestionAnswering": lambda c: TokenClassifier(c, 2, "span"),
}


def random_params(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), expected_params(model))


@pytest.mark.slow
def test_random_models_match_transformers_in_every_head_and_in_gradients(tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    script = pathlib.Path(__file__).with_name("peer_families.py")
    subprocess.run([peer, script, tmp_path, REFERENCE / "pretraining/vocab.txt"], check=True)
    theirs, folders = np.load(tmp_path / "theirs.npz"), sorted(tmp_path.glob("*-*"))
    assert len(folders) == 12
    for folder in folders:
        source, head = open_source(folder), folder.name.partition("-")[2]
        ids = [theirs[f"{folder.name}/{n}/ids"] for n in (7, 403)]
        batch = lay_out([Example(x, len(x)) for x in ids], [[0, 1]], 420, 2)
        model, params = MODELS[head](source.config), source.read_params()

        def loss(params, model=model, batch=batch, head=head):
            logits = model.apply({"params": params}, batch | {"mlm_places": np.arange(410)[None]})
            logits = logits.T if head == "MaskedLM" else logits[0, :410]
            return jnp.sin(logits).sum(), logits

        # One head is enough for the gradients of the encoder that they share.
        with_gradient = jax.grad(loss, has_aux=True) if head == "MaskedLM" else loss
        gradient, logits = jax.jit(with_gradient)(params)
        known = np.concatenate([theirs[f"{folder.name}/{n}/logits"].ravel() for n in (7, 403)])
        np.testing.assert_allclose(np.ravel(logits), known, atol=2e-4, err_msg=folder.name)
        if head == "MaskedLM":
            ours = Names(family_of(source.config), ["mlm"]).theirs(gradient, prefixed=True)
            wanted = {
                k.split("/")[2]: theirs[k] for k in theirs if k.startswith(f"{folder.name}/grad")
            }
            wanted = {k: v for k, v in wanted.items() if not k.endswith("attn.k.bias")}
            assert_gradients_close({key: ours[key] for key in wanted}, wanted, 2e-4)


@pytest.mark.parametrize(
    ("form", "window", "direction"),
    [("local", 5, "both"), ("local", 70, "left_to_right"), ("chunked", 0, "both")],
)
def test_blocks_and_chunks_give_the_dense_result_with_its_dropout(form, window, direction):
    config = EncoderConfig(width=8, heads=2, direction=direction, attention_dropout=0.3)
    batch = lay_out([Example(np.ones(n, int), n) for n in (200, 90, 3)], [[0, 1], [2]], 301, 2)
    layout, rng = (batch["segment_ids"], batch["positions"]), np.random.default_rng(0)
    inputs = [*rng.normal(size=(3, 2, 301, 2, 4)), rng.normal(size=(32, 2))]

    def run(attend):
        def loss(inputs):
            q, k, v, table = inputs
            rules = Rules(config, LayerKind(window=window), table, row_seeds(0, 0, 2))
            y = attend(
                rules, Side(q, *map(jnp.asarray, layout)), Side(k, *map(jnp.asarray, layout)), v
            )
            y = y * (layout[0] > 0)[..., None, None]
            return jnp.sin(y).sum(), y

        return jax.jit(jax.grad(loss, has_aux=True))(inputs)

    found, dense = (
        run(getattr(softmax_attention, form)),
        run(lambda *x: softmax_attention.dense(*x)[0]),
    )
    assert_gradients_close(found, dense, 1e-5)


def test_a_local_layers_work_and_any_layers_memory_are_linear_in_the_length():
    def cost(window, length):
        kinds = (LayerKind(window=window),)
        model = Encoder(
            preset("tiny", layers=1, width=16, vocab_size=8, max_positions=8192, layer_kinds=kinds)
        )
        batch = lay_out([Example(np.ones(length, int), length)], [[0]], length, 1)
        gradient = jax.jit(jax.grad(lambda p, b: jnp.sin(model.apply({"params": p}, b)).sum()))
        compiled = gradient.lower(expected_params(model), batch).compile()
        return np.array(
            [compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes]
        )

    assert (cost(64, 8192) < 1.3 * 4 * cost(64, 2048)).all()
    assert cost(0, 8192)[1] < 1.3 * 4 * cost(0, 2048)[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_modernbert_scans_and_mostly_padded_rows_stay_finite(dtype):
    config = preset("tiny", family="modernbert", layers=8, width=16, vocab_size=8, dtype=dtype)
    batch = lay_out([Example(np.arange(5), 5)], [[0], []], 400, 1)
    params, seeds = random_params(Encoder(config)), row_seeds(0, 0, 2)
    unrolled, scanned = (
        jax.jit(Encoder(dataclasses.replace(config, scan=x)).apply)(
            {"params": params}, batch, seeds
        )
        for x in (False, True)
    )
    assert np.isfinite(np.float32(scanned)).all()
    np.testing.assert_allclose(
        *(np.float32(x[0, :5]) for x in (scanned, unrolled)),
        atol=1e-4 if dtype == "float32" else 0.1,
    )


def test_modernberts_task_heads_start_from_its_pre_trained_head(tokenizer):
    config = preset("tiny", family="modernbert", width=16, vocab_size=64)
    params = random_params(MaskedLM(config))
    expected = expected_params(TokenClassifier(config, 2, "tagger"))
    given, absent = given_params(
        Source("own", config, tokenizer, params.copy), expected, (), "train"
    )
    assert absent == ["tagger"]
    assert (given["pooler"]["transform"]["kernel"] == params["mlm"]["transform"]["kernel"]).all()


@pytest.mark.parametrize(("family", "kernel"), [("modernbert", "splash"), ("mpnet", "")])
def test_the_gradient_lowers_for_a_tpu_at_8192_tokens(family, kernel):
    config = preset(
        "tiny", family=family, layers=3, max_positions=8192, kernel=kernel, platform="tpu"
    )
    model = Encoder(config)
    shapes = expected_params(Encoder(dataclasses.replace(config, kernel="")))
    batch = lay_out([Example(np.ones(8192, int), 1)], [[0]], 8192, 1)
    gradient = jax.jit(jax.grad(lambda p, b: jnp.sin(model.apply({"params": p}, b)).sum()))
    text = jax.export.export(gradient, platforms=["tpu"])(shapes, batch).mlir_module()
    assert ("tpu_custom_call" in text) == bool(kernel)
    assert "8192x8192xf32" not in text


@pytest.mark.slow
def test_modernbert_pre_trains_fine_tunes_and_comes_back_from_its_export(pretraining, tmp_path):
    keys = {"model.family": "modernbert", "model.layers": 2, "train.steps": 2}
    bert_jax.run(configure("tiny_cpu", pretraining | keys), tmp_path / "mlm")
    (file := tmp_path / "tags").write_text("a B-X\nb O\n\nc O\n")
    keys = {"init": tmp_path / "mlm", "data.train": file, "data.dev": file, "train.steps": 2}
    bert_jax.run(configure("ner", keys), tmp_path / "ner")
    assert bert_jax.export(tmp_path / "ner", tmp_path / "out") == "ModernBertForTokenClassification"
    trained, exported = (bert_jax.load(tmp_path / name) for name in ("ner", "out"))
    assert_trees_close(exported.params, trained.params, atol=0)
    assert exported.attention("a b").weights.shape == (2, 1, 4, 4)
