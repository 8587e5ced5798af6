"""What a run chooses for the keys that are unset, and that it then learns and is calibrated."""

import dataclasses
import json
import shutil

import hypothesis
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from ml_collections import ConfigDict
from scipy.special import expit, softmax
from support import (
    DISTINCT,
    REFERENCE,
    SMALL,
    assert_trees_close,
    configure,
    flags,
    json_lines,
    phrases,
    saved,
    write_table,
)

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.config import Draft, checked, flatten, rules
from bert_jax.config.tasks import TASKS, as_it_ran
from bert_jax.families import preset
from bert_jax.main import main
from bert_jax.runner import defaults, resolve
from bert_jax.runtime import devices
from bert_jax.scoring import calibration
from bert_jax.storage.lookup import open_source
from bert_jax.training import chunks

pytestmark = pytest.mark.usefixtures("one_device")

MODEL = REFERENCE / "pretraining"


def stored_config(workdir):
    return flatten(json.loads((workdir / "config.json").read_text())["config"])


def resolved(spec, keys, folder):
    """As a run would resolve it. Nothing is compiled."""
    draft, folder = Draft(configure(spec, keys)), paths.absolute(folder)
    resolve.locate(draft, folder, {})
    return resolve.open_job(draft, folder, devices.make_mesh())[0]


