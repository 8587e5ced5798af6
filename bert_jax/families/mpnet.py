"""MPNet (Song et al. 2020): RoBERTa without token types, and with a bias by distance."""

import dataclasses

from bert_jax.families import bert, roberta
from bert_jax.families.family import Exported, Json
from bert_jax.model.config import EncoderConfig

# transformers' class has these, whatever its config says.
_BUCKETS, _POSITION_OFFSET = 32, 2


def _read_config(theirs: Json) -> Json:
    ours = bert.read_config(theirs) | {"type_count": 0, "position_offset": _POSITION_OFFSET}
    return ours | {"max_positions": ours["max_positions"] - _POSITION_OFFSET}


def _write_config(config: EncoderConfig) -> Json:
    theirs = bert.write_config(config)
    del theirs["type_vocab_size"]
    return theirs | {"max_position_embeddings": config.max_positions + _POSITION_OFFSET}


def _caveat(exported: Exported) -> str:
    if exported.pad_id == 1:
        return ""
    return (
        "transformers numbers MPNet's positions as if id 1 were padding, and here that is "
        f"{exported.pad_id}. Pass it position_ids that count from {_POSITION_OFFSET}."
    )


MPNET = dataclasses.replace(
    roberta.ROBERTA,
    name="mpnet",
    fields={"type_count": 0, "norm_epsilon": 1e-5, "relative_buckets": _BUCKETS},
    position_offset=lambda pad_id: _POSITION_OFFSET,
    class_name="MPNet",
    read_config=_read_config,
    write_config=_write_config,
    supported={**bert.BERT.supported, "relative_attention_num_buckets": (_BUCKETS,)},
    modules={
        **roberta.ROBERTA.modules,
        **bert.layer_modules(
            "encoder.layer.#",
            query="attention.attn.q",
            key="attention.attn.k",
            value="attention.attn.v",
            output="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
        "encoder/relative_bias": "encoder.relative_attention_bias",
    },
    prefix="mpnet",
    caveat=_caveat,
)
