"""From the keys of `embedding` and `reranker` to their examples and the splits that they score."""

import dataclasses
import logging
import zlib

import numpy as np
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config.key import is_given
from bert_jax.errors import UserError
from bert_jax.readers.beir import Folder, Judged
from bert_jax.readers.pairs import Pairs, pairs_of, read_pairs
from bert_jax.scoring.bm25 import BM25, stemmer_of
from bert_jax.tasks import finetuning

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Data:
    train: Pairs | None
    # Those that are `Pairs` have two texts and a score.
    splits: dict[str, Judged | Pairs]
    # For the text of a query, its relevant documents in any of the training files.
    positives: dict[str, set[str]]


def resolve(config: ConfigDict) -> None:
    if config.mode == "predict":
        raise UserError("mode=predict is for labels. To search, use bert-jax search.")
    if config.mode == "train" and not finetuning.names_files(config):
        raise UserError(
            "There is no data. Name a table with data.train, or a BEIR folder with data.dir."
        )
    stemmer_of(config.data.language)


def read(config: ConfigDict) -> Data:
    data, is_training = config.data, config.mode == "train"
    folder = Folder(paths.absolute(data.dir), data.encoding) if data.dir else None
    if folder and not folder.splits:
        raise UserError(
            f"{folder.path} has no qrels/test.tsv. For a table, set data.train or data.dev."
        )

    def given(split: str) -> Pairs | Judged | None:
        if data[split]:
            return read_pairs(finetuning.split_files(config, split))
        return folder.split(split) if folder and split in folder.splits else None

    # A mined table is trained on in place of qrels/train.tsv.
    test = given("test")
    dev = given("dev") if is_training or data.dev or not test else None
    holds_out = not dev and data.dev_share and (is_training or not test)
    whole = given("train") if is_training or holds_out else None
    if is_training and not whole:
        raise UserError("There is nothing to train on. Set data.train, or add qrels/train.tsv.")
    if is_training and data.train and data.negatives and is_given(data.negatives):
        raise UserError("data.negatives is for a BEIR folder. For a table, use bert-jax mine.")
    if data.dev_share and dev and is_training:
        raise UserError("There is a dev split, so none is held out. Remove data.dev_share.")
    if whole and holds_out:
        whole, dev = _held_out(whole, data.dev_share)
    train = _with_negatives(config, whole) if isinstance(whole, Judged) and is_training else whole
    splits = {name: _to_score(own) for name, own in {"dev": dev, "test": test}.items() if own}
    if not (splits or is_training):
        raise UserError(
            "There is nothing to score. Set data.dev or data.test, or add qrels/test.tsv."
        )
    if is_training and not dev:
        _log.warning(
            "There is no dev split, so no best checkpoint. Set data.dev or data.dev_share."
        )
    if not (is_training and isinstance(train, Pairs)):
        return Data(None, splits, {})
    known = train.positives().items()
    return Data(train, splits, {q: {d for d, gain in own.items() if gain > 0} for q, own in known})


def _held_out(whole: Pairs | Judged, share: float) -> tuple[Pairs | Judged, Pairs | Judged]:
    """By a hash of the query, so that every run has the same split. All documents are searched."""
    firsts = (
        [r.fields[0] for r in whole.rows] if isinstance(whole, Pairs) else whole.queries.values()
    )
    order = sorted(set(firsts), key=lambda text: (zlib.crc32(text.encode(errors="replace")), text))
    if len(order) < 2:
        raise UserError("There is one query, so none can be held out. Remove data.dev_share.")
    held = set(order[: max(1, round(share * len(order)))])
    _log.info(f"{len(held):,} of the {len(order):,} queries are held out.")
    train, dev = whole.where(lambda text: text not in held), whole.where(held.__contains__)
    if isinstance(train, Pairs) and isinstance(dev, Pairs) and dev.kind in ("positives", "teacher"):
        return train, dev.judged(train)
    return train, dev


def _to_score(split: Pairs | Judged) -> Pairs | Judged:
    if isinstance(split, Judged) or split.kind == "scored":
        return split
    if split.kind == "single":
        raise UserError(
            f"{split.rows[0].origin} has single texts, which cannot be scored. For a dev or test "
            "split, give queries with their positives, or scored pairs."
        )
    return split.judged()


def _with_negatives(config: ConfigDict, judged: Judged) -> Pairs:
    if not (count := config.data.negatives):
        return pairs_of(judged, {})
    ids, negatives = list(judged.documents), {}
    most = max(map(len, judged.judgements.values()))
    index = BM25(list(judged.documents.values()), config.data.language)
    found: np.ndarray = index.search(list(judged.queries.values()), 2 * (count + most))[0]
    for query, indices in zip(judged.queries, found, strict=True):
        own = judged.judgements[query]
        right = {judged.documents[name] for name, gain in own.items() if gain > 0}
        texts = (judged.documents[name] for name in [*own, *(ids[i] for i in indices)])
        negatives[query] = [text for text in dict.fromkeys(texts) if text not in right][:count]
    return pairs_of(judged, negatives)
