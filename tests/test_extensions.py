"""An architecture, a head and a loss that are defined here, with no change to the package."""

import dataclasses
import json
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    REFERENCE,
    WORDS,
    assert_gradients_close,
    configure,
    initial_source,
    logged,
    losses,
)

import bert_jax
from bert_jax import UserError, cli, core
from bert_jax.config import checked
from bert_jax.families import FAMILIES
from bert_jax.heads.registry import HEADS
from bert_jax.model.dropout import row_seeds
from bert_jax.runner import settings
from bert_jax.runner.start import with_run_settings
from bert_jax.runtime import devices
from bert_jax.training import step
from bert_jax.training.evaluation import make_eval_step, make_evaluator
from bert_jax.training.prefetch import on_devices

MODEL = {"init": REFERENCE / "pretraining", "data.max_length": 16}
TEXTS = [f"{a} {b}" for a in WORDS[:6] for b in WORDS[:3]]


def examples_of(source, texts):
    return [core.join(source.tokenizer, ids) for ids in source.tokenizer.piece_ids(texts)]


def means(states, batch):
    slots = jnp.arange(1, batch["cls_places"].shape[1] + 1)
    inside = batch["segment_ids"][:, None, :] == slots[:, None]
    return inside @ states / jnp.maximum(inside.sum(-1, keepdims=True), 1)


def by_hand(params, ids, windows):
    """Pre-norm layers with one head in NumPy. Those with a window have a gated MLP."""
    from scipy.special import erf, softmax

    def norm(x, p):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * p["scale"] + p["bias"]

    def dense(x, p):
        return x @ p["kernel"] + p["bias"]

    at = np.arange(len(ids))
    x = params["tokens"]["embedding"][ids] + params["positions"]["embedding"][at]
    x = norm(x + params["types"]["embedding"][0], params["embedding_norm"])
    for i, window in enumerate(windows):
        p = params[f"layer_{i}"]
        q, k, v = (
            dense(norm(x, p["attention_norm"]), p["attention"][n])
            for n in ("query", "key", "value")
        )
        seen = np.abs(at - at[:, None]) <= (window or len(ids))
        weights = softmax(np.where(seen, q @ k.T / np.sqrt(q.shape[1]), -np.inf), axis=1)
        x = x + dense(weights @ v, p["attention"]["output"])
        h = dense(y := norm(x, p["mlp_norm"]), p["mlp_in"])
        h = h * (1 + erf(h / 2**0.5)) / 2 * (dense(y, p["mlp_gate"]) if window else 1)
        x = x + dense(h, p["mlp_out"])
    return norm(x, params["final_norm"])


@pytest.mark.slow
def test_an_architecture_of_two_kinds_of_pre_norm_layer_trains_saves_and_reloads(
    pretraining, tmp_path, messages
):
    kinds = core.LayerKind(norm="pre", mlp="gated", window=2), core.LayerKind(norm="pre")
    core.register_family(core.Family("alternating", {"layer_kinds": kinds, "final_norm": True}))
    try:
        keys = {"model.family": "alternating", "model.layers": 3, "optimizer.learning_rate": 2e-2}
        config = configure("tiny_cpu", pretraining | keys | {"checkpoint.every": 0})
        bert_jax.run(config, tmp_path)
        whole = losses(tmp_path)
        os.rename(tmp_path / "checkpoints" / "12", tmp_path / "12")
        bert_jax.run(config, tmp_path)
        assert "Resuming at step 6" in messages.text
        assert losses(tmp_path) == whole and whole[-1][1] < whole[0][1]
    finally:
        del FAMILIES["alternating"]

    bert, text = bert_jax.load(tmp_path), "the cat sat on a mat"
    expected = by_hand(
        jax.device_get(bert.params["encoder"]), np.array(bert.tokenize(text).ids), (2, 0, 2)
    )
    np.testing.assert_allclose(bert.encode([text])[0], expected, atol=1e-4)
    with pytest.raises(UserError, match="family alternating, for which transformers has no"):
        bert_jax.export(tmp_path, tmp_path / "export")


class Topics(nn.Module):
    config: core.EncoderConfig
    count: int

    @nn.compact
    def __call__(self, batch, seeds=None):
        states = core.Encoder(self.config, name="encoder")(batch, seeds)
        return nn.Dense(self.count, name="topics")(means(states, batch))


