"""Gives `mode=eval` and `mode=predict` the data settings of the model's training."""

from ml_collections import ConfigDict

from bert_jax.config.key import as_default, is_given
from bert_jax.config.tasks import TASKS
from bert_jax.errors import UserError
from bert_jax.heads.head import ANSWER_LENGTHS
from bert_jax.storage.source import Source, TrainingData

_FILES = ("dir", "train", "dev", "test")
# These say which rows of the run's own files are read.
_WITH_FILES = (*_FILES, "sheet", "languages", "first_stage")
# The head has the columns that were found, and another file may name them otherwise.
_NEVER = ("text", "pair", "label", "pack")


def inherit_data(config: ConfigDict, trained: TrainingData) -> None:
    """What the user gave stays. Once they name any file, none of the run's files is read."""
    if config.mode == "train" or trained.task != config.task:
        return
    data, stored = config.data, trained.settings
    is_other = config.task == "glue" and data.name != stored.get("name")
    has_files = is_other or any(data.get(key) for key in _FILES)
    for key, value in stored.items():
        if key not in data or key in _NEVER or (has_files and key in _WITH_FILES):
            continue
        if key == "row_lengths":  # They decide which records the workdir has.
            data[key] = tuple(value)
        elif key in _FILES or not is_given(data[key]):
            data[key] = as_default(value)


def settle_data(config: ConfigDict, source: Source) -> None:
    """The same from a source. Lengths that are still unset are its head's, or the usual ones."""
    usual = TASKS[config.task].lengths
    if "test" not in config.data:  # Pre-training's records were found before the source was opened.
        if config.model.get("lengthen") and not is_given(config.data.max_length):
            config.data.max_length = source.config.max_positions
        return
    inherit_data(config, source.data)
    for key in (*usual, *ANSWER_LENGTHS):
        if config.mode != "train" and key in config.data and not is_given(config.data[key]):
            trained_with = getattr(source.head, key)
            config.data[key] = usual[key] if trained_with is None else trained_with
    if (config.data.max_length or 0) > source.config.max_positions:
        raise UserError(
            f"data.max_length is {config.data.max_length}, and {source.name} has only "
            f"{source.config.max_positions} positions. Lower it, or see "
            "docs/how-to/long-documents.md."
        )
