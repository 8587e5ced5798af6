import csv
import json
import shlex
import shutil
import signal
import subprocess

import pytest
from support import REFERENCE, WORDS, phrases, write_table

import bert_jax
import bert_jax.main
from bert_jax.cli import main
from bert_jax.storage.lookup import open_source
from bert_jax.sweeps.curves import figure, positions
from bert_jax.sweeps.processes import Processes
from bert_jax.sweeps.report import settings
from bert_jax.sweeps.trials import find_trials

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_a_stop_and_keeps_the_best_weights(
    tmp_path, capsys, monkeypatch
):
    for name in "train", "dev":
        rows = [f"{a} {b}\t{int(a < 'm')}\n" for a in WORDS for b in WORDS[:3]]
        (tmp_path / f"{name}.tsv").write_text("".join(["sentence\tlabel\n", *rows]))
    out = tmp_path / "sweep"
    command = [
        "sweep",
        f"--init={REFERENCE / 'pretraining'}",
        f"--data={tmp_path}",
        f"--output={out}",
    ]
    command += [
        "--tasks=sst2",
        "--rates=0,1e38,1e-2",
        "--config.train.epochs=12",
        "--config.data.max_length=16",
    ]
    command += ["--config.eval.every=6"]
    started, wait = [], subprocess.Popen.wait

    def stop_the_third(process, *arguments):
        if "bert_jax.main" in process.args and process not in started:
            started.append(process)
            if len(started) == 3:
                signal.raise_signal(signal.SIGINT)
        return wait(process, *arguments)

    monkeypatch.setattr(subprocess.Popen, "wait", stop_the_third)
    assert main(command) == 130
    assert "lr1e+38_batch32_seed0 failed: Training diverged" in capsys.readouterr().err
    command[5] = "--rates=0,1e-2"
    assert main(command) == 0
    assert len(started) == 4
    assert "GLUE dev average" in capsys.readouterr().out
    (kept,) = out.glob("sst2/lr0*/checkpoints/*")
    assert kept.parent.parent.name == "lr0.01_batch32_seed0" and not (kept / "moments").exists()
    assert bert_jax.load(kept.parent.parent).encode(["a"])[0].shape == (3, 16)
    other = shutil.copytree(kept.parent.parent, out / "sst2" / "z")  # It ties, and comes later.
    (other / "sweep.json").write_text(
        (other / "sweep.json").read_text().replace("pretraining", "b")
    )
    assert main(command) == 0 and (other / "checkpoints").exists()
    assert main([*command, "--config.model.dropout=0.3"]) == 1
    assert "from another sweep: model.dropout was 0.1" in capsys.readouterr().err


@pytest.mark.slow
def test_ablations_are_pre_trained_then_fine_tuned_and_tabulated(
    tmp_path, records, capsys, monkeypatch
):
    for name in "train", "dev":
        rows = [f"{word}\t{i % 2}\n" for i, word in enumerate(WORDS)]
        (tmp_path / f"{name}.tsv").write_text("".join(["sentence\tlabel\n", *rows]))
    started = []

    def in_this_process(_, folder, arguments, *__):
        started.append(f"{folder.parent.name}/{folder.name}")
        return "failed" * bert_jax.main.main([f"--workdir={folder}", *arguments])

    monkeypatch.setattr(Processes, "run", in_this_process)
    command = ["sweep", "--pretrain=ablation:no_nsp:small,ablation:left_to_right:small"]
    keys = [f"data.dir={records}", "train.steps=2", "model.width=16", "model.layers=1"]
    command += [f"--pretrain-key={key}" for key in keys]
    command += [
        f"--data={tmp_path}",
        f"--output={tmp_path / 'out'}",
        "--tasks=sst2",
        "--rates=1e-3",
    ]
    mistakes = {
        "--tasks=rte": "no header with",
        "--data=typo": "typo",
        "--tasks=xquad": "mode=eval",
    }
    for flag, message in mistakes.items():
        assert main([*command, flag]) == 1
        assert message in capsys.readouterr().err and not started
    assert main([*command, "--shard=1/2"]) == 0
    assert started == ["left_to_right_small/pretrained", "sst2/lr0.001_batch32_seed0"]
    assert main(command) == 0
    assert started[2:] == ["no_nsp_small/pretrained", "sst2/lr0.001_batch32_seed0"]
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in table] == ["model", "left_to_right_small", "no_nsp_small"]
    (results,) = tmp_path.glob("out/no_nsp_small/sst2/*/results.json")
    assert float(table[2][1]) == json.loads(results.read_text())["dev"]["accuracy"]

    one_way = bert_jax.load(tmp_path / "out" / "left_to_right_small" / "pretrained")
    with pytest.raises(bert_jax.UserError, match="sees none of the text"):
        one_way.embed(["a cat"], pooling="cls")
    with pytest.raises(bert_jax.UserError, match="it has: one-way language model"):
        one_way.fill_mask("a [MASK]")


