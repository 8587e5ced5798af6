"""What a finished ladder says: its table and plot, and the run that a budget should buy."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_jax.console import aligned
from bert_jax.errors import UserError
from bert_jax.sweeps import scaling_law
from bert_jax.sweeps.ladder import Ladder
from bert_jax.sweeps.scaling_law import Point

# Published laws have held to 300 times their largest run, and have also failed at 30.
FURTHEST = 100
MOST_ERROR = 0.05
# Up to about so many passes, repeated text is as good as new (Muennighoff et al. 2023).
MOST_PASSES = 4
# Of the ladder's widest model, and of its longest run.
MOST_WIDENING, MOST_LENGTHENING = 3, 30


class Forecast:
    def __init__(self, ladder: Ladder, points: Sequence[Point]) -> None:
        self._ladder, self._points = ladder, sorted(points, key=lambda x: (x.width, x.tokens))
        self.test, self.laws = scaling_law.hold_out(points), scaling_law.fit(points)
        self._most_tokens = MOST_LENGTHENING * max(point.tokens for point in points)

    def lines(self) -> list[str]:
        law, test, largest = self.laws[0], self.test, self.test.largest
        rows = [
            [str(x.width), f"{x.tokens:,}", f"{x.flops:.2g}", f"{x.loss:.3f}", f"{law(x):.3f}"]
            for x in self._points
        ]
        left_out = f"any run of width {largest.width}" if test.is_new_width else "the largest run"
        return [
            *aligned([["width", "tokens", "FLOPs", "loss", "fitted"], *rows]),
            "",
            f"loss = {law}, where size is the FLOPs of a token.",
            f"Fitted without {left_out}, the law gives {test.predicted:.3f} for the largest, which "
            f"has {largest.loss:.3f}.",
            f"That is an error of {test.error:+.1%}, at {test.distance:.1f} times the FLOPs of the "
            "largest run that was fitted.",
        ]

    def best_for(self, flops: float) -> Point:
        """Of the widths that the ladder speaks for, and that the text suffices for."""
        self._check_flops(flops)
        narrowest, widest = self._points[0].width, self._points[-1].width
        widths = {x.width for x in self._points} | {*range(64, MOST_WIDENING * widest + 1, 64)}
        choices = [self._at(width, flops) for width in sorted(widths) if width >= narrowest]
        fewest = min(point.tokens for point in self._points)
        choices = [x for x in choices if x.tokens >= fewest] or choices[:1]
        most = min(MOST_PASSES * self._ladder.tokens_in_records, self._most_tokens)
        return min([x for x in choices if x.tokens <= most] or choices[-1:], key=self.laws[0])

    def of_width(self, width: int, flops: float | None) -> Point:
        """By default with the config's own budget."""
        return self._at(width, flops or self._ladder.size(width) * self._ladder.usual_tokens(width))

    def advice(self, point: Point) -> list[str]:
        """It refuses a run that is too unlike those of the ladder."""
        self._check(point)
        loss, low, high = scaling_law.predict(self.laws, self.test, point)
        keys = f"--config.model.width={point.width}", f"--config.train.tokens={point.tokens:.0f}"
        return [
            f"Width {point.width} on {point.tokens:,.0f} tokens takes {point.flops:.2g} FLOPs, "
            f"{point.flops / self.test.largest.flops:.1f} times the largest run here.",
            f"The predicted loss is {loss:.2f}, within {low:.2f} to {high:.2f}.",
            f"  python -m bert_jax.main {shlex.join([*self._ladder.arguments, *keys])}",
        ]

    def _at(self, width: int, flops: float) -> Point:
        size = self._ladder.size(width)
        digits = 2 - math.floor(math.log10(flops / size))  # Down, to stay within the budget.
        return Point(width, size, math.floor(round(flops / size * 10**digits, 6)) / 10**digits)

    def _check_flops(self, flops: float) -> None:
        least, largest = min(x.flops for x in self._points), self.test.largest.flops
        if flops > FURTHEST * largest:
            raise UserError(
                f"{flops:.2g} FLOPs is {flops / largest:,.0f} times the largest run, and the law "
                f"is not trusted past {FURTHEST}. Add a run of {flops / FURTHEST:.2g} FLOPs."
            )
        if flops < least:
            raise UserError(f"{flops:.2g} FLOPs is less than any run had. Add a narrower model.")

    def _check(self, point: Point) -> None:
        self._check_flops(point.flops)
        narrowest, widest = self._points[0].width, self._points[-1].width
        if abs(self.test.error) > MOST_ERROR:
            raise UserError(
                f"The law misses the largest run by over {MOST_ERROR:.0%}, so it predicts no "
                "other. Raise --tokens, or leave out the narrowest model."
            )
        if not narrowest <= point.width <= MOST_WIDENING * widest:
            raise UserError(
                f"This ladder speaks for widths from {narrowest} to {MOST_WIDENING * widest}, and "
                f"not for {point.width}. Add a width that is nearer to it."
            )
        if point.tokens < (fewest := min(x.tokens for x in self._points)):
            raise UserError(
                f"That leaves {point.tokens:,.0f} tokens, and no run had under {fewest:,}. Raise "
                "the budget, or take a narrower model."
            )
        if point.tokens > self._most_tokens:
            raise UserError(
                f"This ladder speaks for {self._most_tokens:,} tokens at most, and not for "
                f"{point.tokens:,.0f}. Raise --tokens."
            )
        if (passes := point.tokens / self._ladder.tokens_in_records) > MOST_PASSES:
            raise UserError(
                f"Width {point.width} would read the records {passes:,.1f} times, and the law does "
                f"not hold past {MOST_PASSES}. Prepare more text, or lower the budget."
            )

    def figure(self, wanted: Point | None) -> Any:
        """The runs as dots, and the law as a line for each width."""
        from matplotlib.figure import Figure

        figure, law = Figure((8, 4.2), layout="constrained"), self.laws[0]
        axes = figure.subplots()
        for number, width in enumerate(dict.fromkeys(x.width for x in self._points)):
            own = [x for x in self._points if x.width == width]
            tokens = np.geomspace(own[0].tokens / 1.2, own[-1].tokens * 2)
            line = [dataclasses.replace(own[0], tokens=count) for count in tokens]
            axes.semilogx([x.flops for x in line], list(map(law, line)), f"C{number % 10}")
            dots = [x.flops for x in own], [x.loss for x in own]
            axes.plot(*dots, f"oC{number % 10}", label=f"width {width}")
        axes.plot(self.test.largest.flops, self.test.predicted, "xk", label="held-out prediction")
        if wanted:
            loss, low, high = scaling_law.predict(self.laws, self.test, wanted)
            errors, label = [[loss - low], [high - loss]], f"width {wanted.width}, predicted"
            axes.errorbar(wanted.flops, loss, errors, fmt="sk", capsize=4, label=label)
        axes.set(xlabel="FLOPs", ylabel="held-out loss")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        return figure
