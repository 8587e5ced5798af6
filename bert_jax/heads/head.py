"""The records that are stored with a model's weights, and say how to use them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bert_jax.model.config import EncoderConfig

ANSWER_LENGTHS = ("stride", "max_question_length", "max_answer_length")
LONG_TEXTS = ("long_texts", "max_windows")
_NOTED = ("max_length", "context", "text_columns", "target_mean", "target_spread")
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

    def __post_init__(self) -> None:
        # JSON gives lists and dicts.
        for name in "labels", "text_columns", "label_columns", "widths":
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if isinstance(self.pooling, dict):
            object.__setattr__(self, "pooling", Pooling(**self.pooling))

    def with_notes(self, labels: tuple[str, ...], notes: Mapping[str, Any]) -> "Head":
        """Takes in `labels` and `notes`, the untyped form of `Task`, `Source` and format 1."""
        noted = {key: notes[key] for key in _NOTED if key in notes}
        if labels and tuple(labels) != self.labels:  # That form has one output for a number.
            noted |= {"labels": labels, "target": "number" if len(labels) == 1 else "class"}
        return dataclasses.replace(self, **noted)

    def reconciled(
        self, before: "Head | None", labels: tuple[str, ...], notes: Mapping[str, Any]
    ) -> tuple["Head", dict[str, Any]]:
        """The head and the notes of a record that has both forms, and may be a changed copy.

        `labels` and `notes` count where they are not merely those of `before`, its earlier head.
        """
        stale = before.notes() if before else {}
        notes = {k: v for k, v in notes.items() if k not in stale or stale[k] != v}
        if before and labels == before.labels:
            labels = self.labels
        head = dataclasses.replace(self, labels=()) if before and not labels else self
        head = head.with_notes(labels, notes)
        return head, notes | head.notes()

    def notes(self) -> dict[str, Any]:
        """The same fields in that form."""
        notes: dict[str, Any] = {"max_length": self.max_length, "context": self.context}
        if self.text_columns and self.kind != "tagger":  # It was trained on a table.
            notes |= {"target_mean": self.target_mean, "target_spread": self.target_spread}
            notes["text_columns"] = list(self.text_columns)
        return {key: value for key, value in notes.items() if value is not None}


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


@dataclasses.dataclass(frozen=True)
class ObjectiveState:
    """What pre-training keeps beside the encoder, such as the shapes of its other networks."""

    teacher: EncoderConfig | None = None
    generator_share: float | None = None
    # The positions that the model had before this run gave it more.
    earlier_limit: int | None = None
    # Of all its pre-training, if that began here. The position table is untrained past it.
    longest_row: int | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ObjectiveState":
        teacher = stored.get("teacher")
        rest = map(stored.get, ("generator_share", "earlier_limit", "longest_row"))
        return cls(EncoderConfig(**teacher) if teacher else None, *rest)

    def to_json(self) -> dict[str, Any]:
        values = vars(self) | {"teacher": self.teacher and self.teacher.architecture()}
        return {key: value for key, value in values.items() if value is not None}
