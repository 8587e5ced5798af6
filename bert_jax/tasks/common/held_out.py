"""Makes any task's dev split of its training data, and keeps trained rows out of scores."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from ml_collections import ConfigDict

from bert_jax.data import splitting
from bert_jax.data.splitting import Identity
from bert_jax.errors import UserError
from bert_jax.io.labels import label_key
from bert_jax.io.rows import Row, as_text
from bert_jax.io.tables import File, open_table
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.training.task import Evaluation, Task

Item = TypeVar("Item")

_MUCH_OVERLAP = 0.05

_log = logging.getLogger(__name__)


def train_and_dev(
    config: ConfigDict,
    read: Callable[[str, bool], list[Item]],
    hold_out: Callable[[list[Item]], np.ndarray],
) -> dict[str, list[Item]]:
    """The splits that the mode needs, and that have examples.

    `read` takes the name of a split and whether it must be there. `hold_out` calls `held_out`.
    """
    if not (wanted := finetuning.wanted_splits(config)):
        return {}
    found = {"train": read("train", True)} if "train" in wanted else {}
    if dev := read("dev", needs_dev_file(config)):
        refuse_idle_group(config)
        return found | {"dev": dev}
    if not config.data.dev_share:
        return found
    whole = found.get("train") or read("train", True)
    return sides(config, whole, hold_out(whole))


def needs_dev_file(config: ConfigDict) -> bool:
    data = config.data
    return config.mode == "eval" and not (data.dev_share and (data.train or data.dir))


def sides(config: ConfigDict, whole: Sequence[Item], held: np.ndarray) -> dict[str, list[Item]]:
    """Those that the mode needs, and that have examples."""
    flags = {"train": ~held, "dev": held}
    wanted = (split for split in finetuning.wanted_splits(config) if flags[split].any())
    return {split: list(itertools.compress(whole, flags[split])) for split in wanted}


def refuse_idle_group(config: ConfigDict) -> None:
    if config.mode == "train" and config.data.get("group"):
        raise UserError("data.group is for the automatic split, and there is a dev split already.")


def held_out(
    config: ConfigDict,
    source: Source,
    origin: str,
    examples: Sequence[Identity],
    strata: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
) -> np.ndarray:
    """Whether each example is for the dev split. It is none that the source was trained on.

    Each of the `strata` gives its share. Examples with the same name in `groups` stay together.
    """
    data, trained = config.data, source.data.read_texts()
    pool = splitting.Pool(examples, strata or [""] * len(examples), groups, data.keep_together)
    if config.mode == "train":
        held = pool.drawn(data.dev_share, trained)
        if trained is None and _was_trained_on_all(config, source):
            held[:] = False
        if not held.any() and pool.drawn(data.dev_share).any():
            _log.warning(f"{source.name} was trained on the rows that {origin} would hold out.")
        elif strata and not held.any():
            raise _too_few(origin, groups)
    elif (unseen := _unseen(config, source, origin, pool, trained)) is not None:
        _log.info(f"Scoring the {unseen.sum():,} examples of {origin} that were not trained on.")
        return unseen
    elif not (held := pool.drawn(data.dev_share)).any():
        raise _too_few(origin, groups)
    if held.any():
        _log.info(
            f"No dev file is named, so {held.sum():,} of the {len(held):,} rows are held out."
        )
    return held


def folds(
    config: ConfigDict,
    origin: str,
    examples: Sequence[Identity],
    strata: Sequence[str],
    groups: Sequence[str] | None,
) -> np.ndarray:
    """For `data.folds`, the fold in which each example is held out."""
    has_dev = finetuning.split_files(config, "dev", required=False)
    if config.data.folds < 2 or has_dev or config.eval.every or config.objective.teacher:
        raise UserError(
            "data.folds must be 2 or more, and goes with no dev file, eval.every or "
            "objective.teacher. Set it to 0, or remove those."
        )
    pool = splitting.Pool(examples, strata, groups, config.data.keep_together)
    if not (numbers := pool.folds(config.data.folds)).any():
        raise _too_few(origin, groups)
    _log.info(f"All {len(examples):,} rows are trained on, and scored by cross-validation.")
    return numbers


def _was_trained_on_all(config: ConfigDict, source: Source) -> bool:
    """For a source that does not record its training texts, going by the names of its files."""
    stored = source.data.settings
    held_some_out = stored.get("dev_share") and not (stored.get("dev") or stored.get("folds"))
    if source.data.task != config.task or held_some_out:
        return False
    files = (stored.get(key, "") for key in ("train", "dir"))
    return tuple(files) == (config.data.train, config.data.dir)


def _too_few(origin: str, groups: Sequence[str] | None) -> UserError:
    what, keys = ("groups", "data.label and data.group") if groups else ("rows", "data.label")
    return UserError(
        f"{origin} has too few {what} of each label to make a dev split. Check the column of "
        f"{keys}, or name a file with data.dev."
    )


def _unseen(
    config: ConfigDict,
    source: Source,
    origin: str,
    pool: splitting.Pool,
    trained: np.ndarray | None,
) -> np.ndarray | None:
    """For evaluation. None if the source is not known to have been trained on any of them."""
    share, stored = config.data.dev_share, source.data.settings
    unseen = None if trained is None else pool.unseen(share, trained)
    is_ours = source.data.task == config.task or bool(source.head.text_columns)
    if not (is_ours if unseen is None else not unseen.all()):
        return None
    if share != stored.get("dev_share", share):
        raise UserError(
            f"data.dev_share is {share}, and {source.name} was trained with "
            f"{stored['dev_share']}, so the held-out rows would not be those of its training. "
            "Leave it out, or name a file with data.dev."
        )
    used_all = stored.get("dev") or stored.get("folds")
    had_no_dev = not used_all or stored.get("train") != config.data.train
    if not (had_no_dev if unseen is None else unseen.any()):
        raise UserError(f"{source.name} was trained on all of {origin}. Set data.dev.")
    if unseen is None:
        _log.warning(
            f"{source.name} does not record its training texts. Unless {origin} and "
            "data.dev_share are as in its training, some held-out rows were trained on."
        )
    return unseen


def groups_of(config: ConfigDict, files: Sequence[File], rows: Sequence[Row]) -> list[str] | None:
    """Each row's value in the column `data.group` of these files, if that key is set."""
    if not (column := config.data.group):
        return None
    by_line = collections.defaultdict(list)
    for file in files:
        table = open_table(file, lambda table: not column.isdecimal() and table.has(column))
        if not table.has(column):
            raise UserError(str(table.lacks(f"the column {column!r}", "Check data.group.")))
        for row, (cell,) in table.cells([column]):
            by_line[row.origin, row.line].append(label_key(as_text(cell)))
    # A JSON array may have all of its objects on one line.
    counts, groups = collections.Counter((row.origin, row.line) for row in rows), []
    taken = collections.Counter[tuple[str, int]]()
    for row in rows:
        values = by_line[place := (row.origin, row.line)]
        if len(values) not in (1, counts[place]):
            raise row.error("data.group needs a table with one row on each line. Save it so.")
        groups.append(values[taken[place] % len(values)])
        taken[place] += 1
    return groups


