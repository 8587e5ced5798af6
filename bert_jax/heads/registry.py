"""The kinds of head that a loaded model can predict with."""

import dataclasses

import flax.linen as nn

from bert_jax.heads import choices, classifier, masked_lm, question_answering, tagger
from bert_jax.heads.head import Head
from bert_jax.heads.kind import HeadKind
from bert_jax.model.config import EncoderConfig

# Where a model has several, `predict` takes the first that reads so many texts.
_BUILT_IN = (
    classifier.KIND,
    question_answering.KIND,
    tagger.KIND,
    masked_lm.KIND,
    choices.NEXT_SENTENCE,
    choices.MULTIPLE_CHOICE,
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
