"""A run's folder, and the `config.json` by which it describes itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads.head import ANSWER_LENGTHS, Head
from bert_jax.model.config import EncoderConfig
from bert_jax.storage.source import ObjectiveState, head_from_notes
from bert_jax.text import files
from bert_jax.text.subwords import JSON_FILE
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.text.wordpiece import VOCAB_FILE, WordPiece

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
EXPORTS = "exports"
_TRAINED_TEXTS = "trained_texts.bin"


@dataclasses.dataclass(frozen=True)
class Description:
    """The contents of a workdir's `config.json`."""

    # The run's config, as nested JSON values.
    config: dict[str, Any]
    encoder: EncoderConfig
    head: Head
    objective: ObjectiveState
    # Those of a task from outside the package.
    notes: dict[str, Any]
    data_fingerprint: str
    # For each key that named a model or a vocabulary, a digest of what it held.
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    # Checkpoints that the settings of an earlier start kept for good.
    permanent_steps: tuple[int, ...] = ()
    # The keys that the user set, and why some of the others have their values. Workdirs that are
    # older than these fields have them empty.
    given: tuple[str, ...] = ()
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    main_score: str = ""
    dev_texts: str = ""
    # The `Code.fingerprint` of the user's own task or optimizer.
    code: str = ""
    # The `Source.revision` of the model that it began from.
    revision: str = ""


def read_description(folder: epath.Path) -> Description | None:
    """None if the folder is not a workdir."""
    file = folder / CONFIG_FILE
    if not file.exists() or "data_fingerprint" not in (stored := paths.read_json(file)):
        return None
    paths.check_format(file, stored.get("format_version"), FORMAT_VERSION)
    try:
        stored = _from_version_1(stored) if stored["format_version"] == 1 else stored
        return Description(
            stored["config"],
            EncoderConfig(**stored["encoder"]).with_compute(),
            Head(**stored["head"]),
            ObjectiveState.from_json(stored["objective"]),
            stored["notes"],
            stored["data_fingerprint"],
            stored["origins"],
            tuple(stored["permanent_steps"]),
            tuple(stored.get("given", ())),
            stored.get("reasons", {}),
            stored.get("main_score", ""),
            stored.get("dev_texts", ""),
            stored.get("code", ""),
            stored.get("revision", ""),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Restore it from a copy.") from None


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It kept the head and the objective's state in `notes`, and SQuAD's lengths in the config."""
    notes, encoder, data = stored["notes"], stored["encoder"], stored["config"]["data"]
    head = Head(**{key: data[key] for key in ANSWER_LENGTHS if key in data})
    head = dataclasses.replace(head, label_columns=(data["label"],) if data.get("label") else ())
    head = head_from_notes(head, notes).with_labels(tuple(stored["labels"]))
    if not encoder.get("type_count", 2):  # The earliest DistilBERTs have no `family`.
        encoder = encoder | {"family": "distilbert"}
    state = notes if "objective" in stored["config"] else {}
    migrated = {"encoder": encoder, "head": vars(head), "objective": state}
    return stored | migrated | {"origins": {}, "permanent_steps": ()}


def main_score(description: Description, scores: Mapping[str, float]) -> str:
    """The name of the score that a run is ranked by. Older workdirs do not record it."""
    task = description.config["task"]
    if description.main_score:
        return description.main_score
    if task == "glue":
        others = {"cola": "matthews", "mrpc": "f1", "qqp": "f1", "stsb": "spearman"}
        return others.get(description.config["data"]["name"], "accuracy")
    names = ["ndcg_at_10", "f1", "pearson", "accuracy", "detection_loss", "mask_loss", "lm_loss"]
    if task in ("embedding", "reranker"):
        names.insert(1, "spearman")
    return next((name for name in names if name in scores), "loss")


def write_description(folder: epath.Path, description: Description, tokenizer: Tokenizer) -> None:
    stored = {"format_version": FORMAT_VERSION, **vars(description)}
    stored["encoder"] = description.encoder.architecture()
    stored["head"] = dataclasses.asdict(description.head)
    stored |= {"objective": description.objective.to_json(), "labels": description.head.labels}
    paths.write_json(folder / CONFIG_FILE, stored)
    # That of an earlier start that saved nothing might be read.
    (folder / (JSON_FILE if isinstance(tokenizer, WordPiece) else VOCAB_FILE)).unlink(
        missing_ok=True
    )
    tokenizer.save(folder)


def write_trained_texts(folder: epath.Path, digests: np.ndarray | None) -> None:
    if digests is None:
        (folder / _TRAINED_TEXTS).unlink(missing_ok=True)
    else:
        paths.write_bytes(folder / _TRAINED_TEXTS, np.unique(digests).astype("<u8").tobytes())


def read_trained_texts(folder: epath.Path) -> np.ndarray | None:
    file = folder / _TRAINED_TEXTS
    return np.frombuffer(file.read_bytes(), "<u8") if file.exists() else None


def check_path(folder: epath.Path) -> None:
    """Refuses a path under which Orbax cannot save checkpoints, or cannot read them."""
    for name in folder.parts:
        if "\\" in name:
            fault = "has a backslash"
        elif name != name.encode(errors="replace").decode():
            fault = "is not UTF-8"
        elif name.endswith(".__lock"):
            fault = "ends in .__lock"
        else:
            continue
        raise UserError(
            f"Orbax cannot keep checkpoints under {folder}, since the name {name} "
            f"{fault}. Rename that folder, or name another."
        )


def check_unused(folder: epath.Path) -> None:
    """Refuses a folder that is no workdir, and has files of the names that a run writes."""
    ours = (CONFIG_FILE, *files.FILES, RESULTS_FILE, METRICS_FILE, CHECKPOINTS)
    if taken := [name for name in ours if (folder / name).exists()]:
        raise UserError(
            f"{folder} is not a workdir, and a run would overwrite its {taken[0]}. "
            "Name a new folder with --workdir."
        )
