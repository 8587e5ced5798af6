"""The compiler options of the train step and of inference."""

import os
from typing import Any

import jax

# The default order keeps more values alive, for the sake of running operations side by side.
_ON_CPU = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def options(platform: str = "") -> dict[str, Any]:
    """Without those that the user has set in XLA_FLAGS."""
    own = _ON_CPU if (platform or jax.default_backend()) == "cpu" else {}
    return {name: value for name, value in own.items() if name not in os.getenv("XLA_FLAGS", "")}
