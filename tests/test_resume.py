"""What a resume or a branch may change, and that no run costs an earlier one its work."""

import json
import pathlib
import shutil

import pytest
from support import (
    REFERENCE,
    WORDS,
    as_evaluated,
    assert_trees_close,
    configure,
    flags,
    logged,
    losses,
    saved,
)

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.config import Draft, checked, flatten
from bert_jax.config.tasks import TASKS, keys_of
from bert_jax.main import main
from bert_jax.runner import resume

# Written out, so that a slip in a key's declaration does not pass for a decision.
FREE = {
    *("name", "mode", "mesh.fsdp", "log.every", "log.profile_at", "eval.every", "eval.at_start"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.keep_every", "checkpoint.keep_best"),
    *("train.steps", "train.epochs", "train.accumulation", "train.dtype", "train.remat"),
    *("train.scan", "train.fused_attention", "train.spike_patience", "data.test", "data.n_best"),
    *("data.null_threshold", "data.usual_vocab", "data.usual_flags", "train.tokens"),
    *("checkpoint.export", "eval.probe", "eval.probe_pairs"),
}
IN_BRANCH = {"seed", "data.weights", "data.decay_weights"}
COLUMNS = "data.text", "data.pair", "data.label"
# These are compared by what they hold, which other tests check.
BY_CONTENTS = {
    "data.unlabelled",
    "data.dir",
    "data.train",
    "data.dev",
    "data.encoding",
    "data.sheet",
    "data.label_names",
    "data.first_stage",
}


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def files_of(folder):
    return {p: p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}


def another(key, value):
    if key.choices:
        return next(choice for choice in key.choices if choice != value)
    kind = key.kind
    others = {bool: lambda: not value, str: lambda: f"{value}x", tuple: lambda: (0.25, 0.75)}
    return others.get(kind, lambda: kind((value or 8) + 1))()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_each_key_in_turn_is_refused_by_name_or_is_listed_as_free(copy, task):
    config, stored = checked(configure_task(task)), json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(stored | {"config": config.to_dict()}))
    for name, key in keys_of(task).items():
        changed = Draft(configure_task(task))
        changed.given[name] = another(key, flatten(config)[name])
        if name == "task":  # Another task has other keys.
            changed = Draft(configure_task("swag" if task == "ner" else "ner"))
        # The columns of a search's table are known by what they hold, too.
        is_column = task in ("embedding", "reranker") and name in COLUMNS
        if name in FREE | BY_CONTENTS or is_column:
            assert resume.earlier_run(paths.absolute(copy), changed)
        else:
            with pytest.raises(UserError, match=f"\n  {name} was "):
                resume.earlier_run(paths.absolute(copy), changed)

        if name not in ("mode", "resume_from"):
            changed.given["resume_from"] = f"{copy}@6"
            if name in FREE | BY_CONTENTS | IN_BRANCH or name.startswith("optimizer.") or is_column:
                assert resume.branch_point(changed)[1] == 6
            else:
                with pytest.raises(UserError, match=f"\n  {name} was "):
                    resume.branch_point(changed)


def configure_task(task):
    config = bert_jax.default_config(task)
    config.mode, config.train.steps = "train", 5
    return config


def test_a_changed_model_key_ends_main_and_changes_nothing(pretraining, copy, capsys):
    before = files_of(copy)
    assert (
        main(flags("tiny_cpu", pretraining | {"model.heads": 2, "model.gelu": "tanh"}, copy)) == 1
    )
    message = capsys.readouterr().err
    assert "model.heads was None, is now 2" in message and "model.gelu was 'erf'" in message
    assert files_of(copy) == before


@pytest.mark.slow
def test_checkpoints_that_were_to_stay_for_good_do(pretraining, copy):
    for steps in 14, 16:
        keys = {"checkpoint.keep_every": 0, "checkpoint.keep": 1, "train.steps": steps}
        bert_jax.run(configure("tiny_cpu", pretraining | keys), copy)
    assert saved(copy) == [6, 12, 16]


