"""ALBERT (Lan et al. 2020): one layer's weights for all layers, and narrow embeddings."""

import dataclasses

from bert_jax.families import bert

ALBERT = dataclasses.replace(
    bert.BERT,
    name="albert",
    fields={"shared_layers": True},
    pairs="sop",
    student="",
    class_name="Albert",
    classes=(*bert.TASK_CLASSES, bert.PRETRAINING, bert.MASKED_LM, bert.WITH_POOLER),
    read_config=lambda theirs: (
        bert.read_config(theirs) | {"embedding_width": theirs.get("embedding_size", 128)}
    ),
    write_config=lambda config: bert.write_config(config) | {"embedding_size": config.table_width},
    supported={**bert.BERT.supported, "num_hidden_groups": (1,), "inner_group_num": (1,)},
    dropout=0.0,
    activations={"gelu_new": "tanh", **bert.BERT.activations},
    modules={
        **bert.MODULES,
        **bert.layer_modules(
            "encoder.albert_layer_groups.0.albert_layers.0",
            query="attention.query",
            key="attention.key",
            value="attention.value",
            output="attention.dense",
            attention_norm="attention.LayerNorm",
            mlp_in="ffn",
            mlp_out="ffn_output",
            mlp_norm="full_layer_layer_norm",
        ),
        **bert.mlm_modules("predictions", "predictions.dense", "predictions.LayerNorm"),
        "encoder/embedding_projection": "encoder.embedding_hidden_mapping_in",
        "pooler": "pooler",
        "nsp": "sop_classifier.classifier",
    },
    prefix="albert",
)
