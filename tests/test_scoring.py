import json
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval

from bert_jax.cli import main
from bert_jax.readers.squad import Question
from bert_jax.scoring.classification import class_scores, regression_scores, scores_by_class
from bert_jax.scoring.entities import entities, entity_scores, to_bio
from bert_jax.scoring.squad import best_threshold, squad_scores

TAG = st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("A", "B-C"))])


def question(number, *answers):
    return Question("file", str(number), "?", "context", tuple((0, text) for text in answers))


@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=10), min_size=1, max_size=4))
def test_entity_scores_agree_with_seqeval(sentences):
    gold, predicted = (
        [[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1)
    )
    ours = entity_scores(gold, predicted)
    with warnings.catch_warnings(action="ignore"):
        for name in "precision", "recall", "f1":
            assert ours[name] == pytest.approx(
                100 * getattr(seqeval, f"{name}_score")(gold, predicted)
            )
    assert entities(to_bio(gold[0])) == entities(gold[0])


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
