"""The head that tags each word (section 5.3), in windows that tag every word exactly once."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bert_jax.data.packing import Example, join
from bert_jax.heads import kind
from bert_jax.heads.head import Head
from bert_jax.heads.kind import HeadKind, OutputColumns, Result
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.encoder_graph import EncoderGraph
from bert_jax.model.graph import Graph, Output
from bert_jax.model.layers import dense
from bert_jax.model.pooling import pool
from bert_jax.scoring.entities import entities, tags_of_model
from bert_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bert_jax.inference.engine import Engine

NAME = "tagger"


class TokenClassifier(nn.Module):
    """Gives [rows, length, classes] logits."""

    config: EncoderConfig
    classes: int
    # Where its last layer is kept.
    head: str = NAME

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        c = self.config
        x = Encoder(c, name="encoder")(batch, fold(seeds, 0))
        if c.pooler == "transform":
            x = pool(c, x)
        x = dropout(x, c.dropout, fold(seeds, 1))
        return dense(c, self.classes, self.head, bias=True)(x).astype(jnp.float32)


def graph(g: Graph, params: Params, head: str = NAME) -> dict[str, Output]:
    """`TokenClassifier`, for ONNX."""
    x = EncoderGraph(g, params["encoder"]).states()
    x = g.pooled(params, x) if g.config.pooler == "transform" else x
    shape = "batch", "length", len(params[head]["bias"])
    return {"logits": Output(g.dense(params[head], x), shape)}


@dataclasses.dataclass(frozen=True, repr=False)
class Tagged(Result):
    """An entity, or a word if the tags are not of entities."""

    text: str
    label: str
    start: int
    end: int
    # The mean probability of its words' tags.
    score: float


def word_windows(
    tokenizer: Tokenizer, sentences: Sequence[Sequence[list[int]]], max_length: int, context: int
) -> Iterator[tuple[Example, np.ndarray]]:
    """Gives each window with the places of the first pieces of the words that it tags.

    `sentences` holds the pieces of each word. A window tags whole sentences, and shows `context`
    tokens of the document on either side. With 0 it shows one sentence alone. A sentence that is
    too long for a window is split between words.
    """
    room, before = max_length - tokenizer.specials(1), len(tokenizer.frame(1).before)
    core = room - 2 * context
    # A word that cleans to nothing still needs a place for its tag.
    words = [pieces[:core] or [tokenizer.unk_id] for sentence in sentences for pieces in sentence]
    ids = list(itertools.chain.from_iterable(words))
    starts = np.cumsum([0, *map(len, words)])
    sentence_ends = np.cumsum([len(sentence) for sentence in sentences])

    first = 0
    while first < len(words):
        reach = int(np.searchsorted(starts, starts[first] + core, side="right")) - 1
        if starts[-1] <= room:
            reach = len(words)
        low, high = np.searchsorted(sentence_ends, [first, reach], side="right")
        stop = reach if low == high else int(sentence_ends[high - 1 if context else low])
        left = max(0, starts[first] - context)
        yield (
            join(tokenizer, ids[left : starts[stop] + context]),
            starts[first:stop] - left + before,
        )
        first = stop


def context_of(head: Head, length: int) -> int:
    return length // 8 if head.context is None else head.context


def tag(engine: "Engine", texts: Iterable[str]) -> list[list[Tagged]]:
    """A word's tag is that of its first piece. A long text is read in windows."""
    head, tokenizer, length = engine.head(NAME), engine.tokenizer, engine.length()
    labels, context = head.labels, context_of(head, length)
    texts = kind.as_texts(texts)
    split = [tokenizer.words_to_tag(text, head.tags_pieces) for text in texts]
    windows = [
        list(word_windows(tokenizer, [[word.ids for word in words]], length, context))
        for words in split
    ]
    model = TokenClassifier(engine.head_config, len(labels))
    outputs = iter(
        engine.in_order(model, [example for its_windows in windows for example, _ in its_windows])
    )

    results, scheme = [], tags_of_model(labels)
    for text, words, its_windows in zip(texts, split, windows, strict=True):
        scores = [
            row for _, places in its_windows for row in softmax(next(outputs)[places], axis=1)
        ]
        tags = [labels[row.argmax()] for row in scores]
        single, spans = [(name, i, i + 1) for i, name in enumerate(tags)], []
        for label, first, stop in entities([scheme[x] for x in tags]) if scheme else single:
            start, end = words[first].start, words[stop - 1].end
            score = float(np.max(scores[first:stop], axis=1).mean())
            spans.append(Tagged(text[start:end], label, start, end, score))
        results.append(spans)
    return results


def _cells(spans: Sequence[Tagged]) -> list[Any]:
    """The score is that of the least certain span."""
    return [list(map(vars, spans)), min((span.score for span in spans), default=None)]


KIND = HeadKind(
    NAME,
    lambda config, head: TokenClassifier(config, len(head.labels) or 2),
    title="tagger",
    predict=lambda request, texts: tag(request.engine, texts),
    columns=lambda _: OutputColumns({"prediction": list, "score": float}, _cells),
    as_json=lambda _, spans: {"spans": list(map(vars, spans))},
    text_counts=range(1, 2),
    reads_whole=True,
    graph=graph,
)
