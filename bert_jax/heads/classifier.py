"""The head that gives a text, or a pair, a class, a set of labels or a number (section 4.1).

Shapes: B rows, E example slots in a row, D width.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, softmax

from bert_jax.errors import UserError
from bert_jax.heads import kind
from bert_jax.heads.head import Head, Thresholds
from bert_jax.heads.kind import HeadKind, OutputColumns, Prediction, Request, Text
from bert_jax.model import patterns
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.encoder_graph import EncoderGraph
from bert_jax.model.graph import Graph, Output
from bert_jax.model.layers import dense
from bert_jax.model.pooling import MEAN_EPSILON, mean_pool, pool, summaries

NAME = "classifier"
# The name among a checkpoint's dev scores of what its logits are to be divided by.
TEMPERATURE = "temperature"
# A file has the scores of so many labels for each text, the likeliest, unless more are asked for.
MOST_SCORES = 100

_MATCH = (
    "relevant|related|match(ed|ing)?|duplicate|similar|same|paraphrase|equivalent|entailment|"
    "correct"
)


class Classifier(nn.Module):
    """Gives [B, E, classes] logits for the examples that start at `batch["cls_places"]`."""

    config: EncoderConfig
    classes: int
    # Where its last layer is kept. Heads that mean different things have different names.
    head: str = NAME

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        c, encoder = self.config, Encoder(self.config, name="encoder")
        batch, pooler = self.with_global_tokens(batch), c.classifier_pooler * (self.head == NAME)
        if c.summary == "late":
            pooled_BxExD = mean_pool(pool(c, encoder(batch, fold(seeds, 0)), pooler), batch)
        else:
            pooled_BxExD = pool(c, summaries(encoder, batch, fold(seeds, 0)), pooler)
        pooled_BxExD = dropout(pooled_BxExD, c.dropout, fold(seeds, 1))
        return dense(c, self.classes, self.head, bias=True)(pooled_BxExD).astype(jnp.float32)

    @nn.nowrap
    def with_global_tokens(self, batch: Batch) -> Batch:
        return patterns.with_global_tokens(self.config, batch, "first", 1)


def graph(g: Graph, params: Params, head: str = NAME, summary: str = "") -> dict[str, Output]:
    """`Classifier`, for ONNX."""
    c, encoder = g.config, EncoderGraph(g, params["encoder"])
    summary, pooler = summary or c.summary, c.classifier_pooler * (head == NAME)
    if summary == "late":
        x = g.mean(g.pooled(params, encoder.states(), pooler))
    else:
        x = g.first(encoder.states(True)) if summary == "cls" else g.mean(encoder.states())
        if summary == "normed_mean":
            x = g("LayerNormalization", x, np.ones(c.width), epsilon=MEAN_EPSILON)
        x = g.pooled(params, x, pooler)
    return {"logits": Output(g.dense(params[head], x), ("batch", len(params[head]["bias"])))}


@dataclasses.dataclass(frozen=True, repr=False)
class LabelSet(Prediction):
    """From a multi-label model. `label` and `score` are those of the likeliest label."""

    # Those that reach their thresholds, the likeliest first. There may be none.
    labels: list[str]
    # The probability that the text has just these.
    set_score: float


def scores(head: Head, logits: np.ndarray) -> np.ndarray:
    """[examples, labels]: each label's probability, or the number."""
    if head.target == "number":
        return logits.astype(float) * head.target_spread + head.target_mean
    if head.target == "labels":
        return expit(logits.astype(float))
    return softmax(logits, axis=1) if len(logits) else logits


def relevance(head: Head, logits: np.ndarray) -> np.ndarray:
    """A cross-encoder's score for each pair. Of two classes, the names say which is the match."""
    if logits.shape[1] > 2:
        raise UserError(f"This model has {logits.shape[1]} classes. Load one with a single score.")
    if logits.shape[1] == 1:
        return logits[:, 0]
    first, second = (_polarity(label) for label in head.labels)
    if first == second:
        raise UserError(
            f"This model has the classes {head.labels[0]!r} and {head.labels[1]!r}, whose names do "
            "not say which means relevant. In an export's config.json, give id2label the names "
            "relevant and irrelevant."
        )
    return (logits[:, 1] - logits[:, 0]) * (1 if second > first else -1)


