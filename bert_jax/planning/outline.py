"""A config's task as it would be on a TPU slice, without the slice, the weights or the data."""

import tempfile

from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.runner import defaults, fitting, settings
from bert_jax.runner.start import with_run_settings
from bert_jax.runtime import process
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common.kind import Builder
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.text.files import has_tokenizer
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece
from bert_jax.training.task import Arrays, Outline, Task


def on_tpu(draft: Draft, devices: fitting.Devices) -> tuple[Source, Task, list[Arrays]]:
    """Chooses what is unset as a run there would, and gives the `outline` too.

    That is for one device, which any batch divides among.
    """
    if draft["mode"] != "train":
        raise UserError(f"mode is {draft['mode']}, and only training is estimated. Remove it.")
    settings.check(draft)
    if draft.code.build:  # It is built on its data.
        TASK_KINDS[draft.task].locate(draft)
    found = TASK_KINDS[draft.task].open_model(draft, stand_in_tokenizer(draft.locked()))
    defaults.follow_model(draft, found)
    defaults.follow_texts(draft, found)
    while True:
        source = with_run_settings(found, draft.locked(), "tpu")
        task, batches = outline(draft.locked(), source, 1, draft.code.build)
        if not fitting.fit(draft, task, batches, devices):
            return source, task, batches


def stand_in_tokenizer(config: ConfigDict) -> Tokenizer:
    """For random weights that have no records yet, a vocabulary of the size that they will have."""
    data = config.data
    has_own = config.init or config.vocab or (data.dir and has_tokenizer(paths.listed(data.dir)[0]))
    if data.get("usual_vocab") and not (has_own or data.embedded):
        return open_tokenizer(data.usual_vocab, config.lowercase)
    size = data.get("vocab_size") or EncoderConfig.vocab_size
    return WordPiece([*SPECIAL_TOKENS, *map(str, range(size - len(SPECIAL_TOKENS)))], True)


def outline(
    config: ConfigDict, source: Source, device_count: int, build: Builder | None = None
) -> Outline:
    """A task of the user's own is built on its data."""
    with process.quiet_logger(finetuning.__name__):  # It would count the stand-in examples.
        if not build:
            return TASK_KINDS[config.task].outline(config, source, device_count)
        with tempfile.TemporaryDirectory() as scratch:
            task = build(config, source, paths.absolute(scratch))
            return task, task.largest_batches() if task.largest_batches else [next(task.batches(0))]
