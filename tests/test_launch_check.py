"""check.sh through to the real host.sh, with stand-ins for gcloud and for bert-jax."""

import contextlib
import signal
import subprocess

import pytest
from launch_support import AWKWARD, LAUNCH, Gcloud, Host, actions, on_linux, said

pytestmark = on_linux

WAITS = "touch ~/up; exec sleep 120"
CHECKED = ["scp", "setup", "check"]


@pytest.fixture
def launch(tmp_path):
    return Gcloud(tmp_path)


@pytest.fixture
def hosts(tmp_path):
    hosts = [Host(tmp_path / name) for name in "ab"]
    yield hosts
    for host in hosts:
        host("kill")


@contextlib.contextmanager
def checking(host):
    host.will_run(WAITS)
    command = [LAUNCH / "host.sh", "check", "gs://b"]
    with subprocess.Popen(command, env=host.environment) as check:
        try:
            host.wait_for("up")
            yield check
        finally:
            check.kill()


@pytest.mark.parametrize("statuses", [(0, 0), (1, 1), (0, 2)])
def test_the_report_and_the_status_come_back(launch, hosts, statuses):
    hosts[0].will_run(f"echo progress >&2; echo the report; exit {statuses[0]}")
    hosts[1].will_run(f"exit {statuses[1]}")
    done, calls = launch("check", "--", *AWKWARD, answers=["ACTIVE"] * 2, hosts=hosts)
    assert (done.returncode, done.stdout) == (max(statuses), "the report\n")
    assert "progress" in done.stderr and "costs money" in done.stderr
    assert actions(calls) == CHECKED
    for host in hosts:
        assert host.seen() == ["gs://b/my runs", "-m", "bert_jax", "check", *AWKWARD]
        assert host("status") == said("lost") + "\n"  # As if no job had ever run.


@pytest.mark.parametrize("status", [0, 1])
def test_the_options_of_supervise_rent_a_slice_and_give_it_back(launch, hosts, status):
    launch.environment["HF_TOKEN"] = "hf_made-up"
    hosts[0].will_run(f'cp "$HF_TOKEN_PATH" ~/read; exit {status}')
    answers = [None, "pod-2", "PROVISIONING", "ACTIVE", "SUSPENDING"]
    done, calls = launch("check", "--spot", "--delete", answers=answers, hosts=hosts)
    assert (done.returncode, actions(calls)) == (status, ["create", "scp", *CHECKED, "delete"])
    assert "--spot" in calls[2] and ("pre-empted" in done.stderr) == bool(status)
    assert (hosts[0].home / "read").read_text() == "hf_made-up"


def test_a_run_on_any_host_is_left_alone(launch, hosts):
    launch("setup", hosts=hosts)
    host = hosts[1]
    host.will_run(WAITS)
    host("start", "gs://b")
    host.wait_for("up")
    done, calls = launch("check", "--delete", answers=["ACTIVE"], hosts=hosts)
    assert (done.returncode, actions(calls)) == (1, []) and "left alone" in done.stderr
    done = host.run(LAUNCH / "host.sh", "check", "gs://b")
    assert done.returncode == 1 and "left alone" in done.stderr
    host("cancel")
    assert "running" in host("status") and "check" not in host.seen()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (["ACTIVE", [said("lost")]], "Not every host answered"),
        (["ACTIVE", said("lost", "checking")], "in progress"),
        (["WAITING_FOR_RESOURCES"], "when it is ACTIVE"),
        ([None, None], "does not tell"),
    ],
)
def test_a_slice_that_may_be_in_use_is_left_alone(launch, answers, message):
    done, calls = launch("check", "--delete", answers=answers)
    assert (done.returncode, actions(calls)) == (1, []) and message in done.stderr


@pytest.mark.parametrize(
    ("statuses", "last", "status", "done_then", "message"),
    [
        ({"scp": [1]}, "", 1, ["scp", "delete"], "could not be set up"),
        ({"host.sh check": [124]}, "", 124, [*CHECKED, "delete"], "raise --stall"),
        ({"host.sh check": [-signal.SIGTERM]}, "", 143, [*CHECKED, "cancel", "delete"], ""),
        ({}, said("running"), 0, CHECKED, "not deleted"),
    ],
)
def test_delete_holds_at_any_end_unless_a_run_has_begun(
    launch, statuses, last, status, done_then, message
):
    done, calls = launch("check", "--delete", answers=["ACTIVE", "", last], statuses=statuses)
    assert (done.returncode, actions(calls)) == (status, done_then) and message in done.stderr


def test_a_start_waits_for_a_check_and_a_second_check_is_refused(hosts):
    host = hosts[0]
    assert "host.sh setup" in host.run(LAUNCH / "host.sh", "check", "gs://b").stderr
    host("setup")
    with checking(host) as check:
        assert "checking" in host("status")
        assert "in progress" in host.run(LAUNCH / "host.sh", "check", "gs://b").stderr
        command = [LAUNCH / "host.sh", "start", "gs://b"]
        start = subprocess.Popen(command, env=host.environment, stderr=subprocess.PIPE, text=True)
        with start.stderr:
            assert "Waiting" in start.stderr.readline() and "running" not in host("status")
        host("cancel")
        assert (check.wait(), start.wait()) == (-signal.SIGTERM, 0)
    assert "running" in host("status") and "checking" not in host("status")