def test_a_branch_repeats_the_losses_and_leaves_its_parent_alone(pretraining, trained, copy):
    before, branch = files_of(copy), copy.parent / "branch"
    config = configure("tiny_cpu", pretraining | {"resume_from": f"{copy}@6"})
    assert bert_jax.run(config, branch) == json.loads((trained / "results.json").read_text())
    assert losses(branch) == losses(trained)[6:] and files_of(copy) == before

    for parent, message in (f"{copy}@7", "Pick one of"), (copy.parent, "is not a workdir"):
        with pytest.raises(UserError, match=message):
            bert_jax.run(configure("tiny_cpu", pretraining | {"resume_from": parent}), branch / "b")
    with pytest.raises(UserError, match="Name a new folder with --workdir"):
        bert_jax.run(config, copy)

    shutil.rmtree(copy)  # From here on it resumes itself, with the key or without.
    for own in config, configure("tiny_cpu", pretraining):
        shutil.rmtree(branch / "checkpoints" / "12")
        bert_jax.run(own, branch)
        assert losses(branch) == losses(trained)[6:]
    assert_trees_close(*(bert_jax.load(each).params for each in (branch, trained)), atol=0)


@pytest.mark.parametrize(
    ("changes", "same_batches", "fresh"),
    [
        ({"optimizer.learning_rate": 1e-4, "train.steps": 9}, True, False),
        ({"seed": 1}, False, False),
        ({"optimizer.name": "lamb"}, True, True),
    ],
)
@pytest.mark.slow
def test_a_branch_takes_another_rate_seed_or_optimizer(
    pretraining, trained, tmp_path, messages, changes, same_batches, fresh
):
    keys = pretraining | changes | {"resume_from": f"{trained}@6", "checkpoint.every": 0}
    bert_jax.run(configure("tiny_cpu", keys), tmp_path)
    ours, theirs = logged(tmp_path), logged(trained)[6:]
    assert (ours[0]["loss"] == theirs[0]["loss"]) == same_batches
    assert ours[1]["loss"] != theirs[1]["loss"] and ours[-1]["step"] == keys["train.steps"]
    assert ("its state starts fresh" in messages.text) == fresh


def write_table(file, flip=False):
    rows = [f"{a} {b},{(a < 'm') != flip}\n" for a in WORDS for b in WORDS[:3]]
    file.write_text("".join(["text,label\n", *rows]))
    return file


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory, trained):
    """Its settings and its folder, in which `model` is a copy of a workdir."""
    home = tmp_path_factory.mktemp("fine_tuned")
    keys = {"init": shutil.copytree(trained, home / "model"), "data.max_length": 16}
    keys |= {f"data.{split}": write_table(home / f"{split}.csv") for split in ("train", "dev")}
    keys |= {"train.steps": 4, "eval.every": 2, "optimizer.learning_rate": 1e-2}
    bert_jax.run(configure("classify", keys), home / "run")
    return keys, home


def test_an_init_that_now_holds_another_model_is_refused(fine_tuned, trained, tmp_path):
    keys, home = fine_tuned
    run = shutil.copytree(home / "run", tmp_path / "run")
    results = json.loads((run / "results.json").read_text())
    try:
        shutil.rmtree(home / "model" / "checkpoints" / "12")  # The same shape, and other weights.
        with pytest.raises(UserError, match="init is .*model, which now holds another model"):
            bert_jax.run(configure("classify", keys), run)
        shutil.rmtree(home / "model")
        assert bert_jax.run(configure("classify", keys), run) == results
        with pytest.raises(UserError, match="init was"):
            bert_jax.run(configure("classify", keys | {"init": f"{trained}@10"}), run)
        assert bert_jax.run(configure("classify", keys | {"init": f"{trained}@12"}), run) == results
    finally:
        shutil.copytree(trained, home / "model", dirs_exist_ok=True)


def test_a_workdir_of_format_1_notices_an_init_of_another_shape(fine_tuned, tmp_path):
    keys, home = fine_tuned
    run = shutil.copytree(home / "run", tmp_path / "run")
    stored = json.loads((run / "config.json").read_text()) | {"format_version": 1}
    stored["config"]["init"] = str(REFERENCE / "pretraining")
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="now holds another model"):
        bert_jax.run(configure("classify", keys | {"init": REFERENCE / "pretraining"}), run)


