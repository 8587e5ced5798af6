"""RoBERTa (Liu et al. 2019), and XLM-R and CamemBERT, which differ in the tokenizer only."""

import dataclasses

from bert_jax.families import bert
from bert_jax.families.family import Json
from bert_jax.model.config import EncoderConfig


def _position_offset(pad_id: int) -> int:
    """transformers numbers the positions on from the id of padding."""
    return pad_id + 1


def _read_config(theirs: Json) -> Json:
    ours, offset = bert.read_config(theirs), _position_offset(theirs.get("pad_token_id", 1))
    return ours | {"position_offset": offset, "max_positions": ours["max_positions"] - offset}


def _write_config(config: EncoderConfig) -> Json:
    return bert.write_config(config) | {
        "max_position_embeddings": config.max_positions + config.position_offset,
        "pad_token_id": config.position_offset - 1,
    }


ROBERTA = dataclasses.replace(
    bert.BERT,
    name="roberta",
    fields={"type_count": 1, "norm_epsilon": 1e-5},
    position_offset=_position_offset,
    student="",
    class_name="Roberta",
    classes=(*bert.TASK_CLASSES, bert.MASKED_LM, bert.WITH_POOLER),
    read_config=_read_config,
    write_config=_write_config,
    activations={"gelu": "erf"},  # Its heads have this form, whatever its layers have.
    modules=bert.MODULES | bert.mlm_modules("lm_head", "lm_head.dense", "lm_head.layer_norm"),
    classifier_modules={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    prefix="roberta",
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, name="xlm-roberta", class_name="XLMRoberta")
CAMEMBERT = dataclasses.replace(ROBERTA, name="camembert", class_name="Camembert")
