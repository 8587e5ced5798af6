"""Each objective's loss against plain NumPy, one unpacked example at a time."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from scipy.special import erf, log_softmax, softmax
from scipy.stats import chisquare
from support import REFERENCE, assert_trees_close, configure, initial_source, losses

import bert_jax
from bert_jax import UserError, paths
from bert_jax.config import checked
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import masking
from bert_jax.families import preset
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.model.pooling import summaries
from bert_jax.objectives import electra
from bert_jax.runner.start import with_run_settings
from bert_jax.runtime import devices
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source, expected_params
from bert_jax.tasks.pretraining import pretrain
from bert_jax.tasks.pretraining.student import student_of
from bert_jax.training import step

SMALL = {"model.layers": 2, "model.width": 16, "model.heads": 2, "train.batch_size": 8}


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def norm(p, x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * p["scale"] + p["bias"]


def gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def encode(p, ids, types, heads, layers, sees=None):
    x = p["tokens"]["embedding"][ids] + p["positions"]["embedding"][: len(ids)]
    x = norm(p["embedding_norm"], x + (p["types"]["embedding"][types] if "types" in p else 0))
    x = dense(p["embedding_projection"], x) if "embedding_projection" in p else x
    for layer in map(p.get, layers):
        a = layer["attention"]
        q, k, v = (np.array(np.split(dense(a[n], x), heads, 1)) for n in ("query", "key", "value"))
        scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
        scores = np.where(sees(np.ones(scores.shape[1:])), scores, -np.inf) if sees else scores
        x = norm(layer["attention_norm"], x + dense(a["output"], np.hstack(softmax(scores, 2) @ v)))
        x = norm(layer["mlp_norm"], x + dense(layer["mlp_out"], gelu(dense(layer["mlp_in"], x))))
    return x


def words(head, encoder, x, temperature=1):
    x = norm(head["norm"], gelu(dense(head["transform"], x)))
    return log_softmax((x @ encoder["tokens"]["embedding"].T + head["bias"]) / temperature, -1)


@dataclasses.dataclass
class One:
    """An example of a row. `where` picks it from any array of the batch's shape."""

    ids: np.ndarray
    clean: np.ndarray
    types: np.ndarray
    masked: np.ndarray
    pair_label: int
    where: tuple


def unpacked(batch):
    clean = masking.unmask(batch)["token_ids"]
    for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
        at = np.flatnonzero(batch["segment_ids"][row] == slot + 1)
        masked = np.flatnonzero(
            np.isin(at, batch["mlm_places"][row][batch["mlm_weights"][row] > 0])
        )
        ids, types = batch["token_ids"][row, at], batch["type_ids"][row, at]
        yield One(ids, clean[row, at], types, masked, batch["nsp_labels"][row, slot], (row, at))


def mlm_losses(head, encoder, x, e):
    return -words(head, encoder, x)[e.masked, e.clean[e.masked]]


LAYERS = ["layer_0", "layer_1"]


def by_hand_albert(p, e, _):
    x = encode(p["encoder"], e.ids, e.types, 2, ["layer_0"] * 2)
    order = log_softmax(dense(p["nsp"], np.tanh(dense(p["pooler"], x[0]))))
    return {
        "mlm_loss": mlm_losses(p["mlm"], p["encoder"], x, e),
        "sop_loss": [-order[e.pair_label]],
    }


def by_hand_span(p, e, _):
    x, outer = encode(p["encoder"], e.ids, e.types, 2, LAYERS), np.zeros((len(e.ids), 16))
    for span in np.split(e.masked, np.flatnonzero(np.diff(e.masked) > 1) + 1):
        for i, place in enumerate(span):
            own = np.hstack(
                [x[span[0] - 1], x[span[-1] + 1], p["boundary"]["offsets"]["embedding"][i]]
            )
            outer[place] = norm(p["boundary"]["norm"], gelu(dense(p["boundary"]["transform"], own)))
    return {
        "mlm_loss": mlm_losses(p["mlm"], p["encoder"], x, e),
        "boundary_loss": mlm_losses(p["boundary_mlm"], p["encoder"], outer, e),
    }


