"""From the keys of `embedding` and `reranker` to their examples and the splits that they score."""

import dataclasses
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.io.datasets.beir import Folder, Qrels
from bert_jax.io.datasets.pair_tables import Named, read_pairs
from bert_jax.io.datasets.pairs import Pairs, pairs_of
from bert_jax.io.memory import InMemory, json_line
from bert_jax.runtime import process
from bert_jax.scoring.bm25 import BM25, stemmer_of
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning, held_out

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Data:
    train: Pairs | None
    # Those that are `Pairs` have two texts and a score.
    splits: dict[str, Qrels | Pairs]
    # For the text of a query, its relevant documents in any of the training files.
    positives: dict[str, set[str]]
    # Of the queries or the scored pairs of each split, and of training.
    identities: dict[str, list[splitting.Identity]]
    # Whether the dev split was drawn from the training data.
    is_held_out: bool


def locate(draft: Draft) -> None:
    config = draft.locked()
    if config.mode == "train" and config.data.train:
        if draft.given.get("data.negatives"):
            raise UserError("data.negatives is for a BEIR folder. For a table, use bert-jax mine.")
        draft.set_default("data.negatives", 0)
    if config.mode == "predict":
        raise UserError("mode=predict is for labels. To search, use bert-jax search.")
    if config.mode == "train" and not finetuning.names_files(config):
        raise UserError(
            "There is no data. Name a table with data.train, or a BEIR folder with data.dir."
        )
    if config.mode == "train" and draft.given.get("data.dev_share"):
        _check_can_hold_out(config)
    stemmer_of(config.data.language)


def _check_can_hold_out(config: ConfigDict) -> None:
    if config.data.dev:
        raise UserError("There is a dev split, so none is held out. Remove data.dev_share.")
    if config.data.train:
        with process.quiet_logger("bert_jax"):
            table = read_table(config, "train")
        _refuse_single(table)


def _refuse_single(table: Pairs) -> None:
    if table.kind == "single":
        raise UserError(
            f"{table.rows[0].origin} has single texts, which cannot be scored. For a dev or test "
            "split, give queries with their positives, or scored pairs."
        )


def read_table(config: ConfigDict, split: str) -> Pairs:
    data = config.data
    named = Named(data.text, data.pair, data.label, data.group)
    pairs = read_pairs(finetuning.split_files(config, split), named)
    return pairs.with_one_spelling() if data.keep_together == "similar" else pairs


def read(config: ConfigDict, source: Source) -> Data:
    data, is_training = config.data, config.mode == "train"
    folder = Folder(paths.absolute(data.dir), data.encoding) if data.dir else None
    if folder and not folder.splits:
        raise UserError(
            f"{folder.path} has no qrels/test.tsv. For a table, set data.train or data.dev."
        )

    def given(split: str) -> Pairs | Qrels | None:
        if data[split]:
            return read_table(config, split)
        return folder.split(split) if folder and split in folder.splits else None

    # A mined table is trained on in place of qrels/train.tsv.
    test = given("test")
    dev = given("dev") if is_training or data.dev or not test else None
    holds_out = not dev and data.dev_share > 0 and (is_training or not test)
    whole = given("train") if is_training or holds_out else None
    if is_training and not whole:
        raise UserError("There is nothing to train on. Set data.train, or add qrels/train.tsv.")
    if dev:
        held_out.refuse_idle_group(config)
    elif whole and not (isinstance(whole, Pairs) and whole.kind == "single") and holds_out:
        whole, dev = _held_out(config, source, whole)
    found = {"train": whole if is_training else None, "dev": dev, "test": test}
    identities = {name: _identities(own, name == "train") for name, own in found.items() if own}
    train = _with_negatives(config, whole) if isinstance(whole, Qrels) and is_training else whole
    splits = {name: _to_score(own) for name, own in {"dev": dev, "test": test}.items() if own}
    if not (splits or is_training):
        raise UserError(
            "There is nothing to score. Set data.dev or data.test, or add qrels/test.tsv."
        )
    if is_training and not dev:
        _log.warning(finetuning.NO_DEV)
    if not (is_training and isinstance(train, Pairs)):
        return Data(None, splits, {}, identities, holds_out)
    known = train.positives().items()
    positives = {query: {text for text, gain in own.items() if gain > 0} for query, own in known}
    return Data(train, splits, positives, identities, holds_out)


