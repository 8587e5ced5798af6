"""Embedding models: the table's columns choose the loss, and a search or scored pairs judge it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.data.packing import Example
from bert_jax.data.search_batches import Lists
from bert_jax.errors import UserError
from bert_jax.heads import embedding
from bert_jax.heads.embedding import Embedder
from bert_jax.heads.head import Head, Pooling
from bert_jax.io.datasets.beir import Qrels
from bert_jax.io.datasets.pairs import Pairs
from bert_jax.scoring.classification import regression_scores
from bert_jax.scoring.nearest import nearest, similarity
from bert_jax.scoring.retrieval import DEPTH, Run, as_run, retrieval_scores
from bert_jax.storage.source import Source
from bert_jax.tasks.common import held_out
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.retrieval import search_data, search_losses, search_task
from bert_jax.tasks.retrieval.search_losses import ListOutputs, Loss
from bert_jax.training.task import Outline, Task

_PROMPTS = ("query", "document")
_LOSS_NAMES = {
    "positives": "in-batch negatives",
    "single": "SimCSE",
    "scored": "CoSENT",
    "teacher": "distillation from the teacher's scores",
}

_log = logging.getLogger(__name__)

# From texts and the numbers of their prompts to examples, and how many were truncated.
Tokenize = Callable[[Sequence[str], np.ndarray], tuple[list[Example], int]]


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    model, head = _model(config, source)
    data = search_data.read(config, source)

    def tokenizer(split: str) -> Tokenize:
        return functools.partial(_tokenized, source, head, split)

    splits = {
        name: _searched(config, head, own, tokenizer(name), folder / f"{name}_run.trec")
        if isinstance(own, Qrels)
        else _compared(config, head, own, tokenizer(name), folder / f"{name}_predictions.jsonl")
        for name, own in data.splits.items()
    }
    kind, lists = "positives", None
    if pairs := data.train:
        _check(config, pairs)
        kind, lists = pairs.kind, _lists(pairs, data.positives, tokenizer("train"))
        most = lists.members.shape[1] - 2
        hard = f", with up to {most} hard negative(s) each" if most else ""
        _log.info(f"The loss is {_LOSS_NAMES[kind]}, on {len(pairs.rows):,} examples{hard}.")
    task = _task(config, model, head, kind, splits, lists)
    return held_out.with_overlap(task, source, data.identities)


def budget(draft: Draft, source: Source) -> rules.Budget:
    return rules.TRAINED_EMBEDDER if _is_embedder(source) else rules.SEARCH


def choose(draft: Draft, source: Source) -> None:
    search_task.choose_length(draft, source)
    lacks_dropout = not draft["model.dropout"] and "model.dropout" not in draft.given
    if not (draft["mode"] == "train" and lacks_dropout and draft["data.train"]):
        return
    if search_data.read_table(draft.locked(), "train").kind == "single":
        draft.change("model.dropout", 0.1, "SimCSE learns from it")


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    model, head = _model(config, source)
    make = functools.partial(_task, config, model, head, "positives", {})
    width = 2 + config.data.negatives
    return search_task.outline(
        config, device_count, search_task.max_length(config, source), width, make
    )


def _is_embedder(source: Source) -> bool:
    return bool(source.given.files) or source.head.kind == embedding.NAME


def _model(config: ConfigDict, source: Source) -> tuple[Embedder, Head]:
    keys, pooling = config.model, source.head.pooling
    if pooling.refusal and not keys.pooling:
        raise UserError(f"{pooling.refusal} To use its encoder alone, set model.pooling.")
    if set(keys.pooling.split("+")) - {"", *embedding.POOLINGS}:
        names = ", ".join(embedding.POOLINGS)
        raise UserError(f"model.pooling is {keys.pooling!r}. It must be one of: {names}.")
    is_new = pooling.refusal or not _is_embedder(source)
    if is_new and (pooling.refusal or pooling == Pooling()):
        pooling = Pooling(normalize=True)
    pooling = pooling.with_prompts(keys.query_prompt, keys.document_prompt)
    pooling = dataclasses.replace(pooling, mode=keys.pooling or pooling.mode)
    if "cls" in pooling.mode and source.config.direction != "both":
        raise UserError("Read from the left, [CLS] sees none of the text. Set model.pooling=mean.")
    layers = source.read_params()["projection"] if set(pooling.steps) - {"Normalize"} else {}
    skipped = (
        embedding.prompt_tokens(source.tokenizer, pooling, pooling.prompt(x)) for x in _PROMPTS
    )
    shapes = embedding.dense_shapes(source.config, pooling, layers)
    model = Embedder(source.config, pooling, shapes, tuple(skipped))
    full, widths = pooling.dimensions or model.width, keys.matryoshka or source.head.widths
    if any(width % 1 or not 1 <= width <= full for width in widths):
        raise UserError(f"model.matryoshka is {widths}. Give whole numbers from 1 to {full}.")
    narrower = tuple(sorted(set(map(int, widths)) - {full}, reverse=True))
    length = search_task.max_length(config, source)
    return model, Head(embedding.NAME, pooling=pooling, widths=narrower, max_length=length)


def _check(config: ConfigDict, pairs: Pairs) -> None:
    origin, has_negatives = pairs.rows[0].origin, any(len(row.fields) > 2 for row in pairs.rows)
    if pairs.kind == "single" and not (config.model.dropout or config.model.attention_dropout):
        raise UserError(f"{origin} has single texts, and SimCSE needs dropout. Set model.dropout.")
    if pairs.kind == "scored" and len({score for (score,) in pairs.scores}) < 2:
        raise UserError(f"{origin} has one score in all rows. Remove that column.")
    if pairs.kind != "teacher" and config.objective.distillation != "kl":
        raise UserError(f"{origin} has no teacher's scores. Remove objective.distillation.")
    if config.train.batch_size == 1 and not has_negatives:
        raise UserError(
            "train.batch_size is 1, so an example has no others to differ from. Raise it."
        )


def _tokenized(
    source: Source, head: Head, split: str, texts: Sequence[str], prompts: np.ndarray
) -> tuple[list[Example], int]:
    assert head.max_length
    starts = [head.pooling.prompt(name) for name in _PROMPTS]
    prompted = [[head.pooling.prepared(starts[p], x)] for p, x in zip(prompts, texts, strict=True)]
    return search_task.tokenized(source, split, prompted, head.max_length)


def _lists(pairs: Pairs, positives: Mapping[str, set[str]], tokenize: Tokenize) -> Lists:
    """A text as a query and the same as a document are two, each with its own dropout."""
    indices: dict[tuple[bool, str], int] = {}
    members = [
        [indices.setdefault((k > 0, text), len(indices)) for k, text in enumerate(texts)]
        for texts in (row.fields * (1 + (pairs.kind == "single")) for row in pairs.rows)
    ]
    known: list[list[int]] = [[] for _ in indices]
    for query, own in positives.items() if pairs.kind == "positives" else ():
        found = (indices.get((True, text)) for text in {query, *own})
        known[indices[False, query]] = sorted(i for i in found if i is not None)
    prompts = np.array(
        [is_document and not pairs.symmetric for is_document, _ in indices], np.int32
    )
    table = search_task.padded(members, -1, np.int32)
    labels = np.zeros(table.shape, np.float32)
    for row, scores in zip(labels, pairs.scores, strict=True):
        row[1 : 1 + len(scores)] = scores
    examples, _ = tokenize([text for _, text in indices], prompts)
    return Lists(examples, prompts, table, labels, known)


def _task(
    config: ConfigDict,
    model: Embedder,
    head: Head,
    kind: str,
    splits: Mapping[str, search_task.EvalSplit],
    lists: Lists | None,
) -> Task:
    distillation = search_losses.DISTILLATION[config.objective.distillation]
    by_kind = {"scored": search_losses.cosent, "teacher": distillation}
    loss_at_width = by_kind.get(kind, search_losses.in_batch)
    measure = head.pooling.similarity
    scale = config.objective.scale or (20.0 if measure == "cosine" else 1.0)

    def loss(batch: ListOutputs) -> Loss:
        cuts = (batch.outputs_TxD[:, :width] for width in _widths(head))
        each = [loss_at_width(batch._replace(outputs_TxD=x), measure, scale) for x in cuts]
        return sum((total for total, _ in each[1:]), each[0][0]), each[0][1]

    return search_task.make_task(config, model, head, lists, loss, splits)


def _widths(head: Head) -> list[int | None]:
    return [head.pooling.dimensions or None, *head.widths]


def _searched(
    config: ConfigDict, head: Head, qrels: Qrels, tokenize: Tokenize, file: epath.Path
) -> search_task.EvalSplit:
    count = len(qrels.queries)
    prompts = np.repeat(np.array([0, not qrels.symmetric], np.int32), [count, len(qrels.documents)])

    @functools.cache
    def bm25() -> dict[str, float]:
        return retrieval_scores(search_task.bm25_run(config, qrels), qrels.judgements, "bm25_")

    def run_of(vectors: np.ndarray) -> Run:
        hits = nearest(vectors[:count], vectors[count:], DEPTH + 1, head.pooling.similarity)
        return search_task.cut(
            config, qrels, as_run(list(qrels.queries), list(qrels.documents), hits)
        )

    def score(vectors: np.ndarray) -> dict[str, float]:
        full, *narrower = (run_of(vectors[:, :width]) for width in _widths(head))
        scores = search_task.run_scores(config, file, full, qrels)
        for width, run in zip(head.widths, narrower, strict=True):
            scores[f"ndcg_at_10_width_{width}"] = retrieval_scores(run, qrels.judgements)[
                "ndcg_at_10"
            ]
        return scores | bm25()

    texts = [*qrels.queries.values(), *qrels.documents.values()]
    examples, truncated = tokenize(texts, prompts)
    return search_task.EvalSplit(examples, prompts, score, "ndcg_at_10", truncated)


def _compared(
    config: ConfigDict, head: Head, pairs: Pairs, tokenize: Tokenize, file: epath.Path
) -> search_task.EvalSplit:
    prompts = np.tile(np.array([0, not pairs.symmetric], np.int32), len(pairs.rows))
    gold = np.ravel(pairs.scores)

    def score(vectors: np.ndarray) -> dict[str, float]:
        full, *narrower = (
            np.asarray(similarity(head.pooling.similarity, x[::2], x[1::2]))
            for x in (vectors[:, :width] for width in _widths(head))
        )
        scores = search_task.pair_scores(config, file, pairs, full)
        for width, found in zip(head.widths, narrower, strict=True):
            scores[f"spearman_width_{width}"] = regression_scores(gold, found)["spearman"]
        return scores

    texts = [text for row in pairs.rows for text in row.fields]
    examples, truncated = tokenize(texts, prompts)
    return search_task.EvalSplit(examples, prompts, score, "spearman", truncated)


TASK = TaskKind(
    build,
    outline,
    search_data.locate,
    choose=choose,
    budget=budget,
    in_memory=search_data.IN_MEMORY,
)
