"""The guard against divergence: it tells a spike from noise, and a lasting one from a passing one.

Steps are averaged in blocks of enough targets to have a steady loss, whatever the batch size. The
*level* is the median of the last few blocks, and the *baseline* is the lowest level of the phase.
A loss's *excess* is its height above the baseline, as a share of the baseline or of 1 if that is
more.
"""

import dataclasses
import logging
import math
import statistics

_TARGETS_IN_BLOCK, _BLOCKS_IN_LEVEL = 64, 5
# The excess up to which a level is ordinary; above which it is raised, as when a model collapses
# to token frequencies; above which it is a spike; and the same for a single block.
_ORDINARY, _RAISED, _SPIKE, _SPIKE_IN_BLOCK = 0.25, 0.5, 1, 4
# A raised level is given this many times the patience of a spike.
_LENIENCE = 5

_log = logging.getLogger(__name__)


def default_patience(steps: int) -> int:
    return min(max(steps // 100, 20), 1000)


@dataclasses.dataclass
class Guard:
    """Its fields are stored with each checkpoint, so that a resume does not blind it."""

    # The last checkpoint whose weights were seen to have an ordinary loss.
    healthy_step: int | None = None
    # The last checkpoint. The next step's loss is that of its weights, and so shows how it is.
    saved_step: int | None = None
    phase: int = 0
    baseline: float | None = None
    # The last phase's baseline and healthy checkpoint, until this phase has come near that level.
    earlier_baseline: float | None = None
    earlier_healthy_step: int | None = None
    # The steps at which the spike and the raised level began, while they last.
    spike_step: int | None = None
    raised_step: int | None = None
    # The blocks since the first of those two.
    high_blocks: int = 0
    blocks: list[float] = dataclasses.field(default_factory=list)
    # Of the block that is being filled.
    total: float = 0.0
    targets: float = 0.0

    @property
    def level(self) -> float:
        return statistics.median_low(self.blocks) if self.blocks else self.baseline or 0.0

    @property
    def is_calm(self) -> bool:
        """Stricter than having no spike, so that a slow rise does not pass for healthy."""
        return self.spike_step is None and _is_ordinary(self.level, self.baseline)

    @property
    def is_far_above(self) -> bool:
        """Of fewer than three blocks, the median could be one hard batch."""
        return len(self.blocks) > 2 and _excess(self.level, self.baseline) > _SPIKE

    def observe(self, step: int, loss: float, targets: float, phase: int) -> None:
        """`loss` is finite, and the mean over `targets` predictions or examples."""
        if not targets:
            return
        # Longer rows bring positions that are still untrained, so a new phase has its own level.
        if self.baseline is None or (phase != self.phase and not self.is_far_above):
            if self.earlier_baseline is None:
                self.earlier_baseline, self.earlier_healthy_step = self.baseline, self.healthy_step
            self.baseline = loss + max(abs(loss), 1) * math.sqrt(_TARGETS_IN_BLOCK / targets)
            self.phase, self.blocks, self.total, self.targets = phase, [], 0.0, 0.0
        self.total, self.targets = self.total + loss * targets, self.targets + targets
        if self.targets >= _TARGETS_IN_BLOCK:
            self._end_block(step)
        if _is_ordinary(self.level if self.blocks else loss, self.earlier_baseline):
            self.earlier_baseline = self.earlier_healthy_step = None
        if self.saved_step == step - 1 and self.is_calm and _is_ordinary(loss, self.baseline):
            self.healthy_step = self.saved_step

    def has_lasted(self, step: int, patience: int) -> bool:
        # With small batches, one block can take longer than the patience.
        if not patience or self.high_blocks <= _BLOCKS_IN_LEVEL:
            return False
        starts = (self.spike_step, patience), (self.raised_step, _LENIENCE * patience)
        return any(start is not None and step - start >= steps for start, steps in starts)

    def _end_block(self, step: int) -> None:
        assert self.baseline is not None
        self.blocks = [*self.blocks, self.total / self.targets][-_BLOCKS_IN_LEVEL:]
        self.total = self.targets = 0.0
        self.baseline = min(self.baseline, self.level)
        raised = _excess(self.level, self.baseline) > _RAISED
        spiking = self.is_far_above or _excess(self.blocks[-1], self.baseline) > _SPIKE_IN_BLOCK
        self.high_blocks = self.high_blocks + 1 if raised or spiking else 0
        stays_raised = self.high_blocks == 3 * _BLOCKS_IN_LEVEL and not spiking
        if (spiking or stays_raised) and self.spike_step is None:
            _log.warning(
                f"The loss has spiked to {max(self.level, self.blocks[-1]):.4g} at step {step}, "
                f"from about {self.baseline:.4g}. If it stays there, the run will stop."
            )
        elif not spiking and self.spike_step is not None:
            _log.info("The loss has come down again at step %d.", step)
        self.spike_step = (self.spike_step or step) if spiking else None
        self.raised_step = (self.raised_step or step) if raised else None


def _excess(loss: float, baseline: float | None) -> float:
    return 0 if baseline is None else (loss - baseline) / max(abs(baseline), 1)


def _is_ordinary(loss: float, baseline: float | None) -> bool:
    """A loss near 0 wanders by more than a share of itself, so it may rise by half a nat."""
    return _excess(loss, baseline) <= _ORDINARY or loss <= (baseline or 0) + 0.5
