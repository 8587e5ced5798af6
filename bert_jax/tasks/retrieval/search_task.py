"""What `embedding` and `reranker` share: making a `Task` of lists, and scoring a ranking."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.data.batching import Batcher
from bert_jax.data.long_texts import fit_texts
from bert_jax.data.packing import Arrays, Example, pad_rows
from bert_jax.data.search_batches import ListBatcher, Lists, slots_for
from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.io.datasets.beir import Qrels
from bert_jax.io.datasets.pairs import Pairs
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.scoring.classification import regression_scores
from bert_jax.scoring.retrieval import DEPTH, Run, as_run, retrieval_scores, run_lines
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.retrieval.search_data import bm25_of
from bert_jax.tasks.retrieval.search_losses import ListOutputs, Loss
from bert_jax.training import chunks
from bert_jax.training.task import Evaluation, Outline, Task

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalSplit:
    """A split to evaluate on."""

    texts: Sequence[Example]
    # For each text, the number of its prompt.
    prompts: np.ndarray
    # From the model's [texts, width] outputs to scores. It also writes the predictions.
    score: Callable[[np.ndarray], dict[str, float]]
    main_score: str
    # How many of the texts lost tokens to `data.max_length`.
    truncated: int


def max_length(config: ConfigDict, source: Source) -> int:
    usual = min(source.limit, source.head.max_length or rules.USUAL_LENGTH)
    return config.data.max_length or usual


def choose_length(draft: Draft, source: Source) -> None:
    reason = "that of init" if source.head.max_length else "within the model's limit"
    draft.choose("data.max_length", max_length(draft.locked(), source), reason)


def tokenized(
    source: Source, split: str, texts: Sequence[Sequence[str]], length: int
) -> tuple[list[Example], int]:
    """The examples of these texts or pairs, and how many of them were truncated."""
    windows, is_cut = fit_texts(source.tokenizer, texts, length)
    count, noun = int(is_cut.sum()), "pairs" if texts and len(texts[0]) == 2 else "texts"
    _log.info(f"{split}: {len(texts):,} {noun}, {count:,} truncated to {length} tokens.")
    remedy = "Split long documents into passages"
    if length < source.limit:
        remedy += f", or raise data.max_length up to {source.limit}"
    finetuning.report_truncation(split, count, len(texts), length, f"{remedy}.")
    return [example for (example,) in windows], count


def padded(rows: Sequence[Sequence[Any]], blank: Any, dtype: type) -> np.ndarray:
    found: np.ndarray = np.full((len(rows), max(map(len, rows))), blank, dtype)
    for row, values in zip(found, rows, strict=True):
        row[: len(values)] = values
    return found


def bm25_run(config: ConfigDict, qrels: Qrels, depth: int = DEPTH) -> Run:
    hits = bm25_of(config, qrels).search(list(qrels.queries.values()), depth + 1)
    return cut(config, qrels, as_run(list(qrels.queries), list(qrels.documents), hits), depth)


def cut(config: ConfigDict, qrels: Qrels, run: Run, depth: int = DEPTH) -> Run:
    """Takes a run that has the best first, and one document more than is needed."""
    return {
        query: dict([x for x in own.items() if not is_itself(config, qrels, query, x[0])][:depth])
        for query, own in run.items()
    }


def is_itself(config: ConfigDict, qrels: Qrels, query: str, document: str) -> bool:
    """In ArguAna and Quora each query is a document too, and finding it does not count."""
    is_same = config.data.ignore_identical_ids and query == document
    return is_same and qrels.judgements[query].get(document, 0) <= 0


def run_scores(config: ConfigDict, file: epath.Path, run: Run, qrels: Qrels) -> dict[str, float]:
    """It also writes the run."""
    finetuning.write_predictions(config, file, "".join(run_lines(run)))
    counts = {"queries": len(qrels.queries), "documents": len(qrels.documents)}
    return counts | retrieval_scores(run, qrels.judgements)


def pair_scores(
    config: ConfigDict, file: epath.Path, pairs: Pairs, found: np.ndarray
) -> dict[str, float]:
    """The correlations with the table's scores. It also writes the predictions."""
    lines = (
        json.dumps({"line": row.line, "gold": gold, "score": score}) + "\n"
        for row, (gold,), score in zip(pairs.rows, pairs.scores, found.tolist(), strict=True)
    )
    finetuning.write_predictions(config, file, "".join(lines))
    both = regression_scores(np.ravel(pairs.scores), found)
    return {"examples": len(found), "spearman": both["spearman"], "pearson": both["pearson"]}


def make_task(
    config: ConfigDict,
    model: nn.Module,
    head: Head,
    train: Lists | None,
    loss: Callable[[ListOutputs], Loss],
    splits: Mapping[str, EvalSplit],
) -> Task:
    """`model` gives [rows, slots, width]."""
    size = config.train.batch_size

    def apply(params: Params, batch: Batch, seeds: Seeds) -> Any:
        return {}, {"outputs": model.apply({"params": params}, batch, seeds)}

    def batch_loss(_: Params, features: dict[str, jax.Array], batch: Batch) -> Any:
        if "members" not in batch:  # In evaluation.
            return {}, features
        return {"loss": loss(ListOutputs.of(features["outputs"], batch, size))}, {}

    def evaluation(name: str, split: EvalSplit) -> Evaluation:
        slots = slots_for(split.texts) if config.data.pack else 1
        batcher = Batcher(split.texts, split.prompts, size, slots)
        return Evaluation(
            lambda: (b | {"prompts": b["labels"]} for b in batcher.evaluation()),
            lambda _, found: (
                split.score(_finite(name, found["outputs"])) | {"truncated": split.truncated}
            ),
            batcher.fingerprint(),
            at_end=name == "test",
        )

    evaluations = {name: evaluation(name, split) for name, split in splits.items()}
    batcher = ListBatcher(train, size, config.seed, config.data.pack) if train else None
    if batcher:
        sample = batcher.sample()
    else:
        sample = {key: x[:1] for key, x in next(next(iter(evaluations.values())).batches()).items()}
    main_score = next((split.main_score for split in splits.values()), "")
    return Task(
        model,
        sample,
        apply,
        **finetuning.training_fields(config, model, batcher, evaluations, main_score),
        head=head,
        batch_loss=batch_loss if train else None,
    )


def _finite(split: str, outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise UserError(f"The outputs on {split} are not finite, so the weights are damaged.")
    return outputs


def outline(
    config: ConfigDict, device_count: int, length: int, width: int, make: Callable[[Lists], Task]
) -> Outline:
    """The largest batch that lists of `width` texts could give: every text has the full length."""
    size = config.train.batch_size
    members = np.arange(size * width).reshape(size, width)
    texts = [Example(np.ones(length, np.int32), length)] * members.size
    blank = np.zeros(members.size, np.int32)
    task = make(Lists(texts, blank, members, np.zeros(members.shape, np.float32)))
    batch: Arrays = next(task.batches(0))
    rows = chunks.padded_rows(len(batch["token_ids"]), device_count, config.train.accumulation)
    return task, [pad_rows(batch, rows)]
