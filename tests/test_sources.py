"""Loading weights, and querying them."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import REFERENCE, assert_trees_close, configure

import bert_jax
from bert_jax import UserError
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.encoder import Encoder
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import expected_params

QUERY = "bert.encoder.layer.1.attention.self.query.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(REFERENCE / "pretraining", tmp_path / "model")


@pytest.fixture(scope="module")
def bert():
    return bert_jax.load(REFERENCE / "pretraining")


def rewrite(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != QUERY}, f"lacks the weight {QUERY[5:]}"),
        (lambda t: t | {QUERY: np.zeros((3, 3), "f")}, f"{QUERY[5:]} has shape"),
        (lambda t: t | {QUERY.replace("1", "2"): t[QUERY]}, "layer.2.*no place"),
        (
            lambda t: {k: v for k, v in t.items() if "transform.dense" not in k},
            "lacks.*transform.dense",
        ),
    ],
)
def test_loading_is_strict(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(UserError, match=message):
        bert_jax.load(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model_type", "gpt2", "gpt2"),
        ("is_decoder", True, "is_decoder"),
        ("vocab_size", 50, "58 tokens.*50 rows"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(folder, key, value, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(UserError, match=message):
        bert_jax.load(folder)


def test_damaged_files_are_refused(folder):
    (folder / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(UserError, match="model.safetensors is damaged"):
        bert_jax.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pytorch_model.bin is damaged"):
        bert_jax.load(folder)


def test_old_names_and_half_precision_load(folder, bert):
    def old(name):
        return (
            name.removeprefix("bert.")
            .replace("Norm.weight", "Norm.gamma")
            .replace("Norm.bias", "Norm.beta")
        )

    rewrite(folder, lambda tensors: {old(k): v.astype(np.float16) for k, v in tensors.items()})
    assert_trees_close(bert_jax.load(folder).params, bert.params, atol=2e-3)


def test_a_step_of_a_workdir_is_picked_and_warm_starts(trained, pretraining, tmp_path):
    at_6, last = (open_source(name).read_params() for name in (f"{trained}@6", trained))
    assert np.abs(at_6["mlm"]["bias"] - last["mlm"]["bias"]).max() > 1e-3
    still = {"init": f"{trained}@6", "optimizer.learning_rate": 0, "train.steps": 1}
    bert_jax.run(configure("tiny_cpu", pretraining | still), tmp_path)
    assert_trees_close(open_source(tmp_path).read_params(), at_6, atol=0)
    with pytest.raises(UserError, match=r"Pick one of \[6, 10, 12\]"):
        open_source(f"{trained}@7")


def test_encode_gives_each_text_what_it_gets_alone(bert):
    texts = ["a cat", "", "the dog sat on a log by the mat", "ran"] * 40
    together = bert.encode(texts)
    for text, states in zip(texts[-4:], together[-4:], strict=True):
        assert states.shape == (len(bert.tokenize(text).ids), 16)
        np.testing.assert_allclose(states, bert.encode([text])[0], atol=1e-5)
    assert bert.encode([]) == []
    with pytest.warns(UserWarning, match="truncated to 64 tokens"):
        assert len(bert.encode(["a " * 100])[0]) == 64
    with pytest.raises(UserError, match="list of texts"):
        bert.encode("a cat")


def test_fill_mask_ranks_real_tokens_only(bert):
    first, second = bert.fill_mask("a [MASK] b[MASK].", top_k=100)
    scores = [candidate.score for candidate in first]
    assert len(scores) == 58  # The table has 64 rows.
    assert scores == sorted(scores, reverse=True)
    assert sum(scores) == pytest.approx(1, abs=1e-5)
    assert first != second
    with pytest.raises(UserError, match=r"no \[MASK\]"):
        bert.fill_mask("a cat")
    with pytest.raises(UserError, match="no MLM head"):
        bert_jax.load(REFERENCE / "tagger").fill_mask("[MASK]")


def test_inference_does_not_import_tensorflow(trained):
    code = "import sys, bert_jax; bert_jax.load(sys.argv[1]).encode(['a'])"
    code += "; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, trained], text=True) == "False\n"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"direction": "two_way"},
        {"shared_layers": True},
        {"first_norm": False, "layer_kinds": (LayerKind(norm="pre"), LayerKind(mlp="gated"))},
    ],
)
def test_the_expected_shapes_are_those_of_a_whole_initialisation(fields):
    model = Encoder(EncoderConfig(layers=5, width=8, heads=2, mlp_width=12, **fields))
    batch = dict.fromkeys(("token_ids", "type_ids", "positions", "segment_ids"), np.int32([[1]]))
    assert expected_params(model) == jax.eval_shape(model.init, jax.random.key(0), batch)["params"]
