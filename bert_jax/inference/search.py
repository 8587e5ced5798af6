"""Searches the passages of documents with a model, BM25 or both, and reranks what it finds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine
from bert_jax.inference.passages import NO_SPLIT, Passages, Sizes, spans_of
from bert_jax.inference.vectors import Corpus, passage_vectors
from bert_jax.scoring import bm25
from bert_jax.scoring.nearest import Hits, nearest, similarity

MOST_RESULTS = 10_000
# In tokens, or for BM25 in words. A passage of about a paragraph is found more often than one of
# the model's full length: see benchmarks/README.md.
_USUAL = Sizes(whole=512, passage=128)
# The documents that each side of a hybrid search brings.
_HYBRID_DEPTH = 100


class Hit(NamedTuple):
    # Its index among the `Passages`.
    passage: int
    score: float


@dataclasses.dataclass(frozen=True)
class Index:
    """Some queries, and the passages to search for them. Both are named by their indices."""

    passages: Passages
    # From queries, a count, and perhaps `below` and `barred`, to what `nearest` gives.
    search: Callable[..., Hits]
    # From queries and a passage for each, to their scores.
    scores: Callable[[np.ndarray, np.ndarray], np.ndarray]


def depth(top_k: int, candidates: int | None) -> int:
    """The documents that the first stage gives for each query."""
    for name, value in {"top_k": top_k, "candidates": candidates}.items():
        if value is not None and not 1 <= value <= MOST_RESULTS:
            raise UserError(f"{name} is {value}. It must be from 1 to {MOST_RESULTS:,}.")
    return max(top_k, candidates or 0)


def passage_sizes(
    engine: Engine | None, wanted: int | None, max_length: int | None = None
) -> Sizes:
    """Without the prompt, [CLS] and [SEP]. A `wanted` length of 0 keeps all documents whole."""
    most = engine.length(max_length) if engine else 2**20
    if wanted == 0:
        return NO_SPLIT
    if wanted and not 16 <= wanted <= most:
        raise UserError(f"The passage length is {wanted}. It must be from 16 to {most}, or 0.")
    prompt = engine.source.head.pooling.prompt("document") if engine else ""
    taken = len(engine.tokenizer.tokenize(prompt).ids) if engine else 0
    return Sizes(*(max(min(wanted or usual, most) - taken, 2) for usual in _USUAL))


def by_model(
    engine: Engine,
    queries: Sequence[str],
    corpus: Corpus,
    saved: paths.PathLike | None = None,
    dimensions: int | None = None,
    max_length: int | None = None,
) -> Index:
    """Each side gets its prompt."""
    pooling = engine.source.head.pooling
    if classifier.NAME in engine.params and len(engine.head(classifier.NAME).labels) == 1:
        raise UserError(
            f"{engine.source.name} is a cross-encoder, which makes no vectors. Search with an "
            "embedding model, and give this one as the reranker."
        )
    if (most := pooling.dimensions) and (dimensions or 0) > most:
        raise UserError(
            f"dimensions is {dimensions}, and this model's truncate_dim {most}. Lower it."
        )
    asked = hidden_states.embed(engine, queries, None, max_length, "query", dimensions)
    passages, vectors = passage_vectors(engine, corpus, saved, max_length)
    vectors, kind = vectors[:, : asked.shape[1]], pooling.similarity
    return Index(
        passages,
        lambda some, count, **limits: nearest(asked[some], vectors, count, kind, **limits),
        lambda some, indices: np.asarray(similarity(kind, asked[some], vectors[indices])),
    )


def by_bm25(language: str, queries: Sequence[str], corpus: Corpus | Passages) -> Index:
    """It takes the passages of a model, or makes its own."""
    if isinstance(passages := corpus, Corpus):
        each = zip(passages.documents, passages.sizes, strict=True)
        spans = [spans_of(document, bm25.count_words, sizes) for document, sizes in each]
        passages = Passages.of(passages.documents, spans)
    index = bm25.BM25(list(map(passages.text, range(len(passages)))), language)

    def scores(some: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.array([index.scores(queries[q])[i] for q, i in zip(some, indices, strict=True)])

    def search(some: np.ndarray, count: int, **limits: np.ndarray) -> Hits:
        return index.search([queries[query] for query in some], count, **limits)

    return Index(passages, search, scores)


def best(index: Index, queries: int, count: int, owners: np.ndarray) -> list[list[Hit]]:
    """For each query, the best passage of each of its best `count` owners, such as documents."""
    hits: list[list[Hit]] = [[] for _ in range(queries)]
    # Passages of one owner may fill the first places, so some queries need a deeper search.
    most_of_one = int(np.bincount(owners, minlength=1).max())
    waiting, deep = np.arange(queries), count * min(most_of_one, 4)
    while len(waiting) and len(owners):
        again = []
        for some in np.array_split(waiting, -(-len(waiting) * deep // 2**24)):
            for query, indices, scores in zip(some, *index.search(some, deep), strict=True):
                indices = indices[scores > -np.inf]
                firsts = np.sort(np.unique(owners[indices], return_index=True)[1])[:count]
                hits[query] = list(map(Hit, indices[firsts].tolist(), scores[firsts].tolist()))
                if len(firsts) < count and len(indices) == deep < len(owners):
                    again.append(query)
        waiting, deep = np.array(again, int), deep * 8
    return hits


def hybrid(
    indexes: Sequence[Index], queries: int, count: int, owners: np.ndarray
) -> list[list[Hit]]:
    """By the mean of their scores, each scaled to run from 0 to 1 (Bruch et al. 2023)."""
    sides = [best(index, queries, max(count, _HYBRID_DEPTH), owners) for index in indexes]
    fused = []
    for both in zip(*sides, strict=True):
        by_owner: dict[int, list[Hit]] = {}
        for hits in filter(None, both):
            highest, lowest = hits[0].score, hits[-1].score
            for passage, score in hits:
                scaled = (score - lowest) / (highest - lowest) if highest > lowest else 1.0
                by_owner.setdefault(int(owners[passage]), []).append(Hit(passage, scaled))
        means = [
            Hit(max(own, key=_score).passage, sum(map(_score, own)) / len(indexes))
            for own in by_owner.values()
        ]
        fused.append(sorted(means, key=_score, reverse=True)[:count])
    return fused


def topped_up(hits: list[list[Hit]], count: int, owners: np.ndarray) -> list[list[Hit]]:
    """A reranker needs no word in common, so the first other owners fill any free places."""
    firsts = np.unique(owners, return_index=True)[1][: 2 * count].tolist()
    filled = []
    for own in hits:
        have = {owners[hit.passage] for hit in own}
        filled.append([*own, *(Hit(i, 0.0) for i in firsts if owners[i] not in have)][:count])
    return filled


def relevance(engine: Engine, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    return classifier.relevance(engine.head(classifier.NAME), engine.logits(classifier.NAME, pairs))


def reranked(
    engine: Engine, queries: Sequence[str], passages: Passages, hits: list[list[Hit]], count: int
) -> list[list[Hit]]:
    each = zip(queries, hits, strict=True)
    pairs = [(query, passages.text(hit.passage)) for query, own in each for hit in own]
    scores = iter(relevance(engine, pairs).tolist())
    rescored = ([Hit(hit.passage, next(scores)) for hit in own] for own in hits)
    return [sorted(own, key=_score, reverse=True)[:count] for own in rescored]


def _score(hit: Hit) -> float:
    return hit.score
