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
    if folder := pretrain_records.existing_folder(config):
        # `read_manifest` would look at every shard once more.
        listed = paths.read_json(folder / manifest.MANIFEST_FILE)
        rows = {
            split["shape"]["length"]: sum(shard["rows"] for shard in split["shards"])
            for split in listed["train"]
        }
        by_phase = [p["steps"] * p["rows"] / rows[p["length"]] for p in phases]
        recipe = listed["recipe"]
        # With shares, each length has its own part of the text. Otherwise each has all of it.
        of_records = max(by_phase) if recipe.get("length_shares") else sum(by_phase)
        passes = of_records * recipe["dupe_factor"]
        what = f"the text in {folder}"
    elif config.data.raw_text and text and not text.startswith("tfds:"):
        size = sum(file.stat().length for file in paths.find_files(text))
        passes = sum(p["tokens"] for p in phases) * _BYTES_OF_TOKEN / max(size, 1)
        what = f"the {size / 1e6:,.1f} MB of {text}, if that is plain text,"
    else:
        return []
    if passes <= _MANY_PASSES:
        return []
    return [
        f"The run reads {what} about {passes:,.0f} times, so the model may learn it by heart. The "
        "paper read its corpus about 40 times. Add text, or lower train.steps or train.tokens."
    ]