def with_overlap(task: Task, source: Source, splits: Mapping[str, Sequence[Identity]]) -> Task:
    """The task records what it trains on, and its scores say how many examples are like those."""
    earlier = source.data.read_texts()
    if "dev" in splits:
        texts = np.sort(np.array([example.exact for example in splits["dev"]], "<u8"))
        about = dataclasses.replace(task.about, dev_texts=hashlib.sha256(texts.data).hexdigest())
        task = dataclasses.replace(task, about=about)
    own = splitting.digests(splits["train"]) if "train" in splits else None
    known = [digests for digests in (earlier, own) if digests is not None]
    if not known:
        return task
    trained, evaluations = np.unique(np.concatenate(known)), dict(task.evaluations)
    for split in (split for split in splits if split in evaluations):
        count, total = int(splitting.are_among(splits[split], trained).sum()), len(splits[split])
        if count > _MUCH_OVERLAP * total:
            _log.warning(
                f"{count:,} of the {total:,} examples of the {split} split are in the training "
                "data too, so its scores are higher than those of new text will be."
            )
        score = functools.partial(_with_count, evaluations[split], count)
        evaluations[split] = dataclasses.replace(evaluations[split], score=score)
    about = dataclasses.replace(task.about, trained_texts=None if own is None else trained)
    return dataclasses.replace(task, evaluations=evaluations, about=about)


def _with_count(evaluation: Evaluation, overlap: int, *outputs: Any) -> dict[str, float]:
    return evaluation.score(*outputs) | {"overlap": overlap}
