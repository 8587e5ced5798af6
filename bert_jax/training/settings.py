"""The keys that the training loop follows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

# It takes a step, and the values that are logged at it.
OnLog = Callable[[int, dict[str, float]], None]


@dataclasses.dataclass(frozen=True)
class LoopSettings:
    seed: int
    accumulation: int
    spike_patience: int | None
    log_every: int
    profile_at: int
    eval_every: int
    checkpoint_every: int
    keep: int
    keep_every: int
    keep_best: bool
    # Checkpoints that stay for good, whatever the three above say.
    permanent_steps: tuple[int, ...] = ()
    on_log: OnLog | None = None
    # For TensorBoard, by dotted key.
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
