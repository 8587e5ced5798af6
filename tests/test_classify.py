"""Multi-label classification, class weights, the test split, and settings that travel."""

import json
import os
import pathlib
import subprocess

import numpy as np
import pytest
from scipy.special import expit, log_softmax
from sklearn import metrics, preprocessing
from sklearn.utils.class_weight import compute_class_weight
from support import DISTINCT, REFERENCE, SMALL, build_task, configure, json_lines, write_table

import bert_jax
from bert_jax import UserError
from bert_jax.cli import main
from bert_jax.config import Draft, checked
from bert_jax.runner import defaults
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.common import losses
from bert_jax.tasks.common.class_weights import class_weights

pytestmark = pytest.mark.usefixtures("one_device")

NAMES = ["anger", "fear", "joy"]
SETS = [[name for bit, name in enumerate(NAMES) if i >> bit & 1] for i in range(32)]


@pytest.fixture(scope="module")
def multi_label(tmp_path_factory):
    """Its test split has the training texts, a quarter of them with other labels."""
    folder = tmp_path_factory.mktemp("labels")
    train = write_table(
        folder / "train.jsonl", [["text", "tags"], *zip(DISTINCT, SETS, strict=True)]
    )
    rows = [
        [text, "|".join(own if i % 4 else ["joy"])]
        for i, (text, own) in enumerate(zip(DISTINCT, SETS, strict=True))
    ]
    test = write_table(folder / "test.csv", [["text", "tags"], *rows])
    keys = {"data.train": train, "data.dev": train, "data.test": test, "eval.every": 75}
    return folder / "run", bert_jax.run(configure("classify", SMALL | keys), folder / "run")


def test_lists_train_a_multi_label_model_that_load_repeats(multi_label):
    run, results = multi_label
    assert (results["dev"]["f1"], results["dev"]["micro_f1"]) == (100, 100)
    assert "test" not in (run / "metrics.jsonl").read_text()
    found = bert_jax.load(run).classify(DISTINCT)
    assert [sorted(each.labels) for each in found] == SETS
    binary = preprocessing.MultiLabelBinarizer(classes=NAMES).fit_transform
    gold = binary(line["gold"] for line in json_lines(run / "test_predictions.jsonl"))
    for name, average in ("f1", "macro"), ("micro_f1", "micro"):
        theirs = metrics.f1_score(gold, binary(SETS), average=average)
        assert results["test"][name] == pytest.approx(100 * theirs) and theirs < 0.99


def test_tuned_thresholds_travel_to_eval_and_to_an_export(multi_label, tmp_path):
    run, results = multi_label
    tuned = tuple((name, results["dev"][f"threshold/{name}"]) for name in NAMES)
    assert results["test"]["threshold/joy"] == tuned[2][1] != 0.5
    bert_jax.export(run, tmp_path / "export")
    assert open_source(tmp_path / "export").thresholds.by_label == tuned
    keys = {"mode": "eval", "init": tmp_path / "export", "data.test": run.parent / "test.csv"}
    again = bert_jax.run(configure("classify", keys), tmp_path / "eval")
    # An export does not know its training texts.
    known = {name: score for name, score in results["test"].items() if name != "overlap"}
    assert again == {"test": pytest.approx(known, abs=1e-5)}


