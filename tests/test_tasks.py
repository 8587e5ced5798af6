"""Every head learns 32 examples through the shared loop, then evaluates and predicts."""

import dataclasses
import json
import random
import shutil

import numpy as np
import pytest
from support import DISTINCT, REFERENCE, SMALL, as_evaluated, assert_trees_close, configure, logged

import bert_jax
from bert_jax import UserError, core, paths
from bert_jax.config import checked
from bert_jax.storage import checkpoints
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.tagging import ner

pytestmark = pytest.mark.usefixtures("one_device")

_RANDOM = random.Random(0)
TEXTS = [" ".join(_RANDOM.sample("abcdefghijklmnopqrst", 4)) for _ in range(32)]


def table(file, header, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header.split(), *rows]))
    return file


def learn(spec, file, settings=None):
    """Trains on the file and gives the results on it."""
    both = {"data.train": file, "data.dev": file}
    return bert_jax.run(configure(spec, SMALL | both | (settings or {})), file.parent / "run")[
        "dev"
    ]


def reuse(spec, folder, mode, settings):
    """Runs the model that `learn` made, knowing nothing but its workdir."""
    shared = {"init": folder / "run", "mode": mode, "train.batch_size": 16}
    return bert_jax.run(configure(spec, shared | settings), folder / mode)


def lines(file):
    return file.read_text().splitlines()


@pytest.mark.slow
def test_mnli_with_both_dev_sets_and_the_leaderboards_files(tmp_path):
    names = ["entailment", "neutral", "contradiction"]
    rows = [("y z", text, names[i % 3]) for i, text in enumerate(DISTINCT)]
    for stem in (
        "train",
        "dev_matched",
        "test_matched",
        "test_mismatched",
        "../diagnostic/diagnostic",
    ):
        (tmp_path / "MNLI").mkdir(exist_ok=True)
        table(tmp_path / f"MNLI/{stem}.tsv", "sentence1 sentence2 gold_label", rows)
    wrong = [(a, b, "neutral") for a, b, _ in rows]
    table(tmp_path / "MNLI/dev_mismatched.tsv", "sentence1 sentence2 gold_label", wrong)
    data = {"data.dir": tmp_path / "MNLI"}
    results = bert_jax.run(configure("glue:mnli", SMALL | data), tmp_path / "run")
    assert results["dev"]["accuracy"] == 100
    assert results["dev_mismatched"]["accuracy"] == pytest.approx(100 * 11 / 32)
    reuse("glue:mnli", tmp_path, "predict", data)
    for name in "MNLI-m", "MNLI-mm", "AX":
        submitted = lines(tmp_path / "predict" / f"{name}.tsv")
        assert submitted == ["index\tprediction", *(f"{i}\t{row[2]}" for i, row in enumerate(rows))]


@pytest.mark.slow
def test_stsb(tmp_path):
    rows = [(text, "y z", i % 6) for i, text in enumerate(DISTINCT)]
    file = table(tmp_path / "data.tsv", "sentence1 sentence2 score", rows)
    assert learn("glue:stsb", file)["pearson"] > 98
    reuse("glue:stsb", tmp_path, "predict", {"data.test": file})
    scores = [float(line.split()[1]) for line in lines(tmp_path / "predict/STS-B.tsv")[1:]]
    assert scores == pytest.approx([row[2] for row in rows], abs=0.7)
    assert 0 <= min(scores) < max(scores) <= 5


def test_classify_with_named_classes(tmp_path):
    rows = [(text, ["=sum", "b/c", "Zoë"][i % 3]) for i, text in enumerate(DISTINCT)]
    file = table(tmp_path / "data.tsv", "review topic", [*rows[:-1], ("z " * 50, "Zoë")])
    dev = learn("classify", file)
    assert (dev["accuracy"], dev["f1/b/c"], dev["examples/=sum"], dev["truncated"]) == (
        100,
        100,
        11,
        1,
    )
    assert reuse("classify", tmp_path, "eval", {"data.dev": file})["dev"] == as_evaluated(dev)
    new = table(tmp_path / "new.tsv", "text review", [("z", row[0]) for row in rows[:3]])
    reuse("classify", tmp_path, "predict", {"data.test": new})
    predicted = [json.loads(line) for line in lines(tmp_path / "predict/test_predictions.jsonl")]
    assert [(p["text"], p["label"]) for p in predicted] == rows[:3]


