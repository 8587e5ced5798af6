"""The launch scripts, against a stand-in for gcloud that records its calls."""

import json
import os
import pathlib
import shlex
import shutil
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
    "queued-resources list": set(),
    "tpu-vm describe": set(),
    "tpu-vm ssh": {"--worker", "--command", "--ssh-flag"},
    "tpu-vm scp": {"--worker", "--scp-flag"},
}
EVERYWHERE = {"--zone", "--project", "--format", "--quiet"}

# It gives each question the next of the answers, where null is a failure, and a list is what
# some hosts say while others are silent. It ends a script that asks more than was foreseen.
GCLOUD = f"""#!{sys.executable} -SE
import json, os, pathlib, shutil, signal, sys
here = pathlib.Path(__file__).parent
with (here / "calls").open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
if "scp" in sys.argv:
    shutil.copy(sys.argv[5], here)
    (here / "agent").write_text(os.environ.get("SSH_AUTH_SOCK", ""))
if sys.argv[4] in ("describe", "list") or any(w.endswith("host.sh status") for w in sys.argv):
    if not (answers := json.loads((here / "answers").read_text())):
        os.killpg(0, signal.SIGKILL)
    first, *rest = answers
    (here / "answers").write_text(json.dumps(rest))
    print(first if isinstance(first, str) else "".join(first or []))
    sys.exit(not isinstance(first, str))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)

    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    environment["SSH_AUTH_SOCK"] = str(tmp_path / "no_agent")

    def launch(script, *arguments, answers=(), folder=LAUNCH):
        (tmp_path / "answers").write_text(json.dumps(answers))
        (tmp_path / "calls").write_text("")
        done = subprocess.run(
            [folder / "tpu" / f"{script}.sh", *SLICE, *arguments],
            env=os.environ | environment,
            start_new_session=True,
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


def actions(calls):
    return [verb for verb in verbs(calls) if verb not in ("describe", "list", "status")]


def hosts(*statuses):
    return "\n".join(f"bert_jax: {status}" for status in statuses)


def test_create_asks_for_the_slice_and_waits(launch):
    done, calls = launch(
        "create", "--spot", "--project=p", answers=["PROVISIONING", None, None, "ACTIVE"]
    )
    assert done.returncode == 0 and actions(calls) == ["create"]
    assert calls[0][4:] == shlex.split(
        "pod --node-id=pod --accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite "
        "--spot --zone=z1 --project=p"
    )
    for answers, message in (["FAILED\t\tNo quota"], "No quota"), ([None, "pod-2"], "deleted"):
        done, _ = launch("create", answers=answers)
        assert done.returncode == 1 and message in done.stderr


def test_setup_copies_the_checkout(launch, tmp_path):
    assert verbs(launch("setup")[1]) == ["scp", "setup"]
    listed = subprocess.check_output(["tar", "-tzf", tmp_path / "bert_jax.tar.gz"], text=True)
    assert {"setup.py", "launch/host.sh", "configs/large_tpu.py"} <= set(listed.split("\n"))
    assert ".venv" not in listed


@pytest.fixture
def checkout(tmp_path):
    """A small clone, whose hosts have nothing to install."""
    shutil.copytree(LAUNCH, tmp_path / "clone" / "launch")
    (tmp_path / "clone" / "launch" / "host.sh").write_text("")
    subprocess.run(["git", "init", "--quiet", tmp_path / "clone"], check=True)
    return tmp_path / "clone"


@on_linux
def test_a_new_copy_drops_deleted_files_and_keeps_the_hosts_own(launch, checkout, tmp_path):
    def copy():
        command = launch("setup", folder=checkout / "launch")[1][1][6].partition("=")[2]
        subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)

    (checkout / "öld one.py").touch()
    copy()
    (tmp_path / "bert_jax" / "own.py").touch()
    (checkout / "öld one.py").rename(checkout / "new.py")
    copy()
    assert {file.name for file in (tmp_path / "bert_jax").glob("*.py")} == {"new.py", "own.py"}


def test_supervise_packs_once_and_before_it_rents(launch, checkout):
    answers = ["ACTIVE", "ACTIVE", hosts("lost"), "ACTIVE", "ACTIVE", hosts("exited 0")]
    calls = launch("supervise", answers=answers, folder=checkout / "launch")[1]
    first, second = (call[4] for call in calls if call[3] == "scp")
    assert first == second and not os.path.exists(first)
    shutil.rmtree(checkout / ".git")
    done, calls = launch("supervise", folder=checkout / "launch")
    assert (done.returncode, calls) == (1, []) and "git clone" in done.stderr


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")
def test_only_a_key_with_a_passphrase_needs_an_agent(launch, tmp_path):
    (tmp_path / ".ssh").mkdir()
    keygen = ["ssh-keygen", "-q", "-a1", "-f", tmp_path / ".ssh" / "google_compute_engine"]
    subprocess.run([*keygen, "-t", "ed25519", "-N", ""], check=True)
    assert launch("setup")[0].returncode == 0 and not (tmp_path / "agent").read_text()
    subprocess.run([*keygen, "-p", "-P", "", "-N", "a passphrase"], check=True)
    done, calls = launch("supervise")
    assert (done.returncode, calls) == (1, []) and "ssh-add" in done.stderr


def test_arguments_reach_every_host_as_they_are(launch):
    (call,) = launch("start", "--", *AWKWARD)[1]
    assert "--worker=all" in call and "--ssh-flag=-oServerAliveInterval=30" in call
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
    answers = [None, "ACTIVE", "ACTIVE", "bert_jax: running", "SUSPENDING", "SUSPENDED\tSERVICE"]
    answers += ["DELETING", None, "WAITING_FOR_RESOURCES", "ACTIVE"]
    answers += ["ACTIVE", None, "ACTIVE", "bert_jax: exited 0\nbert_jax: exited 0"]
    done, calls = launch("supervise", "--spot", "--delete", answers=answers)
    assert done.returncode == 0
    once = ["create", "scp", "setup", "start"]
    assert actions(calls) == [*once, "delete", *once, "delete"]


def test_supervise_gives_up_on_a_run_that_keeps_failing(launch):
    answers = ["ACTIVE", "ACTIVE", "bert_jax: exited 0\nbert_jax: exited 1"] * 3
    done, calls = launch("supervise", answers=answers)
    assert done.returncode == 1 and "giving up" in done.stderr
    assert verbs(calls).count("start") == 3 and verbs(calls)[-1] == "tail"


@pytest.mark.parametrize(
    ("looks", "status", "then"),
    [
        # A run that diverged is not started again, whatever the other hosts say.
        ([hosts("exited 1", "exited 3", "lost", "exited 143")], 3, ["tail"]),
        ([hosts("exited 3", "running"), hosts("lost", "exited 1")], 3, ["tail"]),
        ([[hosts("exited 3")]] * 10, 3, ["kill", "tail"]),
        ([hosts("exited 134"), None, hosts("exited 0")], 0, ["scp", "setup", "start"]),
        ([hosts("exited 143", "asked to stop")], 143, []),
        ([hosts("exited 143"), None, hosts("exited 0")], 0, ["scp", "setup", "start"]),
        ([hosts("exited 0", "running"), [hosts("exited 0")], hosts("exited 0")], 0, []),
        (
            [*[hosts("exited 1", "running")] * 10, None, hosts("exited 0")],
            0,
            ["kill", "scp", "setup", "start"],
        ),
    ],
)
def test_supervise_acts_on_what_the_hosts_say(launch, checkout, looks, status, then):
    """None stands for the look that sets the hosts up again, and asks them nothing."""
    answers = ["ACTIVE", *(a for look in looks for a in ("ACTIVE", look) if a)]
    done, calls = launch("supervise", "--delete", answers=answers, folder=checkout / "launch")
    assert (done.returncode, actions(calls)[3:]) == (status, [*then, "delete"])
    assert ("diverged" in done.stderr) == (status == 3)


def test_a_preemption_does_not_revive_a_run_that_diverged(launch):
    answers = ["ACTIVE", "ACTIVE", hosts("exited 3", "running"), "SUSPENDED\tSERVICE"]
    done, calls = launch("supervise", answers=answers)
    assert (done.returncode, actions(calls)[3:]) == (3, ["tail"]) and "costs money" in done.stdout


@pytest.mark.parametrize("end", [["SUSPENDED\tUSER"], ["DELETING", None, "pod-2"]])
def test_supervise_outlasts_an_outage_and_does_not_rent_a_deleted_slice_again(launch, end):
    done, calls = launch("supervise", answers=[None, "ACCEPTED", *[None] * 6, *end])
    assert (done.returncode, actions(calls)) == (1, ["create"]) and "deleted" in done.stderr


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


@on_linux
@pytest.mark.parametrize(
    ("end", "ended"),
    [
        (["stop"], ["exited 143"]),
        (["stop", "--final"], ["exited 143", "asked to stop"]),
        (["kill"], ["exited 137"]),
    ],
)
def test_a_host_runs_one_job_in_the_background_and_stops_it(tmp_path, end, ended):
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
    (tmp_path / ".bert_jax").mkdir()
    host("stop", "--final")  # A later start forgets it.
    for _ in range(2):
        host("start", "gs://b", *AWKWARD)
    assert host("status") == "bert_jax: running\n"
    while not (tmp_path / "up").exists():
        time.sleep(0.01)
    host(*end)
    while "running" in (status := host("status")):
        time.sleep(0.01)
    assert status == hosts(*ended) + "\n"
    assert (tmp_path / "seen").read_text().split("\0")[:-1] == [
        "gs://b",
        "-m",
        "bert_jax.main",
        *AWKWARD,
    ]
