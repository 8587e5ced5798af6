"""ELECTRA (Clark et al. 2020): its discriminator or its generator. Embeddings may be narrow."""

import dataclasses

from bert_jax.families import bert
from bert_jax.families.family import Json


def _read_config(theirs: Json) -> Json:
    ours, narrow = bert.read_config(theirs), theirs.get("embedding_size", 128)
    return ours | {"embedding_width": 0 if narrow == ours["width"] else narrow}


ELECTRA = dataclasses.replace(
    bert.BERT,
    name="electra",
    fields={"pooler": "gelu"},
    student="",
    class_name="Electra",
    classes=(
        *bert.TASK_CLASSES,
        ("ForPreTraining", ("detector",)),
        bert.MASKED_LM,
        bert.WITHOUT_POOLER,
    ),
    read_config=_read_config,
    write_config=lambda config: bert.write_config(config) | {"embedding_size": config.table_width},
    supported={
        **bert.BERT.supported,
        "summary_type": ("first",),
        "summary_activation": ("gelu",),
        "summary_use_proj": (True,),
    },
    activations={"gelu": "erf"},  # Its heads have this form, whatever its layers have.
    modules={
        **bert.MODULES,
        **bert.mlm_modules(
            "generator_lm_head",
            "generator_predictions.dense",
            "generator_predictions.LayerNorm",
            "generator_lm_head",
        ),
        "encoder/embedding_projection": "embeddings_project",
        "pooler": "sequence_summary.summary",
        "detector/transform": "discriminator_predictions.dense",
        "detector/output": "discriminator_predictions.dense_prediction",
    },
    classifier_modules={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    prefix="electra",
)