def changed_model(folder, **settings):
    shutil.copytree(MODEL, folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Eight classes, of which a text's first word tells its own."""
    rows = [[f"{word} {x}", word] for word in DISTINCT[:8] for x in phrases(20)]
    return write_table(tmp_path_factory.mktemp("table") / "a.csv", [["text", "label"], *rows])


@pytest.fixture(scope="module")
def by_default(tmp_path_factory, table):
    """A run that names only a model and the data."""
    folder = tmp_path_factory.mktemp("by_default")
    keys = {"vocab": MODEL, "model.layers": 1, "model.width": 64, "data.train": table}
    return keys, folder, bert_jax.run(configure("classify", keys), folder)


def test_a_run_learns_with_the_defaults(by_default):
    assert by_default[2]["dev"]["accuracy"] > 75  # Guessing gives 12.5.


def test_show_prints_what_the_run_stores_and_marks_what_was_chosen(by_default, tmp_path, capsys):
    keys, folder, _ = by_default
    assert main([*flags("classify", keys, tmp_path / "new"), "--show"]) == 0
    lines = dict(line.split(" = ", 1) for line in capsys.readouterr().out.splitlines())
    shown = {key: text.partition("  #")[0] for key, text in lines.items()}
    assert shown == {key: repr(value) for key, value in stored_config(folder).items()}
    assert "# chosen" in lines["train.epochs"] and "# default" in lines["seed"]
    assert "#" not in lines["model.width"] and not (tmp_path / "new").exists()


@pytest.mark.parametrize("task", TASKS)
def test_none_is_unset_for_every_key_and_the_resolved_config_is_locked(task):
    config = bert_jax.default_config(task)
    assert {key for key, value in flatten(config).items() if value is not None} == {"task"}
    config.train.steps = 7
    whole = checked(config)
    assert checked(ConfigDict(whole.to_dict())) == whole and whole.seed == 0
    with pytest.raises(AttributeError):
        whole.train.steps = 8
    config.train.batch_size = "32"
    with pytest.raises(UserError, match="train.batch_size is '32'. It must be a whole number"):
        checked(config)


def test_a_resume_keeps_what_was_chosen_and_notices_a_flag_that_is_left_out(
    by_default, tmp_path, monkeypatch
):
    keys, folder, _ = by_default
    monkeypatch.setattr(rules, "_RATES", ((np.inf, 0.5),))
    monkeypatch.setattr(rules, "CLASSES", rules.Budget(1, (1, 1), rate_factor=0.5))
    assert flatten(resolved("classify", keys, folder).config) == stored_config(folder)
    assert resolved("classify", keys, tmp_path).config.optimizer.learning_rate == 0.25
    with pytest.raises(UserError, match="model.layers was 1, is now unset"):
        resolved("classify", {k: v for k, v in keys.items() if k != "model.layers"}, folder)


@pytest.mark.parametrize(
    ("spec", "size", "rate"),
    [
        ("glue:rte", "base", 3e-5),
        ("glue:rte", "large", 3e-5),
        ("squad:v1.1", "base", 5e-5),
        ("swag", "large", 2e-5),
        ("xnli", "base", 5e-5),
        ("glue:rte", "tiny", 4e-4),
        ("classify", "large", 2e-5),
        ("adapt", "base", 5e-5),
        ("base_tpu", "tiny", 1e-4),
    ],
)
def test_the_rate_follows_the_model_and_is_the_papers_for_its_own(spec, size, rate):
    draft = Draft(bert_jax.get_config(spec))
    defaults.follow_model(draft, dataclasses.replace(open_source(MODEL), config=preset(size)))
    assert draft["optimizer.learning_rate"] == rate


def test_only_a_new_head_at_the_runs_own_rate_goes_faster(by_default, table, tmp_path):
    keys = {"init": MODEL, "data.train": table}
    given = resolved("classify", keys | {"optimizer.learning_rate": 3e-5}, tmp_path).config
    assert (given.optimizer.learning_rate, given.optimizer.head_factor) == (3e-5, 1)
    assert resolved("classify", keys, tmp_path).config.optimizer.head_factor > 1
    again = resolved("classify", keys | {"init": by_default[1]}, tmp_path)
    assert again.config.optimizer.head_factor == 1


@pytest.mark.parametrize(("rows", "keeps_best"), [(199, False), (200, True)])
def test_a_few_dev_rows_do_not_choose_the_checkpoint_of_a_new_head(
    by_default, table, tmp_path, rows, keeps_best
):
    dev = write_table(tmp_path / "a.csv", [["text", "label"], *([x, "a"] for x in phrases(rows))])
    keys = {"init": MODEL, "data.train": table, "data.dev": dev}
    assert resolved("classify", keys, tmp_path / "run").config.checkpoint.keep_best == keeps_best
    with_head = resolved("classify", keys | {"init": by_default[1]}, tmp_path / "run")
    assert with_head.config.checkpoint.keep_best


def test_dropout_is_the_sources_and_an_export_keeps_it(table, tmp_path):
    model = changed_model(tmp_path / "a", hidden_dropout_prob=0, attention_probs_dropout_prob=0.2)
    bert_jax.export(model, tmp_path / "b")
    for given, expected in ({}, (0, 0.2)), ({"model.dropout": 0.3}, (0.3, 0.3)):
        keys = {"init": tmp_path / "b", "data.train": table} | given
        encoder = resolved("classify", keys, tmp_path / "run").task.encoder
        assert (encoder.dropout, encoder.attention_dropout) == expected
    texts = write_table(tmp_path / "a.csv", [["text"], *([x] for x in phrases(9))])
    keys = {"init": model, "data.train": texts}
    assert resolved("embedding", keys, tmp_path / "run").task.encoder.dropout == 0.1


def test_the_length_follows_the_texts_and_the_models_limit(trained, tmp_path, messages):
    def length(letters, model):
        rows = [[f"{x} {'a ' * letters}", i % 2] for i, x in enumerate(DISTINCT)]
        file = write_table(tmp_path / "a.csv", [["text", "label"], *rows])
        return resolved(
            "classify", model | {"data.train": file}, tmp_path / "run"
        ).task.head.max_length

    long = {"vocab": MODEL, "model.layers": 1, "model.width": 16, "model.max_positions": 4096}
    assert [length(letters, long) for letters in (5, 700)] == [512, 1024]
    assert "are cut to" not in messages.text
    # It has 512 positions, and was pre-trained on rows of 32.
    bert_jax.export(trained, tmp_path / "export")
    assert [length(50, {"init": x}) for x in (trained, tmp_path / "export")] == [32, 32]
    assert "cut to 32 tokens" in messages.text and "data.long_texts=windows" in messages.text


def test_longer_takes_a_window_and_does_not_read_a_small_text_thousands_of_times(corpus, tmp_path):
    keys = {"init": MODEL, "data.train": corpus, "data.max_length": 128, "data.document": "file"}
    job = resolved("longer", keys, tmp_path / "a")
    assert job.task.encoder.layer_kinds[0].window == open_source(MODEL).config.max_positions // 2
    assert job.task.steps == job.config.train.steps == 10
    plain = resolved("longer", keys | {"model.window": 0, "train.steps": 50}, tmp_path / "a")
    assert (plain.task.encoder.layer_kinds[0].window, plain.task.steps) == (0, 50)


def test_longer_refuses_a_table_of_positions_that_can_have_no_window(corpus, tmp_path):
    keys = {"init": REFERENCE / "electra", "data.train": corpus, "data.max_length": 128}
    with pytest.raises(UserError, match="cannot be given a window.*model.window=0"):
        resolved("longer", keys, tmp_path)


@pytest.mark.parametrize(("third", "loss"), [("negative", "listwise"), ("score", "pointwise")])
def test_a_rerankers_loss_follows_its_table(tmp_path, third, loss):
    rows = [[x, f"a {x}", i % 2] for i, x in enumerate(phrases(9))]
    file = write_table(tmp_path / "a.csv", [["query", "passage", third], *rows])
    job = resolved("reranker", {"init": MODEL, "data.train": file}, tmp_path / "run")
    assert job.config.objective.loss == loss


def test_training_never_gives_back_a_worse_model_than_it_was_given(by_default, table, tmp_path):
    _, folder, before = by_default
    keys = {"init": folder, "data.train": table, "train.steps": 3, "optimizer.learning_rate": 1}
    results = bert_jax.run(configure("classify", keys | {"train.spike_patience": 0}), tmp_path)
    assert results["dev_last"]["f1"] < results["dev"]["f1"] == before["dev"]["f1"]
    assert results["dev"] == results["dev_at_start"] and saved(tmp_path) == [0, 3]
    assert_trees_close(*(bert_jax.load(x).params["encoder"] for x in (tmp_path, folder)), atol=0)


@pytest.mark.slow
def test_a_regressor_that_is_trained_on_starts_in_its_own_units(tmp_path):
    def keys(offset):
        rows = [["text", "value"], *([x, offset + i * 1.5] for i, x in enumerate(DISTINCT))]
        file = write_table(tmp_path / f"{offset}.csv", rows)
        return SMALL | {"data.train": file, "data.dev": file, "train.steps": 1, "model.width": 16}

    bert_jax.run(configure("classify", keys(100)), tmp_path / "first")
    again = keys(-7) | {"init": tmp_path / "first", "checkpoint.keep": 2}
    bert_jax.run(configure("classify", again), tmp_path / "second")
    first, second = (
        bert_jax.load(tmp_path / x).classify(["a"])[0].score for x in ("first", "second@0")
    )
    assert second == pytest.approx(first, abs=1e-3) and first > 100


@pytest.mark.parametrize("several", [False, True])
def test_the_temperature_that_the_labels_were_drawn_with_is_found(several):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (20_000, 5))
    if several:
        gold = rng.random(logits.shape) < expit(logits / 0.4)
    else:
        gold = np.argmax(logits / 0.4 + rng.gumbel(size=logits.shape), axis=1)
    assert calibration.best_temperature(logits, gold) == pytest.approx(0.4, rel=0.03)
    errors = [calibration.calibration_error(logits / x, gold) for x in (0.4, 1)]
    assert errors[0] < 0.015 and errors[1] > 0.1


