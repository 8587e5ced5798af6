"""Weights out to Hugging Face's format, and in from TensorFlow 1 and from shards."""

import json
import os
import pathlib
import shutil
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import REFERENCE, WORDS, assert_trees_close, configure

import bert_jax
from bert_jax import UserError, core
from bert_jax.runtime.process import tensorflow
from bert_jax.storage.locations import locate
from bert_jax.storage.lookup import open_source

pytestmark = pytest.mark.usefixtures("one_device")

TEXTS = [f"{a} {b}" for a, b in zip(WORDS, WORDS[::-1], strict=True)]
TRAINING = {
    "classes": ("classify", [(text, "Früh" if text < "m" else "late") for text in TEXTS]),
    "number": ("classify", [(text, "a", 100 + 7.5 * len(text)) for text in TEXTS]),
    "tagger": ("ner", [(text.split(), ["B-X", "O"]) for text in TEXTS]),
    "span": ("squad:v2.0", [("q", text, text[: 3 * (i % 2)]) for i, text in enumerate(TEXTS)]),
    "chooser": ("swag", [(text, WORDS[:4], np.int64(i % 4)) for i, text in enumerate(TEXTS)]),
}


def tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def runs(trained, tmp_path_factory):
    """A workdir for each head, trained on examples from memory."""
    found = {"pretraining": trained}
    for name, (spec, examples) in TRAINING.items():
        settings = {
            "init": trained,
            "train.steps": 3,
            "train.batch_size": 4,
            "data.max_length": 200,
        }
        settings |= {"data.target": "number"} if name == "number" else {}
        found[name] = tmp_path_factory.mktemp(name)
        config = configure(spec, settings | {"optimizer.learning_rate": 0.03})
        results = bert_jax.run(config, found[name], train=examples, dev=iter(examples))
        assert results["dev"]["examples"] == len(examples)
    return found


@pytest.mark.parametrize(
    "name", ["pretraining", "tagger", "distilled_classifier", "distilled_span"]
)
def test_an_export_has_what_transformers_itself_wrote(name, tmp_path):
    kind = bert_jax.export(REFERENCE / name, tmp_path)
    theirs = tensors(REFERENCE / name)
    theirs.pop("cls.predictions.decoder.bias", None)  # A tied copy.
    assert_trees_close(tensors(tmp_path), theirs, atol=0)
    ours, theirs = (
        json.loads((f / "config.json").read_text()) for f in (tmp_path, REFERENCE / name)
    )
    assert [kind] == theirs["architectures"]
    assert {k for k in ours if ours[k] != theirs.get(k)} <= {"bert_jax", "hidden_act", "label2id"}


@pytest.mark.slow
def test_every_head_comes_back_as_it_was(runs, tmp_path):
    for name, run in runs.items():
        bert_jax.export(run, tmp_path / name)
        before, after = open_source(run), open_source(tmp_path / name)
        assert (after.head.labels, after.tokenizer.fingerprint) == (
            before.head.labels,
            before.tokenizer.fingerprint,
        )
        if name != "pretraining":
            assert after.head.max_length == before.head.max_length == 200
        if name == "span":
            assert after.thresholds == before.thresholds and after.thresholds.null_threshold
        if name != "number":
            assert_trees_close(after.read_params(), before.read_params(), atol=0)
    before, after = (
        bert_jax.load(s).classify([("a", "a")])[0] for s in (runs["number"], tmp_path / "number")
    )
    assert 100 < after.score == pytest.approx(before.score, abs=1e-4)
    assert sum(
        each.score for each in bert_jax.load(tmp_path / "chooser").choose("a", WORDS)
    ) == pytest.approx(1)


