"""Fits loss = floor + A / size^a + B / tokens^b to runs, and says how sure a prediction is.

A model's size is its FLOPs for a token, which counts the output layer and attention too.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

# Three constants and two powers.
CONSTANTS = 5
_POWERS = np.geomspace(0.03, 1.5, 80)
_CONFIDENCE = 0.9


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
    floor: float
    size_factor: float
    size_power: float
    tokens_factor: float
    tokens_power: float

    def __call__(self, point: Point) -> float:
        of_size = self.size_factor / point.size**self.size_power
        return self.floor + of_size + self.tokens_factor / point.tokens**self.tokens_power

    def __str__(self) -> str:
        return (
            f"{self.floor:.3f} + {self.size_factor:.3g} / size^{self.size_power:.2f} + "
            f"{self.tokens_factor:.3g} / tokens^{self.tokens_power:.2f}"
        )


def fit(points: Sequence[Point]) -> list[Law]:
    """The best law first, and then all others that the runs do not rule out, by an F-test.

    With the powers fixed the law is linear, so each pair of a grid gets its exact least squares.
    """
    sizes, tokens, losses = np.array([(x.size, x.tokens, x.loss) for x in points]).T
    size_unit, tokens_unit, fits = sizes.min(), tokens.min(), []
    for a, b in itertools.product(_POWERS, _POWERS):
        terms = np.stack([sizes**0, (sizes / size_unit) ** -a, (tokens / tokens_unit) ** -b], 1)
        (floor, of_size, of_tokens), misfit = optimize.nnls(terms / losses[:, None], losses**0)
        law = Law(floor, of_size * size_unit**a, a, of_tokens * tokens_unit**b, b)
        fits.append((misfit**2, law))
    fits.sort(key=lambda pair: pair[0])
    spare = len(points) - CONSTANTS
    most = fits[0][0] * (1 + 2 / spare * stats.f.ppf(_CONFIDENCE, 2, spare))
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
