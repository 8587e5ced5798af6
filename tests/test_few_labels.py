"""No labels, few labels and wrong labels."""

import dataclasses
import json
import os
import shutil
import subprocess

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import linear_model
from support import REFERENCE, configure, json_lines, phrases, random_params, write_table

import bert_jax
from bert_jax import UserError
from bert_jax.cli import main
from bert_jax.data import splitting
from bert_jax.families import preset
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.head import Head
from bert_jax.inference.bert import Bert
from bert_jax.scoring import linear
from bert_jax.storage import mean_classifier
from bert_jax.storage.export import export
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source

pytestmark = pytest.mark.usefixtures("one_device")

NAMES = "cats", "dogs", "mats"
ROWS = [[f"{name} {name} {name} {text}", name] for name in NAMES for text in phrases(8)]


def few_labels(embedder, folder, rows=ROWS, **keys):
    table = write_table(folder / "few.csv", [["text", "label"], *rows])
    return configure("classify", {"init": embedder, "data.train": table} | keys)


@pytest.fixture(scope="module")
def run(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    config = few_labels(embedder, folder)
    return folder / "run", config, bert_jax.run(config, folder / "run")


def test_few_rows_are_all_trained_on_and_scored_out_of_fold(run):
    folder, config, results = run
    assert (results["dev"]["folds"], results["dev"]["examples"]) == (5, len(ROWS))
    assert results["dev"]["accuracy"] > 70 and "overlap" not in results["dev"]
    assert results["dev"]["loss"] <= results["dev_at_start"]["loss"]
    lines = json_lines(folder / "dev_predictions.jsonl")
    assert [[line["text"], line["gold"]] for line in lines] == ROWS
    identities = [splitting.of_texts([text]) for text, _ in ROWS]
    assert splitting.are_among(identities, open_source(folder).data.read_texts()).all()
    assert bert_jax.run(config, folder) == results
    with pytest.raises(UserError, match="was trained on all of"):
        bert_jax.run(configure("classify", {"mode": "eval"}), folder)
    config = configure("classify", {"init": config.init, "data.train": config.data.train})
    config.train.epochs = 30
    with pytest.raises(UserError, match="cannot be extended"):
        bert_jax.run(config, folder)


def test_no_fold_sees_its_own_labels_and_a_harmful_tuning_is_dropped(embedder, tmp_path):
    """Labels that are noise can be learnt by heart, and not predicted."""
    rows = [[text, i % 2] for i, text in enumerate(phrases(24, seed=1))]
    keys = {"optimizer.learning_rate": 1e-2, "train.steps": 40, "train.calibrate": False}
    results = bert_jax.run(few_labels(embedder, tmp_path, rows, **keys), tmp_path / "run")
    scores = [results[name] for name in ("dev", "dev_at_start", "dev_last") if name in results]
    assert all(each["accuracy"] < 80 for each in scores)
    assert results["dev"]["f1"] == max(each["f1"] for each in scores)
    last = bert_jax.load(f"{tmp_path / 'run'}@40").classify([text for text, _ in rows])
    assert np.mean([x.label == str(label) for x, (_, label) in zip(last, rows, strict=True)]) > 0.9


@hypothesis.given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1), st.randoms())
def test_folds_keep_twins_together_and_share_out_each_class(rows, rng):
    def folds(rows):
        texts = [splitting.of_texts([f"{'aA'[upper]}{number}"]) for number, upper in rows]
        return splitting.Pool(texts, [str(number % 3) for number, _ in rows]).folds(4).tolist()

    by_number = set(zip((number for number, _ in rows), folds(rows), strict=True))
    assert len(by_number) == len({number for number, _ in rows})
    for label in range(3):
        counts = np.bincount([fold for n, fold in by_number if n % 3 == label] or [0], minlength=4)
        assert np.ptp(counts) <= 1
    rng.shuffle(rows)
    assert set(zip((number for number, _ in rows), folds(rows), strict=True)) == by_number


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [1, 3]])
def test_the_regression_is_that_of_scikit_learn_with_a_logit_for_every_class(present):
    rng = np.random.default_rng(0)
    vectors, classes = 7 + 3 * rng.normal(size=(40, 5)), np.resize(present, 40)
    kernel, bias = linear.fit(vectors, classes, 4, 2.0)
    scaled = (vectors - vectors.mean(0)) / np.sqrt(vectors.var(0).sum())
    theirs = linear_model.LogisticRegression(C=2).fit(scaled, classes).predict_proba(scaled)
    np.testing.assert_allclose(softmax(vectors @ kernel + bias, 1)[:, present], theirs, atol=1e-4)


def mean_source(family, tokenizer):
    shape = {"layers": 1, "width": 16, "heads": 2, "vocab_size": 64, "max_positions": 48}
    config = preset("tiny", family=family, position_offset=2 * (family == "mpnet"), **shape)
    config = dataclasses.replace(config, summary=mean_classifier.summary_for(config))
    params = random_params(Classifier(config, 3))
    return Source(family, config, tokenizer, lambda: params, head=Head("classifier", NAMES))


def scores_of(model, texts):
    return np.array([list(each.scores.values()) for each in model.classify(texts)])


