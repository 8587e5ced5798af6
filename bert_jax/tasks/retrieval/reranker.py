"""Rerankers: a cross-encoder with one logit, judged on the best documents of a first stage."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict
from scipy.special import expit, softmax

from bert_jax import paths
from bert_jax.config import Draft, rules
from bert_jax.data.packing import Example
from bert_jax.data.search_batches import Lists
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.heads.registry import model_of
from bert_jax.io.datasets.beir import Qrels, read_run
from bert_jax.io.datasets.pairs import MOST_NEGATIVES, Pairs
from bert_jax.scoring.retrieval import DEPTH, Run, ranking, retrieval_scores, run_id
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning, held_out
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.retrieval import search_data, search_losses, search_task
from bert_jax.training.task import Outline, Task

# A query with its documents, and a label for each of them.
Labelled = tuple[str, list[str], list[float]]

_log = logging.getLogger(__name__)


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    head, data = _head(config, source), search_data.read(config, source)
    splits = {
        name: _reranked(config, source, own, name, folder, data.is_held_out and name == "dev")
        if isinstance(own, Qrels)
        else _compared(config, source, own, name, folder)
        for name, own in data.splits.items()
    }
    lists = _lists(config, source, data.train, data.positives) if data.train else None
    task = _task(config, source, head, splits, lists)
    return held_out.with_overlap(task, source, data.identities)


def budget(draft: Draft, source: Source) -> rules.Budget:
    return rules.TRAINED_RERANKER if len(source.head.labels) == 1 else rules.SEARCH


def choose(draft: Draft, source: Source) -> None:
    search_task.choose_length(draft, source)
    if not (draft["mode"] == "train" and draft.is_unset("objective.loss")):
        return
    # Only the order of a query's documents counts. A loss on each pair would also force a trained
    # model's logits to either side of 0.
    if not draft["data.train"] or search_data.read_table(draft.locked(), "train").kind != "scored":
        draft.choose("objective.loss", "listwise", "each query has a list of documents")


def _lists(
    config: ConfigDict, source: Source, pairs: Pairs, positives: Mapping[str, set[str]]
) -> Lists:
    labelled = _labelled(config, pairs, positives)
    indices: dict[tuple[str, str], int] = {}
    members = [
        [indices.setdefault((query, text), len(indices)) for text in texts]
        for query, texts, _ in labelled
    ]
    lists = Lists(
        _tokenized(config, source, "train", list(indices))[0],
        np.zeros(len(indices), np.int32),
        search_task.padded(members, -1, np.int32),
        search_task.padded([labels for *_, labels in labelled], 0, np.float32),
    )
    unit = "pairs" if config.objective.loss == "pointwise" else "lists"
    _log.info(f"The loss is {config.objective.loss}, on {len(labelled):,} {unit}.")
    return lists


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    make = functools.partial(_task, config, source, _head(config, source), {})
    width = 1 + config.data.negatives * (config.objective.loss == "listwise")
    return search_task.outline(
        config, device_count, search_task.max_length(config, source), width, make
    )


def _head(config: ConfigDict, source: Source) -> Head:
    labels = source.head.labels
    if config.mode != "train" and len(labels) not in (1, 2):
        raise UserError(f"{source.name} gives no single score for a pair. Name a reranker as init.")
    if config.mode == "train" and len(labels) != 1:
        labels = ("relevance",)
    target = "number" if len(labels) == 1 else "class"
    length = search_task.max_length(config, source)
    head = Head("classifier", labels, target, prompt=source.head.prompt, max_length=length)
    classifier.relevance(
        head, np.zeros((0, len(labels)))
    )  # It refuses classes that it cannot tell.
    return head


def _task(
    config: ConfigDict,
    source: Source,
    head: Head,
    splits: Mapping[str, search_task.EvalSplit],
    lists: Lists | None,
) -> Task:
    loss = search_losses.RERANKING[config.objective.loss]
    return search_task.make_task(config, model_of(source.config, head), head, lists, loss, splits)


def _labelled(
    config: ConfigDict, pairs: Pairs, positives: Mapping[str, set[str]]
) -> list[Labelled]:
    """A teacher's scores are logits. No known positive of a query is among its negatives."""
    origin, is_listwise = pairs.rows[0].origin, config.objective.loss == "listwise"
    if pairs.kind == "single":
        raise UserError(f"{origin} has single texts, which fit no loss of a reranker. Give pairs.")
    lists: list[Labelled] = []
    by_query: dict[str, Labelled] = {}
    for row, scores in zip(pairs.rows, pairs.scores, strict=True):
        query, *texts = row.fields
        if pairs.kind == "positives":
            texts[1:] = [text for text in texts[1:] if text not in positives[query]]
            lists.append((query, texts, [1.0] + [0.0] * (len(texts) - 1)))
        elif pairs.kind == "teacher":
            lists.append((query, texts, (softmax if is_listwise else expit)(scores).tolist()))
        elif not (is_listwise or 0 <= scores[0] <= 1):
            raise row.error(
                f"the score {scores[0]:g} is not from 0 to 1, as the pointwise loss needs. Scale "
                "the scores, or set objective.loss=listwise."
            )
        else:
            _, documents, labels = by_query.setdefault(query, (query, [], []))
            documents += texts
            labels += scores
            if is_listwise and len(labels) > MOST_NEGATIVES:
                raise row.error(f"its query has over {MOST_NEGATIVES:,} documents. Keep fewer.")
    for query, texts, labels in by_query.values():
        lists.append((query, texts, softmax(labels).tolist() if is_listwise else labels))
    if not is_listwise:
        lists = [(q, [x], [y]) for q, *own in lists for x, y in zip(*own, strict=True)]
    if len({label for *_, labels in lists for label in labels}) < 2:
        raise UserError(
            f"{origin} has no query with both a better and a worse document, so it fits no loss "
            "of a reranker. Add negatives with bert-jax mine, or to a BEIR folder with "
            "data.negatives."
        )
    return lists


