"""What `bert_jax.load` answers. `reference/queries.json` holds what transformers did."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import REFERENCE

import bert_jax
from bert_jax import UserError
from bert_jax.cli import main

KNOWN = json.loads((REFERENCE / "queries.json").read_text())
A, B = KNOWN["pair"]


@pytest.fixture(scope="module")
def models():
    names = "pretraining", "distilled_classifier", "distilled_span", "tagger"
    return [bert_jax.load(REFERENCE / name) for name in names]


def test_layers_attention_and_next_sentence_match_transformers(models):
    bert = models[0]
    (states, _) = bert.encode([(A, B), "other"], layers=[0, 1, -1])
    np.testing.assert_allclose(states, KNOWN["hidden_states"], atol=1e-4)
    np.testing.assert_allclose(bert.embed([(A, B), ""])[0], states[-1].mean(0), atol=1e-5)
    np.testing.assert_allclose(bert.attention(A, B).weights, KNOWN["attentions"], atol=1e-5)
    assert bert.next_sentence(A, B) == pytest.approx(KNOWN["next_sentence"], abs=1e-5)


def test_classes_ranks_answers_and_tags_match_transformers(models):
    _, classifier, reader, tagger = models
    found = classifier.classify([A, (A, B), B])[1]
    assert found.scores == pytest.approx(KNOWN["classes"], abs=1e-5)
    assert found.score == found.scores[found.label] == max(found.scores.values())
    ranked = classifier.rank(A, ["x", B, "y z"])
    assert [r.score for r in ranked] == sorted((r.score for r in ranked), reverse=True)
    odds = np.log(KNOWN["classes"]["POSITIVE"] / KNOWN["classes"]["NEGATIVE"])
    assert [r.score for r in ranked if (r.index, r.text) == (1, B)] == pytest.approx(
        [odds], abs=1e-4
    )
    assert vars(reader.answer(A, B)) == pytest.approx(KNOWN["answer"], abs=1e-5)
    assert [[s.start, s.end, s.label] for s in tagger.tag(KNOWN["sentence"])] == KNOWN["entities"]


def test_long_texts_are_windowed_or_cut_with_a_warning(models, tmp_path):
    bert, classifier, reader, _ = models
    text = " a\u0301b  cd. e\n" * 60
    with pytest.warns(UserWarning, match="1 text.* truncated to 64"):
        assert classifier.classify([text]) == classifier.classify([text + "more"])
    found = reader.answer("q", text)
    assert found.text and text[found.start : found.end] == found.text
    assert reader.answer("q", text, null_threshold=-1e9).text == ""
    together = bert.fill_mask(f"[MASK] {text} [MASK]")
    apart = bert.fill_mask(f"[MASK] {text}") + bert.fill_mask(f"{text} [MASK]")
    assert [c[0].score for c in together] == pytest.approx([c[0].score for c in apart], abs=1e-6)

    folder = shutil.copytree(REFERENCE / "tagger", tmp_path / "words")
    plain = (folder / "config.json").read_text().replace("I-X", "N").replace("B-X", "V")
    (folder / "config.json").write_text(plain)
    words = bert_jax.load(folder).tag(text)
    assert [word.text for word in words] == ["a\u0301b", "cd", ".", "e"] * 60
    assert all(text[word.start : word.end] == word.text for word in words)


def test_nothing_gives_nothing(models):
    bert, classifier, reader, tagger = models
    assert bert.encode([]) == classifier.classify([]) == classifier.rank("q", []) == []
    assert bert.embed([]).shape == (0, 16) and bert.encode([""])[0].shape == (2, 16)
    assert tagger.tag(" ") == [] and reader.answer("q", "").text == ""
    assert classifier.classify([""])[0].label in classifier.labels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bert: bert.classify(["a"]), r"no classifier \(it has: MLM head, next-sentence"),
        (lambda bert: bert.answer("a", "b"), "no question-answering head"),
        (lambda bert: bert.tag("a"), "no tagger"),
        (lambda bert: bert.embed("a"), "list of texts"),
        (lambda bert: bert.embed([float("nan")]), "nan, not a string"),
        (lambda bert: bert.embed(["a"], "sum"), "mean, cls, max"),
        (lambda bert: bert.encode(["a"], 3), "layers from 0"),
        (lambda bert: bert.attention("a").plot(0), "from 1 to 2"),
        (lambda bert: bert.probe(["a", "b"], [0, 1]), "5 texts or more"),
        (
            lambda bert: bert_jax.load("no/such-model"),
            "Check the spelling( and the network|. If the model is private)",
        ),
    ],
)
def test_a_mistake_says_what_to_do(models, call, message):
    with pytest.raises(UserError, match=message):
        call(models[0])


def test_a_probe_finds_what_is_there_and_the_plots_show_it(models):
    texts = [f"{a} {b} {c}" for a in "ab" for b in "cdefg" for c in "hijk"]
    probe = models[0].probe(texts, [text[0] for text in texts])
    noise = models[0].probe(texts, np.random.RandomState(0).permutation(40) % 2)
    assert (probe.baseline, len(probe.accuracy)) == (50, 3)
    assert probe.accuracy[0] > 90 and max(noise.accuracy) < 75
    assert probe.plot().axes[0].lines[0].get_ydata().tolist() == probe.accuracy
    maps = models[0].attention(A)
    np.testing.assert_array_equal(maps.plot(-1).axes[1].images[0].get_array(), maps.weights[1, 1])


def run(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def test_predict_gives_a_line_for_each_line(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bert_jax.cli.common.streaming._PORTION_CHARACTERS", 1)
    file = tmp_path / "texts"
    file.write_bytes(f"\ufeff{A} ||| {B}\r\n\r\n{A} ||| {B}".encode())
    first, empty, last = run(capsys, "predict", REFERENCE / "distilled_classifier", file)
    assert first["scores"] == pytest.approx(KNOWN["classes"], abs=1e-5)
    assert (empty, last) == ({"line": 2, "empty": True}, first | {"line": 3})

    line = json.dumps({"id": "q1", "Question": A, "context": B}).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line)))
    (found,) = run(capsys, "predict", REFERENCE / "distilled_span", "-")
    assert found == pytest.approx(KNOWN["answer"] | {"line": 1, "id": "q1"}, abs=1e-5)

    file.write_text(f"{KNOWN['sentence']}\na [MASK]\n")
    spans = run(capsys, "predict", REFERENCE / "tagger", file)[0]["spans"]
    assert [[s["start"], s["end"], s["label"]] for s in spans] == KNOWN["entities"]
    assert (
        main(["predict", str(REFERENCE / "pretraining"), str(file), f"--output={tmp_path}/o"]) == 1
    )
    assert "line 1: this model needs a [MASK]" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_embed_writes_the_originals_features(tmp_path, capsys):
    (tmp_path / "texts").write_text(f"{A} ||| {B}\n")
    arguments = "embed", REFERENCE / "pretraining", tmp_path / "texts"
    (found,) = run(capsys, *arguments, "--layers=-1,-2")
    token = found["features"][1]
    assert (found["linex_index"], token["token"], token["layers"][1]["index"]) == (0, A[0], -2)
    assert token["layers"][1]["values"] == pytest.approx(KNOWN["hidden_states"][1][1], abs=1e-4)
    run(capsys, *arguments, "--pooling=cls", "--output", tmp_path / "out")
    pooled = json.loads((tmp_path / "out").read_text())["embedding"]
    assert pooled == pytest.approx(KNOWN["hidden_states"][2][0], abs=1e-4)
    assert main([*map(str, arguments), f"--output={tmp_path / 'out'}"]) == 1


def test_predict_and_export_do_not_import_tensorflow(tmp_path):
    script = (
        "import sys; from bert_jax.cli import main; model, out = sys.argv[1:]\n"
        "assert main(['export', model, '--output', out]) == main(['predict', out, '-']) == 0\n"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", script, REFERENCE / "pretraining", tmp_path]
    assert b'"masks"' in subprocess.check_output(command, input=b"a [MASK]")


@pytest.mark.usefixtures("hub")
def test_sentence_transformers_models_match_their_library(tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", KNOWN["passages"]
    bert_jax.export(name, tmp_path)
    for source in name, tmp_path:
        with pytest.warns(UserWarning, match="truncated to 256"):
            vectors = bert_jax.load(source).embed(texts)
        np.testing.assert_allclose(vectors[:, :16], KNOWN["embeddings"], atol=1e-5)
    ranked = bert_jax.load("cross-encoder/ms-marco-MiniLM-L6-v2").rank(texts[0], texts[1:])
    assert [r.index for r in ranked] == [each["corpus_id"] for each in KNOWN["ranks"]]
    assert [r.score for r in ranked] == pytest.approx(
        [each["score"] for each in KNOWN["ranks"]], abs=1e-4
    )
