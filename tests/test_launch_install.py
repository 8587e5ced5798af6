"""What run.sh, test.sh and a host's set-up install, against stand-ins for Python and uv."""

import pytest
from launch_support import LAUNCH, Gcloud, Host, on_linux, remote_command, said


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "host")


def installs(host):
    return (host.home / "installs").read_text().splitlines()


def projects(host):
    """How each install named the project."""
    return [line.split()[-1] for line in installs(host) if "--editable" in line]


@pytest.mark.parametrize(
    ("steps", "installed"),
    [
        ([("run", ""), ("run", "")], ["."]),
        ([("test", ""), ("run", ""), ("test", "")], [".[dev]"]),
        ([("run", "cuda"), ("test", ""), ("run", "cuda")], [".[cuda]", ".[cuda,dev]"]),
        ([("test", "cuda13,beam"), ("run", "beam")], [".[dev,cuda13,beam]"]),
        ([("run", "cuda13"), ("run", "cuda")], [".[cuda13]", ".[cuda13,cuda]"]),
    ],
)
def test_only_the_tests_install_dev_and_nothing_is_installed_twice(host, steps, installed):
    venv = str(host.home / "my venv")
    for script, extras in steps:
        done = host.run(LAUNCH / f"{script}.sh", BERT_JAX_VENV=venv, BERT_JAX_EXTRAS=extras)
        assert done.returncode == 0, done.stderr
    assert projects(host) == installed


@on_linux
def test_a_host_installs_the_tpu_build_alone(host):
    host("setup")
    assert projects(host) == [".[tpu]"]


@on_linux
def test_all_hosts_take_python_uv_and_the_packages_of_one_day(tmp_path):
    launch, hosts = Gcloud(tmp_path), [Host(tmp_path / name) for name in "ab"]
    for options in [], [], ["--packages=2026-12-01"], ["--packages=newest"]:
        assert launch("setup", *options, hosts=hosts)[0].returncode == 0
    for host in hosts:
        python, uv, *project = [line for line in installs(host) if ": uv " in line]
        assert python.startswith("2027-01-15T00:00:00Z: uv tool run") and "--python 3.12" in python
        assert uv.startswith("2027-01-15T00:00:00Z: uv pip install") and uv.endswith(" uv")
        assert [(line.partition(": ")[0], "--reinstall" in line) for line in project] == [
            ("2027-01-15T00:00:00Z", True),
            ("2026-12-01T00:00:00Z", True),
            ("any time", False),
        ]


def test_a_preemption_days_later_installs_the_same_versions(tmp_path):
    answers = ["ACTIVE", "SUSPENDED\tSERVICE", None, "ACTIVE", "ACTIVE", said("exited 0")]
    done, calls = Gcloud(tmp_path)("supervise", "--interval=86400", answers=answers)
    commands = [remote_command(call) for call in calls if "ssh" in call]
    assert sum("UV_EXCLUDE_NEWER=2027-01-15T00:00:00Z" in command for command in commands) == 2
    assert "--packages=2027-01-15" in done.stderr


@on_linux
def test_the_packages_of_a_running_job_stay(host):
    host("setup")
    host.will_run("touch ~/up; exec sleep 120")
    host("start", "gs://b")
    host.wait_for("up")
    host("setup", UV_EXCLUDE_NEWER="2026-12-01T00:00:00Z")
    host("kill")
    assert len(projects(host)) == 1