def _tokenized(
    config: ConfigDict, source: Source, split: str, pairs: Sequence[Sequence[str]]
) -> tuple[list[Example], int]:
    prompted = list(map(source.head.prompted, pairs))
    return search_task.tokenized(source, split, prompted, search_task.max_length(config, source))


def _reranked(
    config: ConfigDict,
    source: Source,
    qrels: Qrels,
    split: str,
    folder: epath.Path,
    is_held_out: bool,
) -> search_task.EvalSplit:
    count = config.data.candidates
    bm25 = search_task.bm25_run(config, qrels, max(count, DEPTH))
    others = retrieval_scores(bm25, qrels.judgements, "bm25_")
    first = bm25
    if config.data.first_stage and (given := _first_stage(config, qrels, split, is_held_out)):
        first = given
        others |= retrieval_scores(first, qrels.judgements, "first_stage_")
    ranked = {query: ranking(own) for query, own in first.items()}
    # As in `bert-jax search`, the first other documents fill the places that BM25 leaves.
    for query, names in ranked.items() if first is bm25 and config.data.bm25 == "full" else ():
        rest = (x for x in qrels.documents if x not in bm25[query])
        rest = (x for x in rest if not search_task.is_itself(config, qrels, query, x))
        names += itertools.islice(rest, max(0, count - len(names)))
    ids = [(query, name) for query, names in ranked.items() for name in names[:count]]

    def score(logits: np.ndarray) -> dict[str, float]:
        run: Run = {query: {} for query in ranked}
        for (query, name), value in zip(
            ids, classifier.relevance(_head(config, source), logits).tolist(), strict=True
        ):
            run[query][name] = value
        for query, own in run.items():  # The rest keep their order, below those.
            lowest = min(own.values(), default=0)
            own.update((x, lowest - n) for n, x in enumerate(ranked[query][count:DEPTH], 1))
        return search_task.run_scores(config, folder / f"{split}_run.trec", run, qrels) | others

    pairs = [(qrels.queries[query], qrels.documents[name]) for query, name in ids]
    texts, truncated = _tokenized(config, source, split, pairs)
    return search_task.EvalSplit(
        texts, np.zeros(len(ids), np.int32), score, "ndcg_at_10", truncated
    )


def _first_stage(config: ConfigDict, qrels: Qrels, split: str, is_held_out: bool) -> Run | None:
    """None if it lacks queries that were held out of training, which nobody knew to search for."""
    queries, documents = ({run_id(x): x for x in ids} for ids in (qrels.queries, qrels.documents))
    run: Run = {query: {} for query in qrels.queries}
    files = finetuning.opened(config, paths.find_files(config.data.first_stage))
    for row in (row for file in files for row in read_run(file) if row.fields[0] in queries):
        query, name, score = row.fields
        if search_task.is_itself(config, qrels, queries[query], documents.get(name, name)):
            continue
        if name not in documents:
            raise row.error(f"the document id {name!r} is unknown. Name a run on this corpus.")
        if documents[name] in run[queries[query]]:
            raise row.error(f"the ids {query!r} and {name!r} are repeated. Keep one of the lines.")
        run[queries[query]][documents[name]] = float(score)
    lacking = [query for query, own in run.items() if not own]
    if lacking and is_held_out:
        _log.warning("data.first_stage lacks the held-out queries, so dev reranks BM25's best.")
        return None
    if len(lacking) == len(run):
        raise UserError(
            f"data.first_stage has no documents for the query {lacking[0]!r} of the {split} split, "
            "or any other. Name a run file for each split, with commas between them."
        )
    if lacking:
        _log.warning(
            f"data.first_stage has no documents for the query {lacking[0]!r} of the {split} split, "
            f"which so scores 0. There are {len(lacking):,} such."
        )
    return run


def _compared(
    config: ConfigDict, source: Source, pairs: Pairs, split: str, folder: epath.Path
) -> search_task.EvalSplit:
    def score(logits: np.ndarray) -> dict[str, float]:
        file = folder / f"{split}_predictions.jsonl"
        return search_task.pair_scores(
            config, file, pairs, classifier.relevance(_head(config, source), logits)
        )

    texts, truncated = _tokenized(config, source, split, [row.fields for row in pairs.rows])
    return search_task.EvalSplit(
        texts, np.zeros(len(texts), np.int32), score, "spearman", truncated
    )


TASK = TaskKind(
    build,
    outline,
    search_data.locate,
    choose=choose,
    budget=budget,
    in_memory=search_data.IN_MEMORY,
)