def by_hand_electra(p, e, outputs):
    generator = p["generator"] | {
        name: p["encoder"][name] for name in ("tokens", "types", "positions")
    }
    filled, forged = encode(generator, e.ids, e.types, 1, LAYERS), np.asarray(outputs[1])[e.where]
    np.testing.assert_array_equal(np.delete(forged, e.masked), np.delete(e.clean, e.masked))
    x = encode(p["encoder"], forged, e.types, 2, LAYERS)
    logit = dense(p["detector"]["output"], gelu(dense(p["detector"]["transform"], x)))[:, 0]
    return {
        "mlm_loss": mlm_losses(p["generator_mlm"], generator, filled, e),
        "detection_loss": np.logaddexp(0, np.where(forged == e.clean, logit, -logit)),
    }


def by_hand_distil(p, e, _):
    teacher = p["frozen_teacher"]
    x = encode(p["encoder"], e.ids, e.types, 2, LAYERS[:1])
    y = encode(teacher["encoder"], e.ids, e.types, 2, LAYERS)
    ours, theirs = (
        words(p["mlm"], p["encoder"], x, 2),
        words(teacher["mlm"], teacher["encoder"], y, 2),
    )
    return {
        "distillation_loss": 4 * (np.exp(theirs) * (theirs - ours)).sum(1),
        "mlm_loss": mlm_losses(p["mlm"], p["encoder"], x, e),
        "cosine_loss": 1 - (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1),
    }


def by_hand_lm(p, e, _):
    read, steps = (
        functools.partial(encode, p["encoder"], e.clean, e.types, 2),
        np.arange(len(e.ids) - 1),
    )
    found = list(-words(p["lm"], p["encoder"], read(LAYERS, np.tril))[steps, e.clean[1:]])
    if "reverse_layer_0" in p["encoder"]:
        x = read([f"reverse_{name}" for name in LAYERS], np.triu)
        found += list(-words(p["lm"], p["encoder"], x)[steps + 1, e.clean[:-1]])
    return {"lm_loss": found}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, corpus, tokenizer):
    root = tmp_path_factory.mktemp("objectives")
    for name, own in {"order": {"sentence_order": True}, "pairs": {}}.items():
        prepare([corpus], tokenizer, root / name, Recipe((64,), 1, 0.1, **own))
    return root


def built(spec, folder, keys):
    config = checked(configure(f"{spec}:small", SMALL | {"data.dir": folder} | keys))
    source = with_run_settings(initial_source(config), config)
    return pretrain.build(config, source, paths.absolute(folder))


def drawn(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), shapes)


TEACHER = {"objective.teacher": REFERENCE / "pretraining", "model.layers": 1}
PUBLISHED_WEIGHT = {
    "objective.detection_weight": checked(configure("electra", {})).objective.detection_weight
}
CASES = {
    "albert": ({"model.gelu": "erf", "model.embedding_width": 8}, by_hand_albert, [1, 1]),
    "spanbert": ({}, by_hand_span, [1, 1]),
    "electra": (PUBLISHED_WEIGHT, by_hand_electra, [1, 50]),
    "distilbert": (TEACHER, by_hand_distil, [5, 2, 1]),
    "ablation:left_to_right": ({}, by_hand_lm, [1]),
    "ablation:two_way": ({}, by_hand_lm, [1]),
}


@pytest.mark.parametrize("spec", CASES)
def test_the_losses_are_those_worked_out_by_hand(spec, folders):
    keys, by_hand, coefficients = CASES[spec]
    task = built(spec, folders / ("order" if spec == "albert" else "pairs"), keys)
    batch, params = next(task.batches(0)), drawn(step.abstract_params(task))
    assert batch["segment_ids"].max() > 1
    run = jax.jit(lambda p, b: (task.apply(p, b, None)[0], task.model.apply({"params": p}, b)))
    metrics, outputs = run(params, batch)
    each = [by_hand(jax.tree.map(np.float64, params), e, outputs) for e in unpacked(batch)]
    assert dict(task.losses) == dict(zip(each[0], coefficients, strict=True))
    for name in task.losses:
        values = np.concatenate([found[name] for found in each])
        np.testing.assert_allclose(metrics[name], (values.sum(), len(values)), rtol=2e-4)


