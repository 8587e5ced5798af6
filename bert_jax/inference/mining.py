"""Finds hard negatives: the documents that score best, yet clearly below the positive."""

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.splitting import plain_form
from bert_jax.inference.search import Index
from bert_jax.io.rows import Row

# A query that bars more passages than this is searched for alone, without them.
_FEW_BARRED = 32
# So long a text inside another is no coincidence.
_LONG_CHARACTERS = 40


def hard_negatives(
    index: Index, rows: Sequence[Row], queries: Sequence[str], count: int, margin: float | None
) -> list[list[str]]:
    """For each row of a query, its positive and any negatives, up to `count` more.

    Each scores less than the row's positive, by `margin` times that score (Moreira et al. 2024).
    None is a positive of the query in another spelling, with a title, or as a part of it.
    `queries` are those of the index, which has every text of the rows as a passage.
    """
    passages, form = index.passages, functools.cache(plain_form)
    exact, twins = dict[str, int](), collections.defaultdict(set)
    for i, (owner, (start, end)) in enumerate(zip(passages.owners, passages.spans, strict=True)):
        exact[passages.text(i)] = i
        for text in passages.text(i), passages.documents[owner].text[start:end]:
            twins[form(text)].add(i)
    barred = collections.defaultdict[str, set[int]](set)
    by_query = collections.defaultdict(list)
    for number, row in enumerate(rows):
        barred[form(row.fields[0])] |= twins[form(row.fields[1])]
        by_query[form(row.fields[0])].append(number)

    query_numbers = {query: number for number, query in enumerate(queries)}
    asked = np.array([query_numbers[row.fields[0]] for row in rows])
    below = np.full(len(rows), np.inf)
    if margin is not None:
        order = np.argsort(asked, kind="stable")  # BM25 then scores each query once.
        scores = index.scores(asked[order], np.array([exact[rows[i].fields[1]] for i in order]))
        below[order] = scores - margin * np.abs(scores)

    def searches() -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """Each has the numbers of some rows, and what they all leave out."""
        yield [i for x, own in by_query.items() if len(barred[x]) <= _FEW_BARRED for i in own], {}
        for query in (query for query in by_query if len(barred[query]) > _FEW_BARRED):
            flags = np.zeros(len(passages), bool)
            flags[list(barred[query])] = True
            yield by_query[query], {"barred": flags}

    depth = 2 * count + 2 * _FEW_BARRED + max(len(row.fields) for row in rows)
    negatives: list[list[str]] = [[] for _ in rows]
    for numbers, limits in searches():
        hits = (
            index.search(asked[numbers], depth, below=below[numbers], **limits) if numbers else ()
        )
        for number, indices, own in zip(numbers, *hits, strict=True):
            query, positive, *given = map(form, rows[number].fields)
            seen = {query, positive, *given}
            for i in indices[own > -np.inf].tolist():
                text = form(passages.text(i))
                if i in barred[query] or text in seen or not text or _overlap(text, positive):
                    continue
                seen.add(text)
                negatives[number].append(passages.text(i))
                if len(negatives[number]) == count:
                    break
    return negatives


def _overlap(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return len(shorter) >= _LONG_CHARACTERS and shorter in longer