def test_transformers_loads_every_head_and_computes_the_same(runs, tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    sources = runs | {"distilled": REFERENCE / "distilled_classifier", "encoder": runs["classes"]}
    for name, source in sources.items():
        bert_jax.export(source, tmp_path / name, encoder_only=name == "encoder")
    a, b = "The Café sat.", "on a mät 猫"
    script = pathlib.Path(__file__).with_name("peer_process.py")
    theirs = json.loads(
        subprocess.check_output([peer, script, a, b, *(tmp_path / n for n in sources)])
    )
    for (name, source), known in zip(sources.items(), theirs, strict=True):
        bert = bert_jax.load(source)
        assert (known["problems"], known["ids"]) == ([], bert.tokenize(a, b).ids), name
        np.testing.assert_allclose(bert.encode([(a, b)])[0], known["hidden"], atol=1e-4)
        tokens = bert.tokenize(a, b)
        example = core.Example(np.array(tokens.ids), tokens.type_ids.count(0))
        batch = core.lay_out([example], [[0]], len(tokens.ids), 1)
        batch["mlm_places"] = batch["positions"]
        model = {
            "pretraining": core.PretrainingModel(bert.config),
            "tagger": core.TokenClassifier(bert.config, len(bert.labels), "tagger"),
            "span": core.TokenClassifier(bert.config, 2, "span"),
            "chooser": core.Classifier(bert.config, 1, "chooser"),
        }.get(name, core.Classifier(bert.config, len(bert.labels)))
        ours = jax.jit(model.apply)({"params": bert.params}, batch)
        if name == "pretraining":
            ours = np.concatenate([ours[0].T.ravel(), ours[1].ravel()])
        elif name in ("span", "number"):
            ours = ours[0].T if name == "span" else bert.classify([(a, b)])[0].score
        if name != "encoder":
            np.testing.assert_allclose(np.ravel(ours), known["logits"], atol=1e-4, err_msg=name)
        if name in ("classes", "tagger"):
            assert known["labels"] == list(bert.labels)


def test_what_transformers_cannot_represent_is_refused_by_name(runs, tmp_path):
    for key, value, message in (
        ("positions", "alibi", "model.positions=alibi"),
        ("read_layers", [0], "model.read_layers"),
    ):
        run = shutil.copytree(runs["classes"], tmp_path / key)
        stored = json.loads((run / "config.json").read_text())
        stored["encoder"][key] = value
        (run / "config.json").write_text(json.dumps(stored))
        with pytest.raises(UserError, match=message):
            bert_jax.export(run, tmp_path / "out")
    assert bert_jax.export(run, tmp_path / "out", encoder_only=True) == "BertModel"
    with pytest.raises(UserError, match="is not empty"):
        bert_jax.export(runs["tagger"], tmp_path / "out")


def test_examples_from_memory_predict_resume_and_are_checked(runs, trained, tmp_path):
    config = configure("classify", {"init": runs["classes"], "mode": "predict"})
    bert_jax.run(config, tmp_path / "test", test=TEXTS)
    lines = (tmp_path / "test" / "test_predictions.jsonl").read_text().splitlines()
    scores = [each.score for each in bert_jax.load(runs["classes"]).classify(TEXTS)]
    assert [json.loads(line)["score"] for line in lines] == pytest.approx(scores, abs=1e-5)

    config = configure("adapt", {"init": trained, "train.steps": 1, "data.max_length": 16})
    first = bert_jax.run(config, tmp_path / "adapt", train=TEXTS)
    assert bert_jax.run(config, tmp_path / "adapt", train=TEXTS) == first
    for spec, examples in (
        ("classify", [("a", "b"), "c"]),
        ("ner", [(["a"], ["O"]), (["b c"], ["O"])]),
    ):
        with pytest.raises(UserError, match="train example 2 is"):
            bert_jax.run(configure(spec, {"init": trained}), tmp_path / spec, train=examples)


def test_sharded_safetensors_load(tmp_path):
    folder = shutil.copytree(REFERENCE / "pretraining", tmp_path / "model")
    whole, index = tensors(folder), {}
    (folder / "model.safetensors").unlink()
    for shard in range(2):
        some = dict(list(whole.items())[shard::2])
        safetensors.numpy.save_file(some, folder / f"model-{shard}-of-2.safetensors")
        index |= dict.fromkeys(some, f"model-{shard}-of-2.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert_trees_close(
        *(open_source(f).read_params() for f in (folder, REFERENCE / "pretraining")), atol=0
    )
    (folder / "model-1-of-2.safetensors").unlink()
    with pytest.raises(UserError, match="lists model-1-of-2"):
        bert_jax.load(folder)


def write_as_google(source, folder):
    """A Hugging Face model under the names of Google's release, with one of Adam's slots."""
    stored = {
        "global_step": np.int64(0),
        "bert/pooler/dense/kernel/adam_m": np.zeros(1, np.float32),
    }
    for name, value in tensors(source).items():
        name = name.replace("layer.", "layer_").replace(".", "/")
        for theirs, googles in [
            ("LayerNorm/weight", "LayerNorm/gamma"),
            ("LayerNorm/bias", "LayerNorm/beta"),
            ("_embeddings/weight", "_embeddings"),
            ("predictions/bias", "predictions/output_bias"),
            ("relationship/weight", "relationship/output_weights"),
            ("relationship/bias", "relationship/output_bias"),
            ("/weight", "/kernel"),
        ]:
            name = name.replace(theirs, googles)
        if "decoder" not in name and "position_ids" not in name:
            stored[name] = value.T if name.endswith("kernel") else value
    tensorflow().raw_ops.SaveV2(
        prefix=str(folder / "bert_model.ckpt"),
        tensor_names=list(stored),
        shape_and_slices=[""] * len(stored),
        tensors=list(stored.values()),
    )
    shutil.copy(source / "vocab.txt", folder)
    shutil.copy(source / "config.json", folder / "bert_config.json")


@pytest.mark.parametrize("folder_name", ["plain", "bert [v2]"])
def test_a_tensorflow_1_checkpoint_loads_by_folder_or_prefix(tmp_path, folder_name):
    (folder := tmp_path / folder_name).mkdir()
    write_as_google(REFERENCE / "pretraining", folder)
    for name in folder, folder / "bert_model.ckpt":
        assert_trees_close(
            *(open_source(s).read_params() for s in (name, REFERENCE / "pretraining")), atol=0
        )
    next(folder.glob("*.data-*")).write_bytes(b"cut")
    with pytest.raises(UserError, match="bert_model.ckpt cannot be read"):
        bert_jax.load(folder)


@pytest.mark.usefixtures("hub")
def test_real_tensorflow_1_checkpoints(real_data, tmp_path):
    toy = bert_jax.load(real_data / "formats/tf1_checkpoint_toy")
    assert len(toy.fill_mask("all work and no [MASK]")[0]) == 5

    tiny, index = "google/bert_uncased_L-2_H-128_A-2", real_data / "formats/tf1_index_only"
    write_as_google(pathlib.Path(locate(tiny, weights=True)), tmp_path)
    shutil.copy(index / "bert_config.json", tmp_path)
    ours, googles = (
        {
            (name, tuple(shape))
            for name, shape in tensorflow().train.list_variables(str(f / "bert_model.ckpt"))
        }
        for f in (tmp_path, index)
    )
    assert {name for name, _ in ours ^ googles} <= {
        "global_step",
        "bert/pooler/dense/kernel/adam_m",
    }
    assert bert_jax.load(tmp_path).fill_mask("A [MASK].") == bert_jax.load(tiny).fill_mask(
        "A [MASK]."
    )