def test_the_generator_samples_from_its_softmax():
    odds = np.array([0.5, 0.3, 0.15, 0.049, 0.001])
    logits = np.log(odds)[:, None] + np.zeros(100 * 500, "f4")
    counts = np.bincount(np.ravel(electra.sample(logits, row_seeds(0, 0, 100))))
    assert chisquare(counts, odds * counts.sum()).pvalue > 0.01


@pytest.mark.parametrize("scan", [False, True])
def test_a_one_way_stack_cannot_see_the_other_side_or_another_example(scan):
    """No gradient at all flows from a place that is out of sight, and some from every other."""
    segments, positions = np.array([[1, 1, 1, 2, 2, 2, 2, 0]]), np.array([[0, 1, 2, 0, 1, 2, 3, 0]])
    batch = {"token_ids": np.arange(8)[None], "type_ids": 0 * segments}
    batch |= {"segment_ids": segments, "positions": positions, "cls_places": np.array([[0, 3]])}
    encoder = Encoder(
        preset("tiny", layers=3, width=8, vocab_size=8, direction="two_way", scan=scan)
    )
    params = drawn(expected_params(encoder))

    def states(table):  # Each place has a token of its own.
        bound = encoder.bind({"params": params | {"tokens": {"embedding": table}}})
        return bound(batch)[0], summaries(bound.clone().bind(bound.variables), batch, None)[0]

    slopes, of_summaries = jax.jit(jax.jacfwd(states))(params["tokens"]["embedding"])
    forward, backward = np.any(np.reshape(slopes, (8, 2, 8, 8, 8)), (2, 4)).swapaxes(0, 1)[:, :7]
    together = (segments == segments.T)[:7]
    np.testing.assert_array_equal(forward, np.tril(together))
    np.testing.assert_array_equal(backward, np.triu(together))
    # Both halves of what a classifier reads have seen all of their example.
    seen = np.any(np.reshape(of_summaries, (2, 2, 8, 8, 8)), (2, 4))
    np.testing.assert_array_equal(seen, np.stack([together[[0, 3]]] * 2, 1))


@pytest.mark.slow
def test_shared_layers_give_the_same_gradients_scanned_or_not():
    config = preset("tiny", layers=4, width=8, vocab_size=8, family="albert")
    ids = np.arange(8)[None]
    batch = {"token_ids": ids, "type_ids": 0 * ids, "segment_ids": 1 + 0 * ids, "positions": ids}

    def gradient(scan):
        encoder = Encoder(dataclasses.replace(config, scan=scan))
        total = jax.grad(
            lambda p: (encoder.apply({"params": p}, batch, row_seeds(0, 0, 1)) ** 3).sum()
        )
        return jax.jit(total)(drawn(expected_params(encoder)))

    assert_trees_close(gradient(True), gradient(False), atol=1e-4, rtol=1e-4)


def test_a_student_starts_from_the_published_layers(tokenizer):
    config = preset("base", width=8, vocab_size=len(tokenizer))
    params = drawn(expected_params(MaskedLM(config)))
    student = student_of(Source("teacher", config, tokenizer, lambda: params))
    assert (student.config.family, student.config.type_count) == ("distilbert", 0)
    for own, theirs in enumerate([0, 2, 4, 7, 9, 11]):
        found = student.read_params()["encoder"][f"layer_{own}"]
        assert_trees_close(found, params["encoder"][f"layer_{theirs}"], atol=0)