def test_the_calibration_error_of_a_worked_example_and_of_few_right_rows():
    logits, gold = np.log([[0.9, 0.1]] * 4 + [[0.35, 0.65]] * 2), np.array([0, 0, 0, 1, 1, 1])
    expected = 4 / 6 * (0.9 - 0.75) + 2 / 6 * (1 - 0.65)
    assert calibration.calibration_error(logits, gold) == pytest.approx(expected)
    temperature = calibration.best_temperature(logits[:3], gold[:3])
    assert softmax(logits[0] / temperature)[0] < 0.95


def test_a_workdir_and_its_export_give_the_calibrated_scores(by_default, tmp_path):
    _, folder, results = by_default
    assert abs(np.log(results["dev"]["temperature"])) > 0.05
    lines = json_lines(folder / "dev_predictions.jsonl")
    bert_jax.export(folder, tmp_path)
    for source in folder, tmp_path:
        found = bert_jax.load(source).classify([line["text"] for line in lines])
        assert [x.score for x in found] == pytest.approx([x["score"] for x in lines], abs=1e-5)


@pytest.mark.slow
def test_an_optimizer_from_python_is_not_decayed_a_second_time(table, tmp_path):
    keys = {"init": MODEL, "data.train": table, "train.steps": 2, "optimizer.learning_rate": 0.5}
    bert_jax.run(configure("classify", keys), tmp_path, optimizer=lambda _: optax.set_to_zero())
    assert_trees_close(*(bert_jax.load(x).params["encoder"] for x in (tmp_path, MODEL)), atol=0)
    branch = resolved("classify", keys | {"resume_from": tmp_path}, tmp_path / "with_adamw")
    assert branch.config.optimizer.weight_decay == 0.01


