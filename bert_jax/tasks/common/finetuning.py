"""What the fine-tuning tasks share: finding their files, and making a `Task` of examples."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import checked
from bert_jax.data.batching import Batcher
from bert_jax.data.long_texts import WindowBatcher, fit_texts
from bert_jax.data.packing import Example, pad_rows
from bert_jax.errors import UserError
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.head import ANSWER_LENGTHS, LONG_TEXTS, Head
from bert_jax.io.labels import label_key
from bert_jax.io.rows import Row, Unlabelled
from bert_jax.io.tables import File
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.flops import model_flops
from bert_jax.model.tuning import on_cpu
from bert_jax.storage.source import Source
from bert_jax.training import chunks
from bert_jax.training.folds import Fold
from bert_jax.training.task import About, Arrays, Evaluation, Metrics, Outline, Task

STEMS = {"train": ("train",), "dev": ("dev", "val", "valid", "validation"), "test": ("test",)}
NO_DEV = "There is no dev split, so no scores and no best checkpoint. Set data.dev."

# Compiling a step takes a CPU as long as training on this many tokens over the width squared.
_COMPILE_COST = 2.5e9
# Roughly, in CPUs. It compiles no faster.
_ACCELERATOR_SPEED = 500
_MUCH_TRUNCATION = 0.05

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Split:
    """Tokenized examples, their labels, and the function that scores the model's outputs."""

    examples: Sequence[Example]
    # One entry for each example, which the batch gets as `labels`. Zeros where there are none.
    labels: np.ndarray
    # From the model's output for each example, in order, to scores. It also writes predictions.
    score: Callable[[np.ndarray], dict[str, float]]
    # How many examples lost tokens to data.max_length.
    truncated: int = 0
    # A test split with labels: any mode scores it, and training does so once, at its end.
    is_scored_test: bool = False
    # If `examples` are windows, how many each text has. The labels and outputs are the texts'.
    window_counts: np.ndarray | None = None
    # For a dev split of the training examples, the fold in which each is held out.
    folds: np.ndarray | None = None


def wanted_splits(config: ConfigDict) -> tuple[str, ...]:
    """Without the test split, which `with_test` adds."""
    data = config.data
    only_test = data.test and not (data.dir or data.train or data.dev)
    return {"train": ("train", "dev"), "eval": () if only_test else ("dev",)}.get(config.mode, ())


def with_test(
    config: ConfigDict, splits: Mapping[str, Split], make: Callable[[bool], Split]
) -> dict[str, Split]:
    """Adds the test split. `make` reads it with labels or without, as its argument says.

    Only `mode=predict` can do without its labels. In any other, a fault in them ends the run.
    """
    predicting = config.mode == "predict"
    if not (predicting or config.data.test):
        return dict(splits)
    try:
        return {**splits, "test": dataclasses.replace(make(True), is_scored_test=True)}
    except UserError as error:
        is_unlabelled = isinstance(error, Unlabelled)
        if not (predicting or (splits and is_unlabelled)):
            raise
        unlabelled = make(False)
        if not (predicting and is_unlabelled):
            _log.warning("The test split is not scored. %s", error)
        return {**splits, "test": unlabelled} if predicting else dict(splits)


def opened(config: ConfigDict, found: Sequence[epath.Path]) -> list[File]:
    return [File(path, config.data.encoding, config.data.sheet) for path in found]


def names_files(config: ConfigDict) -> bool:
    return any(config.data[key] for key in ("dir", "train", "dev", "test"))


def split_files(
    config: ConfigDict, split: str, patterns: Sequence[str] = (), required: bool = True
) -> list[File]:
    """The files of `data.SPLIT`, or else the one in `data.dir` with the first pattern that matches.

    Without `patterns`, it has one of the usual names.
    """
    if config.data.get(split):
        return opened(config, paths.find_files(config.data[split]))
    patterns = patterns or [f"{stem}.*" for stem in STEMS[split]]
    folder = paths.absolute(config.data.dir)
    if config.data.dir:
        if not folder.is_dir():
            raise UserError(f"data.dir: {folder} is not a folder. Check the path.")
        for pattern in patterns:
            found = [file for file in paths.matching(folder, pattern) if not file.is_dir()]
            if len(found) > 1:
                names = ", ".join(file.name for file in found)
                raise UserError(f"{folder} has several {split} files: {names}. Set data.{split}.")
            if found:
                return opened(config, found)
    if not required:
        return []
    lacking = f"{folder} has no {' or '.join(patterns)}" if config.data.dir else "No file is named"
    raise UserError(f"{lacking} for the {split} split. Set data.{split} or data.dir.")


