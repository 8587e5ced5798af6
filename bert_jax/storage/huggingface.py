"""Reads Hugging Face folders and Hub models. No code of theirs is ever run."""

import dataclasses
import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.families.family import Family
from bert_jax.heads.head import Head, Pooling, Thresholds
from bert_jax.model.encoder import Params
from bert_jax.storage import known_prompts, mean_classifier, sentence_transformers
from bert_jax.storage.huggingface_config import encoder_config, respelt, unknown_keys
from bert_jax.storage.source import HfExtras, ObjectiveState, Source, TrainingData, head_from_notes
from bert_jax.storage.tensor_files import read_tensors, tensor_names, weight_files
from bert_jax.storage.tensor_names import Names
from bert_jax.text.files import read_tokenizer
from bert_jax.text.settings import read_settings, warn_of_unknown

# Of what an export keeps under "bert_jax" in config.json.
FORMAT_VERSION = 1
TARGETS = {
    "single_label_classification": "class",
    "multi_label_classification": "labels",
    "regression": "number",
}

# transformers makes these itself, and older releases stored them.
_BUFFERS = re.compile(r"embeddings\.(position_ids|token_type_ids)$")

_log = logging.getLogger(__name__)


def read_source(name: str, folder: epath.Path, lowercase: bool | None) -> Source:
    # Another architecture is refused by its name, whatever tokenizer it has.
    theirs = respelt(paths.read_json(file := folder / "config.json"), file)
    family = family_of(config := encoder_config(theirs, file))
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} has an adapter_config.json, and bert_jax has no adapters. Merge the adapter "
            "into the weights in peft, and save the model again."
        )
    warn_of_unknown(file, unknown_keys(theirs, config))
    files, tokenizer = weight_files(name, folder), read_tokenizer(folder, lowercase)
    spelt = {x: family.respell_tensor(theirs, x) for each in files for x in tensor_names(each)}
    stored = list(filter(None, spelt.values()))

    def read(wanted: Collection[str]) -> dict[str, np.ndarray]:
        only = {x for x in spelt if spelt[x] in wanted}
        return {spelt[k]: v for each in files for k, v in read_tensors(each, only).items()}

    names = Names(family, parts := _parts(family, theirs, stored))
    unused = _unused(name, stored, names)
    if not family.fields.get("own_decoder"):
        config = dataclasses.replace(config, own_decoder=_has_own_decoder(read, stored, names))
    if (
        not theirs.get("tie_word_embeddings", True)
        and "mlm" in parts
        and names.decoder not in stored
    ):
        raise UserError(f"{file}: tie_word_embeddings is false, and there is no {names.decoder}.")

    exported = theirs.get("bert_jax") or {"format_version": FORMAT_VERSION, "notes": {}}
    paths.check_format(file, exported.get("format_version"), FORMAT_VERSION)
    settings, pipeline = read_settings(folder).values, sentence_transformers.read(folder)
    length = pipeline.max_length or settings.get("model_max_length", settings.get("max_len"))
    if not isinstance(length, int) or not pipeline.files and length >= config.max_positions:
        length = None
    pooling = known_prompts.added(name, pipeline.pooling)
    # Without a known head's class, such a layer is a projection of the states, as ColBERT's is.
    if unused and not (set(parts) - {"pooler"} or pipeline.files):
        pooling = Pooling(refusal=f"{name} has a layer that bert_jax lacks ({unused[0]}).")
    head = Head(
        pooling=pooling,
        prompt=pipeline.pair_prompt,
        max_length=length and min(length, config.max_positions),
    )
    head = dataclasses.replace(head, **exported.get("windows", {}), **exported.get("head", {}))
    in_modules = exported.get("head_in_modules")
    if {"classifier", "tagger"} & set(parts) or in_modules:
        head = _with_labels(head, theirs, file, "tagger" not in parts)

    def read_params() -> Params:
        params = names.ours(read(set(stored) - set(unused)))
        if config.own_decoder and "mlm" in parts and names.decoder not in stored:
            # The family's output table is always its own, so a tied one is copied.
            table = params.get("encoder", {}).get("tokens", {}).get("embedding")
            params.setdefault("mlm", {})["decoder"] = np.array(table)
        if not config.own_decoder and "decoder" in params.get("mlm", {}):
            # Of two tied tensors, a file may keep either one.
            table = params["mlm"].pop("decoder")
            params.setdefault("encoder", {}).setdefault("tokens", {"embedding": table})
        return params | pipeline.read_params()

    source = Source(
        name,
        config,
        tokenizer,
        read_params,
        spell=names.hf_name,
        head=head_from_notes(head, exported["notes"]),
        thresholds=Thresholds.among(exported["notes"]),
        objective=ObjectiveState(longest_row=exported.get("longest_row")),
        data=TrainingData(**exported.get("data", {})),
        given=HfExtras(theirs, settings, pipeline.files, unused),
    )
    return mean_classifier.from_modules(source) if in_modules else source


