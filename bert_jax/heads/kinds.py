"""The kinds of head that a loaded model can predict with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.model.config import EncoderConfig
from bert_jax.model.heads import Classifier, TokenClassifier


@dataclasses.dataclass(frozen=True)
class HeadKind:
    """How a kind of head is built, and how its outputs are decoded into predictions."""

    # `Head.kind`, which is also the name of its part of the parameters.
    name: str
    # The encoder with this head on it.
    model: Callable[[EncoderConfig, Head], nn.Module] | None = None
    # For a model that gives [rows, slots, ...]: from [examples, ...] to a result for each.
    decode: Callable[[Head, np.ndarray], Sequence[Any]] | None = None
    # What messages call it.
    title: str = ""
    # Whether its outputs are named by `Head.labels`, so that other labels need new weights.
    labelled: bool = True


def _by_example(config: EncoderConfig, head: Head) -> nn.Module:
    return Classifier(config, len(head.labels) or 1, head.kind)


def _by_token(config: EncoderConfig, head: Head) -> nn.Module:
    return TokenClassifier(config, len(head.labels) or 2, head.kind, head.max_question_length)


# Where a model has several, `predict` takes the first.
_BUILT_IN = (
    HeadKind("classifier", _by_example, classifier.decode, "classifier"),
    HeadKind("span", _by_token, title="question-answering head", labelled=False),
    HeadKind("tagger", _by_token, title="tagger"),
    HeadKind("mlm", title="MLM head", labelled=False),
    HeadKind("nsp", _by_example, title="next-sentence head", labelled=False),
    HeadKind("chooser", _by_example, title="multiple-choice head", labelled=False),
    HeadKind("lm", title="one-way language model", labelled=False),
    HeadKind("detector", title="detector of replaced tokens", labelled=False),
)
HEADS = {kind.name: kind for kind in _BUILT_IN}


def register_head(kind: HeadKind) -> None:
    """Lets `Bert.predict` run a head of your own, in this process."""
    if any(kind.name == each.name for each in _BUILT_IN):
        raise ValueError(f"{kind.name} is a built-in head. Give yours another name.")
    HEADS[kind.name] = dataclasses.replace(kind, title=kind.title or kind.name)


def model_of(config: EncoderConfig, head: Head) -> nn.Module:
    make = HEADS[head.kind].model
    assert make, f"{head.kind} has no model of its own"
    return make(config, head)
