"""ONNX exports, run by ONNX Runtime against the modules that they were written from."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import DISTINCT, REFERENCE, SMALL, configure, expected, random_params, write_table

import bert_jax
from bert_jax import UserError
from bert_jax.cli import main
from bert_jax.families import FAMILIES, preset
from bert_jax.heads.embedding import Embedder
from bert_jax.heads.head import Head, Pooling
from bert_jax.heads.registry import model_of
from bert_jax.inference.bert import Bert
from bert_jax.model.config import LayerKind
from bert_jax.shipping import export as shipping
from bert_jax.shipping import onnx_files, trial
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source

pytestmark = pytest.mark.usefixtures("one_device")

HEADS = "", "classifier", "tagger", "span", "mlm", "chooser", "nsp"
SPARSE = "longformer", "big_bird"
# A window that the texts outgrow, and a length from which rotary positions are stretched.
CHANGES = {
    "modernbert": {"layer_kinds": (LayerKind("pre", "gated"), LayerKind("pre", "gated", window=3))},
    "nomic_bert": {"layer_kinds": (LayerKind("post", "gated", rope_growth=2, rope_length=16),)},
    "deberta-v2": {"block_settings": {"buckets": 8, "farthest": 32}},
    "eurobert": {"heads": 4, "key_heads": 2},
}
PAIRS = [("bert", head) for head in HEADS] + [("modernbert", "span")]
PAIRS += [(family, "mlm") for family in ("albert", "eurobert", "ultrabert")]
PAIRS += [
    (family, "classifier")
    for family in FAMILIES
    if family not in ("bert", "xlm-roberta", "camembert", *SPARSE)
]
if os.environ.get("BERT_JAX_TEST_EVERY_HEAD"):
    PAIRS = [
        (name, head)
        for name, family in FAMILIES.items()
        for head in HEADS
        if name not in SPARSE and (not head or any(head in parts for _, parts in family.classes))
        if (name, head) != ("albert", "nsp")  # Its only class with that head is one for MLM.
    ]


def random_source(tokenizer, family, kind):
    shape = {"layers": 2, "width": 16, "heads": 2, "vocab_size": 64, "max_positions": 48}
    config = preset("tiny", family=family, **shape | CHANGES.get(family, {}))
    head = Head(kind, ("a", "b", "c") * (kind in ("classifier", "tagger")))
    params = random_params(model_of(config, head) if kind else Embedder(config))
    if kind == "chooser":  # Its single output would vary too little in some families.
        params[kind]["kernel"] = 4 * params[kind]["kernel"]
    return Source(family, config, tokenizer, lambda: dict(params), head=head)


@pytest.mark.parametrize(("family", "kind"), PAIRS)
def test_the_runtime_gives_our_outputs_on_padded_batches(family, kind, tokenizer, tmp_path):
    source = random_source(tokenizer, family, kind)
    model = onnx_files.portable(source, encoder_only=False)
    onnx_files.write(model, file := tmp_path / "model.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    ours, theirs = trial.outputs(source, model, onnx_files.Session(file))
    assert ours.std() > 0.01 and ("last_hidden_state" in model.outputs) == (not kind)
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_the_weights_of_a_large_model_lie_beside_its_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_MOST_BYTES_INSIDE", 0)
    bert_jax.export(REFERENCE / "pretraining", tmp_path / "out", onnx=True, int8=True)
    files = {file.name: file.stat() for file in (tmp_path / "out/onnx").iterdir()}
    assert set(files) == {"model.onnx", "model.onnx_data", "model_quantized.onnx"}
    assert len({each.st_mode for each in files.values()}) == 1


def test_the_runtime_gives_the_states_of_transformers(tmp_path):
    bert_jax.export(REFERENCE / "pretraining", tmp_path / "out", encoder_only=True, onnx=True)
    known, session = expected(), onnx_files.Session(tmp_path / "out/onnx/model.onnx")
    places = np.arange(known["ids"].shape[1])
    mask = places < known["lengths"][:, None]
    inputs = {"input_ids": known["ids"], "attention_mask": mask}
    inputs["token_type_ids"] = (places >= known["first_lengths"][:, None]) & mask
    found = session({name: values.astype(np.int64) for name, values in inputs.items()})
    np.testing.assert_allclose(found[mask], known["pretraining/hidden_states"][-1][mask], atol=1e-4)


@pytest.mark.parametrize("family", SPARSE)
def test_a_family_that_cannot_be_written_is_refused_by_name(family, tokenizer):
    with pytest.raises(UserError, match=f"family {family}.*sparse attention.*without --onnx"):
        onnx_files.portable(random_source(tokenizer, family, ""), encoder_only=True)


def printed_by_card(folder):
    """It runs the last block of the model card, and gives what that prints."""
    *_, code = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    as_json = (
        "import json\nshow = print\nprint = lambda x: show(json.dumps([y.tolist() for y in x]))\n"
    )
    command = [os.environ.get("BERT_JAX_TEST_SERVER", sys.executable), "-c", as_json + code]
    return list(map(np.array, json.loads(subprocess.check_output(command, cwd=folder))))


def test_the_card_runs_an_embedding_model_with_its_dense_layer(tmp_path):
    source = open_source(REFERENCE / "pretraining")
    layer = {"kernel": np.random.default_rng(0).normal(size=(source.config.width, 6)).astype("f4")}
    params = {"encoder": source.read_params()["encoder"], "projection": {"0": layer}}
    head = Head(pooling=Pooling(normalize=True, steps=("Tanh",)))
    source = dataclasses.replace(source, read_params=lambda: params, head=head)
    shipping.export_onnx(source, tmp_path / "out", False, False, None)
    _, vectors = printed_by_card(tmp_path / "out")
    np.testing.assert_allclose(vectors, Bert(source).embed(["A text.", "Another."]), atol=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret_place")
    rows = [[text, f"private{i % 3}"] for i, text in enumerate(DISTINCT)]
    table = write_table(folder / "customers.csv", [["text", "label"], *rows])
    keys = {"data.train": table, "data.dev": table, "data.max_length": 24}
    bert_jax.run(configure("classify", SMALL | keys), folder / "run")
    return folder / "run"


def test_an_int8_export_is_scored_and_has_nothing_of_the_users(run, tmp_path, messages):
    assert main(["export", str(run), f"--output={(out := tmp_path / 'out')}", "--int8"]) == 0
    assert re.search(r"dev f1\n.*model.onnx .* 100.00\n.*quantized.onnx .* 100.00", messages.text)
    files = {str(file.relative_to(out)): file for file in out.rglob("*") if file.is_file()}
    assert files.keys() == {
        *("README.md", "config.json", "model.safetensors", "vocab.txt", "tokenizer.json"),
        *("tokenizer_config.json", "special_tokens_map.json"),
        *("onnx/model.onnx", "onnx/model_quantized.onnx"),
    }
    sizes = [files[f"onnx/{name}.onnx"].stat().st_size for name in ("model", "model_quantized")]
    assert sizes[1] < 0.8 * sizes[0]
    for name, file in files.items():
        assert not re.search(rb"secret_place|customers|pytest-of", file.read_bytes()), name
    card = files["README.md"].read_text()
    assert "private" not in card and "| f1 | 100 |" in card and "| train.steps | 150 |" in card
    assert json.loads(files["tokenizer_config.json"].read_text())["model_max_length"] == 24

    (logits,), texts = printed_by_card(out), ["A text.", "Another."]
    for model in run, out:
        scores = [list(each.scores.values()) for each in bert_jax.load(model).classify(texts)]
        np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(1)[:, None], scores, 1e-3)


def test_a_file_that_is_wrong_is_not_kept(run, tmp_path, monkeypatch):
    def quantise(model, file, target):
        broken = onnx.load(file)
        for tensor in broken.graph.initializer:
            if len(tensor.dims) == 2:
                tensor.raw_data = bytes(len(tensor.raw_data))
        onnx.save(broken, target)

    monkeypatch.setattr(onnx_files, "quantise", quantise)
    with pytest.raises(UserError, match=r"loses \d+.\d+ points of dev f1, and the margin is 6.2"):
        bert_jax.export(run, tmp_path / "out", int8=True)
    with pytest.raises(UserError, match="have a cosine of only"):
        bert_jax.export(REFERENCE / "tagger", tmp_path / "out", int8=True)
    monkeypatch.setattr("bert_jax.model.graph.Graph.gelu", lambda self, x: x)
    with pytest.raises(UserError, match="differ from its own"):
        bert_jax.export(REFERENCE / "tagger", tmp_path / "out", onnx=True)
    assert not list(tmp_path.iterdir())


def test_int8_is_not_kept_unscored_where_a_score_was_due(run, tmp_path, request):
    table = run.parent / "customers.csv"
    moved = table.rename(run.parent / "moved.csv")
    request.addfinalizer(lambda: moved.rename(table))
    with pytest.raises(UserError, match=r"(?s)customers.csv.*export the run without --int8"):
        bert_jax.export(run, tmp_path / "out", int8=True)
    bert_jax.export(run, tmp_path / "plain")
    with pytest.raises(UserError, match="Leave out --margin"):
        bert_jax.export(tmp_path / "plain", tmp_path / "out", int8=True, margin=3)
    assert not (tmp_path / "out").exists()
    bert_jax.export(tmp_path / "plain", tmp_path / "out", int8=True)
    assert (tmp_path / "out/onnx/model_quantized.onnx").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    for name in "onnx_files", "trial", "export":
        monkeypatch.delitem(sys.modules, f"bert_jax.shipping.{name}")
        monkeypatch.delattr(f"bert_jax.shipping.{name}")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"needs onnxruntime.*\[onnx\]"):
        bert_jax.export(REFERENCE / "tagger", tmp_path / "out", onnx=True)
