"""Makes a dev split of a training file, and keeps what was trained on out of later scores."""

import collections
import hashlib
import json
import logging
import zlib
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from bert_jax.errors import UserError
from bert_jax.storage.source import Source

# An example's texts, or a document's words.
Texts = Sequence[str]

_MUCH_OVERLAP = 0.05

_log = logging.getLogger(__name__)


def digests(examples: Sequence[Texts]) -> np.ndarray:
    hashes = (hashlib.blake2b(json.dumps(texts).encode(), digest_size=8) for texts in examples)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "<u8")


def held_out(
    config: ConfigDict, source: Source, origin: str, examples: Sequence[Texts], strata: Texts
) -> np.ndarray:
    """Whether each example is for the dev split. Evaluation never takes one that was trained on."""
    share = config.data.dev_share
    if config.mode != "train":
        trained, stored = source.data.read_texts(), source.data.settings
        unseen = None if trained is None else ~np.isin(digests(examples), trained)
        is_ours = source.data.task == config.task or bool(source.head.text_columns)
        may_overlap = is_ours if unseen is None else not unseen.all()
        if may_overlap and share != stored.get("dev_share", share):
            raise UserError(
                f"data.dev_share is {share}, and {source.name} was trained with "
                f"{stored['dev_share']}, so the held-out rows would not be those of its training. "
                "Leave it out, or name a file with data.dev."
            )
        had_no_dev = not stored.get("dev") or stored.get("train") != config.data.train
        if may_overlap and not (had_no_dev if unseen is None else unseen.any()):
            raise UserError(f"{source.name} was trained on all of {origin}. Set data.dev.")
        if may_overlap and unseen is not None:
            _log.info(
                f"Scoring the {unseen.sum():,} examples of {origin} that were not trained on."
            )
            return unseen
        if may_overlap:
            _log.warning(
                f"{source.name} does not record its training texts. Unless {origin} and "
                "data.dev_share are as in its training, some held-out rows were trained on."
            )
    held = _drawn(examples, strata, share)
    if held.all() or not held.any():
        raise UserError(
            f"{origin} has too few rows of each label to make a dev split. Check that "
            "data.label names the right column, or name a file with data.dev."
        )
    _log.info(f"No dev file is named, so {held.sum():,} of the {len(held):,} rows are held out.")
    return held


def _drawn(examples: Sequence[Texts], strata: Texts, share: float) -> np.ndarray:
    """Takes a share of each stratum, by a hash of the text.

    So every seed and every order of the rows has the same split, and no text is on both sides.
    """
    hashes = [zlib.crc32(json.dumps(texts).encode()) for texts in examples]
    by_stratum = collections.defaultdict(set)
    for stratum, its_hash in zip(strata, hashes, strict=True):
        by_stratum[stratum].add(its_hash)
    held: list[int] = []
    for own in by_stratum.values():
        held += sorted(own)[: min(max(1, round(share * len(own))), len(own) - 1)]
    return np.isin(hashes, held)


def warn_of_overlap(split: str, examples: Sequence[Texts], trained: np.ndarray | None) -> None:
    seen = 0 if trained is None else int(np.isin(digests(examples), trained).sum())
    if seen > _MUCH_OVERLAP * len(examples):
        _log.warning(
            f"{seen:,} of the {len(examples):,} examples of the {split} split are in the training "
            "data too, so its scores are higher than those of new text will be."
        )