def test_classify_with_a_number_in_its_own_units(tmp_path):
    file = table(
        tmp_path / "data.tsv", "text price", [(t, 5e5 + 1e3 * i) for i, t in enumerate(DISTINCT)]
    )
    assert learn("classify", file)["rmse"] < 2000
    assert reuse("classify", tmp_path, "eval", {"data.dev": file})["dev"]["rmse"] < 2000


def test_a_dev_split_is_made_from_each_class_whatever_the_seed(tmp_path):
    rows = [(text, "rare" if i < 4 else "common") for i, text in enumerate(TEXTS)] * 2
    held = []
    for seed in 0, 1:
        random.Random(seed).shuffle(rows)
        settings = {
            "data.train": table(tmp_path / "data.tsv", "text label", rows),
            "train.steps": 1,
        }
        dev = bert_jax.run(
            configure("classify", SMALL | settings | {"seed": seed}), tmp_path / str(seed)
        )["dev"]
        assert (dev["examples/rare"], dev["examples/common"]) == (2, 6)  # Both copies of each text.
        held.append(
            sorted(json.loads(x)["text"] for x in lines(tmp_path / f"{seed}/dev_predictions.jsonl"))
        )
    assert held[0] == held[1]


@pytest.mark.slow
def test_swag(tmp_path):
    rows = [("y", *text.split(), np.argmin(text.split())) for text in TEXTS]
    file = table(tmp_path / "data.tsv", "startphrase ending0 ending1 ending2 ending3 label", rows)
    dev = learn("swag", file, {"train.accumulation": 2})
    assert (dev["accuracy"], dev["examples"]) == (100, 32)
    reuse("swag", tmp_path, "predict", {"data.test": file})
    assert lines(tmp_path / "predict/test_predictions.csv")[1:] == [
        f"{i},{r[-1]}" for i, r in enumerate(rows)
    ]


def squad_file(file, answerable):
    """The answer follows "x". The long contexts need several windows."""
    paragraphs = []
    for i, text in enumerate(TEXTS):
        before = "\ufeff " + "w " * (30 * (i % 4 == 0)) + text[: 2 * (i % 3)]
        answers = [{"answer_start": len(before), "text": "X\ny"}] * answerable(i)
        context = before + ("X\ny" if answers else "u v") + " w"
        paragraphs.append(
            {"context": context, "qas": [{"id": f"q{i}", "question": "z", "answers": answers}]}
        )
    file.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return file


WINDOWS = {"data.max_question_length": 8, "data.stride": 16}


@pytest.mark.slow
def test_squad_1(tmp_path):
    assert (
        learn("squad:v1.1", squad_file(tmp_path / "data.json", lambda i: True), WINDOWS)[
            "exact_match"
        ]
        == 100
    )
    assert set(json.loads((tmp_path / "run/predictions.json").read_text()).values()) == {"X\ny"}
    listed = json.loads((tmp_path / "run/nbest_predictions.json").read_text())["q0"]
    assert (listed[0]["start"], listed[0]["end"]) == (62, 65)
    assert sum(entry["probability"] for entry in listed) == pytest.approx(1)


def test_squad_2_learns_to_abstain_and_keeps_its_threshold(tmp_path):
    file = squad_file(tmp_path / "data.json", lambda i: i % 3 > 0)
    with pytest.raises(UserError, match="question q0: has no answer.*squad:v2.0"):
        learn("squad:v1.1", file, WINDOWS)
    dev = learn("squad:v2.0", file, WINDOWS)
    assert (dev["exact_match/answerable"], dev["exact_match/unanswerable"]) == (100, 100)
    odds = json.loads((tmp_path / "run/null_odds.json").read_text())
    assert all((odds[f"q{i}"] > 0) == (i % 3 == 0) for i in range(32))  # Learnt, not only tuned.
    test = reuse("squad:v2.0", tmp_path, "predict", WINDOWS | {"data.test": file})["test"]
    assert test["null_threshold"] == dev["null_threshold"] != 0
    assert lines(tmp_path / "predict/predictions.json") == lines(tmp_path / "run/predictions.json")
    never = reuse(
        "squad:v2.0", tmp_path, "eval", WINDOWS | {"data.dev": file, "data.null_threshold": 1e3}
    )
    assert never["dev"]["exact_match/unanswerable"] == 0