def labels_in_use(config: ConfigDict, source: Source, own: Sequence[str]) -> tuple[str, ...]:
    """The source's labels, in its order, if its head fits the task's own. Otherwise those."""
    ours, theirs = set(map(label_key, own)), set(map(label_key, source.head.labels))
    return (
        source.head.labels
        if ours == theirs or (config.mode != "train" and ours <= theirs)
        else tuple(own)
    )


def with_lengths(config: ConfigDict, head: Head) -> Head:
    keys = set(config.data.keys()) & {"max_length", "context", *ANSWER_LENGTHS, *LONG_TEXTS}
    lengths = {key: config.data[key] for key in keys if config.data[key] is not None}
    return dataclasses.replace(head, **lengths)


def report_truncation(split: str, cut: int, total: int, length: int, remedy: str) -> None:
    """A few texts that lose their ends are of no account."""
    if cut > _MUCH_TRUNCATION * total:
        _log.warning(
            f"{cut:,} of the {total:,} texts of the {split} split are cut to {length} tokens, and "
            f"the model never sees the rest. {remedy}"
        )


def write_predictions(config: ConfigDict, file: epath.Path, text: str) -> None:
    """Training writes them again at each evaluation. Any other run keeps what it replaces."""
    file.parent.mkdir(parents=True, exist_ok=True)
    (paths.write_text if config.mode == "train" else paths.write_keeping_old)(file, text)
    if config.mode == "predict":
        _log.info("Wrote %s", file)


def tokenize_rows(
    config: ConfigDict, source: Source, rows: Sequence[Row], texts: int
) -> tuple[list[Example], np.ndarray]:
    """Examples of each row's first one or two fields, and which of them were truncated."""
    windows, too_long = tokenize_windows(config, source, rows, texts)
    return [example for (example,) in windows], too_long


def tokenize_windows(
    config: ConfigDict, source: Source, rows: Sequence[Row], texts: int
) -> tuple[list[list[Example]], np.ndarray]:
    """The same, with several examples for a row if `data.long_texts` asks for windows."""
    tokenizer, head = source.tokenizer, with_lengths(config, Head())
    if (length := config.data.max_length) - tokenizer.specials(texts) < texts:
        raise UserError("data.max_length leaves no room for the texts. Raise it.")
    sides = [row.fields[:texts] for row in rows]
    if config.mode != "train":
        sides = list(map(source.head.prompted, sides))
    windows, is_cut = fit_texts(tokenizer, sides, length, head.long_texts, head.max_windows)
    before, between, after = map(len, tokenizer.frame(texts))
    for row, (example, *_) in zip(rows, windows, strict=True):
        lacks_first = example.first_length == before + (between if texts == 2 else after)
        if lacks_first or texts == 2 and len(example.ids) == example.first_length + after:
            raise row.error("a text is empty. Correct or remove the line.")
    return windows, is_cut


