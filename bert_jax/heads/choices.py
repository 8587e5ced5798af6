"""The heads that choose: among a text's endings (section 4.4), and whether a text follows."""

import dataclasses

import flax.linen as nn
from scipy.special import softmax

from bert_jax.heads import classifier, kind
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.kind import HeadKind, Prediction, Request
from bert_jax.model import patterns
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.graph import Graph, Output

_NEXT_SENTENCE = ("follows", "random")


class MultipleChoice(Classifier):
    """Gives one logit for each pair of a start and an ending."""

    @nn.nowrap
    def with_global_tokens(self, batch: Batch) -> Batch:
        return patterns.with_global_tokens(self.config, batch, "second")


class NextSentence(Classifier):
    """It gives what `PretrainingModel` gives, which has no global tokens."""

    @nn.nowrap
    def with_global_tokens(self, batch: Batch) -> Batch:
        return batch


def _choose(request: Request, rows: list[tuple[str, ...]]) -> list[Prediction]:
    """Each row is a start and its endings, which are named after their columns."""
    pairs = [(start, ending) for start, *endings in rows for ending in endings]
    logits = request.engine.logits(MULTIPLE_CHOICE.name, pairs, request.max_length)
    return kind.predictions(request.text_columns[1:], softmax(logits.reshape(len(rows), -1), 1))


def _choices_graph(g: Graph, params: Params) -> dict[str, Output]:
    """As in transformers, the inputs have an axis for the choices."""
    for name in g.inputs:
        g.inputs[name], g.replaced[name] = (
            ("batch", "choices", "length"),
            g("Flatten", name, axis=2),
        )
    logits = classifier.graph(g, params, MULTIPLE_CHOICE.name)["logits"].value
    by_choice = g("Reshape", logits, g("Shape", "input_ids", end=2))
    return {"logits": Output(by_choice, ("batch", "choices"))}


MULTIPLE_CHOICE = HeadKind(
    "chooser",
    lambda config, head: MultipleChoice(config, 1, head.kind),
    title="multiple-choice head",
    labelled=False,
    predict=_choose,
    columns=lambda request: kind.label_columns(request, len(request.text_columns) - 1),
    text_counts=range(3, 2**16),
    graph=_choices_graph,
)
NEXT_SENTENCE = HeadKind(
    "nsp",
    lambda config, head: NextSentence(dataclasses.replace(config, summary="cls"), 2, head.kind),
    lambda head, logits: kind.predictions(_NEXT_SENTENCE, softmax(logits, 1)),
    title="next-sentence head",
    labelled=False,
    columns=lambda request: kind.label_columns(request, 2),
    text_counts=range(2, 3),
    graph=lambda g, params: classifier.graph(g, params, "nsp", "cls"),
)