def topics_of(head, logits):
    return [[name for name, x in zip(head.labels, row, strict=True) if x > 0] for row in logits]


@pytest.mark.slow
def test_a_new_head_trains_reloads_and_predicts(tmp_path, capsys):
    kind = core.HeadKind("topics", lambda c, head: Topics(c, len(head.labels)), topics_of)
    head = core.Head("topics", labels=("cat", "dog"))
    gold = [[name for name in head.labels if name in text] for text in TEXTS]

    def loss(logits, batch):
        each = optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(-1)
        return core.weighted(each, batch["example_weights"]), logits

    def score(logits):
        return {"right": sum(map(list.__eq__, topics_of(head, logits), gold))}

    def build(config, source, workdir):
        labels = np.array([[name in text for name in head.labels] for text in TEXTS], np.float32)
        split, model = (
            core.Split(examples_of(source, TEXTS), labels, score),
            kind.model(source.config, head),
        )
        task = core.make_task(
            config, model, loss, {"train": split, "dev": split}, "right", head=head
        )
        return dataclasses.replace(task, notes={**task.notes, "mine": [1]})

    keys = {"train.steps": 300, "eval.every": 300, "optimizer.learning_rate": 1e-2}
    config = configure("classify", MODEL | keys | {"train.batch_size": 9, "model.dropout": 0})
    assert bert_jax.run(config, tmp_path, build=build)["dev"]["right"] == len(TEXTS)

    bert = bert_jax.load(tmp_path)
    assert (bert.head.kind, bert.labels, bert.head.max_length) == ("topics", ("cat", "dog"), 16)
    assert json.loads((tmp_path / "config.json").read_text())["notes"] == {"mine": [1]}
    with pytest.raises(UserError, match="core.register_head"):
        bert.predict(TEXTS)
    (tmp_path / "texts.txt").write_text("cat dog\n")
    core.register_head(kind)
    try:
        assert bert.predict(TEXTS) == gold
        assert cli.main(["predict", str(tmp_path), str(tmp_path / "texts.txt")]) == 0
        assert json.loads(capsys.readouterr().out)["prediction"] == ["cat", "dog"]
    finally:
        del HEADS["topics"]


class Embedder(nn.Module):
    config: core.EncoderConfig

    @nn.compact
    def __call__(self, batch, seeds=None):
        self.param("temperature", nn.initializers.ones, (1,))
        return means(core.Encoder(self.config, name="encoder")(batch, seeds), batch)


def in_batch_negatives(vectors, batch, temperature=1):
    """A query and its positive lie side by side. Every other positive is a negative."""
    queries, positives = vectors.reshape(-1, 2, vectors.shape[-1]).swapaxes(0, 1)
    weights = batch["example_weights"].reshape(-1, 2)[:, 0]
    logits = jnp.where(weights > 0, queries @ positives.T / temperature, -1e9)
    each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))
    return core.weighted(each, weights), vectors


@pytest.fixture(scope="module")
def contrastive():
    keys = {"optimizer.name": "sgd", "optimizer.learning_rate": 1, "optimizer.warmup": 0}
    keys |= {"optimizer.clip_norm": 0, "optimizer.weight_decay": 0, "train.batch_size": 16}
    config = checked(configure("classify", MODEL | keys | {"data.pack": False}))
    source = with_run_settings(initial_source(config), config)
    texts = [side for text in TEXTS for side in (text, text[::-1])]
    split = core.Split(examples_of(source, texts), np.zeros(len(texts)), lambda _: {})
    model, splits = Embedder(source.config), {"train": split, "dev": split}
    task = core.make_task(config, model, in_batch_negatives, splits, "", group=2, whole_batch=True)

    def tempered(params, features, batch):
        loss, _ = in_batch_negatives(features["logits"], batch, 4 * params["temperature"])
        return {"loss": loss}, {"output": features["logits"]}

    params = {"encoder": source.read_params()["encoder"], "temperature": np.ones(1, np.float32)}
    batch = next(task.batches(0))

    def plain_loss(params):  # With dropout, and with none of the step's machinery.
        vectors = model.apply({"params": params}, batch, row_seeds(0, 0, 16))
        total, count = in_batch_negatives(vectors, batch, 4 * params["temperature"])[0]
        return total / count

    expected = jax.jit(jax.value_and_grad(plain_loss))(params)
    return config, dataclasses.replace(task, batch_loss=tempered), params, expected


