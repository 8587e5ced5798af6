"""What run.sh, test.sh and a host's set-up install, against stand-ins for Python and uv."""

import pytest
from launch_support import LAUNCH, Host, on_linux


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
