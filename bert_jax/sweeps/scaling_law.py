"""Fits loss = (A / size^a + B / tokens)^b to runs, and says how sure a prediction is.

That is the form of Kaplan et al. (2020), in which a larger model gains more from more tokens. A sum
of two powers, as in Hoffmann et al. (2022), has no such term, and fits our ladders less well.

A model's size is its FLOPs for a token, which counts the output layer and attention too.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

# Two factors and two powers.
CONSTANTS = 4
_SIZE_POWERS, _POWERS = np.geomspace(0.1, 3, 100), np.geomspace(0.03, 1, 150)
_CONFIDENCE = 0.9
# Of a loss. Another seed changes it by as much, however well a law fits the runs of this one.
_LEAST_NOISE = 0.003


@dataclasses.dataclass(frozen=True)
class Point:
    width: int
    size: float
    tokens: float
    loss: float = math.nan

    @property
    def flops(self) -> float:
        return self.size * self.tokens


@dataclasses.dataclass(frozen=True)
class Law:
    size_factor: float
    size_power: float
    tokens_factor: float
    power: float

    def __call__(self, point: Point) -> float:
        of_size = self.size_factor / point.size**self.size_power
        return (of_size + self.tokens_factor / point.tokens) ** self.power

    def __str__(self) -> str:
        of_size = f"{self.size_factor:.3g} / size^{self.size_power:.2f}"
        return f"({of_size} + {self.tokens_factor:.3g} / tokens)^{self.power:.3f}"


def fit(points: Sequence[Point]) -> list[Law]:
    """The best law first, and then all others that the runs do not rule out, by an F-test.

    With the powers fixed, the loss to the power 1 / b is linear in the two factors.
    """
    sizes, tokens, losses = np.array([(x.size, x.tokens, x.loss) for x in points]).T
    fits = []
    for a, b in itertools.product(_SIZE_POWERS, _POWERS):
        terms = np.stack([sizes**-a, 1 / tokens], 1) / losses[:, None] ** (1 / b)
        factors = optimize.nnls(terms / terms.max(0), np.ones(len(points)))[0] / terms.max(0)
        misfit = np.square(b * np.log(terms @ factors)).sum()
        fits.append((misfit, Law(factors[0], a, factors[1], b)))
    fits.sort(key=lambda pair: pair[0])
    spare = len(points) - CONSTANTS
    variance = max(fits[0][0] / spare, _LEAST_NOISE**2)
    most = fits[0][0] + 2 * variance * stats.f.ppf(_CONFIDENCE, 2, spare)
    return [law for misfit, law in fits if misfit <= most]


@dataclasses.dataclass(frozen=True)
class Test:
    """How well the other runs predict the largest."""

    largest: Point
    predicted: float
    # Its FLOPs over those of the largest run that was fitted.
    distance: float
    # Whether the shorter runs of its width were left out too.
    is_new_width: bool

    @property
    def error(self) -> float:
        return self.predicted / self.largest.loss - 1


def hold_out(points: Sequence[Point]) -> Test:
    """The law needs three widths, so only a fourth can be left out whole."""
    largest = max(points, key=lambda point: point.flops)
    rest = [point for point in points if point.width != largest.width]
    is_new_width = len({point.width for point in rest}) >= 3 and len(rest) > CONSTANTS
    if not is_new_width:
        rest = [point for point in points if point is not largest]
    distance = largest.flops / max(point.flops for point in rest)
    return Test(largest, fit(rest)[0](largest), distance, is_new_width)


def predict(laws: Sequence[Law], test: Test, point: Point) -> tuple[float, float, float]:
    """The loss, and the ends of its range.

    The range has every law that fits. The test's error is added to it, and is taken to grow with
    each further factor of FLOPs like the one that was tested.
    """
    losses = [law(point) for law in laws]
    beyond = math.log(max(point.flops / test.largest.flops, 1))
    margin = abs(test.error) * max(1, beyond / math.log(max(test.distance, 2)))
    return losses[0], min(losses) * (1 - margin), max(losses) * (1 + margin)