@pytest.mark.parametrize(
    ("family", "class_name"),
    [("distilbert", "DistilBertForSequenceClassification"), ("albert", "AlbertModel")],
)
def test_a_classifier_of_the_mean_survives_its_export(family, class_name, tokenizer, tmp_path):
    source, texts = mean_source(family, tokenizer), phrases(6)
    assert export(source, tmp_path / "out") == class_name
    ours, back = scores_of(Bert(source), texts), bert_jax.load(tmp_path / "out")
    assert back.labels == NAMES and ours.std(0).min() > 1e-3
    np.testing.assert_allclose(scores_of(back, texts), ours, atol=1e-4)


PEER = """
import json, sys, sentence_transformers, transformers
few, modules, nli, *texts = sys.argv[1:]
rows = transformers.pipeline("text-classification", few, top_k=None)(texts)
found = [[[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in rows]]
found.append(sentence_transformers.SentenceTransformer(modules).encode(texts).tolist())
judge = transformers.pipeline("zero-shot-classification", nli)
for multi_label in False, True:
    rows = judge(texts, ["cats", "dogs", "mats"], multi_label=multi_label)
    found.append([[s for _, s in sorted(zip(x["labels"], x["scores"]))] for x in rows])
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def nli(tokenizer, tmp_path_factory):
    source, folder = mean_source("bert", tokenizer), tmp_path_factory.mktemp("nli") / "model"
    head = Head("classifier", ("contradiction", "neutral", "entailment"))
    config = dataclasses.replace(source.config, summary="cls")
    export(dataclasses.replace(source, config=config, head=head), folder)
    return folder


def test_transformers_agrees_on_few_labels_and_on_none(run, nli, tokenizer, tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name an interpreter with transformers")
    bert_jax.export(run[0], tmp_path / "few")
    export(in_modules := mean_source("mpnet", tokenizer), tmp_path / "modules")
    texts, folders = ["cats on a log", "a dog"], [tmp_path / "few", tmp_path / "modules", nli]
    few, logits, *judged = json.loads(subprocess.check_output([peer, "-c", PEER, *folders, *texts]))
    np.testing.assert_allclose(scores_of(bert_jax.load(run[0]), texts), few, atol=1e-4)
    np.testing.assert_allclose(scores_of(Bert(in_modules), texts), softmax(logits, 1), atol=1e-4)
    for multi_label, theirs in zip((False, True), judged, strict=True):
        ours = bert_jax.load(nli).classify(texts, labels=NAMES, multi_label=multi_label)
        np.testing.assert_allclose([list(x.scores.values()) for x in ours], theirs, atol=1e-5)


def test_an_embedding_model_takes_the_nearest_name_or_description(embedder, tmp_path):
    model, texts = bert_jax.load(embedder), ["the cat sat", "a log", "by"]
    described = {"a=b": "a log", "second": "by", "the_cat_sat": "the cat sat"}
    assert [x.label for x in model.classify(texts, labels=described)] == [
        "the_cat_sat",
        "a=b",
        "second",
    ]
    assert model.classify([], labels=NAMES) == []
    (names := tmp_path / "names.txt").write_text("\ufeffwood = a log\r\nby\r\nthe_cat_sat\r\n")
    table = write_table(tmp_path / "new.csv", [["text"], *([x] for x in texts)])
    flags = f"--labels={names}", f"--output={tmp_path / 'out.jsonl'}"
    assert main(["predict", str(embedder), str(table), *flags]) == 0
    found = [line["prediction"] for line in json_lines(tmp_path / "out.jsonl")]
    assert found == ["the_cat_sat", "wood", "by"]
    assert main(["predict", str(embedder), str(table), "--labels=by,wood=a log, or two"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"labels": ["a", "a"]}, "repeated"),
        ({"labels": ["a"]}, "two labels or more"),
        ({"labels": "a,b"}, "list of texts"),
        ({"labels": NAMES, "template": "It is."}, "has no {}"),
        ({"labels": NAMES, "multi_label": True}, "NLI model"),
        ({"template": "{}"}, "go with labels"),
    ],
)
def test_labels_that_cannot_be_followed_are_refused(embedder, arguments, cause):
    with pytest.raises(UserError, match=cause):
        bert_jax.load(embedder).classify(["a"], **arguments)


def test_a_model_that_cannot_take_labels_says_which_can(run):
    for source in REFERENCE / "pretraining", run[0]:
        with pytest.raises(UserError, match="neither an embedding model nor an NLI model"):
            bert_jax.load(source).classify(["a"], labels=NAMES)


def test_errors_lists_the_swapped_labels_first(run, tmp_path, capsys, messages):
    shutil.copytree(run[0], folder := tmp_path / "run")
    stored = json.loads((folder / "config.json").read_text())
    rows = [["text", "label"], *map(list, ROWS)]
    rows[2][1], rows[20][1] = "dogs", "cats"
    stored["config"]["data"]["train"] = str(table := write_table(tmp_path / "few.csv", rows))
    (folder / "config.json").write_text(json.dumps(stored))
    assert main(["errors", str(folder), "--top=2"]) == 0
    *_, first, second = capsys.readouterr().out.strip().splitlines()
    found = {(words[0], *words[2:4]) for words in map(str.split, (first, second))}
    assert found == {("3", "dogs", "cats"), ("21", "cats", "mats")}
    table.unlink()
    assert main(["errors", str(folder)]) == 0 and "are not checked" in messages.text
