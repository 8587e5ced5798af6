"""BLiMP's minimal pairs (Warstadt et al. 2020), by pseudo-log-likelihood (Salazar et al. 2020).

A sentence's score is the sum of its tokens' log probabilities, each with that token alone masked.
"""

import collections
import json
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.data.batching import Batcher
from bert_jax.data.packing import Example, join, row_length
from bert_jax.errors import UserError
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.io.datasets.minimal_pairs import COLUMNS, read_pairs
from bert_jax.io.rows import Row
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.task import Arrays, Evaluation, Task

_log = logging.getLogger(__name__)


def locate(draft: Draft) -> None:
    config = draft.locked()
    if config.mode != "eval":
        outline(config)
    if config.data.train or config.data.dir or not config.data.dev:
        raise UserError("blimp reads data.dev alone. Name its files, folder or glob there.")


def outline(config: ConfigDict, *_: Any) -> NoReturn:
    raise UserError(f"mode is {config.mode}, and blimp only evaluates. Remove it.")


class _Masked(Sequence[Example]):
    """A copy of a sentence for each of its tokens, made when needed: BLiMP has over a million."""

    def __init__(self, sentences: Sequence[Example], tokenizer: Tokenizer) -> None:
        self._sentences, self._mask_id = sentences, tokenizer.mask_id
        frame = tokenizer.frame(1)
        inner = [frame.inside(sentence.ids) for sentence in sentences]
        self.owners = np.repeat(np.arange(len(inner)), list(map(len, inner)))
        self.places = np.concatenate([np.arange(len(ids), dtype=np.int32) for ids in inner])
        self.places += len(frame.before)
        self.hidden = np.concatenate(inner)

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, index: Any) -> Any:
        ids = self._sentences[self.owners[index]].ids.copy()
        ids[self.places[index]] = self._mask_id
        return Example(ids, len(ids))


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if source.config.direction != "both":
        raise UserError(
            f"{source.name} reads one way, and blimp masks. Name a masked model as init."
        )
    pairs = _pairs(config)
    masked = _Masked(_sentences(source, pairs), source.tokenizer)
    _log.info(f"dev: {len(pairs):,} pairs, with {len(masked):,} tokens to mask.")
    lengths = np.bincount(masked.owners)[masked.owners] + source.tokenizer.specials(1)
    # An empty slot would cost its logits over the whole vocabulary.
    slots = row_length(int(lengths.max())) // int(np.median(lengths)) + 1
    labels = np.stack([masked.places, masked.hidden], 1)
    batcher = Batcher(masked, labels, config.train.batch_size, slots)
    model = MaskedLM(source.config)

    def apply(params: Params, batch: Batch, seeds: Seeds) -> Any:
        places, hidden = batch["cls_places"] + batch["labels"][..., 0], batch["labels"][..., 1]
        logits_VxN: Any = model.apply({"params": params}, {**batch, "mlm_places": places}, seeds)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits_VxN, hidden.ravel(), axis=0)
        return {}, {"losses": losses.reshape(hidden.shape)}

    def score(_: dict[str, float], outputs: Arrays) -> dict[str, float]:
        scores = -np.bincount(masked.owners, outputs["losses"]).reshape(-1, 2)
        if not np.isfinite(scores).all():
            raise UserError(f"The scores are not finite, so {source.name} has damaged weights.")
        lines, right = [], collections.defaultdict(list)
        for pair, (good, bad) in zip(pairs, scores.tolist(), strict=True):
            line = dict(zip(COLUMNS, pair.fields, strict=True))
            lines.append(json.dumps(line | {"good": good, "bad": bad}, ensure_ascii=False) + "\n")
            right[line["UID"]].append(good > bad)
        finetuning.write_predictions(config, folder / "dev_predictions.jsonl", "".join(lines))
        each = {f"accuracy/{name}": 100 * float(np.mean(own)) for name, own in right.items()}
        return {"examples": len(pairs), "accuracy": float(np.mean(list(each.values())))} | each

    fingerprint = batcher.fingerprint()
    evaluations = {"dev": Evaluation(batcher.evaluation, score, fingerprint)}
    sample = batcher.sample() | {"mlm_places": np.zeros((1, 1), np.int32)}
    return Task(model, sample, apply, {}, 0, batcher.training, evaluations, fingerprint)


def _pairs(config: ConfigDict) -> list[Row]:
    seen, most = collections.Counter[str](), config.data.pairs_per_paradigm
    kept = []
    for path in paths.find_files(config.data.dev):
        for pair in read_pairs(path, config.data.encoding):
            seen[pair.fields[-1]] += 1
            if not most or seen[pair.fields[-1]] <= most:
                kept.append(pair)
    return kept


def _sentences(source: Source, pairs: Sequence[Row]) -> list[Example]:
    """Each pair's good one, and then its bad one."""
    pieces = source.tokenizer.piece_ids([text for pair in pairs for text in pair.fields[:2]])
    for i, ids in enumerate(pieces):
        if not 0 < len(ids) <= (most := source.config.max_positions - 2):
            raise pairs[i // 2].error(
                f"a sentence has {len(ids)} tokens, not 1 to {most}. Correct or remove the line."
            )
    return [join(source.tokenizer, ids) for ids in pieces]


TASK = TaskKind(build, outline, locate)