def _polarity(label: str) -> int:
    """1 for a name that means a match, -1 for one that means none, and otherwise 0."""
    name = re.sub(r"\.0+$|[\s_-]", "", label.lower())
    if re.fullmatch(
        rf"0|no|false|neg(ative)?|bad|wrong|different|contradiction|(not?|non|un|ir|in|dis|mis)({_MATCH})",
        name,
    ):
        return -1
    return int(bool(re.fullmatch(rf"1|yes|true|pos(itive)?|good|(is)?({_MATCH})", name)))


def chosen(head: Head, probabilities: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """[examples, labels] of bool, for a multi-label head."""
    tuned = dict(thresholds.by_label)
    return probabilities >= np.array([tuned.get(label, 0.5) for label in head.labels])


def decode(
    head: Head, logits: np.ndarray, thresholds: Thresholds | None = None, most: int | None = None
) -> Iterator[Prediction]:
    """With `most`, `scores` has only so many of the likeliest labels."""
    names = np.array(head.labels, object)
    for block in np.array_split(logits, 1 + logits.size // 2**20):
        probabilities = scores(head, block)
        is_set = head.target == "labels"
        flags = chosen(head, probabilities, thresholds or Thresholds()) if is_set else None
        for i, row in enumerate(probabilities):
            kept = np.sort(np.argpartition(-row, most)[:most]) if most and most < len(row) else ...
            by_label = dict(zip(names[kept], row[kept].tolist(), strict=True))
            best = names[row.argmax()], float(row.max()), by_label
            if flags is None:
                yield Prediction(*best)
                continue
            labels = names[flags[i]][np.argsort(-row[flags[i]], stable=True)].tolist()
            yield LabelSet(*best, labels, float(np.where(flags[i], row, 1 - row).prod()))


def _predict(request: Request, texts: list[Text]) -> list[Prediction]:
    logits = request.engine.logits(NAME, texts, request.max_length)
    most = max(MOST_SCORES, request.top_k or 0) if request.is_for_file else None
    return list(decode(request.head, logits, request.engine.source.thresholds, most))


def _columns(request: Request) -> OutputColumns:
    labels = request.head.labels
    if request.head.target == "class":
        return kind.label_columns(request, len(labels))
    if request.head.target == "number":
        names = [f"prediction_{label}" for label in labels] if labels[1:] else ["prediction"]
        return OutputColumns(dict.fromkeys(names, float), lambda one: list(one.scores.values()))
    separator = request.engine.source.data.settings.get("separator") or "|"
    count = min(request.top_k or 0, len(labels))

    def values(one: LabelSet) -> list[Any]:
        ranked = (cell for pair in kind.likeliest(one.scores, count) for cell in pair)
        return [separator.join(one.labels), one.set_score, *ranked]

    types = kind.ranked_types(1) | kind.ranked_types(count, numbered=True)
    return OutputColumns(types, values, ranked=True)


def _as_json(request: Request, one: Prediction) -> dict[str, Any]:
    if not request.top_k:
        return vars(one)
    return vars(one) | {"scores": dict(kind.likeliest(one.scores, request.top_k))}


def _calibrated(layer: Params, dev_scores: Mapping[str, float]) -> Params:
    if TEMPERATURE not in dev_scores:
        return layer
    return {name: weights / np.float32(dev_scores[TEMPERATURE]) for name, weights in layer.items()}


def _in_units(layer: Params, trained: Head, wanted: Head) -> Params:
    """A number is learnt standardised. This is the last layer for another mean and spread."""
    if trained.target != "number":
        return layer
    scale = trained.target_spread / wanted.target_spread
    shift = (trained.target_mean - wanted.target_mean) / wanted.target_spread
    scale, shift = float(scale), float(shift)  # NumPy's would make the weights float64.
    return {"kernel": layer["kernel"] * scale, "bias": layer["bias"] * scale + shift}


KIND = HeadKind(
    NAME,
    lambda config, head: Classifier(config, len(head.labels) or 1),
    title="classifier",
    predict=_predict,
    columns=_columns,
    as_json=_as_json,
    tuned=_calibrated,
    converted=_in_units,
    graph=graph,
)
