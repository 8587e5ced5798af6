"""Finds hard negatives: the documents that score best, yet clearly below the positive."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from bert_jax import paths
from bert_jax.inference import search
from bert_jax.inference.engine import Engine
from bert_jax.io.datasets.pairs import Pairs
from bert_jax.scoring.bm25 import BM25
from bert_jax.scoring.nearest import Hits, nearest, similarity


@dataclasses.dataclass(frozen=True)
class Miner:
    # From the index of each query's positive to its score.
    positive_scores: Callable[[np.ndarray], np.ndarray]
    # From a count, and a score for each query to stay below.
    search: Callable[[int, np.ndarray], Hits]


def by_model(
    engine: Engine, queries: Sequence[str], documents: Sequence[str], saved: paths.PathLike | None
) -> Miner:
    numbers = {text: n for n, text in enumerate(dict.fromkeys(queries))}
    distinct, vectors = search.embedded(engine, list(numbers), documents, saved)
    asked, kind = (
        distinct[[numbers[text] for text in queries]],
        engine.source.head.pooling.similarity,
    )
    return Miner(
        lambda positives: np.asarray(similarity(kind, asked, vectors[positives])),
        lambda count, below: nearest(asked, vectors, count, kind, below),
    )


def by_bm25(language: str, queries: Sequence[str], documents: Sequence[str]) -> Miner:
    index = BM25(documents, language)

    def positive_scores(positives: np.ndarray) -> np.ndarray:
        return np.array([index.scores(q)[i] for q, i in zip(queries, positives, strict=True)])

    return Miner(positive_scores, lambda count, below: index.search(queries, count, below))


def hard_negatives(
    miner: Miner, pairs: Pairs, documents: Sequence[str], count: int, margin: float | None
) -> list[list[str]]:
    """For each row, up to `count` more. None is a positive of its query, even with a title.

    Each scores less than the row's positive, by `margin` times that score (Moreira et al. 2024).
    """
    index_of, known = {text: i for i, text in enumerate(documents)}, pairs.positives()
    below = np.full(len(pairs.rows), np.inf)
    if margin is not None:
        scores = miner.positive_scores(np.array([index_of[row.fields[1]] for row in pairs.rows]))
        below = scores - margin * np.abs(scores)
    spare = max(len(row.fields) + 2 * len(known[row.fields[0]]) for row in pairs.rows)
    found = []
    for row, *own in zip(pairs.rows, *miner.search(count + spare, below), strict=True):
        texts = (documents[i] for i, score in zip(*own, strict=True) if score > -np.inf)
        barred = {*row.fields, *known[row.fields[0]]}
        titled = tuple(f" {text}" for text in known[row.fields[0]])
        fresh = (x for x in dict.fromkeys(texts) if x not in barred and not x.endswith(titled))
        found.append(list(fresh)[:count])
    return found
