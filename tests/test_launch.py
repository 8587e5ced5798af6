"""The launch scripts, against a stand-in for gcloud that records its calls."""

import json
import os
import pathlib
import shlex
import subprocess
import sys
import time

import pytest

LAUNCH = pathlib.Path(__file__).parent.parent / "launch"
SLICE = ["--name=pod", "--zone", "z1", "--type=v5e-16", "--root=gs://b/my runs", "--interval=0"]
AWKWARD = ["--config=large_tpu", '--config.name=it\'s $HOME; `id` "*" \\\n&']

# Of the flags that Google Cloud SDK 588 lists for each command, those that the scripts may use.
FLAGS = {
    "queued-resources create": {"--node-id", "--accelerator-type", "--runtime-version", "--spot"},
    "queued-resources describe": set(),
    "queued-resources delete": {"--force"},
    "tpu-vm describe": set(),
    "tpu-vm ssh": {"--worker", "--command"},
    "tpu-vm scp": {"--worker"},
}
EVERYWHERE = {"--zone", "--project", "--format", "--quiet"}

# It gives each question the next of the answers, where null is a failure.
GCLOUD = f"""#!{sys.executable} -SE
import json, pathlib, shutil, sys
here = pathlib.Path(__file__).parent
with (here / "calls").open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
if "scp" in sys.argv:
    shutil.copy(sys.argv[5], here)
if "describe" in sys.argv or any(word.endswith("host.sh status") for word in sys.argv):
    first, *rest = json.loads((here / "answers").read_text())
    (here / "answers").write_text(json.dumps(rest))
    sys.exit(1) if first is None else print(first)
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)

    def launch(script, *arguments, answers=()):
        (tmp_path / "answers").write_text(json.dumps(answers))
        (tmp_path / "calls").write_text("")
        done = subprocess.run(
            [LAUNCH / "tpu" / f"{script}.sh", *SLICE, *arguments],
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        calls = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
        for call in calls:
            assert call[:2] == ["compute", "tpus"] and "--zone=z1" in call
            used = {word.partition("=")[0] for word in call if word.startswith("--")}
            assert used <= FLAGS[" ".join(call[2:4])] | EVERYWHERE
        return done, calls

    return launch


def remote(call):
    """The words that a real shell makes of the call's command."""
    command = next(word for word in call if word.startswith("--command=")).partition("=")[2]
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {command}"], capture_output=True)
    return printed.stdout.decode().split("\0")[:-1]


def verbs(calls):
    return [
        shlex.split(c[6])[-1 if "mkdir" in c[6] else 2] if c[3] == "ssh" else c[3] for c in calls
    ]


def test_create_asks_for_the_slice_and_waits(launch):
    done, calls = launch(
        "create", "--spot", "--project=p", answers=["PROVISIONING", None, "ACTIVE"]
    )
    assert done.returncode == 0 and verbs(calls) == ["create"] + ["describe"] * 3
    assert calls[0][4:] == shlex.split(
        "pod --node-id=pod --accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite "
        "--spot --zone=z1 --project=p"
    )
    assert launch("create", answers=["FAILED"])[0].returncode == 1


def test_setup_copies_the_checkout(launch, tmp_path):
    assert verbs(launch("setup")[1]) == ["scp", "setup"]
    listed = subprocess.check_output(["tar", "-tzf", tmp_path / "bert_jax.tar.gz"], text=True)
    assert {"setup.py", "launch/host.sh", "configs/large_tpu.py"} <= set(listed.split("\n"))
    assert ".venv" not in listed


def test_arguments_reach_every_host_as_they_are(launch):
    (call,) = launch("start", "--", *AWKWARD)[1]
    assert "--worker=all" in call
    assert remote(call)[1:] == ["bert_jax/launch/host.sh", "start", "gs://b/my runs", *AWKWARD]
    calls = launch("sweep", "--", *AWKWARD, answers=["3"])[1][1:]
    assert [(c[5], remote(c)[4:]) for c in calls] == [
        (f"--worker={i}", [f"{i}/3", *AWKWARD]) for i in range(3)
    ]


@pytest.mark.parametrize(
    "script", ["create", "setup", "start", "stop", "logs", "sweep", "supervise", "delete"]
)
def test_a_dry_run_calls_nothing(launch, script):
    done, calls = launch(script, "--dry-run")
    assert (done.returncode, calls) == (0, [])
    assert done.stdout.startswith("gcloud compute tpus ")


def test_supervise_starts_again_after_a_preemption(launch):
    answers = [None, "ACTIVE", "ACTIVE", "bert_jax: running", "SUSPENDED", None, "ACTIVE"]
    answers += ["ACTIVE", None, "ACTIVE", "bert_jax: exited 0\nbert_jax: exited 0"]
    done, calls = launch("supervise", "--spot", "--delete", answers=answers)
    assert done.returncode == 0
    once = ["create", "scp", "setup", "start"]
    actions = [verb for verb in verbs(calls) if verb not in ("describe", "status")]
    assert actions == [*once, "delete", *once, "delete"]


def test_supervise_gives_up_on_a_run_that_keeps_failing(launch):
    answers = ["ACTIVE", "ACTIVE", "bert_jax: exited 0\nbert_jax: exited 1"] * 3
    done, calls = launch("supervise", answers=answers)
    assert done.returncode == 1 and "giving up" in done.stderr
    assert verbs(calls).count("start") == 3 and verbs(calls)[-1] == "tail"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tpye=x"], "not an option"),
        (["--name=a b"], "--name must"),
        (["--type=v9-8"], "--runtime"),
    ],
)
def test_a_mistake_calls_nothing(launch, arguments, message):
    done, calls = launch("create", *arguments)
    assert (done.returncode, calls) == (1, []) and message in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
def test_a_host_runs_one_job_in_the_background_and_stops_it(tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(
        '#!/bin/sh\nprintf "%s\\0" "$BERT_JAX_ROOT" "$@" >> ~/seen\ntouch ~/up\nexec sleep 120\n'
    )
    python.chmod(0o755)
    environment = os.environ | {"HOME": str(tmp_path), "BERT_JAX_VENV": str(tmp_path / "venv")}

    def host(*arguments):
        return subprocess.check_output([LAUNCH / "host.sh", *arguments], env=environment, text=True)

    assert "--python 3.12" in host("--dry-run", "setup")
    assert host("status") == "bert_jax: lost\n"
    for _ in range(2):
        host("start", "gs://b", *AWKWARD)
    assert host("status") == "bert_jax: running\n"
    while not (tmp_path / "up").exists():
        time.sleep(0.01)
    host("stop")
    while (status := host("status")) == "bert_jax: running\n":
        time.sleep(0.01)
    assert status == "bert_jax: exited 143\n"
    assert (tmp_path / "seen").read_text().split("\0")[:-1] == [
        "gs://b",
        "-m",
        "bert_jax.main",
        *AWKWARD,
    ]