def make_task(
    config: ConfigDict,
    model: nn.Module,
    loss: Callable[[jax.Array, Batch], tuple[tuple[jax.Array, jax.Array], jax.Array]],
    splits: Mapping[str, Split],
    best_by: str,
    slots: int = 64,
    group: int = 1,
    *,
    head: Head | None = None,
    whole_batch: bool = False,
    trivial_loss: float = 0.0,
) -> Task:
    """`loss` takes the model's logits to the loss's (total, count) and each slot's output.

    Every split but "train" is evaluated. A row holds `slots` examples at most, and each run of
    `group` examples shares a row and counts as one. `head` is stored with the weights, with the
    config's lengths. With `whole_batch`, `loss` sees the rows of all devices and chunks at once.
    A run that ends near `trivial_loss`, that of ignoring the text, gets a warning.
    """
    config = checked(config)  # Outside a run, its keys may still be unset.
    slots = slots if config.data.pack else 1

    def batcher(split: Split) -> Batcher:
        rest = split.labels, config.train.batch_size, slots, config.seed
        if split.window_counts is None:
            return Batcher(split.examples, *rest, group)
        return WindowBatcher(split.examples, split.window_counts, *rest)

    batchers = {name: batcher(split) for name, split in splits.items()}
    for name, split in splits.items():
        _log.info(f"{name}: {len(batchers[name]):,} examples, {split.truncated:,} truncated.")

    if config.mode == "train" and all(n == "train" or s.is_scored_test for n, s in splits.items()):
        _log.warning(NO_DEV)

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        logits = model.apply({"params": params}, batch, seeds)
        assert isinstance(logits, jax.Array)
        return (
            ({}, {"logits": logits}) if whole_batch else scored(params, {"logits": logits}, batch)
        )

    def scored(_: Params, features: dict[str, jax.Array], batch: Batch) -> Any:
        total_and_count, output = loss(features["logits"], batch)
        return {"loss": total_and_count}, {"output": output}

    def flops(batch: Batch) -> jax.Array:
        reads_one = isinstance(model, Classifier) and model.config.summary == "cls"
        read = jnp.sum(batch["segment_ids"].max(1)) if reads_one else None
        return model_flops(model.config, batch, read=read)

    def score(name: str, means: dict[str, float], outputs: Arrays) -> dict[str, float]:
        counts = {"examples": len(batchers[name]), "truncated": splits[name].truncated}
        known = means if config.mode != "predict" or splits[name].is_scored_test else {}
        scores = counts | splits[name].score(outputs["output"])
        return scores | {key: mean for key, mean in known.items() if key not in scores}

    evaluations = {
        name: Evaluation(
            batcher.evaluation,
            functools.partial(score, name),
            batcher.fingerprint(),
            splits[name].is_scored_test,
            len(batcher),
        )
        for name, batcher in batchers.items()
        if name != "train"
    }
    sample = (batchers.get("train") or next(iter(batchers.values()))).sample()
    train = batchers.get("train")
    fields = training_fields(config, model, train, evaluations, best_by, trivial_loss)
    folds = splits["dev"].folds if "dev" in splits else None
    cost = compile_cost(model, fields["steps"])
    return Task(
        model,
        sample,
        apply,
        **fields,
        head=with_lengths(config, head or Head()),
        batch_loss=scored if whole_batch else None,
        flops=flops,
        folds=() if folds is None else _folds(batchers["train"], folds, cost),
    )


def _folds(batcher: Batcher, numbers: np.ndarray, compile_cost: float) -> tuple[Fold, ...]:
    def fold(is_held: np.ndarray) -> Fold:
        rows, others = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        training = functools.partial(batcher.training, 0, compile_cost, others)
        return Fold(rows, training, functools.partial(batcher.evaluation, rows))

    return tuple(fold(numbers == number) for number in np.unique(numbers))


def training_fields(
    config: ConfigDict,
    model: nn.Module,
    train: Batcher | None,
    evaluations: Mapping[str, Evaluation],
    best_by: str,
    baseline_loss: float = 0.0,
) -> dict[str, Any]:
    """The fields of a `Task` that follow from its training examples. An evaluation has none."""
    fingerprints = [each.fingerprint for each in evaluations.values() if not each.at_end]
    keeps_best = train is not None and "dev" in evaluations
    about = About("" if keeps_best else best_by, baseline_loss)
    fields = {"losses": {"loss": 1}, "evaluations": evaluations, "about": about}
    if train is None:
        no_steps = {"steps": 0, "batches": lambda start: iter(())}
        return {**fields, **no_steps, "fingerprint": " ".join(fingerprints)}
    epoch = len(train) / config.train.batch_size
    steps = config.train.steps or math.ceil(config.train.epochs * epoch)
    return {
        **fields,
        "steps": steps,
        "batches": functools.partial(train.training, compile_cost=compile_cost(model, steps)),
        "fingerprint": " ".join([train.fingerprint(), *fingerprints]),
        "largest_batches": lambda: [train.largest()],
        "epoch_steps": math.ceil(epoch),
        "best_by": best_by if keeps_best else "",
    }


def compile_cost(model: nn.Module, steps: int) -> float:
    """In tokens for each step."""
    speed = 1 if on_cpu(model.config) else _ACCELERATOR_SPEED
    return speed * _COMPILE_COST / model.config.width**2 / max(steps, 1)


def outline(
    config: ConfigDict,
    device_count: int,
    label: np.ndarray,
    make: Callable[[Mapping[str, Split]], Task],
    group: int = 1,
) -> Outline:
    """The largest batch that data could give: nothing packs, and one example has the full length.

    `label` is that of a full-length example, and `make` takes splits to the task.
    """
    size, lengths = config.train.batch_size, [config.data.max_length] * group + [3] * group
    examples = [Example(np.ones(n, np.int32), n) for n in lengths]
    split = Split(examples, np.stack([label] * len(lengths)), lambda _: {})
    task = make({"train": split, "dev": split})
    return task, [
        pad_rows(task.sample, chunks.padded_rows(size, device_count, config.train.accumulation))
    ]