@pytest.mark.slow
def test_every_trial_starts_from_an_intermediate_task(tmp_path, capsys, monkeypatch):
    for split in "train", "dev":
        rows = [["sentence", "label"], *([word, i % 2] for i, word in enumerate(WORDS))]
        (tmp_path / "SST-2").mkdir(exist_ok=True)
        write_table(tmp_path / "SST-2" / f"{split}.tsv", rows)
    started = []

    def in_this_process(_, folder, arguments, *__):
        started.append(folder.name)
        return "failed" * bert_jax.main.main([f"--workdir={folder}", *arguments])

    monkeypatch.setattr(Processes, "run", in_this_process)
    command = ["sweep", f"--init={REFERENCE / 'pretraining'}", f"--data={tmp_path}", "--tasks=sst2"]
    command += [f"--output={tmp_path / 'out'}", "--rates=0", "--config.data.max_length=16"]
    command += ["--intermediate-key=data.max_length=16"]
    mistakes = {"--keep=all": "goes with --intermediate", "--intermediate=rte": "train"}
    for flag, message in mistakes.items():
        assert main([*command, flag]) == 1
        assert message in capsys.readouterr().err and not started
    command += ["--intermediate=sst2", "--intermediate-key=optimizer.learning_rate=1e-2"]
    assert main([*command, "--shard=0/2"]) == 1
    assert main(command) == main(command) == 0
    assert started == ["intermediate", "lr0_batch32_seed0"]
    folders = REFERENCE / "pretraining", *(tmp_path / "out" / x for x in ("intermediate", "sst2"))
    first, between, last = (
        open_source(x).read_params()["pooler"]["kernel"]
        for x in (*folders[:2], *folders[2].iterdir())
    )
    assert (last == between).all() and (between != first).any()


def test_shards_share_out_the_papers_grid(capsys):
    random_base = f"--config.vocab={REFERENCE / 'pretraining'}"

    def trials(*flags):
        assert main(["sweep", "--init=", random_base, "--dry-run", *flags]) == 0
        return capsys.readouterr().out.splitlines()

    assert len(set(whole := trials())) == 8 * 4
    assert sorted(sum((trials(f"--shard={i}/3") for i in range(3)), [])) == sorted(whole)
    assert main(["sweep", "--init=a/b", "--config.train.epoch=1"]) == 1
    assert "Did you mean train.epochs" in capsys.readouterr().err


