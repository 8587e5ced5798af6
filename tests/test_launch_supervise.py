"""What supervise.sh does about each thing that the slice and its hosts may say."""

import os
import shutil

import pytest
from launch_support import Gcloud, actions, said, verbs


@pytest.fixture
def launch(tmp_path):
    return Gcloud(tmp_path)


def test_supervise_packs_once_and_before_it_rents(launch):
    answers = ["ACTIVE", "ACTIVE", said("lost"), "ACTIVE", "ACTIVE", said("exited 0")]
    calls = launch("supervise", answers=answers)[1]
    first, second = (call[2] for call in calls if call[1] == "scp")
    assert first == second and not os.path.exists(first)
    shutil.rmtree(launch.clone / ".git")
    done, calls = launch("supervise")
    assert (done.returncode, calls) == (1, []) and "git clone" in done.stderr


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
    assert actions(calls).count("start") == 3 and verbs(calls)[-1] == "tail"


@pytest.mark.parametrize(
    ("looks", "status", "then"),
    [
        # A run that diverged is not started again, whatever the other hosts say.
        ([said("exited 1", "exited 3", "lost", "exited 143")], 3, ["tail"]),
        ([said("exited 3", "running"), said("lost", "exited 1")], 3, ["tail"]),
        ([[said("exited 3")]] * 10, 3, ["kill", "tail"]),
        ([said("exited 134"), None, said("exited 0")], 0, ["scp", "setup", "start"]),
        ([said("exited 143", "asked to stop")], 143, []),
        ([said("exited 0", "checking")], 0, []),
        ([said("exited 143"), None, said("exited 0")], 0, ["scp", "setup", "start"]),
        ([said("exited 0", "running"), [said("exited 0")], said("exited 0")], 0, []),
        (
            [*[said("exited 1", "running")] * 10, None, said("exited 0")],
            0,
            ["kill", "scp", "setup", "start"],
        ),
    ],
)
def test_supervise_acts_on_what_the_hosts_say(launch, looks, status, then):
    """None stands for the look that sets the hosts up again, and asks them nothing."""
    answers = ["ACTIVE", *(a for look in looks for a in ("ACTIVE", look) if a)]
    done, calls = launch("supervise", "--delete", answers=answers)
    assert (done.returncode, actions(calls)[3:]) == (status, [*then, "delete"])
    assert ("diverged" in done.stderr) == (status == 3)


def test_a_preemption_does_not_revive_a_run_that_diverged(launch):
    answers = ["ACTIVE", "ACTIVE", said("exited 3", "running"), "SUSPENDED\tSERVICE"]
    done, calls = launch("supervise", answers=answers)
    assert (done.returncode, actions(calls)[3:]) == (3, ["tail"]) and "costs money" in done.stdout


@pytest.mark.parametrize("end", [["SUSPENDED\tUSER"], ["DELETING", None, "pod-2"]])
def test_supervise_outlasts_an_outage_and_does_not_rent_a_deleted_slice_again(launch, end):
    done, calls = launch("supervise", answers=[None, "ACCEPTED", *[None] * 6, *end])
    assert (done.returncode, actions(calls)) == (1, ["create"]) and "deleted" in done.stderr


@pytest.mark.parametrize("status", ["exited 143", "exited 129", "lost"])
def test_a_shutdown_is_no_failure(launch, status):
    answers = ["ACTIVE", "ACTIVE", said(status)] * 3 + ["ACTIVE", "ACTIVE", said("exited 0")]
    assert launch("supervise", answers=answers)[0].returncode == 0


def test_a_preemption_during_the_set_up_is_no_failure(launch):
    answers = ["ACTIVE", "READY", *["ACTIVE", "PREEMPTED"] * 3, *["ACTIVE", None] * 3]
    answers += ["SUSPENDED\tSERVICE", None, "ACTIVE", "ACTIVE", said("exited 0")]
    done, calls = launch("supervise", answers=answers, statuses={"scp": [1] * 7})
    assert done.returncode == 0
    assert actions(calls)[7:] == ["delete", "create", "scp", "setup", "start"]


@pytest.mark.parametrize(("node", "tries"), [("READY", 3), ("STOPPED", 33)])
def test_a_set_up_that_keeps_failing_ends_the_script(launch, node, tries):
    answers = ["ACTIVE", node] * tries
    done, calls = launch("supervise", answers=answers, statuses={"scp": [1] * tries})
    assert (done.returncode, actions(calls)) == (1, ["scp"] * tries + ["tail"])


def test_only_the_first_start_on_a_slice_that_was_there_forgets_a_stop(launch):
    answers = ["ACTIVE", "ACTIVE", said("exited 1"), "ACTIVE", "ACTIVE", said("exited 0")]
    for before, starts in ([], ["start", "restart"]), ([None], ["restart", "restart"]):
        calls = launch("supervise", answers=before + answers)[1]
        assert [verb for verb in verbs(calls) if verb.endswith("start")] == starts


def quiet(minutes, step):
    """A host that logs the steps, and one that has had nothing to say for a day."""
    lines = f"quiet for {60 * minutes} s at step {step}", "quiet for 86400 s at step 0"
    return said("running", lines[0], "running", lines[1])


def active(*looks):
    """None stands for a look that sets the hosts up."""
    return [answer for look in looks for answer in ("ACTIVE", look) if answer]


@pytest.mark.parametrize(
    ("options", "look", "stalled"),
    [
        ([], quiet(59, 10), False),
        ([], quiet(60, 10), True),
        ([], quiet(179, 0), False),
        ([], quiet(180, 0), True),
        (["--stall=5"], quiet(5, 10), True),
        (["--stall=0"], quiet(999, 10), False),
        ([], [said("running", "quiet for 86400 s at step 0")], False),
    ],
)
def test_a_run_has_stalled_when_every_host_has_long_been_quiet(launch, options, look, stalled):
    done, calls = launch("supervise", *options, answers=active(None, look, said("exited 0")))
    assert (done.returncode, actions(calls)[3:]) == (0, ["stop"] * stalled)


def test_a_stalled_run_that_does_not_end_is_killed_and_started_again(launch):
    answers = active(None, *[quiet(60, 10)] * 11, None, quiet(0, 20), said("exited 0"))
    done, calls = launch("supervise", answers=answers)
    assert (done.returncode, actions(calls)[3:]) == (0, ["stop", "kill", "scp", "setup", "start"])
    assert "failed" not in done.stderr and "--final" not in str(calls)


@pytest.mark.parametrize("steps", [[0, 0, 0], [30, 20, 30], [10, 10, 20, 20, 20]])
def test_a_run_that_stalls_three_times_and_gets_no_further_ends(launch, steps):
    answers = []
    for step in steps:
        answers += active(None, quiet(180, step), said("exited 143"))
        answers += ["SUSPENDED\tSERVICE", None]  # A pre-emption does not clear the count.
    done, calls = launch("supervise", "--delete", answers=answers)
    assert done.returncode == 1 and "raise --stall" in done.stderr
    assert actions(calls).count("start") == len(steps) and verbs(calls)[-2:] == ["tail", "delete"]
