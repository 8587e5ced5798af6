"""What a check has found, as text for a bug report or as JSON values."""

import contextlib
import dataclasses
import logging
import os
import platform
import textwrap
from collections.abc import Iterator
from importlib import metadata
from typing import Any, Literal

import bert_jax

Status = Literal["passed", "warning", "failed", "skipped"]

_PACKAGES = (
    *("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12"),
    *("nvidia-cudnn-cu13", "flax", "optax", "orbax-checkpoint", "tensorflow", "numpy"),
)
# These change how a step is compiled or run. None of them holds a secret.
_VARIABLES = (
    *("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS"),
    *("LIBTPU_INIT_ARGS", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
    *("CUDA_VISIBLE_DEVICES", "TPU_ACCELERATOR_TYPE", "MEGASCALE_NUM_SLICES"),
)
_WIDTH = 100

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    # In whole sentences. A warning or a failure ends with its remedy.
    text: str
    # The numbers in the text, unrounded.
    figures: dict[str, Any]


class Report:
    def __init__(self, command: str) -> None:
        self.command = command
        self.findings: list[Finding] = []
        # What is being checked, and so what an error is about.
        self.stage = "hosts"

    def begin(self, stage: str) -> None:
        self.stage = stage
        _log.info("Checking: %s", stage)

    def add(self, status: Status, text: str, **figures: Any) -> None:
        self.findings.append(Finding(self.stage, status, text, figures))

    @property
    def failures(self) -> list[str]:
        return [finding.name for finding in self.findings if finding.status == "failed"]

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": not self.failures,
            "command": self.command,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "versions": versions(),
            "system": platform.platform(),
            "environment": _environment(),
        }

    def as_text(self) -> str:
        lines = [self.command, ""]
        for finding in self.findings:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            lines += _wrapped(f"{status:<8} {finding.name:<17}", finding.text)
        installed = ", ".join(f"{name} {version}" for name, version in versions().items())
        lines += ["", *_wrapped("Versions", installed), *_wrapped("System  ", platform.platform())]
        lines += [f"Setting  {name}={value}" for name, value in _environment().items()]
        return "\n".join([*lines, "", f"The check {'failed' if self.failures else 'passed'}."])


def versions() -> dict[str, str]:
    found = {"bert_jax": bert_jax.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def _environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _wrapped(title: str, text: str) -> Iterator[str]:
    """An indented line is a command or a flag, which stays whole so that it can be copied."""
    margin = f"{title} "
    for line in text.splitlines():
        width = len(line) if line.startswith(" ") else _WIDTH - len(margin)
        for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False):
            yield margin + part
            margin = " " * len(margin)