def _queries(split: Pairs | Qrels) -> list[tuple[str, list[str]]]:
    """For each row or query: its text, and the texts that it is matched with."""
    if isinstance(split, Pairs):
        return [(row.fields[0], row.fields[1:2]) for row in split.rows]
    return [
        (
            text,
            [
                split.documents.get(name, "")
                for name, gain in split.judgements[query].items()
                if gain > 0
            ],
        )
        for query, text in split.queries.items()
    ]


def _identities(split: Pairs | Qrels, with_documents: bool) -> list[splitting.Identity]:
    """A new query about a document of training is what a search meets in use, and no overlap."""
    if isinstance(split, Pairs) and split.kind == "scored":
        return [splitting.of_scored_pair(*row.fields) for row in split.rows]
    return [splitting.of_query(x, own if with_documents else ()) for x, own in _queries(split)]


def _held_out(
    config: ConfigDict, source: Source, whole: Pairs | Qrels
) -> tuple[Pairs | Qrels, Pairs | Qrels | None]:
    """Each query is on one side, with all of its rows. All documents are searched."""
    origin, groups = config.data.dir, None
    if isinstance(whole, Pairs):
        files = finetuning.split_files(config, "train")
        origin, groups = whole.rows[0].origin, held_out.groups_of(config, files, whole.rows)
    elif config.data.group:
        raise UserError("data.group names a column, so it needs a table as data.train.")
    flags = held_out.held_out(config, source, origin, _identities(whole, True), groups=groups)
    if not (held := {text for text, _ in itertools.compress(_queries(whole), flags)}):
        return whole, None
    train, dev = whole.where(lambda text: text not in held), whole.where(held.__contains__)
    if isinstance(train, Pairs) and isinstance(dev, Pairs) and dev.kind in ("positives", "teacher"):
        return train, dev.qrels(train)
    return train, dev


def _to_score(split: Pairs | Qrels) -> Pairs | Qrels:
    if isinstance(split, Qrels) or split.kind == "scored":
        return split
    _refuse_single(split)
    return split.qrels()


def bm25_of(config: ConfigDict, qrels: Qrels) -> BM25:
    return BM25(list(qrels.documents.values()), config.data.language, config.data.bm25 == "simple")


def _with_negatives(config: ConfigDict, qrels: Qrels) -> Pairs:
    if not (count := config.data.negatives):
        return pairs_of(qrels, {})
    ids, negatives = list(qrels.documents), {}
    most = max(map(len, qrels.judgements.values()))
    index = bm25_of(config, qrels)
    form: Callable[[str], str] = (
        splitting.plain_form if config.data.keep_together == "similar" else str
    )
    hits = index.search(list(qrels.queries.values()), 2 * (count + most))
    for query, indices, scores in zip(qrels.queries, *hits, strict=True):
        judged = {
            name: gain for name, gain in qrels.judgements[query].items() if name in qrels.documents
        }
        names = [*judged, *(ids[i] for i in indices[scores > -np.inf])]
        right = {form(qrels.documents[name]) for name, gain in judged.items() if gain > 0}
        texts = dict.fromkeys(qrels.documents[name] for name in names)
        negatives[query] = [text for text in texts if form(text) not in right][:count]
    return pairs_of(qrels, negatives)


def _entry(fields: list[Any], labelled: bool) -> str:
    if len(fields) == 1:
        return json_line(["text"], fields)
    if isinstance(fields[-1], str):
        return json_line(["query", "positive", "negatives"], [*fields[:2], fields[2:]])
    return json_line(["sentence1", "sentence2", "score"], fields)


IN_MEMORY = InMemory("(query, positive, negatives...), (text, text, score) or a dict", _entry)
