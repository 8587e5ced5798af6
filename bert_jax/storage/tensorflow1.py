"""Reads the TensorFlow 1 checkpoints of Google's release and of its scripts."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator

import numpy as np
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.families.bert import BERT
from bert_jax.heads.head import Head
from bert_jax.runtime.process import import_tensorflow
from bert_jax.storage.huggingface_config import encoder_config
from bert_jax.storage.source import Source
from bert_jax.storage.tensor_names import Names
from bert_jax.text.files import read_tokenizer

CONFIG_FILE = "bert_config.json"

# The rest differ from Hugging Face's names only in their separators.
_RENAMED = {
    "cls/predictions/output_bias": "cls/predictions/bias",
    "cls/seq_relationship/output_": "cls/seq_relationship/",
    "cls/squad/output_": "qa_outputs/",
    "output_": "classifier/",
}


def find_checkpoint(place: epath.Path) -> epath.Path | None:
    """The prefix that a path or a folder means: the release's, or else the one of the last step."""
    if not place.is_dir():
        prefix = place.parent / place.name.removesuffix(".index")
        return prefix if (place.parent / f"{prefix.name}.index").exists() else None
    names = [file.name.removesuffix(".index") for file in paths.matching(place, "*.ckpt*.index")]
    names.sort(key=lambda name: (name == "bert_model.ckpt", len(name), name))
    return place / names[-1] if names else None


def read_source(name: str, prefix: epath.Path, lowercase: bool | None) -> Source:
    folder = prefix.parent
    if not (folder / CONFIG_FILE).exists():
        raise UserError(
            f"{folder} has no {CONFIG_FILE}. Copy it there, with the model's vocab.txt."
        )
    config = encoder_config(paths.read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)
    with _plainly_named(prefix) as plain:
        tensors = _read_tensors(plain, prefix)
    names = Names(BERT, ["classifier"])
    labels = tuple(map(str, range(len(tensors.get("classifier.bias", ())))))
    tokenizer = read_tokenizer(folder, lowercase)
    head = Head().with_labels(labels)
    return Source(
        name, config, tokenizer, lambda: names.ours(tensors), spell=names.hf_name, head=head
    )


@contextlib.contextmanager
def _plainly_named(prefix: epath.Path) -> Iterator[str]:
    """TensorFlow reads a prefix both as a pattern and as a name, so escaping it does not help."""
    if not re.search(r"[*?[\\]", str(prefix)):
        yield str(prefix)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for file in paths.matching(prefix.parent, f"{glob.escape(prefix.name)}.*"):
            target = f"{scratch}/model{file.name.removeprefix(prefix.name)}"
            if paths.is_remote(file):
                file.copy(target)
            else:
                os.symlink(file, target)
        yield f"{scratch}/model"


def _read_tensors(prefix: str, named: epath.Path) -> dict[str, np.ndarray]:
    """By Hugging Face's names and in its layout, without Adam's slots."""
    tf, tensors = import_tensorflow(), {}
    try:
        reader = tf.train.load_checkpoint(prefix)
        for stored in reader.get_variable_to_shape_map():
            if not re.search(
                r"/(kernel|bias|gamma|beta|\w+_embeddings)$|output_(bias|weights)$", stored
            ):
                continue
            start = next((start for start in _RENAMED if stored.startswith(start)), "")
            name = _RENAMED.get(start, "") + stored.removeprefix(start)
            name = re.sub(r"/(kernel|weights)$|(?<=_embeddings)$", "/weight", name)
            tensor = reader.get_tensor(stored)
            name = name.replace("layer_", "layer/").replace("/", ".")
            tensors[name] = tensor.T if stored.endswith("/kernel") else tensor
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(
            f"The checkpoint {named} cannot be read ({str(error)[:200]}). Check that its .index "
            "and .data files are there and whole."
        ) from None
    return tensors