@pytest.mark.parametrize(
    ("column", "metric"), [(0, "f1"), (2, "accuracy")], ids=["entities", "pos"]
)
def test_tagging(tmp_path, column, metric):
    words = {
        w: f"{w} {'NV'[w < 'k']} {'I-X' if w in 'aeio' else 'O'}" for w in "abcdefghijklmnopqrst"
    }
    words |= {"long": "long N S-Y", "\u200b": "\u200b N O"}
    sentences = [text.split() for text in TEXTS[:31]] + [["\u200b", *["long", "b"] * 12]]
    file = tmp_path / "data.conll"
    file.write_text("-DOCSTART-\n\n" + "\n\n".join("\n".join(map(words.get, s)) for s in sentences))
    context = {"data.context": 4, "data.column": column}
    assert learn("ner", file, context)[metric] == 100
    (tmp_path / "new").write_text("-DOCSTART-\n\n" + "\n\n".join(map("\n".join, sentences)))
    reuse("ner", tmp_path, "predict", context | {"data.test": tmp_path / "new"})
    tagged = [
        line.split("\t") for line in lines(tmp_path / "predict/test_predictions.conll") if line
    ]
    assert [word for word, _ in tagged] == sum(sentences, [])
    assert tagged[-2] == ["long", "N" if column else "B-Y"]


@pytest.fixture
def sst2(tmp_path):
    rows = [(text, i % 2) for i, text in enumerate(TEXTS)]
    for split in "train", "dev":
        table(tmp_path / f"SST-2/{split}.tsv", "sentence label", rows)
    return {"data.dir": tmp_path, "data.max_length": 32, "train.batch_size": 16, "train.steps": 3}


@pytest.mark.slow
def test_packing_does_not_change_fine_tuning(sst2, tmp_path):
    settings = sst2 | {"init": REFERENCE / "pretraining", "model.dropout": 0}
    settings |= {
        "optimizer.epsilon": 1,
        "optimizer.learning_rate": 0.3,
        "checkpoint.keep_best": False,
    }
    for pack in True, False:
        bert_jax.run(configure("glue:sst2", settings | {"data.pack": pack}), tmp_path / str(pack))
    packed, plain = (open_source(tmp_path / name).read_params() for name in ("True", "False"))
    assert_trees_close(packed, plain, atol=1e-5)


def test_the_best_checkpoint_is_kept_across_a_resume_and_is_the_default(sst2, tmp_path):
    # A checkpoint has one score, however often it is evaluated. The later wins a tie.
    scores, turns = [90, 90, 60, 80, 70], {}

    def score(means, outputs):
        turn = turns.setdefault(round(means["loss"], 6), len(turns))
        return {"accuracy": scores[turn], "loss": means["loss"]}

    def build(config, source, workdir):
        task = core.build_task(config, source, workdir)
        dev = dataclasses.replace(task.evaluations["dev"], score=score)
        return dataclasses.replace(task, evaluations={"dev": dev})

    settings, run = SMALL | sst2 | {"eval.every": 1}, tmp_path / "run"
    bert_jax.run(configure("glue:sst2", settings), run, build=build)
    results = bert_jax.run(configure("glue:sst2", settings | {"train.steps": 5}), run, build=build)
    assert checkpoints.saved_steps(paths.absolute(run / "checkpoints")) == [2, 5]
    assert (results["dev"]["loss"], results["dev_last"]["loss"]) == (
        logged(run)[1]["dev/loss"],
        logged(run)[4]["dev/loss"],
    )
    assert_trees_close(
        open_source(run).read_params(), open_source(f"{run}@2").read_params(), atol=0
    )


def test_a_frozen_encoder_stays_as_it_was(sst2, trained, tmp_path):
    settings = {"init": trained, "train.freeze_encoder": True, "model.read_layers": "0,-1"}
    dev = bert_jax.run(configure("glue:sst2", sst2 | settings), tmp_path / "run")["dev"]
    params = open_source(tmp_path / "run").read_params()
    assert_trees_close(params["encoder"], open_source(trained).read_params()["encoder"], atol=0)
    assert params["pooler"]["kernel"].shape == (32, 16)
    assert np.abs(params["classifier"]["bias"]).min() > 0
    assert reuse("glue:sst2", tmp_path, "eval", {"data.dir": tmp_path})["dev"] == as_evaluated(dev)


