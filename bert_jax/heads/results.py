"""The results that the heads are decoded into, which a loaded model's methods give."""

import dataclasses


class _Printed:
    """Prints its scores with four digits."""

    def __repr__(self) -> str:
        fields = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in vars(self).items()
            if name != "scores"
        ]
        return f"{type(self).__name__}({', '.join(fields)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Candidate(_Printed):
    token: str
    # Its probability.
    score: float


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction(_Printed):
    label: str
    # The label's probability. From a model with one output, that number.
    score: float
    # The same for every label.
    scores: dict[str, float]


@dataclasses.dataclass(frozen=True, repr=False)
class LabelSet(Prediction):
    """From a multi-label model. `label` and `score` are those of the likeliest label."""

    # Those that reach their thresholds, the likeliest first. There may be none.
    labels: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Answer(_Printed):
    """`text` is `context[start:end]`, and empty for no answer."""

    text: str
    start: int
    end: int
    # The probability of its start times that of its end.
    score: float


@dataclasses.dataclass(frozen=True, repr=False)
class Tagged(_Printed):
    """An entity, or a word if the tags are not of entities."""

    text: str
    label: str
    start: int
    end: int
    # The mean probability of its words' tags.
    score: float


@dataclasses.dataclass(frozen=True, repr=False)
class Ranked(_Printed):
    # Its index in the list that was given.
    index: int
    text: str
    score: float
