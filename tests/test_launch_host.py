"""host.sh, with real processes and signals, and a stand-in for Python."""

import os
import signal
import sys

import pytest
from launch_support import AWKWARD, LAUNCH, Host, on_linux, said, write_program

pytestmark = on_linux

WAITS = "touch ~/up; exec sleep 120"


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    host("setup")
    yield host
    host("kill")


@pytest.mark.parametrize(
    ("end", "ended"),
    [
        (["stop"], ["exited 143"]),
        (["stop", "--final"], ["exited 143", "asked to stop"]),
        (["kill"], ["exited 137"]),
    ],
)
def test_a_host_runs_one_job_in_the_background_and_stops_it(host, end, ended):
    host.will_run(WAITS)
    assert host("status") == "bert_jax: lost\n"
    host("stop", "--final")  # A later start forgets it.
    for _ in range(2):
        host("start", "gs://b", *AWKWARD)
    assert host("status").startswith("bert_jax: running\n")
    host.wait_for("up")
    host(*end)
    assert host.last_status() == said(*ended)
    assert host.seen() == ["gs://b", "-m", "bert_jax.main", *AWKWARD]


# It saves only once the test has sent both signals.
SAVES = f"""#!{sys.executable} -SE
import os, pathlib, signal, sys, time
home = pathlib.Path.home()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
(home / "group").write_text(str(os.getpgrp()))
(home / "up").touch()
signal.sigwait([signal.SIGTERM])
while not (home / "sent").exists():
    time.sleep(0.01)
(home / "saved").touch()
sys.exit(143)
"""


@pytest.mark.parametrize(
    "command", [["start", "gs://b"], ["sweep", "gs://b", "0/2"], ["scale", "gs://b", "0/2"]]
)
def test_a_shutdown_lets_the_job_save_and_its_status_be_kept(host, command):
    write_program(host.home / "job", SAVES)
    host(*command)
    host.wait_for("up")
    # The job and its wrapper are the whole of this group.
    group = int((host.home / "group").read_text())
    assert group != os.getpgrp()
    os.killpg(group, signal.SIGTERM)
    os.killpg(group, signal.SIGHUP)
    (host.home / "sent").touch()
    assert host.last_status() == said("exited 143") and (host.home / "saved").exists()


def test_a_dry_run_on_a_host_does_nothing(tmp_path):
    host = Host(tmp_path)
    assert "environment.sh" in host("--dry-run", "setup")
    assert "-m bert_jax check" in host("--dry-run", "check", "gs://b")
    assert "bert_jax.main" in host("--dry-run", "start", "gs://b")
    assert {file.name for file in tmp_path.iterdir()} == {"bin", "job"}


def test_a_stop_between_two_starts_is_not_lost(host):
    host("restart", "gs://b")
    assert host.last_status() == said("exited 0")
    host("stop", "--final")
    host("restart", "gs://b")
    assert host.last_status() == said("exited 0", "asked to stop")
    assert host.seen() == ["gs://b", "-m", "bert_jax.main"]


def test_the_status_tells_how_long_this_job_has_been_quiet_and_its_last_step(host):
    log = host.home / ".bert_jax" / "log"
    log.write_text("step 900/1000, of an earlier job\n")
    os.utime(log, (1000, 1000))
    host.will_run(WAITS)
    host("start", "gs://b")
    assert log.stat().st_mtime > 1000
    assert host("status").endswith(" s at step 0\n")

    with log.open("ab") as file:
        file.write(b"step 10/50, loss 7.1\n\xff\0\nstep 20/50, loss 6.9\nstep 25  dev: loss 7\n")
    os.utime(log, (1000, 1000))
    write_program(host.home / "bin" / "date", "#!/bin/sh\necho 1500\n")
    assert host("status") == said("running", "quiet for 500 s at step 20") + "\n"


def test_training_logs_its_steps_in_the_form_that_a_host_reads():
    source = LAUNCH.parent / "bert_jax" / "training" / "progress.py"
    assert 'f"step {step}/' in source.read_text()
