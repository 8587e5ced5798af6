"""The records that are stored with a model's weights, and say how to use them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

ANSWER_LENGTHS = ("stride", "max_question_length", "max_answer_length")
LONG_TEXTS = ("long_texts", "max_windows")
# The names under which sentence-transformers looks for the prompt of documents.
DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclasses.dataclass(frozen=True)
class Pooling:
    """How `embed` makes one vector of a text's states, in the terms of sentence-transformers."""

    # Several, with + between them, give their vectors side by side.
    mode: str = "mean"
    # To a length of 1, as the last step.
    normalize: bool = False
    # Why the source's own way cannot be followed, if it cannot.
    refusal: str = ""
    # Before that, for each Dense layer its activation, or else "Normalize". The weights are the
    # part `projection` of the parameters.
    steps: tuple[str, ...] = ()
    # (name, the text that goes first). That of `default_prompt` is used unless another is asked.
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str = ""
    # Whether the prompt's own states are pooled.
    include_prompt: bool = True
    lowercase: bool = False
    # Only so many of the first numbers are given. 0: all.
    dimensions: int = 0
    similarity: str = "cosine"

    def __post_init__(self) -> None:
        # JSON gives lists.
        object.__setattr__(self, "steps", tuple(self.steps))
        object.__setattr__(self, "prompts", tuple((name, text) for name, text in self.prompts))

    def prompt(self, wanted: str | None) -> str:
        """The text that goes first, from a prompt's name or the text itself. None: the default."""
        prompts = dict(self.prompts)
        if wanted in ("query", "document"):  # Every model has these two, if only as the default.
            names = [*(DOCUMENT_PROMPTS if wanted == "document" else [wanted]), self.default_prompt]
            return next((prompts[name] for name in names if prompts.get(name)), "")
        wanted = self.default_prompt if wanted is None else wanted
        return prompts.get(wanted, wanted)

    def with_prompts(self, query: str | None, document: str | None) -> "Pooling":
        """None keeps the one that it has."""
        if query is None and document is None:
            return self
        # Those that would stand in for an empty one go.
        prompts = {name: text for name, text in self.prompts if name not in DOCUMENT_PROMPTS}
        for name, text in ("query", query), ("document", document):
            prompts[name] = self.prompt(name) if text is None else text
        return dataclasses.replace(self, prompts=tuple(prompts.items()), default_prompt="")

    def prepared(self, prompt: str, text: str) -> str:
        return (prompt + text).lower() if self.lowercase else prompt + text


@dataclasses.dataclass(frozen=True)
class Head:
    """What a model predicts, and how its inputs were prepared in training."""

    # The name of its `HeadKind`. Empty where that is not recorded, and shows in the weights alone.
    kind: str = ""
    # The names of its outputs.
    labels: tuple[str, ...] = ()
    # A classifier predicts a "class", a "number" for each output, or any number of "labels".
    target: str = "class"
    # A number is learnt standardised: it is the output times the spread, plus the mean.
    target_mean: float = 0.0
    target_spread: float = 1.0
    # The columns of the training table that held the texts, and the labels.
    text_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    # A tagger that learnt from spans tags each piece of a script that has no spaces.
    tags_pieces: bool = False
    pooling: Pooling = Pooling()
    # What a cross-encoder reads before the first text of a pair.
    prompt: str = ""
    # The widths to which its vectors were trained to be cut (Matryoshka).
    widths: tuple[int, ...] = ()
    # The rest mean what the keys of those names under `data` do.
    long_texts: str = "head"
    max_windows: int = 16
    max_length: int | None = None
    context: int | None = None
    stride: int = 128
    max_question_length: int = 64
    max_answer_length: int = 30
    # JSON values that a head of your own needs to be built and decoded.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        # JSON gives lists and dicts.
        for name in "labels", "text_columns", "label_columns", "widths":
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if isinstance(self.pooling, dict):
            object.__setattr__(self, "pooling", Pooling(**self.pooling))

    def prompted(self, texts: Sequence[str]) -> list[str]:
        return [self.prompt + texts[0], *texts[1:]]

    def with_labels(self, labels: tuple[str, ...]) -> "Head":
        """For weights that come with no record of their target: one output is a number."""
        if not labels or labels == self.labels:
            return self
        return dataclasses.replace(self, labels=labels, target="class" if labels[1:] else "number")


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """What evaluation tuned for one checkpoint's weights."""

    # No answer is given where the null score beats the best span's by more than this.
    null_threshold: float | None = None
    # (label, the probability from which a text has it). Any other label has 0.5.
    by_label: tuple[tuple[str, float], ...] = ()

    @classmethod
    def among(cls, scores: Mapping[str, Any]) -> "Thresholds":
        own = [(k.partition("/")[2], v) for k, v in scores.items() if k.startswith("threshold/")]
        return cls(scores.get("null_threshold"), tuple(own))

    def as_scores(self) -> dict[str, float]:
        null = {} if self.null_threshold is None else {"null_threshold": self.null_threshold}
        return null | {f"threshold/{label}": value for label, value in self.by_label}
