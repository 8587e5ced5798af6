"""Every command that writes survives a kill, a full disk and a twin of itself."""

import contextlib
import os
import pathlib
import resource
import signal
import subprocess
import sys

import pytest
from support import REFERENCE, phrases, write_table

from bert_jax import UserError, cli, paths
from bert_jax.io import output

MODEL, CLASSIFIER = REFERENCE / "pretraining", REFERENCE / "distilled_classifier"
STORED = pathlib.Path(__file__).parent / "stored" / "4cea522"
COMMANDS = {
    "out.jsonl embed": f"embed {MODEL} texts.txt --output",
    "out.npy embed": f"embed {MODEL} texts.txt --output",
    "out.jsonl predict": f"predict {CLASSIFIER} texts.txt --output",
    "out.csv predict": f"predict {CLASSIFIER} pairs.csv --text=query --output",
    "out.xlsx predict": f"predict {CLASSIFIER} pairs.csv --text=query --output",
    "out.xlsx predict a workbook": f"predict {CLASSIFIER} pairs.xlsx --text=query --output",
    "out.parquet search": "search bm25 texts.txt texts.txt --output",
    "out vectors": f"search {MODEL} texts.txt texts.txt --top-k=1 --vectors",
    "out.csv mine": "mine bm25 pairs.csv --output",
    "out export": f"export {CLASSIFIER} --output",
    "out vocab": "vocab texts.txt --size=270 --type=bpe --document=line --output",
    "out prepare": f"prepare texts.txt --vocab={MODEL} --no-nsp --max-length=16 --dupe-factor=1 "
    "--document=line --workers=1 --output",
    "out.csv report": f"report {STORED}/sweep --csv",
    "out.png report": f"report {STORED}/sweep --plot",
    "out.png errors": "errors run --plot",
}
# The command dies, with no chance to tidy up, where it would give its first file a visible name.
KILLED = """
import os, signal, sys
from bert_jax import cli

def die(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]).startswith(sys.argv[-1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
cli.main(sys.argv[1:])
"""


@pytest.fixture(params=COMMANDS)
def command(request, tmp_path, monkeypatch):
    """Its arguments, of which the last is its output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(texts := phrases(120)))
    for name in "pairs.csv", "pairs.xlsx":
        write_table(tmp_path / name, [["query", "positive"], *zip(texts, texts[1:], strict=False)])
    (tmp_path / "run").mkdir()
    rows = ([1, "a", gold, "x", 0.5] for gold in ("x", "猫"))
    write_table(
        tmp_path / "run/dev_predictions.jsonl", [["line", "text", "gold", "label", "score"], *rows]
    )
    (tmp_path / "place").mkdir()
    return [*COMMANDS[request.param].split(), str(tmp_path / "place" / request.param.split()[0])]


def files(folder):
    found = (file for file in pathlib.Path(folder).rglob("*") if file.is_file())
    return sorted(str(file.relative_to(folder)) for file in found)


def assert_not_taken_for_whole(command):
    """`prepare` and `--vectors` keep what they have finished, and mark what they have not."""
    visible = [name for name in files("place") if not pathlib.Path(name).name.startswith(".")]
    if command[0] == "prepare" or "--vectors" in command:
        assert not {"out/manifest.json", "out/vectors.npy"} & set(visible)
    else:
        assert not [name for name in visible if not name.startswith(".")]


def assert_a_rerun_is_whole(command):
    assert cli.main(command) == 0
    assert cli.main([*command[:-1], command[-1].replace("/place/", "/fresh/")]) == 0
    assert files("place") == files("fresh") != []


@contextlib.contextmanager
def no_file_over(size):
    """As on a full disk, a write past that fails."""
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings(
    "error::pytest.PytestUnraisableExceptionWarning", "ignore:Error writing persistent"
)
def test_a_full_disk(command, capsys):
    assert (
        cli.main([*command[:-1], command[-1].replace("/place/", "/warm/")]) == 0
    )  # It fills caches.
    with no_file_over(100):
        status = cli.main(command)
    assert status == 1 and "cannot be written: File too large" in capsys.readouterr().err
    assert_not_taken_for_whole(command)
    assert_a_rerun_is_whole(command)


@pytest.mark.slow
def test_a_kill(command):
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    assert_not_taken_for_whole(command)
    assert_a_rerun_is_whole(command)


def test_a_twin(command, monkeypatch, capsys):
    """It starts while the first holds its claim."""
    locked, statuses = paths.locked, []

    @contextlib.contextmanager
    def with_twin(*arguments):
        with locked(*arguments):
            monkeypatch.setattr(paths, "locked", locked)
            statuses.append(cli.main(command))
            yield

    monkeypatch.setattr(paths, "locked", with_twin)
    assert (cli.main(command), statuses) == (0, [1])
    assert "Another process is writing" in capsys.readouterr().err
    assert cli.main([*command[:-1], command[-1].replace("/place/", "/fresh/")]) == 0
    assert files("place") == files("fresh")


def test_what_someone_else_wrote_meanwhile_stays_and_so_does_the_output(tmp_path):
    (tmp_path / "a.csv.partial").write_text("the user's")
    with pytest.raises(UserError, match="a-2.csv"), output.file(tmp_path / "a.csv") as stream:
        stream.write(b"ours")
        (tmp_path / "a.csv").write_text("theirs")
    with pytest.raises(UserError, match="b-2"), output.folder(tmp_path / "b", "x") as folder:
        (folder / "x").write_text("ours")
        (tmp_path / "b").mkdir()
        (tmp_path / "b" / "x").write_text("theirs")
    found = {name: (tmp_path / name).read_text() for name in files(tmp_path)}
    wanted = {"a.csv": "theirs", "a-2.csv": "ours", "b/x": "theirs", "b-2/x": "ours"}
    assert found == wanted | {"a.csv.partial": "the user's"}


def test_a_folder_that_exists_keeps_its_hidden_files_through_a_broken_move(tmp_path, monkeypatch):
    def write(*names):
        with output.folder(tmp_path, "last") as folder:
            for name in names:
                (folder / name).write_text("")

    def move(local, target):
        if target.name == "last":
            raise KeyboardInterrupt
        os.rename(local, target)

    (tmp_path / ".gitattributes").write_text("")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output, "_move", move)
        write("last", "old")
    write("last", "new")
    assert files(tmp_path) == [".gitattributes", "last", "new"]
