"""DistilBERT (Sanh et al. 2019): BERT without token types."""

import dataclasses

from bert_jax.families import bert
from bert_jax.families.family import Json
from bert_jax.model.config import EncoderConfig

_SHAPE_KEYS = {
    "n_layers": "layers",
    "dim": "width",
    "n_heads": "heads",
    "hidden_dim": "mlp_width",
    "vocab_size": "vocab_size",
}


def _read_config(theirs: Json) -> Json:
    shape = {ours: theirs[key] for key, ours in _SHAPE_KEYS.items()}
    return shape | {"max_positions": theirs.get("max_position_embeddings", 512)}


def _write_config(config: EncoderConfig) -> Json:
    shape = {key: getattr(config, ours) for key, ours in _SHAPE_KEYS.items()}
    return shape | {"max_position_embeddings": config.max_positions}


DISTILBERT = dataclasses.replace(
    bert.BERT,
    name="distilbert",
    fields={"type_count": 0, "pooler": "relu"},
    student="",
    class_name="DistilBert",
    classes=(*bert.TASK_CLASSES, bert.MASKED_LM, bert.WITHOUT_POOLER),
    read_config=_read_config,
    write_config=_write_config,
    known_keys=(
        *(*_SHAPE_KEYS, "max_position_embeddings", "qa_dropout"),
        # The table of positions is among the weights, also where it is of sine waves.
        *("seq_classif_dropout", "initializer_range", "sinusoidal_pos_embds", "tie_weights_"),
    ),
    dropout_keys=("dropout", "attention_dropout"),
    activation_key="activation",
    modules={
        **bert.MODULES,
        **bert.layer_modules(
            "transformer.layer.#",
            query="attention.q_lin",
            key="attention.k_lin",
            value="attention.v_lin",
            output="attention.out_lin",
            attention_norm="sa_layer_norm",
            mlp_in="ffn.lin1",
            mlp_out="ffn.lin2",
            mlp_norm="output_layer_norm",
        ),
        **bert.mlm_modules(
            "vocab_projector", "vocab_transform", "vocab_layer_norm", "vocab_projector"
        ),
        "pooler": "pre_classifier",
    },
    prefix="distilbert",
    tokenizer_settings={"tokenizer_class": "DistilBertTokenizer"},
)
