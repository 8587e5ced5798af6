"""Reads Hugging Face folders and Hub models. Only safetensors: nothing is unpickled."""

import dataclasses
import tempfile
from typing import Any

import safetensors.numpy
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.heads.head import Thresholds
from bert_jax.storage.huggingface_config import encoder_config
from bert_jax.storage.locations import WEIGHTS_FILE
from bert_jax.storage.sentence_transformers import read_head
from bert_jax.storage.source import Source
from bert_jax.storage.tensor_names import Names, classifier_of
from bert_jax.text.tokenizer import Tokenizer

# Of what an export keeps under "bert_jax" in config.json.
FORMAT_VERSION = 1


def read_source(name: str, folder: epath.Path, tokenizer: Tokenizer) -> Source:
    theirs = paths.read_json(folder / "config.json")
    config, files = encoder_config(theirs, folder / "config.json"), _weight_files(name, folder)
    family, class_name = family_of(config), (theirs.get("architectures") or [""])[0]
    parts = next((parts for end, parts in family.classes if class_name.endswith(end)), ())
    names, head = Names(family, classifier_of(parts)), read_head(folder)
    exported = theirs.get("bert_jax") or {"format_version": FORMAT_VERSION, "notes": {}}
    paths.check_format(folder / "config.json", exported.get("format_version"), FORMAT_VERSION)
    head = dataclasses.replace(head, **exported.get("windows", {}))
    labels = _labels(theirs) if class_name.endswith("Classification") else ()
    return Source(
        name,
        config,
        tokenizer,
        lambda: names.ours({k: v for file in files for k, v in _read_tensors(file).items()}),
        spell=names.their_name,
        head=head.with_notes(labels, exported["notes"]),
        thresholds=Thresholds.among(exported["notes"]),
    )


def _weight_files(name: str, folder: epath.Path) -> list[epath.Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (index := folder / f"{WEIGHTS_FILE}.index.json").exists():
        raise UserError(
            f"{name} has no {WEIGHTS_FILE}. Pickled weights (pytorch_model.bin) are not read: "
            "load the model in transformers and write it again with save_pretrained."
        )
    shards = sorted(set(paths.read_json(index).get("weight_map", {}).values()))
    for shard in shards:
        if "/" in shard or not (folder / shard).exists():
            raise UserError(f"{index} lists {shard}, which is not beside it. Copy the model again.")
    return [folder / shard for shard in shards]


def _labels(theirs: dict[str, Any]) -> tuple[str, ...]:
    count = theirs.get("num_labels", theirs.get("_num_labels", 2))
    named = theirs.get("id2label") or {i: i for i in range(count)}
    return tuple(str(named[i]).removeprefix("LABEL_") for i in sorted(named, key=int))


def _read_tensors(file: epath.Path) -> dict[str, Any]:
    try:
        if not paths.is_remote(file):
            return safetensors.numpy.load_file(file)
        with tempfile.TemporaryDirectory() as scratch:  # From bytes, it would not read bfloat16.
            return safetensors.numpy.load_file(file.copy(f"{scratch}/{file.name}"))
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None