def test_a_sweeps_rates_lie_around_the_runs_own(table, tmp_path, capsys):
    arguments = [
        "sweep",
        f"--init={MODEL}",
        "--tasks=classify",
        f"--output={tmp_path}",
        "--dry-run",
    ]
    assert cli.main([*arguments, f"--config.data.train={table}"]) == 0
    printed = capsys.readouterr().out.splitlines()
    own = resolved("classify", {"init": MODEL, "data.train": table}, tmp_path / "run").config
    rates = [float(line.partition("learning_rate=")[2].split()[0]) for line in printed]
    assert sorted(rates) == [own.optimizer.learning_rate * x for x in (0.5, 1, 2)]
    assert all(f"head_factor={own.optimizer.head_factor:g}" in line for line in printed)


def test_the_new_trials_of_an_older_sweep_have_the_defaults_of_its_others(tmp_path, capsys):
    stored = REFERENCE.parent / "stored" / "4cea522"
    output = shutil.copytree(stored / "sweep", tmp_path / "sweep")
    model = stored / "exports" / "base"
    arguments = ["sweep", f"--init={model}", "--tasks=classify", f"--output={output}", "--dry-run"]
    assert (
        cli.main([*arguments, "--seeds=1", f"--config.data.train={stored}/data/classes.tsv"]) == 0
    )
    words = capsys.readouterr().out.splitlines()[0].split()
    keys = dict(word[9:].split("=") for word in words if word.startswith("--config."))
    new = flatten(resolved("classify", keys, tmp_path / "run").config)
    old = as_it_ran("classify", stored_config(output / "classify" / "lr5e-05_batch32_seed0"))
    differing = {key for key in new if new[key] != old[key] and None not in (new[key], old[key])}
    assert differing == {"init", "seed", "data.train"}


@hypothesis.given(st.integers(1, 3000), st.integers(1, 16), st.integers(1, 600))
def test_chunks_are_equal_and_waste_less_than_one_on_each_device(rows, count, accumulation):
    padded = chunks.padded_rows(rows, count, accumulation)
    parts = chunks.count(padded // count, accumulation)
    assert parts <= accumulation and padded % (count * parts) == 0
    assert 0 <= padded - rows < padded // parts
    assert chunks.padded_rows(padded, count, accumulation) == padded
