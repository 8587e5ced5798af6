"""Searches documents with an embedding model, and reranks them with a cross-encoder."""

from collections.abc import Sequence

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine
from bert_jax.inference.vectors import document_vectors
from bert_jax.scoring.nearest import Hits, nearest

MOST_RESULTS = 10_000


def depth(top_k: int, candidates: int | None) -> int:
    """The documents that the first stage gives for each query."""
    for name, value in {"top_k": top_k, "candidates": candidates}.items():
        if value is not None and not 1 <= value <= MOST_RESULTS:
            raise UserError(f"{name} is {value}. It must be from 1 to {MOST_RESULTS:,}.")
    return max(top_k, candidates or 0)


def embedded(
    engine: Engine,
    queries: Sequence[str],
    documents: Sequence[str],
    saved: paths.PathLike | None = None,
    dimensions: int | None = None,
    max_length: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The vectors of both, each with its prompt."""
    if classifier.NAME in engine.params and len(engine.head(classifier.NAME).labels) == 1:
        raise UserError(
            f"{engine.source.name} is a cross-encoder, which makes no vectors. Search with an "
            "embedding model, and give this one as the reranker."
        )
    if (most := engine.source.head.pooling.dimensions) and (dimensions or 0) > most:
        raise UserError(
            f"dimensions is {dimensions}, and this model's truncate_dim {most}. Lower it."
        )
    asked = hidden_states.embed(engine, queries, None, max_length, "query", dimensions)
    return asked, document_vectors(engine, documents, saved, max_length)[:, : asked.shape[1]]


def search(
    engine: Engine,
    queries: Sequence[str],
    documents: Sequence[str],
    count: int,
    saved: paths.PathLike | None = None,
    dimensions: int | None = None,
    max_length: int | None = None,
) -> Hits:
    vectors = embedded(engine, queries, documents, saved, dimensions, max_length)
    return nearest(*vectors, count, engine.source.head.pooling.similarity)


def relevance(engine: Engine, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    return classifier.relevance(engine.logits(classifier.NAME, pairs))


def reranked(
    engine: Engine, queries: Sequence[str], documents: Sequence[str], hits: Hits, count: int
) -> Hits:
    indices = hits[0]
    pairs = [(q, documents[i]) for q, own in zip(queries, indices, strict=True) for i in own]
    scores = relevance(engine, pairs).reshape(indices.shape)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1)
