"""Tells when a budget reads its text so often that the model would learn it by heart."""

from typing import Any

from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.data import manifest
from bert_jax.tasks.pretraining import pretrain_records

# The paper read its corpus about 40 times.
_MANY_PASSES = 50
_BYTES_OF_TOKEN = 4.3  # In plain English text.


def warnings(config: ConfigDict, phases: list[dict[str, Any]]) -> list[str]:
    """Each of `phases` has its "steps", "rows", "length" and "tokens"."""
    if "phases" not in config.train:  # Fine-tuning counts in epochs.
        return []
    text = config.data.train or config.data.dir
    passes = {}
    if folders := pretrain_records.existing_folders(config):
        # `read_manifest` would look at every shard once more.
        listed = [paths.read_json(folder / manifest.MANIFEST_FILE) for folder in folders]
        weights = config.data.weights or [sum(each["token_counts"]) for each in listed]
        for folder, each, weight in zip(folders, listed, weights, strict=True):
            passes[f"the text in {folder}"] = _passes(each, phases) * weight / sum(weights)
    elif config.data.raw_text and text and not text.startswith(("tfds:", "hf://")):
        size = sum(file.stat().length for file in paths.find_files(text))
        what = f"the {size / 1e6:,.1f} MB of {text}, if that is plain text,"
        passes[what] = sum(p["tokens"] for p in phases) * _BYTES_OF_TOKEN / max(size, 1)
    return [
        f"The run reads {what} about {times:,.0f} times, so the model may learn it by heart. The "
        "paper read its corpus about 40 times. Add text, or lower train.steps or train.tokens."
        for what, times in passes.items()
        if times > _MANY_PASSES
    ]


def _passes(listed: dict[str, Any], phases: list[dict[str, Any]]) -> float:
    """Over the text of a manifest, if the run read nothing else."""
    rows = {
        split["shape"]["length"]: sum(shard["rows"] for shard in split["shards"])
        for split in listed["train"]
    }
    by_phase = [p["steps"] * p["rows"] / rows[p["length"]] for p in phases]
    # With shares, each length has its own part of the text. Otherwise each has all of it.
    of_records = max(by_phase) if listed["recipe"].get("length_shares") else sum(by_phase)
    return float(of_records * listed["recipe"]["dupe_factor"])