def test_a_grid_sets_only_the_keys_that_it_names(capsys):
    def trials(*flags):
        assert main(["sweep", "--dry-run", "--output=/out", *flags]) == 0
        return [shlex.split(line)[3:] for line in capsys.readouterr().out.splitlines()]

    grid = "--grid=model.width=64,6.4e1,128", "--grid=data.mask_shares=(1,0,0),(0.8,0.1,0.1)"
    found = trials("--tasks=modern:small", *grid)
    assert len(found) == 4
    assert found[1] == [
        "--workdir=/out/modern_small/width=64_mask_shares=0.8-0.1-0.1_seed0",
        "--config=modern:small",
        "--config.model.width=6.4e1",
        "--config.data.mask_shares=0.8,0.1,0.1",
        "--config.seed=0",
    ]
    assert [x[2:] for x in trials("--tasks=modern", "--seeds=3")] == [["--config.seed=3"]]
    models = trials("--tasks=rte", "--grid=init=a/model,b/model", "--rates=1e-3,2e-3")
    assert len({x[0] for x in models}) == 4 and "batch" not in str(models)

    # A key that is set for all trials is not swept, though it usually is.
    keys = "optimizer.learning_rate=0.5", "train.batch_size=4", "seed=7"
    (only,) = trials(
        f"--init={REFERENCE / 'pretraining'}", "--tasks=rte", *(f"--config.{x}" for x in keys)
    )
    assert only[0] == "--workdir=/out/rte/lr0.5_batch4_seed7"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=model.width"], "Give KEY=VALUE"),
        (["--grid=model.with=1,2"], "Did you mean model.width"),
        (["--grid=model.width=64,wide"], "model.width is 'wide'"),
        (["--grid=model.width=64", "--grid=model.width=32"], "twice"),
        (["--grid=model.width=64", "--config.model.width=32"], "also set for all"),
        (["--grid=train.batch_size=8", "--batch-sizes=4"], "another flag sets too"),
        (["--grid=seed=1,2"], "in --seeds"),
        (["--grid=mode=eval"], "cannot vary mode"),
        (["--tasks=rte"], "with --init"),
    ],
)
def test_a_faulty_grid_is_refused(flags, message, capsys):
    assert main(["sweep", "--tasks=modern:small", "--dry-run", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_grid_of_pre_training_keeps_every_run_and_is_reported_by_what_was_asked(
    records, tmp_path, monkeypatch, capsys
):
    def in_this_process(_, folder, arguments, *__):
        return "failed" * bert_jax.main.main([f"--workdir={folder}", *arguments])

    monkeypatch.setattr(Processes, "run", in_this_process)
    command = ["sweep", "--tasks=modern:small", f"--output={tmp_path}", "--grid=model.width=16,48"]
    keys = f"data.dir={records}", "train.steps=4", "model.layers=1", "log.every=2"
    command += [f"--config.{key}" for key in keys]
    assert main(command) == 0 and capsys.readouterr() and main(command) == 0
    header = capsys.readouterr().out.splitlines()[0].split()
    assert header[:3] == ["task", "width", "runs"]  # Not the MLP's width, which follows.
    assert {trial.metric for trial in find_trials([tmp_path])} == {"mask_loss"}
    assert len(list(tmp_path.glob("*/*/checkpoints/4/moments"))) == 2

    narrow, wide = find_trials([tmp_path])
    lines = narrow.log()
    assert positions(narrow, "tokens") == [
        2 * lines[0]["tokens"],
        2 * sum(x["tokens"] for x in lines),
    ]
    assert positions(wide, "flops")[-1] > 2 * positions(narrow, "flops")[-1] > 0
    assert main(["report", str(tmp_path), f"--plot={tmp_path}/p.svg", "--against=time"]) == 0
    assert "minutes of training" in (tmp_path / "p.svg").read_text()


def test_a_report_fits_the_terminal_and_its_legend_covers_nothing(
    write_run, tmp_path, capsys, monkeypatch
):
    for number in range(25):
        write_run("rte", 0, 1e-5, {"dev": {"accuracy": 50.0}}, init=f"{'m' * 25}{number}")
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["report", str(tmp_path / "runs")]) == 0
    assert capsys.readouterr().out.split()[:2] == ["task", "init"]
    for number, folder in enumerate((tmp_path / "runs").iterdir()):
        folder.rename(folder.with_name(f"run{number}"))
    monkeypatch.setenv("COLUMNS", "60")
    assert main(["report", str(tmp_path / "runs")]) == 0
    table, keys, _ = capsys.readouterr().out.split("\n\n")
    assert table.split()[:2] == ["task", "run"] and max(map(len, table.splitlines())) <= 60
    assert "run24" in table and 'run24: init="mmm' in keys

    drawn = figure(settings(find_trials([tmp_path / "runs"])))
    drawn.draw_without_rendering()
    legend = drawn.axes[1].get_legend().get_window_extent()
    assert not any(legend.overlaps(axes.get_window_extent()) for axes in drawn.axes)
    assert drawn.bbox.contains(*legend.min) and drawn.bbox.contains(*legend.max)


@pytest.fixture
def write_run(trained, tmp_path):
    def write_run(task, seed, rate, results, init="base"):
        (folder := tmp_path / "runs" / f"{init} {task} {seed} {rate}").mkdir(parents=True)
        config = bert_jax.get_config(f"glue:{task}")
        config.seed, config.optimizer.learning_rate, config.init = seed, rate, init
        stored = json.loads((trained / "config.json").read_text()) | {"config": config.to_dict()}
        del stored["main_score"]  # As in an older workdir.
        (folder / "config.json").write_text(json.dumps(stored))
        shutil.copy(trained / "metrics.jsonl", folder)
        if results:
            (folder / "results.json").write_text(json.dumps(results))

    return write_run


def test_the_papers_table_gives_the_papers_average(write_run, tmp_path, capsys):
    scores = {"qqp": ("f1", 71.2), "qnli": ("accuracy", 90.5), "sst2": ("accuracy", 93.5)}
    scores |= {"cola": ("matthews", 52.1), "stsb": ("spearman", 85.8), "mrpc": ("f1", 88.9)}
    scores |= {"rte": ("accuracy", 66.4), "wnli": ("accuracy", 65.1)}
    for task, (metric, score) in scores.items():
        write_run(task, 0, 1e-5, {"dev": {"accuracy": 0, metric: score}})
    write_run("mnli", 0, 1e-5, {"dev": {"accuracy": 84.6}, "dev_mismatched": {"accuracy": 83.4}})
    write_run("rte", 0, 2e-5, {"dev": {"accuracy": 50}})
    assert main(["report", str(tmp_path / "runs")]) == 0
    assert "GLUE dev average: 79.60 (the best setting of each of 8 of" in capsys.readouterr().out


def test_seeds_give_mean_and_spread_in_a_table_a_csv_and_a_plot(write_run, tmp_path, capsys):
    for seed, score in enumerate([60.0, 62.0, 67.0, None]):
        write_run("rte", seed, 1e-5, score and {"dev": {"accuracy": score}})
    write_run("rte", 0, 1e-5, {"dev": {"accuracy": 55.0}}, init="=$x$")
    files = ["--csv", str(tmp_path / "t.csv"), "--plot", str(tmp_path / "p.svg")]
    assert main(["report", str(tmp_path / "runs"), *files]) == 0
    out = capsys.readouterr().out
    assert "63.00  3.61" in out and "Left out, unfinished" in out and out.count("GLUE dev") == 2
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [(r["init"], r["runs"], r["dev/accuracy"]) for r in rows] == [
        ("base", "3", "63.0"),
        ("'=$x$", "1", "55.0"),
    ]
    assert "rte: dev accuracy" in (tmp_path / "p.svg").read_text()
    assert main(["report", str(tmp_path / "nothing")]) == 1
    assert main(["report", str(tmp_path / "runs" / "base rte 3 1e-05")]) == 1
    assert "No run has dev scores yet" in capsys.readouterr().err


def test_runs_of_one_seed_or_of_other_code_are_no_samples_of_a_spread(write_run, tmp_path, capsys):
    def rows():
        assert main(["report", str(tmp_path / "runs")]) == 0
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("rte")]

    def code(text):
        (file := tmp_path / "mine.py").write_text(
            f"import bert_jax\ndef get_config(): return bert_jax.get_config('classify')\n{text}"
        )
        return bert_jax.get_config(str(file)).code.fingerprint

    for seed in 0, 1:
        write_run("rte", seed, 1e-5, {"dev": {"accuracy": 60.0 + seed}})
    first = next((tmp_path / "runs").iterdir())
    shutil.copytree(first, tmp_path / "runs/again")
    assert len(rows()) == 3 and any(" again " in row for row in rows())
    shutil.rmtree(tmp_path / "runs/again")
    assert len(rows()) == 1
    own = code("def build(): return 1")
    assert own == code("def build():\n    return 1  # Why.") != code("def build(): return 2")
    stored = json.loads((first / "config.json").read_text())
    (first / "config.json").write_text(json.dumps(stored | {"code": own}))
    assert len(rows()) == 2 and any(own in row for row in rows())