@pytest.mark.parametrize(("count", "fsdp", "chunks"), [(1, 1, 1), (1, 1, 4), (4, 1, 1), (4, 2, 4)])
@pytest.mark.slow
def test_in_batch_negatives_have_one_gradient_on_any_devices_and_in_any_chunks(
    contrastive, count, fsdp, chunks
):
    config, task, params, (loss, gradient) = contrastive
    mesh, optimizer = (
        devices.make_mesh(fsdp, jax.devices()[:count]),
        settings.optimizer(config, task),
    )
    state = step.initial_state(
        task, step.initial_params(task, params, [], 0, mesh), optimizer, mesh
    )
    with on_devices(task.batches(0), mesh, chunks) as batches:
        state, values = step.make_train_step(task, optimizer, mesh, state, 0, chunks)(
            state, next(batches)
        )
    assert values["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert values["gradient_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)
    assert_gradients_close(jax.tree.map(np.subtract, params, state.params), gradient)


def test_such_a_loss_is_evaluated_over_whole_batches_too(contrastive):
    _, task, params, _ = contrastive
    meshes = [devices.make_mesh(1, jax.devices()[:count]) for count in (1, 4)]
    one, four = (
        make_evaluator(task, m, make_eval_step(task, m))(
            step.initial_params(task, params, [], 0, m)
        )
        for m in meshes
    )
    assert one["dev"] == pytest.approx(four["dev"], rel=1e-5) and one["dev"]["loss"] > 1


UNCHANGED = """
import csv, logging, os, sys
import jax, bert_jax

def settings():
    levels = {name: logging.getLogger(name).level for name in ("", "bert_jax", "huggingface_hub")}
    return dict(os.environ), dict(jax.config.values), levels, csv.field_size_limit()

before = settings()
for source in sys.argv[1:]:
    assert bert_jax.load(source).predict(["a [MASK]"])
after = settings()
# An import may declare more of JAX's options.
assert after[0] == before[0] and after[2:] == before[2:], (after, before)
assert {key: after[1][key] for key in before[1]} == before[1]
bert_jax.tune_process()
assert jax.config.values["jax_compilation_cache_dir"] and "XLA_FLAGS" in os.environ
"""


def test_load_changes_nothing_process_wide_until_it_is_asked_to(trained, tmp_path):
    unset = ("JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS")
    environment = {k: v for k, v in os.environ.items() if k not in unset}
    command = [sys.executable, "-c", UNCHANGED, trained, REFERENCE / "distilled_classifier"]
    subprocess.run(command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)


def test_load_gives_the_answers_that_evaluation_scored(tmp_path):
    context = " ".join(WORDS * 3)
    rows = [(f"{word}?", context, f"{word} {WORDS[i + 1]}") for i, word in enumerate(WORDS[:8])]
    keys = {"data.max_length": 24, "data.stride": 5, "data.max_question_length": 2}
    keys |= {"data.max_answer_length": 2, "train.steps": 2, "train.batch_size": 8}
    bert_jax.run(configure("squad", MODEL | keys), tmp_path / "run", train=rows, dev=rows)
    scored = json.loads((tmp_path / "run" / "nbest_predictions.json").read_text()).values()
    bert_jax.export(tmp_path / "run", tmp_path / "export")
    for source in "run", "export":
        with pytest.warns(UserWarning, match="truncated"):
            answers = bert_jax.load(tmp_path / source).predict([row[:2] for row in rows])
        assert [(a.start, a.end) for a in answers] == [(n[0]["start"], n[0]["end"]) for n in scored]


def test_load_gives_the_tags_that_evaluation_scored(tmp_path):
    words = WORDS * 2
    rows = [(words, [f"T{i % 7}" for i in range(len(words))])]
    keys = {"data.max_length": 24, "data.context": 6, "train.steps": 1, "log.every": 1}
    bert_jax.run(configure("ner", MODEL | keys), tmp_path, train=rows, dev=rows)
    scored = [
        line.split()[-1] for line in (tmp_path / "dev_predictions.conll").read_text().splitlines()
    ]
    assert len(set(scored)) > 1 and logged(tmp_path)[0]["examples"] > 1
    assert [word.label for word in bert_jax.load(tmp_path).tag(" ".join(words))] == scored