@pytest.mark.slow
def test_distillation_leaves_the_teacher_alone_and_resumes_without_it(folders, tmp_path):
    teacher = tmp_path / "teacher"
    bert_jax.export(REFERENCE / "pretraining", teacher)
    keys = {"objective.teacher": teacher, "data.dir": folders / "pairs", "train.steps": 4}
    keys |= {"mesh.fsdp": 2, "train.accumulation": 2, "checkpoint.every": 2, "log.every": 1}
    config, run = configure("distilbert:small", keys), tmp_path / "run"
    bert_jax.run(config, run)
    whole = losses(run)
    paths.absolute(teacher).rmtree()
    paths.absolute(run / "checkpoints" / "4").rmtree()
    bert_jax.run(config, run)
    assert losses(run) == whole
    original = open_source(REFERENCE / "pretraining").read_params()
    assert_trees_close(
        open_source(run).read_params()["frozen_teacher"]["encoder"], original["encoder"], 0
    )
    assert bert_jax.export(run, tmp_path / "out") == "DistilBertForMaskedLM"


@pytest.mark.slow
def test_electra_trains_alike_on_any_mesh_and_exports_its_detector(folders, tmp_path, monkeypatch):
    keys = SMALL | {"data.dir": folders / "pairs", "train.steps": 2, "model.layers": 1}
    keys |= {"log.every": 1}
    split = {"mesh.fsdp": 2, "train.accumulation": 2}
    first = bert_jax.run(configure("electra:small", keys | split), tmp_path / "1")
    alone = devices.make_mesh(1, jax.devices()[:1])
    monkeypatch.setattr(devices, "make_mesh", lambda _: alone)
    second = bert_jax.run(configure("electra:small", keys), tmp_path / "2")
    np.testing.assert_allclose(losses(tmp_path / "1"), losses(tmp_path / "2"), rtol=1e-5)
    assert first["dev"] == pytest.approx(second["dev"], rel=1e-3)
    assert bert_jax.export(tmp_path / "1", tmp_path / "out") == "ElectraForPreTraining"
    assert json.loads((tmp_path / "out" / "config.json").read_text())["embedding_size"] == 16


@pytest.mark.parametrize(
    ("spec", "keys", "message"),
    [
        ("albert", {}, "--sentence-order"),
        ("ablation:bert", {"objective.name": "lm"}, "one-way"),
        ("ablation:bert", {"model.direction": "two_way"}, "one-way"),
        ("distilbert", {"objective.teacher": ""}, "no teacher"),
        ("distilbert", TEACHER | {"objective.distil_weights": "1,2"}, "Give three"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(spec, keys, message, folders):
    with pytest.raises(UserError, match=message):
        built(spec, folders / "pairs", keys)


def test_the_ablations_baseline_refuses_records_that_would_make_it_another_model(folders):
    with pytest.raises(UserError, match="without --no-nsp or --sentence-order"):
        built("ablation:bert", folders / "order", {})
    assert "sop_loss" in built("ablation:bert", folders / "order", {"data.pairs": "any"}).losses


@pytest.mark.parametrize(
    ("spec", "flags"),
    [
        ("roberta", "FacebookAI/roberta-base --no-nsp --max-length 512"),
        ("albert", "albert/albert-base-v2 --sentence-order --max-length 512"),
        ("ablation:bert", "google-bert/bert-base-uncased --max-length 128,512"),
    ],
)
def test_without_records_a_config_gives_the_command_that_makes_them(spec, flags, tmp_path):
    with pytest.raises(UserError, match=f"bert-jax prepare TEXT... --vocab {flags} "):
        bert_jax.run(configure(spec, {"data.dir": tmp_path / "none"}), tmp_path / "run")


def test_without_nsp_the_same_pairs_have_no_loss_of_their_own(folders):
    with_nsp, without = (built(f"ablation:{n}", folders / "pairs", {}) for n in ("bert", "no_nsp"))
    assert (set(with_nsp.losses), set(without.losses)) == ({"mlm_loss", "nsp_loss"}, {"mlm_loss"})
    assert_trees_close(next(with_nsp.batches(0)), next(without.batches(0)), atol=0)
