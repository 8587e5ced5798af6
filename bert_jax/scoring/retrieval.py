"""The metrics of a ranking, as trec_eval computes them, and its run files."""

import math
import re
import statistics
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence

from bert_jax.scoring.nearest import Hits

# By the id of a query, and then of a document: its score, or its relevance.
Run = dict[str, dict[str, float]]
Judgements = Mapping[str, Mapping[str, int]]

# The documents of a query that any metric reads.
DEPTH = 100


def as_run(query_ids: Sequence[str], document_ids: Sequence[str], hits: Hits) -> Run:
    return {
        query: {document_ids[i]: x for i, x in zip(indices, scores, strict=True) if x > -math.inf}
        for query, indices, scores in zip(query_ids, *(x.tolist() for x in hits), strict=True)
    }


def ranking(scores: Mapping[str, float]) -> list[str]:
    """A tie goes to the greater id."""
    return sorted(scores, key=lambda document: (scores[document], document), reverse=True)


def retrieval_scores(run: Run, judgements: Judgements, prefix: str = "") -> dict[str, float]:
    """Means over the judged queries, in percent. One that the run lacks scores 0."""
    each = [_of_query(ranking(run.get(query, {})), own) for query, own in judgements.items()]
    names = "ndcg_at_10", "mrr_at_10", "recall_at_100"
    columns = zip(names, zip(*each, strict=True), strict=True)
    return {prefix + name: 100 * statistics.fmean(values) for name, values in columns}


def _of_query(ranked: Sequence[str], relevance: Mapping[str, int]) -> tuple[float, float, float]:
    def discounted(gains: Sequence[int]) -> float:
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))

    if not (ideal := sorted((gain for gain in relevance.values() if gain > 0), reverse=True)):
        return 0, 0, 0
    gains = [max(relevance.get(document, 0), 0) for document in ranked[:DEPTH]]
    first = next((1 / rank for rank, gain in enumerate(gains[:10], 1) if gain), 0)
    return discounted(gains) / discounted(ideal), first, sum(map(bool, gains)) / len(ideal)


def run_id(name: str) -> str:
    """A run file parts its fields by white space, so that is percent-encoded."""
    return re.sub(r"\s", lambda found: urllib.parse.quote(found[0]), name)


def run_lines(run: Run) -> Iterator[str]:
    for query, scores in run.items():
        for rank, document in enumerate(ranking(scores), 1):
            yield f"{run_id(query)} Q0 {run_id(document)} {rank} {scores[document]:.9g} bert_jax\n"
