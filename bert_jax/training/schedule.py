"""Learning-rate schedules."""

import dataclasses
import itertools
from collections.abc import Sequence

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

    def __call__(self, step: jax.Array | int) -> jax.Array:
        if not self.phase_rates:
            return self._within(step, self.steps, self.warmup)
        rate = jnp.zeros(())
        warmups = self.phase_warmups or [self.warmup] * len(self.phase_ends)
        for i, (first, last) in enumerate(itertools.pairwise([0, *self.phase_ends])):
            if first < last:
                own = self._within(step - first, last - first, warmups[i])
                rate = jnp.where(step >= first, self.phase_rates[i] * own, rate)
        return rate

    def _within(self, step: jax.Array | int, steps: int, warmup_share: float) -> jax.Array:
        warmup = int(warmup_share * steps)
        # As in BERT's code, linear decay counts from step 0, and so has begun when warmup ends.
        starts = {"linear": 0, "cosine": warmup, "wsd": steps - round(self.decay_share * steps)}
        start = starts[self.schedule]
        done = jnp.clip((step - start) / max(steps - start, 1), 0, 1)
        decay = (1 + jnp.cos(jnp.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        factor = jnp.where(step < warmup, step / max(warmup, 1), decay**self.decay_power)
        return self.learning_rate * factor
