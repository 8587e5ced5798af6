import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval import scheme
from sklearn import metrics

from bert_jax.cli import main
from bert_jax.io.datasets.squad import Question
from bert_jax.scoring.classification import (
    best_thresholds,
    class_scores,
    label_set_scores,
    regression_scores,
    scores_by_class,
)
from bert_jax.scoring.entities import as_bio, entities, entity_scores, standard_tags, tags_of_model
from bert_jax.scoring.squad import best_threshold, squad_scores

TAG = st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("A", "B-C"))])


def question(number, *answers):
    return Question("file", str(number), "?", "context", tuple((0, text) for text in answers))


@given(
    st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=10), min_size=1, max_size=4),
    st.sampled_from(["{0}-{1}", "{0}_{1}", "{0}{1}", "{1}-{0}", "{1}_{0}", "{0}"]),
)
def test_entity_scores_agree_with_seqeval_in_every_spelling(sentences, spelling):
    def spelt(tag):
        return tag if tag == "O" else spelling.format(tag[0], tag[2:].replace("-", ""))

    sentences = [*sentences, [("O", "O"), ("B-A", "B-A"), ("I-A", "E-A")]]
    both = [[[spelt(pair[side]) for pair in own] for own in sentences] for side in (0, 1)]
    standard = standard_tags({tag for side in both for own in side for tag in own}, False)
    found = [[entities([standard[tag] for tag in own]) for own in side] for side in both]
    ours, suffix = entity_scores(*found), spelling.startswith("{1}")
    with warnings.catch_warnings(action="ignore"):
        for name in "precision", "recall", "f1":
            theirs = getattr(seqeval, f"{name}_score")(*both, suffix=suffix)
            assert ours[name] == pytest.approx(100 * theirs)
    assert entities(as_bio(found[0][0], 10)) == found[0][0]


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("IOB1", "I-A I-A B-A O I-B"),
        ("IOB2", "B-A I-A B-A O B-B"),
        ("IOE1", "I-A E-A I-A O I-B"),
        ("IOE2", "I-A E-A E-A O E-B"),
        ("IOBES", "B-A E-A S-A O S-B"),
        ("BILOU", "B-A L-A U-A O U-B"),
    ],
)
def test_each_of_seqevals_schemes_gives_its_entities(name, tags):
    (theirs,) = scheme.Entities([tags.split()], getattr(scheme, name)).entities
    standard = standard_tags(tags.split(), False)
    ours = entities([standard[tag] for tag in tags.split()])
    assert (
        ours == [(e.tag, e.start, e.end) for e in theirs] == [("A", 0, 2), ("A", 2, 3), ("B", 4, 5)]
    )


@pytest.mark.parametrize(
    "tags", ["NOUN INTJ SYM SCONJ X", "NN NNS -LRB- IN", "N O S E L M ^", "N-S V-S N-P"]
)
def test_parts_of_speech_are_no_entities(tags):
    assert standard_tags(tags.split(), False) == tags_of_model(tags.split()) == {}


@given(st.integers(0, 1000))
def test_multi_label_scores_are_scikit_learns_and_no_threshold_beats_the_tuned_one(seed):
    rng = np.random.default_rng(seed)
    gold = rng.random((60, 4)) < [0.5, 0.4, 0.02, 0]
    probabilities = np.round(0.2 * gold + 0.7 * rng.random(gold.shape), 1) + 0.05
    thresholds = best_thresholds(gold, probabilities)
    chosen = probabilities >= thresholds
    ours = label_set_scores(gold, chosen, "abcd")
    for name, average in ("f1", "macro"), ("micro_f1", "micro"):
        theirs = metrics.f1_score(gold, chosen, average=average, zero_division=0)
        assert ours[name] == pytest.approx(100 * theirs)
    assert ours["accuracy"] == pytest.approx(100 * metrics.accuracy_score(gold, chosen))
    precision, recall, _ = metrics.precision_recall_curve(gold[:, 0], probabilities[:, 0])
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert ours["f1/a"] == pytest.approx(100 * best)
    assert thresholds[2] == thresholds[3]


def test_class_and_regression_scores_by_hand():
    gold, predicted = np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 0, 1])
    assert class_scores(gold, predicted) == pytest.approx(
        {"accuracy": 60, "f1": 200 / 3, "matthews": 100 / 6}
    )
    each = scores_by_class(gold, predicted, ["no", "yes", "unused"])
    assert (each["f1"], each["recall/no"], each["examples/yes"]) == pytest.approx((175 / 3, 50, 3))
    scores = regression_scores(np.array([0.0, 1, 2]), np.array([0.0, 1, 5]))
    assert scores == pytest.approx({"pearson": 500 / 28**0.5, "spearman": 100, "rmse": 3**0.5})
    assert regression_scores(np.array([0.0, 1]), np.zeros(2))["pearson"] == 0


def test_squad_scores_by_hand():
    questions = [
        question(0, "x", "The cat!"),
        question(1, "big red dog"),
        question(2),
        question(3, "y"),
    ]
    scores = squad_scores(questions, {"0": "a Cat", "1": "red fox", "2": ""})
    assert (scores["exact_match"], scores["f1"], scores["f1/unanswerable"]) == pytest.approx(
        (50, 60, 100)
    )


@given(
    st.lists(
        st.tuples(st.sampled_from(["", "x", "x y", "z"]), st.integers(-3, 3)),
        min_size=1,
        max_size=12,
    )
)
def test_no_threshold_beats_the_tuned_one(cases):
    questions = [question(i, *[gold] * bool(gold)) for i, (gold, _) in enumerate(cases)]
    odds = [float(value) for _, value in cases]

    def f1(threshold):
        return squad_scores(
            questions, {str(i): "" if o > threshold else "x" for i, o in enumerate(odds)}
        )["f1"]

    tuned = best_threshold(questions, ["x"] * len(cases), odds)
    assert f1(tuned) == pytest.approx(max(map(f1, range(-4, 4))))


@pytest.mark.parametrize(
    ("data", "predictions", "scores"),
    [
        ("dev-v1.1", "bert-ensemble-dev-v1.1", (86.206, 92.196)),
        ("dev-v2.0-rebuilt", "bert-single-dev-v2.0", (78.742, 81.775)),
    ],
)
def test_googles_predictions_get_their_official_scores(
    real_data, capsys, data, predictions, scores
):
    folder = real_data / "squad"
    assert (
        main(
            ["score", "squad", f"{folder}/{data}.json", f"{folder}/predictions/{predictions}.json"]
        )
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert (printed["exact_match"], printed["f1"]) == pytest.approx(scores, abs=5e-4)
