"""The single steps in launch/tpu, against a stand-in for gcloud that records its calls."""

import re
import shlex
import shutil
import subprocess

import pytest
from launch_support import (
    AWKWARD,
    LAUNCH,
    Gcloud,
    Host,
    actions,
    on_linux,
    remote_words,
    said,
    verbs,
)


@pytest.fixture
def launch(tmp_path):
    return Gcloud(tmp_path)


def test_create_asks_for_the_slice_and_waits(launch):
    done, calls = launch(
        "create", "--spot", "--project=p", answers=["PROVISIONING", None, None, "ACTIVE"]
    )
    assert done.returncode == 0 and actions(calls) == ["create"]
    assert calls[0][2:] == shlex.split(
        "pod --node-id=pod --accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite "
        "--spot --zone=z1 --project=p"
    )
    for answers, message in (["FAILED\t\tNo quota"], "No quota"), ([None, "pod-2"], "deleted"):
        done, _ = launch("create", answers=answers)
        assert done.returncode == 1 and message in done.stderr


def test_setup_copies_the_checkout(launch, tmp_path):
    assert verbs(launch("setup", folder=LAUNCH)[1]) == ["scp", "setup"]
    listed = subprocess.check_output(["tar", "-tzf", tmp_path / "bert_jax.tar.gz"], text=True)
    assert {"setup.py", "launch/host.sh", "configs/large_tpu.py"} <= set(listed.split("\n"))
    assert ".venv" not in listed


@on_linux
def test_a_new_copy_drops_deleted_files_and_keeps_the_hosts_own(launch, tmp_path):
    host = Host(tmp_path / "host")

    def copy():
        assert launch("setup", hosts=[host])[0].returncode == 0

    (launch.clone / "öld one.py").touch()
    copy()
    (host.home / "bert_jax" / "own.py").touch()
    (launch.clone / "öld one.py").rename(launch.clone / "new.py")
    copy()
    names = {file.name for file in (host.home / "bert_jax").glob("*.py")}
    assert names == {"new.py", "own.py", "setup.py"}


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")
def test_only_a_key_with_a_passphrase_needs_an_agent(launch, tmp_path):
    (tmp_path / ".ssh").mkdir()
    keygen = ["ssh-keygen", "-q", "-a1", "-f", tmp_path / ".ssh" / "google_compute_engine"]
    subprocess.run([*keygen, "-t", "ed25519", "-N", ""], check=True)
    assert launch("setup")[0].returncode == 0 and not (tmp_path / "agent").read_text()
    subprocess.run([*keygen, "-p", "-P", "", "-N", "a passphrase"], check=True)
    done, calls = launch("supervise")
    assert (done.returncode, calls) == (1, []) and "ssh-add" in done.stderr


@pytest.mark.parametrize("bash", [{}, {"BASH_COMPAT": "3.2"}])
def test_arguments_reach_every_host_as_they_are(launch, bash):
    launch.environment |= bash
    (call,) = launch("start", "--", *AWKWARD)[1]
    assert "--worker=all" in call and "--ssh-flag=-oServerAliveInterval=30" in call
    assert remote_words(call)[1:] == [
        "bert_jax/launch/host.sh",
        "start",
        "gs://b/my runs",
        *AWKWARD,
    ]
    calls = launch("sweep", "--", *AWKWARD, answers=["3"])[1][1:]
    assert [(c[3], remote_words(c)[4:]) for c in calls] == [
        (f"--worker={i}", [f"{i}/3", *AWKWARD]) for i in range(3)
    ]


@pytest.mark.parametrize(
    "script",
    ["create", "setup", "check", "start", "stop", "logs", "sweep", "scale", "supervise", "delete"],
)
def test_a_dry_run_calls_nothing(launch, script):
    done, calls = launch(script, "--dry-run")
    assert (done.returncode, calls) == (0, [])
    assert done.stdout.startswith("gcloud compute tpus ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tpye=x"], "not an option"),
        (["--name=a b"], "--name must"),
        (["--type=v3-8"], "--runtime"),
        (["--type=tpu7x-8", "--runtime=any"], "Compute Engine or GKE, and run launch/host.sh"),
        (["--type=TPU7x-8", "--runtime=any"], "do not support TPU7x-8"),
        (["--ssh-flag=--tunnel-through-iap"], "Add --alpha"),
        (["--create-flag=--autocheckpoint-enabled"], "Add --alpha"),
        (["--ssh-flag=-v"], "not a flag of gcloud"),
        (["--packages=2027-01-16"], "no later than"),
        (["--packages=2026-01-01; id"], "--packages must"),
        (["--stall=1h"], "whole number of minutes"),
        (["--create-flag"], "needs a value"),
    ],
)
def test_a_mistake_calls_nothing(launch, arguments, message):
    done, calls = launch("create", *arguments)
    assert (done.returncode, calls) == (1, []) and message in done.stderr


