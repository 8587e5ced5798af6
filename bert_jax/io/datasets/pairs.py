"""The examples that search models learn from, and how they are scored as a search."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

from bert_jax.data.splitting import plain_form
from bert_jax.errors import UserError
from bert_jax.io.datasets.beir import Qrels
from bert_jax.io.rows import Row

MOST_NEGATIVES = 1024


@dataclasses.dataclass(frozen=True)
class Pairs:
    # "positives": a query, a positive and any negatives. "teacher": the same, with a score for each
    # document. "scored": two texts and a score. "single": one text.
    kind: str
    rows: list[Row]
    # For each row, those scores.
    scores: list[list[float]]
    # Whether the texts are all of one sort, and so all take the prompt of a query.
    symmetric: bool = False

    def with_one_spelling(self) -> "Pairs":
        """Texts that differ only in case, spacing or Unicode form take the first one's spelling.

        Then a twin of a positive is never taken for a negative. Scored pairs stay as they are.
        """
        if self.kind == "scored":
            return self
        queries, documents = dict[str, str](), dict[str, str]()
        rows = []
        for row in self.rows:
            query, *texts = row.fields
            texts = [documents.setdefault(plain_form(text), text) for text in texts]
            rows.append(
                Row(row.origin, row.line, [queries.setdefault(plain_form(query), query), *texts])
            )
        return dataclasses.replace(self, rows=rows)

    def positives(self) -> dict[str, dict[str, int]]:
        """The relevance of the texts of documents, for the text of each query."""
        found: dict[str, dict[str, int]] = {}
        for row, scores in (
            () if self.kind == "single" else zip(self.rows, self.scores, strict=True)
        ):
            relevance = math.ceil(scores[0]) if self.kind == "scored" else 1
            found.setdefault(row.fields[0], {})[row.fields[1]] = relevance
        return found

    def where(self, keeps_query: Callable[[str], bool]) -> "Pairs":
        kept = [i for i, row in enumerate(self.rows) if keeps_query(row.fields[0])]
        rows, scores = [self.rows[i] for i in kept], [self.scores[i] for i in kept]
        return dataclasses.replace(self, rows=rows, scores=scores)

    def qrels(self, *others: "Pairs") -> Qrels:
        """As a search among its documents and those of the others."""
        texts = (text for own in (self, *others) for row in own.rows for text in row.fields[1:])
        positives = self.positives()
        return Qrels(
            {_id(text): text for text in dict.fromkeys(texts)},
            {_id(query): query for query in positives},
            {
                _id(q): {_id(text): gain for text, gain in own.items()}
                for q, own in positives.items()
            },
            self.symmetric,
        )


def _id(text: str) -> str:
    """A digest, so that a run file means the same beside any table."""
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def pairs_of(qrels: Qrels, negatives: Mapping[str, Sequence[str]]) -> Pairs:
    """An example for each relevant document. `negatives` has texts for the ids of queries."""
    rows = [
        Row("qrels", 0, [qrels.queries[query], qrels.documents[name], *negatives.get(query, ())])
        for query, own in qrels.judgements.items()
        for name, gain in own.items()
        if gain > 0 and name in qrels.documents
    ]
    if not rows:
        raise UserError("No query has a relevant document. Give some a relevance above 0.")
    return Pairs("positives", rows, [[] for _ in rows])