def test_transformers_gives_the_exports_probabilities(multi_label, tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    bert_jax.export(multi_label[0], tmp_path)
    script = pathlib.Path(__file__).with_name("peer_process.py")
    (theirs,) = json.loads(subprocess.check_output([peer, script, "a", "b c", tmp_path]))
    (ours,) = bert_jax.load(multi_label[0]).classify([("a", "b c")])
    assert json.loads((tmp_path / "config.json").read_text())["problem_type"].startswith("multi")
    assert ours.scores == pytest.approx(
        dict(zip(theirs["labels"], expit(theirs["logits"]), strict=True)), abs=1e-4
    )


def test_errors_lists_the_mistakes_and_draws_them(multi_label, tmp_path, capsys):
    command = ["errors", str(multi_label[0]), "--split=test", f"--plot={tmp_path}/a.png"]
    assert main(command) == main(command) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == ["joy", "88.9", "100.0", "80.0", "20"]
    assert ["joy", "(none)", "4"] in lines
    (tmp_path / "a.png").write_text("a user's own")
    assert main(command) == 1


def test_errors_gives_accuracy_against_coverage(tmp_path, capsys):
    rows = [("a", "a", 0.9), ("B", "a", 0.8), ("b", "b", 0.7), ("b", "a", 0.6)]
    header = ["line", "text", "gold", "label", "score"]
    write_table(
        tmp_path / "dev_predictions.jsonl", [header, *([i, "x", *r] for i, r in enumerate(rows))]
    )
    assert main(["errors", str(tmp_path)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[0] for line in lines[2:4]] == ["b", "a"] and ["b", "a", "2"] in lines
    assert lines.index(["1", "0.800", "b", "a", "x"]) < lines.index(["3", "0.600", "b", "a", "x"])
    assert [line[1:] for line in lines[-5:-1]] == [
        ["100.0", "50.0"],
        ["75.0", "66.7"],
        ["50.0", "50.0"],
        ["25.0", "100.0"],
    ]


@pytest.mark.parametrize("given", ["balanced", "1,2,6", "C=6, b=2", [1, 2, 6], {"b": 2, "c": 6}])
def test_class_weights_in_each_form(given):
    config = bert_jax.get_config("classify")
    config.train.class_weights = given
    labels = np.array([0] * 6 + [1] * 3 + [2])
    weights = class_weights(checked(config).train.class_weights, "abc", labels)
    theirs = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    assert weights / weights[0] == pytest.approx(theirs / theirs[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("1,2", "has 2 weights"),
        ("d=1", "unknown label 'd'"),
        ("a=0", "not above 0"),
        ("much", "no number"),
    ],
)
def test_bad_class_weights_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        class_weights(given, "abc", np.arange(3))


def test_weighted_losses_by_hand_and_in_a_task(tmp_path):
    logits, weights = np.array([[[1.0, -1], [0.5, 2], [9, 9]]]), np.array([3.0, 1])
    batch = {"example_weights": np.array([[1.0, 1, 0]]), "labels": np.array([[0, 1, 0]])}
    (total, count), _ = losses.classes(logits, batch, weights)
    each = -log_softmax(logits[0], 1)
    assert total / count == pytest.approx((3 * each[0, 0] + each[1, 1]) / 4)
    flags = np.array([[[True, False], [False, True], [True, True]]])
    (total, count), _ = losses.label_sets(logits, batch | {"labels": flags}, weights)
    assert total / count == pytest.approx(-np.log(expit([1, 1, -0.5, 2])) @ [3, 1, 1, 1] / 4)

    file = write_table(tmp_path / "a.csv", [["text", "label"], *zip("abcd", "xxxy", strict=True)])
    keys = {"data.train": file, "data.dev": file, "train.class_weights": "balanced"}
    assert build_task("classify", keys, tmp_path).about.baseline_loss == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("weights", "odds"), [("", [31 / 3, 3 / 31]), ("a=1,b=4", [31 / 3, 12 / 31])]
)
def test_a_multi_label_head_starts_at_its_labels_odds(weights, odds, tmp_path):
    """15 of 16 texts have the first label and one has the second, with half an example added."""
    rows = [["text", "tags"], *zip(DISTINCT, [["a"]] * 15 + [["b"]], strict=False)]
    file = write_table(tmp_path / "a.jsonl", rows)
    keys = {"data.train": file, "data.dev": file, "train.class_weights": weights}
    drawn = {"classifier": {"bias": np.zeros(2)}}
    found = build_task("classify", keys, tmp_path).initialise(drawn)
    assert np.exp(found["classifier"]["bias"]) == pytest.approx(odds)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    rows = [
        ["Body", "Queue", "note"],
        *([text, "xy"[i % 2], ""] for i, text in enumerate(DISTINCT)),
    ]
    keys = {"data.train": write_table(folder / "all.csv", rows), "data.dev_share": 0.25}
    keys |= {"data.label": "Queue", "data.test": write_table(folder / "old.csv", [["Body"], ["a"]])}
    keys |= {"train.steps": 3, "optimizer.learning_rate": 3e-5}
    return folder / "run", rows, keys


def test_evaluation_scores_the_rows_that_were_held_out(held_out, tmp_path, messages):
    run, rows, keys = held_out
    trained = bert_jax.run(configure("classify", SMALL | keys), run)
    assert "has underfit" in messages.text and "learning_rate unset" in messages.text
    assert "test" not in trained and "The test split is not scored" in messages.text

    def scored(**more):
        more = {f"data.{key}": value for key, value in more.items()}
        bert_jax.run(configure("classify", {"mode": "eval", "init": run} | more), tmp_path / "eval")
        return [line["text"] for line in json_lines(tmp_path / "eval/dev_predictions.jsonl")]

    held = [line["text"] for line in json_lines(run / "dev_predictions.jsonl")]
    assert scored() == held and len(held) == 8
    assert scored(train=write_table(tmp_path / "more.csv", [*rows, ["z", "x", ""]])) == [*held, "z"]
    with pytest.raises(UserError, match="data.dev_share is 0.1, and .* was trained with 0.25"):
        scored(dev_share=0.1)
    scored(dev=keys["data.train"])
    assert "24 of the 32 examples of the dev split are in the training data" in messages.text

    write_table(tmp_path / "test.csv", [["text", "label"], ["new", "x"]])
    keys = {"mode": "predict", "data.dir": tmp_path}
    assert "accuracy" in bert_jax.run(configure("classify", keys), run)["test"]
    assert [line["text"] for line in json_lines(run / "test_predictions.jsonl")] == ["new"]


def test_a_run_that_has_learnt_gets_no_advice(tmp_path, messages):
    file = write_table(
        tmp_path / "a.csv", [["text", "label"], *zip(DISTINCT, "xy" * 16, strict=True)]
    )
    bert_jax.run(
        configure("classify", SMALL | {"data.train": file, "data.dev_share": 0.25}),
        tmp_path / "run",
    )
    assert "underfit" not in messages.text


def test_squads_settings_travel_unless_the_user_gives_others(tmp_path):
    rows = [["question", "context", "answer"], ["q", "a b c", "a b"], ["r", "d e", ""]]
    file = write_table(tmp_path / "a.csv", rows)
    keys = {"data.train": file, "data.dev": file, "data.test": file, "train.steps": 1}
    keys |= {"data.max_answer_length": 60, "data.max_question_length": 4}
    results = bert_jax.run(configure("squad:v2.0", SMALL | keys), tmp_path / "run")
    assert results["test"] == results["dev"] and (tmp_path / "run/test_predictions.json").exists()
    bert_jax.export(tmp_path / "run", tmp_path / "export")
    for name in "run", "export":
        for given, length in ({}, 60), ({"data.max_answer_length": 30}, 30):
            draft = Draft(configure("squad", {"mode": "eval"} | given))
            defaults.follow_model(draft, source := open_source(tmp_path / name))
            assert (draft["data.max_answer_length"], draft["data.name"]) == (length, "v2.0")
        assert source.head.max_answer_length == 60
    assert bert_jax.run(configure("squad", {"mode": "eval"}), tmp_path / "run") == results


@pytest.mark.parametrize(
    ("spec", "rows"),
    [
        ("glue:sst2", [["sentence", "label"], ["a", 0], ["b", 1]]),
        ("swag", [["startphrase", *"ABCD", "label"], [*"sabcd", 2]]),
        ("xnli", [["premise", "hypothesis", "label"], ["a", "b", "neutral"]]),
        ("ner", [["a", "B-X"], ["b", "O"]]),
    ],
)
def test_every_task_scores_a_labelled_test_split_and_may_resume_without(tmp_path, spec, rows):
    file = write_table(tmp_path / "data-en.tsv", rows)
    keys = {"data.train": file, "data.dev": file} | ({"data.context": 0} if spec == "ner" else {})
    task = build_task(spec, keys | {"data.test": file}, tmp_path, REFERENCE / "pretraining")
    assert {name: each.at_end for name, each in task.evaluations.items()} == {
        "dev": False,
        "test": True,
    }
    assert task.fingerprint == build_task(spec, keys, tmp_path).fingerprint
