"""Fine-tuning from a trained model's probabilities (Hinton et al. 2015), on any texts.

The teacher reads each text once, with its own tokenizer, before the first step.
"""

import hashlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths, textfiles
from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.inference.engine import Engine, Truncated
from bert_jax.io.labels import label_key
from bert_jax.io.rows import Row
from bert_jax.io.tables import File, format_of
from bert_jax.runtime import devices, hosts
from bert_jax.storage import checkpoints
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source

# Of the target of a labelled example. The rest is the teacher's.
_LABEL_SHARE = 0.3

_log = logging.getLogger(__name__)


def named_in(config: ConfigDict) -> Source | None:
    """Only training has a teacher."""
    if config.mode != "train":
        return None
    if config.data.unlabelled and not config.objective.teacher:
        raise UserError("data.unlabelled is for a teacher to label. Set objective.teacher.")
    return open_source(config.objective.teacher) if config.objective.teacher else None


def labels_of(teacher: Source, own: Sequence[str]) -> tuple[str, ...]:
    """The teacher's, which may be more than the labelled examples have."""
    known = set(map(label_key, teacher.head.labels))
    if unknown := [label for label in own if label_key(label) not in known]:
        raise UserError(
            f"The teacher {teacher.name} has the labels {list(teacher.head.labels[:20])}, and the "
            f"data has {unknown[0]!r}. Name a teacher that was trained on these labels."
        )
    return teacher.head.labels


def lines_of(file: File) -> list[Row] | None:
    """For a file with a text on each line, its rows. None for a table."""
    if textfiles.is_named_as_table(file.path.name) or format_of(file) != "text":
        return None
    lines = enumerate(textfiles.read_lines(file.path, file.encoding), 1)
    rows = [Row(str(file), number, [line.strip()]) for number, line in lines if line.strip()]
    if not rows:
        raise UserError(f"{file} is empty. Give a file with a text on each line.")
    return rows


def unseen(
    unlabelled: Sequence[splitting.Identity], labelled: Sequence[splitting.Identity]
) -> np.ndarray:
    """Flags those that are no twin of a labelled example, which may be one of dev."""
    flags = ~splitting.are_among(unlabelled, splitting.digests(labelled))
    if not flags.all():
        _log.info(f"{(~flags).sum():,} unlabelled texts are left out, since they have labels too.")
    return flags


def logits(
    config: ConfigDict,
    teacher: Source,
    folder: epath.Path,
    texts: Sequence[Any],
    compute: Callable[[Engine], np.ndarray],
) -> np.ndarray:
    """What `compute` gives for these texts. The workdir keeps it, so a resume has the same bits."""
    key = json.dumps([int(checkpoints.checksum(teacher.read_params())), texts])
    file = folder / "teacher" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"

    def write() -> None:
        if not file.exists():
            _log.info(f"{teacher.name} is labelling {len(texts):,} texts.")
            engine = Engine(teacher, devices.compute_dtype(config.train.dtype))
            with warnings.catch_warnings(action="ignore", category=Truncated):
                np.save(stream := io.BytesIO(), compute(engine))
            file.parent.mkdir(parents=True, exist_ok=True)
            paths.write_bytes(file, stream.getvalue())

    hosts.by_first(write)
    return np.load(io.BytesIO(file.read_bytes()))


def with_labels(taught: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """The teacher's targets, of which the first have these labels too, in the same form."""
    taught[: len(gold)] += _LABEL_SHARE * (gold - taught[: len(gold)])
    return taught
