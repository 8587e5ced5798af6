"""host.sh, with real processes and signals, and a stand-in for Python."""

import pytest
from launch_support import AWKWARD, Host, on_linux, said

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
    assert host("status") == "bert_jax: running\n"
    host.wait_for("up")
    host(*end)
    assert host.last_status() == said(*ended)
    assert host.seen() == ["gs://b", "-m", "bert_jax.main", *AWKWARD]


def test_a_host_brings_its_own_python(tmp_path):
    assert "--python 3.12" in Host(tmp_path)("--dry-run", "setup")
