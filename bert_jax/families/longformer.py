"""Longformer (Beltagy et al. 2020): RoBERTa with a window in each layer, and global tokens."""

import dataclasses

from bert_jax.families import bert, roberta
from bert_jax.families.family import Exported, Json
from bert_jax.model.config import EncoderConfig, LayerKind


def _read_config(theirs: Json) -> Json:
    ours, given = roberta.ROBERTA.read_config(theirs), theirs.get("attention_window", 512)
    sizes = given if isinstance(given, list) else [given] * ours["layers"]
    if len(sizes) != ours["layers"] or any(size <= 0 or size % 2 for size in sizes):
        raise ValueError(f"attention_window is {given}, not an even number for each layer")
    sizes = sizes if len(set(sizes)) > 1 else sizes[:1]
    # Their window is both sides together.
    return ours | {"layer_kinds": [LayerKind(window=n // 2, global_weights=True) for n in sizes]}


def _write_config(config: EncoderConfig) -> Json:
    sizes = [2 * config.kind_of(layer).window for layer in range(config.layers)]
    return roberta.ROBERTA.write_config(config) | {"attention_window": sizes}


def _caveat(exported: Exported) -> str:
    where = {"ForQuestionAnswering": "before", "ForMultipleChoice": "after"}.get(exported.kind)
    if not where or exported.separators == 2:
        return ""
    return (
        "transformers finds the global tokens by two separators between the texts, and this "
        f"tokenizer has one. Pass it a global_attention_mask that is 1 {where} the first separator."
    )


LONGFORMER = dataclasses.replace(
    roberta.ROBERTA,
    name="longformer",
    fields={
        **roberta.ROBERTA.fields,
        "max_positions": 4096,
        "layer_kinds": (LayerKind(window=256, global_weights=True),),
    },
    class_name="Longformer",
    read_config=_read_config,
    write_config=_write_config,
    supported={**bert.BERT.supported, "attention_mode": ("longformer", "sliding_chunks")},
    known_keys=(
        *bert.BERT.known_keys,
        *("attention_window", "ignore_attention_mask", "onnx_export"),
    ),
    modules=dict(roberta.ROBERTA.modules)
    | {
        f"encoder/layer_#/attention/global_{name}": f"encoder.layer.#.attention.self.{name}_global"
        for name in ("query", "key", "value")
    },
    prefix="longformer",
    needs_sep_id=True,
    caveat=_caveat,
)
