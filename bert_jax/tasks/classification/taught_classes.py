"""A classifier's training split with a teacher's targets, and with unlabelled rows."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data import splitting
from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.io.rows import Row
from bert_jax.storage.source import Source
from bert_jax.tasks.classification.labelled_tables import Tables
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common import teacher as teaching


def unlabelled_rows(
    config: ConfigDict, tables: Tables, labelled: Sequence[splitting.Identity]
) -> list[Row]:
    rows = tables.unlabelled() if config.data.unlabelled else []
    flags = teaching.unseen([splitting.of_texts(row.fields) for row in rows], labelled)
    return list(itertools.compress(rows, flags))


def taught_split(
    config: ConfigDict,
    source: Source,
    teacher: Source,
    folder: epath.Path,
    head: Head,
    split: finetuning.Split,
    rows: Sequence[Row],
    unlabelled: Sequence[Row],
) -> finetuning.Split:
    """The training split with the unlabelled rows, and with the teacher's targets."""
    texts = [*(tuple(row.fields[:-1]) for row in rows), *(tuple(row.fields) for row in unlabelled)]
    logits = teaching.logits(
        config, teacher, folder, texts, lambda engine: engine.logits(classifier.NAME, texts)
    )
    gold = split.labels
    if head.target == "number":
        targets = (
            classifier.scores(teacher.head, logits)[:, 0] - head.target_mean
        ) / head.target_spread
    else:
        targets = classifier.scores(head, logits / config.objective.temperature)
        gold = gold[:, None] == np.arange(len(head.labels)) if head.target == "class" else gold
    windows, is_cut = finetuning.tokenize_windows(config, source, unlabelled, len(texts[0]))
    counts = split.window_counts
    return dataclasses.replace(
        split,
        examples=[*split.examples, *itertools.chain(*windows)],
        labels=teaching.with_labels(targets, gold).astype(np.float32),
        truncated=split.truncated + int(is_cut.sum()),
        window_counts=None if counts is None else np.array([*counts, *map(len, windows)]),
    )
