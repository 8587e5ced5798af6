"""The folders of records that `data.dir` names, and how training mixes them."""

import logging
from collections.abc import Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data import manifest, mixing
from bert_jax.data.manifest import Records
from bert_jax.data.pretraining import Phase
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.schedule import Schedule

_log = logging.getLogger(__name__)


def read(config: ConfigDict, folders: Sequence[epath.Path], tokenizer: Tokenizer) -> Records:
    """Each folder has a manifest."""
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        raise UserError(
            "data.dir has two folders of one name, which their scores go by. Rename one."
        )
    each = [manifest.read_manifest(folder, tokenizer) for folder in folders]
    if len(each) == 1:
        return each[0]
    return mixing.mixed(list(zip(names, each, strict=True)), weights(config, len(each)))


def weights(config: ConfigDict, sources: int, steps: int = 0) -> mixing.Weights:
    data = config.data
    for key in "weights", "decay_weights":
        if (own := data[key]) and (len(own) != sources or min(own) < 0 or not sum(own)):
            raise UserError(
                f"data.{key} is {own}, and data.dir names {sources} folder(s) of records. Give a "
                "number for each, of 0 or more, and not all 0. bert-jax prepare makes such folders."
            )
    if data.decay_weights and (config.optimizer.schedule != "wsd" or config.optimizer.phase_rates):
        raise UserError(
            "data.decay_weights needs one decay at the end. Set optimizer.schedule=wsd."
        )
    decay_start = Schedule.of(config.optimizer, steps).decay_start
    return mixing.Weights(tuple(data.weights), tuple(data.decay_weights), decay_start)


def reach(records: Records, shares: mixing.Weights, phase: Phase) -> int:
    """The positions that a phase trains: the most of any source with a tenth of its tokens."""
    splits = mixing.splits_of(records, length := phase.split.shape.length)
    tokens = shares.tokens(splits, phase.batch_size, phase.first, phase.last)
    main = np.flatnonzero(tokens >= min(0.1 * tokens.sum(), tokens.max()))
    return max(splits[i].reach or length for i in main)


def describe(records: Records, shares: mixing.Weights, phases: Sequence[Phase]) -> None:
    """Says how often a mixture reads each source."""
    tokens = sum(
        shares.tokens(
            mixing.splits_of(records, x.split.shape.length), x.batch_size, x.first, x.last
        )
        for x in phases
    )
    for (name, source), own in zip(records.sources, np.atleast_1d(tokens), strict=False):
        assert source.token_counts is not None
        times = own / source.token_counts.sum()
        _log.info(
            f"{name}: {own / np.sum(tokens):.1%} of the tokens, which reads it {times:,.1f} times."
        )