def _parts(family: Family, hf_config: dict[str, Any], stored: Sequence[str]) -> tuple[str, ...]:
    """What the model has beside its encoder, by the name of its class.

    Under any other name, a last layer has named labels. They are those of a text if all that a
    classifier needs is there, and otherwise those of words.
    """
    class_name = (hf_config.get("architectures") or [""])[0]
    for end, parts in family.classes:
        if class_name.endswith(end) and (end != "Model" or class_name == family.class_name + end):
            return parts
    by_head = {part: parts for _, parts in reversed(family.classes) for part in parts}
    for head in "classifier", "tagger":
        names = Names(family, parts := by_head.get(head, ()))
        if parts and set(parts) <= {(names.param_path(x) or "").partition("/")[0] for x in stored}:
            return parts
    return next((parts for end, parts in family.classes if class_name.endswith(end)), ())


def _unused(name: str, stored: Sequence[str], names: Names) -> tuple[str, ...]:
    """A head with a layer that bert_jax lacks would give wrong results, so all of it is unused."""
    unknown = [
        x for x in stored if not (names.param_path(x) or names.is_idle(x) or _BUFFERS.search(x))
    ]
    if inside := list(filter(names.is_in_encoder, unknown)):
        raise UserError(
            f"{name} has the weight {inside[0]}, for which bert_jax's encoder has no place. "
            "Name another model."
        )
    if not unknown:
        return ()
    heads = ("classifier/", "tagger/", "chooser/", "span/")
    unused = (
        *unknown,
        *(each for each in stored if (names.param_path(each) or "").startswith(heads)),
    )
    _log.warning("%s has a head that bert_jax lacks. Not used: %s.", name, ", ".join(unused[:9]))
    return unused


def _has_own_decoder(
    read: Callable[[Collection[str]], dict[str, np.ndarray]], stored: Sequence[str], names: Names
) -> bool:
    """As in transformers, one that differs from the embeddings is used, tied or not."""
    wanted = [
        x for x in stored if names.param_path(x) in ("mlm/decoder", "encoder/tokens/embedding")
    ]
    if len(wanted) != 2:
        return False
    one, other = read(wanted).values()
    return not np.array_equal(one, other)


def _with_labels(head: Head, theirs: dict[str, Any], file: epath.Path, by_text: bool) -> Head:
    count = theirs.get("num_labels", theirs.get("_num_labels", 2))
    named = theirs.get("id2label") or {i: i for i in range(count)}
    labels = tuple(str(named[i]).removeprefix("LABEL_") for i in sorted(named, key=int))
    if len(set(labels)) < len(labels):
        raise UserError(f"{file}: id2label has a name twice. Give each output its own.")
    if by_text and (kind := theirs.get("problem_type")) not in (None, *TARGETS):
        raise UserError(
            f"{file}: problem_type is {kind!r}. It must be one of: {', '.join(TARGETS)}."
        )
    target = TARGETS.get(theirs.get("problem_type", "") if by_text else "", "class")
    return dataclasses.replace(
        head, labels=labels, target="number" if len(labels) == 1 and target == "class" else target
    )
