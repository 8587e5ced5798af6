"""Learning-rate schedules."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Gives the rate of the update that follows `step` others. Fields are as under `optimizer`."""

    steps: int
    learning_rate: float
    schedule: str = "linear"
    warmup: float = 0.1
    decay_share: float = 0.1
    decay_power: float = 1.0
    # With `phase_rates`, each phase starts anew.
    phase_ends: Sequence[int] = ()
    phase_rates: Sequence[float] = ()
    phase_warmups: Sequence[float] = ()
    warmup_steps: int = 0

    @classmethod
    def of(cls, keys: Any, steps: int, phase_ends: Sequence[int] = ()) -> "Schedule":
        """From the section `optimizer` of a config."""
        names = [field.name for field in dataclasses.fields(cls)]
        own = {name: keys[name] for name in names if keys.get(name) is not None}
        return cls(steps, phase_ends=phase_ends, **own)

    def __call__(self, step: jax.Array | int) -> jax.Array:
        if not self.phase_rates:
            return self._within(step, self.steps, self._warmup(self.steps))
        rate = jnp.zeros(())
        for i, (first, last) in enumerate(itertools.pairwise([0, *self.phase_ends])):
            if steps := last - first:
                shares = self.phase_warmups
                warmup = int(shares[i] * steps) if shares else self._warmup(steps)
                own = self._within(step - first, steps, warmup)
                rate = jnp.where(step >= first, self.phase_rates[i] * own, rate)
        return rate

    @property
    def decay_start(self) -> int:
        """The steps before the rate begins to fall, in a run with one schedule."""
        return self._decay_start(self.steps, self._warmup(self.steps))

    def _warmup(self, steps: int) -> int:
        return self.warmup_steps or int(self.warmup * steps)

    def _decay_start(self, steps: int, warmup: int) -> int:
        # As in BERT's code, linear decay counts from step 0, and so has begun when warmup ends.
        starts = {"linear": 0, "cosine": warmup, "wsd": steps - round(self.decay_share * steps)}
        return starts[self.schedule]

    def _within(self, step: jax.Array | int, steps: int, warmup: int) -> jax.Array:
        start, rise = self._decay_start(steps, warmup), step / max(warmup, 1)
        done = jnp.clip((step - start) / max(steps - start, 1), 0, 1)
        decay = (1 + jnp.cos(jnp.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        if self.schedule == "wsd":  # A run that is shorter than its warmup still decays.
            rise *= decay**self.decay_power
        return self.learning_rate * jnp.where(step < warmup, rise, decay**self.decay_power)