def test_a_head_keeps_its_own_label_order(sst2, tmp_path):
    model = shutil.copytree(REFERENCE / "distilled_classifier", tmp_path / "model")
    table(tmp_path / "SST-2/dev.tsv", "sentence label", [(text, 1) for text in TEXTS[:7]])
    config = configure("glue:sst2", sst2 | {"init": model, "mode": "eval"})
    first = bert_jax.run(config, tmp_path / "a")["dev"]["accuracy"]
    said = [each.label for each in bert_jax.load(model).classify(TEXTS[:7])]
    assert first == pytest.approx(100 * said.count("POSITIVE") / 7)
    swapped = json.loads((model / "config.json").read_text()) | {
        "id2label": {0: "negative", 1: "positive"}
    }
    (model / "config.json").write_text(json.dumps(swapped))
    assert first + bert_jax.run(config, tmp_path / "b")["dev"]["accuracy"] == pytest.approx(100)


def test_a_new_head_only_when_training_and_said_so(sst2, tmp_path, messages):
    with pytest.raises(UserError, match="no weights for: classifier"):
        bert_jax.run(
            configure("glue:sst2", sst2 | {"init": REFERENCE / "pretraining", "mode": "eval"}),
            tmp_path / "a",
        )
    rows = [(text, text, name) for text in TEXTS for name in ("entailment", "neutral")]
    file = table(tmp_path / "mnli.tsv", "sentence1 sentence2 gold_label", rows)
    settings = sst2 | {
        "init": REFERENCE / "distilled_classifier",
        "data.train": file,
        "data.dev": file,
    }
    with pytest.raises(UserError, match="is for the labels"):
        bert_jax.run(configure("glue:mnli", settings | {"mode": "eval"}), tmp_path / "b")
    bert_jax.run(configure("glue:mnli", settings), tmp_path / "c")
    assert "is left out" in messages.text and "Newly initialised" in messages.text
    assert open_source(tmp_path / "c").read_params()["classifier"]["bias"].shape == (3,)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("a", 2), "the label '2' is unknown"),
        (("\u200b", 1), "a text is empty"),
        (("a",), "has 1 fields"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(sst2, tmp_path, row, message):
    table(tmp_path / "SST-2/train.tsv", "sentence label", [("a", 1), row])
    with pytest.raises(UserError, match=f"train.tsv, line 3: {message}"):
        bert_jax.run(configure("glue:sst2", SMALL | sst2), tmp_path / "run")


def test_a_workdir_evaluates_on_its_own_data_and_no_other(sst2, tmp_path):
    trained = bert_jax.run(configure("glue:sst2", SMALL | sst2), tmp_path / "run")
    again = {"mode": "eval", "train.batch_size": 16}
    assert bert_jax.run(configure("glue:sst2", again), tmp_path / "run") == {
        "dev": as_evaluated(trained["dev"])
    }
    with pytest.raises(UserError, match="data.dev was"):
        bert_jax.run(
            configure("glue:sst2", again | {"data.dev": tmp_path / "SST-2/train.tsv"}),
            tmp_path / "run",
        )


@pytest.mark.parametrize(("tags", "kind"), [("B I O O O", "ENTITY"), ("gene gene O O O", "gene")])
def test_tags_without_a_type_or_without_a_prefix(tmp_path, tags, kind):
    (tmp_path / "train.txt").write_text("".join(f"a {tag}\n" for tag in tags.split()))
    config = checked(configure("ner", {"data.dir": tmp_path}))
    task = ner.build(config, open_source(REFERENCE / "pretraining"), paths.absolute(tmp_path))
    assert task.head.labels == ("O", f"B-{kind}", f"I-{kind}")
    assert task.sample["labels"][0, 0, 1:4].tolist() == [1, 2, 0]
    (tmp_path / "train.txt.bak").touch()
    with pytest.raises(UserError, match="several train files"):
        ner.build(config, open_source(REFERENCE / "pretraining"), paths.absolute(tmp_path))
