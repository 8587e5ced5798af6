"""A run's folder, which describes itself, and the rule for which run may continue in it."""

import dataclasses
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import default_config, flatten
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.text import files
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.text.wordpiece import VOCAB_FILE, WordPiece
from bert_jax.training import checkpoints
from bert_jax.training.task import Task

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS = "checkpoints"

# Keys, and beginnings of keys, that a resumed run may change.
_FREE = (
    *("mode", "name", "mesh.", "log.", "eval.", "checkpoint.", "data.test"),
    *("data.null_threshold", "data.n_best", "data.usual_", "train.fused_attention"),
    *("train.steps", "train.epochs", "train.accumulation", "train.remat", "train.scan"),
)
# These may change if the data is the same: a folder can move.
_LOCATIONS = ("data.dir", "data.train", "data.dev")


@dataclasses.dataclass(frozen=True)
class Description:
    """The contents of a workdir's `config.json`."""

    config: dict[str, Any]
    encoder: EncoderConfig
    labels: tuple[str, ...]
    notes: dict[str, Any]
    data_fingerprint: str


def read_description(folder: epath.Path) -> Description | None:
    """None if the folder is not a workdir."""
    file = folder / CONFIG_FILE
    if not file.exists() or "data_fingerprint" not in (stored := paths.read_json(file)):
        return None
    paths.check_format(file, stored.get("format_version"), FORMAT_VERSION)
    try:
        encoder, labels = EncoderConfig(**stored["encoder"]), tuple(stored["labels"])
        return Description(
            stored["config"], encoder, labels, stored["notes"], stored["data_fingerprint"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Restore it from a copy.") from None


def describe(
    folder: epath.Path, config: ConfigDict, encoder: EncoderConfig, tokenizer: Tokenizer, task: Task
) -> None:
    description = Description(
        config.to_dict(), encoder, task.labels, dict(task.notes), task.fingerprint
    )
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(description)}
    paths.write_json(folder / CONFIG_FILE, stored)
    if not isinstance(tokenizer, WordPiece):  # That of a start that saved nothing would be read.
        (folder / VOCAB_FILE).unlink(missing_ok=True)
    tokenizer.save(folder)


def earlier_run(folder: epath.Path, config: ConfigDict) -> Description | None:
    """The run that this config continues in the folder, or None if there is none to continue."""
    earlier = read_description(folder)
    if earlier is None:
        ours = (CONFIG_FILE, *files.FILES, RESULTS_FILE, METRICS_FILE, CHECKPOINTS)
        if taken := [name for name in ours if (folder / name).exists()]:
            raise UserError(
                f"{folder} is not a workdir, and a run would overwrite its {taken[0]}. "
                "Name a new folder with --workdir."
            )
        return None
    if not checkpoints.saved_steps(folder / CHECKPOINTS):
        return None
    if earlier.config["task"] != config.task:
        _refuse(folder, [f"task was {earlier.config['task']!r}, is now {config.task!r}"])
    changes = {k: v for k, v in _changes(earlier, config).items() if not k.startswith(_FREE)}
    if config.mode == "train":
        changes = {key: change for key, change in changes.items() if key not in _LOCATIONS}
    else:
        changes.pop("data.languages", None)  # Each has a split of its own.
        # How it was trained no longer matters. Its dev scores must stay those of its own data.
        binding = ("init", "model.read_layers", "data." if config.mode == "eval" else "data.name")
        given = {key for key, value in flatten(config).items() if value and value != str(folder)}
        changes = {k: v for k, v in changes.items() if k.startswith(binding) and k in given}
    if changes:
        _refuse(folder, list(changes.values()))
    return earlier


def inherit_data(folder: epath.Path, config: ConfigDict) -> None:
    """`eval` and `predict` in a trained workdir use its data settings where they have none."""
    earlier = read_description(folder) if config.mode != "train" else None
    if earlier and earlier.config["task"] == config.task and earlier.config["mode"] == "train":
        for key, value in earlier.config["data"].items():
            if config.data.get(key) in ("", None) or key == "column" and not config.data.column:
                config.data[key] = value


def check_same_data(
    folder: epath.Path, earlier: Description, config: ConfigDict, task: Task
) -> None:
    if task.fingerprint != earlier.data_fingerprint:
        moved = [v for k, v in _changes(earlier, config).items() if k in _LOCATIONS]
        _refuse(folder, ["the data has other contents", *moved])


def _changes(earlier: Description, config: ConfigDict) -> dict[str, str]:
    # A key that the stored config lacks is newer than it, and its default is what that run did.
    before = flatten(default_config(config.task)) | flatten(earlier.config)
    now = flatten(config)
    # Once its folder is deleted, a name is no longer made absolute.
    for key in "init", "vocab", "objective.teacher":
        if now.get(key) and str(paths.absolute(now[key])) == before[key]:
            now[key] = before[key]
    return {k: f"{k} was {before[k]!r}, is now {v!r}" for k, v in now.items() if v != before[k]}


def _refuse(folder: epath.Path, changes: list[str]) -> None:
    listed = "".join(f"  {change}\n" for change in changes)
    raise UserError(
        f"{folder} holds a different run:\n{listed}"
        "Undo the change to continue that run, or name another --workdir. "
        f"To start from its weights, add --config.init={folder}"
    )
