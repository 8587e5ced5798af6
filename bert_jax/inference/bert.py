"""A model that is ready to query."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads import choices, classifier, masked_lm, question_answering, tagger
from bert_jax.heads.kind import Prediction, Request, Result, Text, as_texts
from bert_jax.heads.masked_lm import Candidate
from bert_jax.heads.question_answering import Answer
from bert_jax.heads.tagger import Tagged
from bert_jax.inference import hidden_states, inspection, prediction, search, zero_shot
from bert_jax.inference.engine import Engine
from bert_jax.inference.vectors import Corpus
from bert_jax.inference.weights import plain
from bert_jax.io.datasets.documents import Document
from bert_jax.model.encoder import Params
from bert_jax.storage.source import Source
from bert_jax.text.tokenizer import Tokens


@dataclasses.dataclass(frozen=True, repr=False)
class Ranked(Result):
    # Its index in the list that was given.
    index: int
    text: str
    score: float


@dataclasses.dataclass(frozen=True, repr=False)
class Found(Ranked):
    """A document's best passage, which is all of a short one. `text` is that passage."""

    start: int
    end: int


class Bert:
    """A model with its `config`, `params`, `tokenizer`, `head` and `labels`.

    A call that fills more than one batch runs on all of this host's devices. In bfloat16, the
    encoder's kernels in `params` are rounded to that.

    In a list of texts, a tuple of two is a pair. Where a method does not read a long text in
    windows, it truncates it, with a warning.
    """

    def __init__(self, source: Source, dtype: str = "float32") -> None:
        self._engine = Engine(source, dtype)
        self.config, self.tokenizer = self._engine.config, source.tokenizer
        self.labels, self.head = source.head.labels, source.head

    @functools.cached_property
    def params(self) -> Params:
        """The model computes with these from now on, in place of a layout that suits a CPU."""
        self._engine.params = plain(self._engine.params)
        return self._engine.params

    def __repr__(self) -> str:
        shape = f"layers={self.config.layers}, width={self.config.width}"
        return f"Bert({self._engine.source.name!r}, {shape}, heads={self._engine.heads})"

    def tokenize(self, text: str, pair: str | None = None) -> Tokens:
        """The ids, tokens and character offsets of a text or a pair, whatever its length."""
        as_texts([text] if pair is None else [text, pair])
        return self.tokenizer.tokenize(text, pair)

    def encode(self, texts: Iterable[Text], layers: int | Sequence[int] = -1) -> list[np.ndarray]:
        """For each text, a layer's [tokens, width] states, with [CLS] and [SEP].

        Layer 0 is the embeddings and -1 the last. A list of layers gives [layers, tokens, width].
        """
        examples = self._engine.examples(texts, self.config.max_positions)
        several = isinstance(layers, Iterable)
        found = dict(
            hidden_states.layers_of(self._engine, examples, np.atleast_1d(layers).tolist())
        )
        return [found[i] if several else found[i][0] for i in range(len(examples))]

    def embed(
        self,
        texts: Iterable[Text],
        pooling: str | None = None,
        max_length: int | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """[texts, width]: as a sentence-transformers model says, else the mean of the last layer.

        `pooling` overrides that, without normalisation. It takes the values of the key
        `model.pooling`, such as "mean" or "cls". `prompt` is the
        name of one of the model's prompts, or a text to put first; "" turns its default one off.
        `dimensions` keeps only the first numbers of each vector.
        """
        return hidden_states.embed(self._engine, texts, pooling, max_length, prompt, dimensions)

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """For each [MASK] in the text, the likeliest tokens. Only here is "[MASK]" special."""
        return masked_lm.fill_masks(self._engine, [text], top_k)[0]

    def next_sentence(self, first: str, second: str) -> float:
        """The probability that the second text follows the first."""
        return float(
            softmax(self._engine.logits(choices.NEXT_SENTENCE.name, [(first, second)])[0])[0]
        )

    def classify(
        self,
        texts: Iterable[Text],
        max_length: int | None = None,
        labels: zero_shot.Labels | None = None,
        template: str | None = None,
        multi_label: bool = False,
    ) -> list[Prediction]:
        """By default it takes a long text as the model did in training, and as many tokens.

        A multi-label model's results also have `labels`: those that reach their thresholds.

        With `labels`, an embedding model or an NLI model needs no training. They are the names of
        the classes, or a dict from each name to a description. `template` is a text with `{}` for
        that, by default "This example is {}." for an NLI model. With `multi_label`, such a model
        judges each label on its own.
        """
        if labels is None:
            zero_shot.refuse_idle(template, multi_label)
            kind, head = classifier.KIND, self._engine.head(classifier.NAME)
        else:
            kind, head = zero_shot.head_for(self._engine, labels, template, multi_label)
        return prediction.predict(kind, Request(self._engine, head, None, max_length), texts)

    def predict(self, texts: Iterable[Text]) -> list[Any]:
        """For each text, the result of the head that the model was trained for, built in or not."""
        return prediction.predict(*prediction.request_for(self._engine), texts)

    def rank(self, query: str, passages: Iterable[str]) -> list[Ranked]:
        """The passages by a cross-encoder's logit, the best first."""
        passages = as_texts(passages)
        return _ranked(passages, search.relevance(self._engine, [(query, x) for x in passages]))

    def search(
        self,
        queries: Iterable[str],
        documents: Iterable[str],
        top_k: int = 10,
        rerank: "Bert | None" = None,
        candidates: int = 100,
        vectors: paths.PathLike | None = None,
        dimensions: int | None = None,
        passage_length: int | None = None,
        hybrid: bool = False,
        language: str = "en",
    ) -> list[list[Found]]:
        """For each query its nearest documents, the best first, by exact search.

        It uses the model's prompts and its similarity. A document that is longer than the model
        reads, or than 512 tokens, is split into passages of 128. `passage_length` takes the place
        of both numbers, and 0 truncates instead.
        `hybrid` joins the scores with those of BM25 in `language`. `rerank` is a
        cross-encoder, which scores the `candidates` nearest. `vectors` is a folder that keeps the
        vectors, so that only new and changed documents are embedded. `dimensions` is as in `embed`.
        """
        queries, documents = as_texts(queries), as_texts(documents)
        if rerank is not None:
            if not isinstance(rerank, Bert):
                raise UserError(f"rerank is {rerank!r:.60}. Pass a model from bert_jax.load.")
            rerank.rank("", [])  # Another kind of model is refused before the search.
        depth = search.depth(top_k, candidates if rerank else None)
        sizes = search.passage_sizes(self._engine, passage_length)
        corpus = Corpus([Document("", text) for text in documents], [sizes] * len(documents))
        index = search.by_model(self._engine, queries, corpus, vectors, dimensions)
        passages = index.passages
        if hybrid:
            both = index, search.by_bm25(language, queries, passages)
            hits = search.hybrid(both, len(queries), depth, passages.owners)
        else:
            hits = search.best(index, len(queries), depth, passages.owners)
        if rerank:
            hits = search.reranked(rerank._engine, queries, passages, hits, top_k)
        return [
            [
                Found(int(passages.owners[i]), passages.text(i), score, *passages.spans[i].tolist())
                for i, score in own
            ]
            for own in hits
        ]

    def choose(self, start: str, endings: Iterable[str]) -> list[Ranked]:
        """The endings by their probability, for a model that was trained as for SWAG."""
        endings = as_texts(endings)
        logits = self._engine.logits(choices.MULTIPLE_CHOICE.name, [(start, x) for x in endings])
        return _ranked(endings, softmax(logits[:, 0])) if endings else []

    def answer(self, question: str, context: str, null_threshold: float | None = None) -> Answer:
        """A slice of the context, which may have any length.

        A model from `squad:v2.0` gives no answer past its own threshold. Others can be given one.
        """
        return question_answering.answer(self._engine, [(question, context)], null_threshold)[0]

    def tag(self, text: str) -> list[Tagged]:
        """The entities in a text of any length, or each word if the tags are not of entities."""
        return tagger.tag(self._engine, [text])[0]

    def attention(self, text: str, pair: str | None = None) -> inspection.AttentionMaps:
        """Every head's attention weights. Its `plot(layer)` draws them."""
        given = text if pair is None else (text, pair)
        (example,) = self._engine.examples([given], self.config.max_positions)
        tokens = [self.tokenizer.vocab[i] for i in example.ids]
        return inspection.AttentionMaps(tokens, hidden_states.attention(self._engine, example))

    def probe(self, texts: Iterable[Text], labels: Iterable[Hashable]) -> inspection.Probe:
        """How well a logistic regression on each layer's mean state predicts the labels."""
        return inspection.probe(self._engine, texts, labels)


def _ranked(texts: Sequence[str], scores: np.ndarray) -> list[Ranked]:
    order = np.argsort(-scores, kind="stable").tolist()
    return [Ranked(index, texts[index], float(scores[index])) for index in order]