@pytest.fixture
def on_chips(tmp_path, monkeypatch):
    """A sweep of five trials on the chips 3 and 6, whose processes are a shell script."""
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "3,6")

    def on_chips(script, chips=2):
        (python := tmp_path / "python").write_text(f"#!/bin/bash\ncd {tmp_path}\n{script}\n")
        python.chmod(0o755)
        monkeypatch.setattr("sys.executable", str(python))
        flags = [f"--output={tmp_path}/out", "--tasks=rte", "--rates=1,2,3,4,5", f"--chips={chips}"]
        return main(["sweep", f"--init={REFERENCE / 'pretraining'}", *flags])

    return on_chips


def test_each_chip_runs_one_trial_at_a_time(on_chips, tmp_path, capsys):
    script = """mkdir busy$TPU_VISIBLE_CHIPS || exit 9; touch seen$TPU_VISIBLE_CHIPS
    for _ in {1..600}; do [[ -e seen3 && -e seen6 ]] && break; sleep 0.1; done
    echo "error: $TPU_VISIBLE_CHIPS $CUDA_VISIBLE_DEVICES $TPU_CHIPS_PER_PROCESS_BOUNDS"
    rmdir busy$TPU_VISIBLE_CHIPS; exit 1"""
    assert on_chips(script) == 1
    logs = [file.read_text() for file in tmp_path.glob("out/rte/*/log.txt")]
    assert len(logs) == 5 and set(logs) == {"error: 3 3 1,1,1\n", "error: 6 6 1,1,1\n"}
    assert on_chips(script, 3) == 1 and "must be from 1 to 2" in capsys.readouterr().err