def test_eval_keeps_a_trained_workdirs_scores_those_of_its_own_data(fine_tuned, tmp_path):
    keys, home = fine_tuned
    run, config = (
        shutil.copytree(home / "run", tmp_path / "run"),
        configure("classify", {"mode": "eval"}),
    )
    before = files_of(run)
    try:
        write_table(home / "dev.csv", flip=True)
        with pytest.raises(UserError, match="the dev split .* has other contents"):
            bert_jax.run(config, run)
    finally:
        write_table(home / "dev.csv")
    assert files_of(run) == before
    trained = json.loads(before[run / "results.json"])
    assert bert_jax.run(config, run)["dev"] == as_evaluated(trained["dev"])
    evaluated = files_of(run)
    assert set(before.values()) <= set(evaluated.values())
    bert_jax.run(config, run)
    assert files_of(run) == evaluated


def test_a_second_predict_keeps_the_firsts_predictions(fine_tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_JAX_ROOT", str(tmp_path))
    folder = tmp_path / "runs" / "classify_predict"

    def predict(name, text):
        (tmp_path / name).write_text(f"text\n{text}\n")
        keys = {"mode": "predict", "init": fine_tuned[1] / "run", "data.test": tmp_path / name}
        bert_jax.run(configure("classify", keys))
        assert json.loads((folder / "test_predictions.jsonl").read_text())["text"] == text
        return [json.loads(f.read_text())["text"] for f in sorted(folder.glob("previous/*.jsonl"))]

    assert predict("a.csv", "a cat") == predict("a.csv", "a cat") == []
    assert not (folder / "previous").exists()
    assert predict("b.csv", "a dog") == ["a cat"]
    (config,) = folder.glob("previous/*config.json")
    assert pathlib.Path(json.loads(config.read_text())["config"]["data"]["test"]).name == "a.csv"
    assert predict("b.csv", "a log") == ["a cat", "a dog"]


def test_training_over_a_finished_run_without_checkpoints_keeps_its_results(fine_tuned, tmp_path):
    keys, home = fine_tuned
    run = shutil.copytree(home / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")  # As a sweep leaves a trial that was beaten.
    bert_jax.run(configure("classify", keys | {"name": "again"}), run)
    for name in "config.json", "results.json", "metrics.jsonl", "dev_predictions.jsonl":
        (kept,) = run.glob(f"previous/*-{name}")
        assert kept.read_bytes() == (home / "run" / name).read_bytes()


@pytest.mark.parametrize(
    ("flag", "name"), [("--csv", "t.csv"), ("--plot", "p.png"), ("--plot", "p.pdf")]
)
def test_report_refreshes_its_own_files_and_no_others(fine_tuned, tmp_path, capsys, flag, name):
    command = ["report", str(fine_tuned[1] / "run"), flag, str(tmp_path / name)]
    assert cli.main(command) == cli.main(command) == 0
    assert [file.name for file in tmp_path.iterdir()] == [name]
    theirs = [b"task,label\r\nwash up,1\r\n"]
    if flag == "--csv":  # A report to which someone has added a column.
        theirs.append((tmp_path / name).read_bytes().replace(b"\r\n", b",remarks\r\n"))
    for content in theirs:
        (tmp_path / name).write_bytes(content)
        assert cli.main(command) == 1 and (tmp_path / name).read_bytes() == content
        assert f"{tmp_path / name} exists" in capsys.readouterr().err


@pytest.mark.slow
def test_raw_text_is_prepared_once_and_changed_text_is_refused_before_it_is(corpus, tmp_path):
    text, run = shutil.copy(corpus, tmp_path / "a.txt"), tmp_path / "run"
    keys = {"init": REFERENCE / "pretraining", "data.max_length": 32, "eval.at_start": False}

    def start(file, steps):
        bert_jax.run(configure("adapt", keys | {"data.train": file, "train.steps": steps}), run)
        return sorted((run / "records").iterdir())

    made = start(text, 1)
    assert start(text.rename(tmp_path / "b.txt"), 2) == made
    (tmp_path / "b.txt").write_text(corpus.read_text() + "a cat.")
    with pytest.raises(UserError, match="the data has other contents"):
        start(tmp_path / "b.txt", 3)
    assert sorted((run / "records").iterdir()) == made
    shutil.rmtree(run / "checkpoints")
    assert len(again := start(tmp_path / "b.txt", 1)) == 1 and again != made