@pytest.mark.parametrize(
    ("script", "answers"),
    [
        ("create", ["ACTIVE"]),
        ("setup", []),
        ("check", [None, "", "ACTIVE"]),
        ("start", []),
        ("stop", []),
        ("logs", []),
        ("sweep", ["2"]),
        ("supervise", [None, "ACTIVE", "ACTIVE", said("exited 0")]),
    ],
)
def test_gclouds_own_flags_pass_through_as_typed(launch, script, answers):
    create = ["--internal-ips", "--autocheckpoint-enabled", "--description=it's $a *=b"]
    options = ["--alpha", "--ssh-flag", "--tunnel-through-iap", "--ssh-flag=--ssh-flag=-4"]
    options += [f"--create-flag={flag}" for flag in create]
    done, calls = launch(script, *options, answers=answers)
    assert done.returncode == 0 and actions(calls)
    wanted = {
        "create": create,
        "ssh": ["--tunnel-through-iap", "--ssh-flag=-4"],
        "scp": ["--tunnel-through-iap", "--scp-flag=-4"],
    }
    for call in calls:
        assert set(wanted.get(call[1], [])) <= set(call)


@on_linux
@pytest.mark.parametrize("script", ["setup", "start", "sweep"])
def test_the_hubs_token_reaches_the_job_and_nothing_else(launch, tmp_path, script):
    token, host = "hf_made-up $token", Host(tmp_path / "host")
    host.will_run('cp -p "$HF_TOKEN_PATH" ~/read')
    (tmp_path / "temporary").mkdir()
    launch("setup", hosts=[host])
    launch.environment |= {"HF_TOKEN": token, "TMPDIR": str(tmp_path / "temporary")}
    dry = launch(script, "--dry-run")[0]
    done, calls = launch(script, answers=["1"], hosts=[host])
    if script == "setup":
        host("start", "gs://b")
    assert host.last_status() == said("exited 0")
    read = host.home / "read"
    assert read.read_text() == token and read.stat().st_mode & 0o777 == 0o600

    assert "made-up" not in f"{dry} {done} {calls}"
    files = [file for file in host.home.rglob("*") if file.is_file()]
    holders = {file.name for file in files if b"made-up" in file.read_bytes()}
    assert holders == {"read", ".bert_jax_hf_token"}
    assert not list((tmp_path / "temporary").iterdir())

    del launch.environment["HF_TOKEN"]
    launch("setup", hosts=[host])
    assert not (host.home / ".bert_jax_hf_token").exists()


NOT_ON_MACOS = [
    r"\b(mapfile|readarray|coproc|BASHPID|EPOCHSECONDS|wait -n|read -[a-z]*[iN])\b",
    r"\b(declare|local) -[a-zA-Z]*[Aglnu]|\[\[ -v |&>>|\|&|;&|\{\w+\}[<>]|%\(.*\)T",
    r"\$\{\w+(\[.\])?(,|\^|@)|\[-\d+\]\}",
    # With set -u, an array that may be empty must be written ${a[@]+"${a[@]}"}.
    r'(?<!\+)"\$\{(arguments|create_flags)\[@\]\}"',
    r"\b(flock|setsid|realpath|readlink -f|sed -[ir]|date -d|stat -|grep -P)",
]


def test_the_scripts_for_the_users_machine_use_nothing_that_macos_is_known_to_lack():
    scripts = [file for file in LAUNCH.rglob("*.sh") if file.name != "host.sh"]
    lines = [line for script in scripts for line in script.read_text().splitlines()]
    assert lines and not [line for line in lines if re.search("|".join(NOT_ON_MACOS), line)]