def test_a_stop_reaches_the_trials_on_all_chips_and_starts_no_other(on_chips, tmp_path):
    script = """trap 'echo saved; exit 143' TERM; touch seen$TPU_VISIBLE_CHIPS
    for _ in {1..600}; do
      [[ -e seen3 && -e seen6 ]] && mkdir sent 2> /dev/null && kill -INT $PPID; sleep 0.1
    done"""
    assert on_chips(script) == 130
    assert [file.read_text() for file in tmp_path.glob("out/rte/*/log.txt")] == ["saved\n"] * 2


def test_a_stop_between_trials_is_not_lost():
    with pytest.raises(bert_jax.Stopped), Processes().passing_signals():
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_a_sweep_notices_that_its_data_changed_and_report_keeps_data_apart(
    tmp_path, monkeypatch, capsys
):
    def in_this_process(self, folder, arguments, title, chip):
        assert bert_jax.main.main([f"--workdir={folder}", *arguments]) == 0

    monkeypatch.setattr(Processes, "run", in_this_process)
    file, texts = tmp_path / "t.csv", phrases(20)

    def sweep(output, rates, label):
        write_table(file, [["text", "label"], *([x, label(i)] for i, x in enumerate(texts))])
        keys = [f"--config.data.{split}={file}" for split in ("train", "dev")]
        flags = [
            f"--init={REFERENCE / 'pretraining'}",
            "--tasks=classify",
            "--config.train.steps=1",
        ]
        return main(["sweep", *flags, *keys, f"--output={tmp_path / output}", f"--rates={rates}"])

    assert sweep("a", "1e-3", lambda i: i % 2) == 0
    for rates in "1e-3,1e-2", "1e-2":
        assert sweep("a", rates, lambda i: i // 10) == 1
        assert "the data has other contents" in capsys.readouterr().err
    assert sweep("a", "1e-3", lambda i: i % 2) == 0
    assert sweep("b", "1e-3", lambda i: i // 10) == 0
    capsys.readouterr()
    assert main(["report", str(tmp_path)]) == 0
    tasks = [line.partition("  ")[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert sorted(tasks) == ["classify (t.csv #2)", "classify (t.csv)"]
