"""Globs, and folders whose names look like globs."""

import json
import shutil
import subprocess

import pytest
from support import (
    REFERENCE,
    assert_trees_close,
    build_task,
    configure,
    saved,
    write_beir,
    write_table,
)

import bert_jax
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.corpus.prepare import remove_shards
from bert_jax.io.datasets import beir
from bert_jax.storage.lookup import open_source
from bert_jax.sweeps.processes import Processes

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def odd(tmp_path):
    """A folder whose name, as a pattern, does not match itself."""
    (folder := tmp_path / "data [v2] **?").mkdir()
    return folder


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("*.txt", "a.txt b.txt"),
        ("[ac].*", "a.txt c.csv"),
        (".?.txt", ".h.txt"),
        ("*/?.txt", "[x]/d.txt x/e.txt"),
        ("[x]/*.txt", "[x]/d.txt"),
        ("**/*.txt", "[x]/d.txt a.txt b.txt x/e.txt x/y/f.txt"),
        ("x/**", "x/e.txt x/y/f.txt"),
    ],
)
def test_a_glob_works_in_and_below_any_folder(odd, monkeypatch, pattern, wanted):
    touch(odd, "a.txt", "b.txt", "c.csv", ".h.txt", "[x]/d.txt", "x/e.txt", "x/y/f.txt", ".g/g.txt")
    touch(odd.parent, "data v 1/a.txt")  # What the folder's name matches.
    monkeypatch.chdir(odd)
    for given in pattern, odd / pattern:
        assert [str(file.relative_to(odd)) for file in paths.find_files(given)] == wanted.split()


def test_data_dir_and_a_beir_folder_may_have_any_name(odd, tmp_path):
    plain = tmp_path / "plain"
    for folder in plain, odd:
        write_beir(folder)
        for split, texts in ("train", "abcd"), ("dev", "ef"):
            rows = [[text, i % 2] for i, text in enumerate(texts)]
            write_table(folder / f"{split}.csv", [["text", "label"], *rows])
    tasks = [build_task("classify", {"data.dir": each}, tmp_path / "run") for each in (plain, odd)]
    assert tasks[0].fingerprint == tasks[1].fingerprint
    found = beir.Folder(paths.absolute(odd))
    assert found.splits == ["dev", "test", "train"]
    assert found.documents[0].file.endswith(str(odd / "corpus.jsonl"))


def test_an_export_keeps_the_pooling_of_a_folder_of_any_name(odd, tmp_path):
    shutil.copytree(REFERENCE / "pretraining", odd, dirs_exist_ok=True)
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in modules.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 9},
        "config_sentence_transformers.json": {"prompts": {"query": "a "}},
    }
    touch(odd, *files)
    for name, content in files.items():
        (odd / name).write_text(json.dumps(content))
    bert_jax.export(odd, tmp_path / "export")
    assert {name: json.loads((tmp_path / "export" / name).read_text()) for name in files} == files


def test_prepare_removes_stale_shards_from_its_own_folder_only(odd):
    other = odd.parent / "data v 1"
    for folder in odd, other:
        touch(folder, "train-32-00000-000.tfrecord")
    remove_shards(paths.absolute(odd))
    assert not list(odd.iterdir()) and list(other.iterdir())


def test_a_sweep_in_a_folder_of_any_name_keeps_the_best_and_reports(
    odd, trained, monkeypatch, capsys
):
    def finish(_, folder, *__):
        shutil.copytree(trained, folder, dirs_exist_ok=True)
        score = 90 if "lr0.2" in folder.name else 10
        (folder / "results.json").write_text(json.dumps({"dev": {"mask_loss": 100 - score}}))

    monkeypatch.setattr(Processes, "run", finish)
    assert main(["sweep", "--init=", "--tasks=sst2", "--rates=0.1,0.2", f"--output={odd}"]) == 0
    kept = [folder.parent.name for folder in odd.glob("sst2/*/checkpoints")]
    assert kept == ["lr0.2_batch32_seed0"]
    assert "10.00" in capsys.readouterr().out


def test_a_run_in_a_folder_of_any_name_saves_what_it_can_load(odd, trained, records, pretraining):
    # An earlier start that saved no checkpoint.
    run = shutil.copytree(trained, odd / "run", ignore=shutil.ignore_patterns("checkpoints"))
    settings = pretraining | {"data.dir": shutil.copytree(records, odd / "records")}
    bert_jax.run(configure("tiny_cpu", settings), run)
    assert_trees_close(*(open_source(each).read_params() for each in (run, trained)), atol=1e-6)
    assert saved(run) == saved(trained)
    assert list(run.glob("previous/*metrics.jsonl"))


@pytest.mark.parametrize(
    ("name", "fault"), [("a\\b", "backslash"), ("a\udcff", "not UTF-8"), ("a.__lock", "__lock")]
)
def test_a_workdir_that_orbax_cannot_use_is_refused_at_once(tmp_path, name, fault):
    with pytest.raises(UserError, match=f"{fault}. Rename"):
        bert_jax.run("tiny_cpu", tmp_path / name / "run")
    assert not list(tmp_path.iterdir())


def test_so_is_such_a_sweep_and_a_workdir_that_was_moved_there(tmp_path, trained, capsys):
    folder = tmp_path / "a\\b"
    assert main(["sweep", "--init=", "--dry-run", f"--output={folder}"]) == 1
    assert "backslash" in capsys.readouterr().err
    with pytest.raises(UserError, match="backslash"):
        open_source(shutil.copytree(trained, folder))


def test_a_checkpoint_that_was_never_merged_is_mended_as_its_message_says(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    part = run / "checkpoints" / "12" / "params"
    (part / "manifest.ocdbt").unlink()
    shutil.rmtree(part / "d")
    with pytest.raises(UserError, match="no params/manifest.ocdbt") as refusal:
        open_source(f"{run}@12").read_params()
    subprocess.run(str(refusal.value).split("`")[1], shell=True, cwd=part, check=True)
    mended, whole = (open_source(f"{each}@12").read_params() for each in (run, trained))
    assert_trees_close(mended, whole, atol=0)


@pytest.mark.parametrize("pattern", ["top/docs", "top/docs/**/*.txt"])
def test_links_are_followed_unless_they_lead_back(pattern, tmp_path):
    for name in ("top/private.txt", "top/docs/a.txt", "other/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"top/docs/here": ".", "top/docs/up": "..", "top/docs/more": "../../other"}
    for name, target in (links | {"other/back": "../top/docs"}).items():
        (tmp_path / name).symlink_to(target)
    found = [str(file) for file in paths.find_files(f"{tmp_path}/{pattern}")]
    assert found == [f"{tmp_path}/top/docs/{name}" for name in ("a.txt", "more/b.txt")]
