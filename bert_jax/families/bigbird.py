"""BigBird (Zaheer et al. 2020): BERT with block-sparse attention, and heads of its own."""

import dataclasses

from bert_jax.families import bert
from bert_jax.families.family import Json
from bert_jax.model.config import EncoderConfig, LayerKind


def _kind(theirs: Json) -> LayerKind:
    if theirs.get("attention_type") == "original_full":
        return LayerKind()
    block, random = theirs.get("block_size", 64), theirs.get("num_random_blocks", 3)
    return LayerKind(block=block, random_blocks=random)


def _read_config(theirs: Json) -> Json:
    longest = theirs.get("max_position_embeddings", 4096)
    return bert.read_config(theirs) | {"max_positions": longest, "layer_kinds": (_kind(theirs),)}


def _write_config(config: EncoderConfig) -> Json:
    if not (kind := config.kind_of(0)).block:
        return bert.write_config(config) | {"attention_type": "original_full"}
    return bert.write_config(config) | {
        "attention_type": "block_sparse",
        "block_size": kind.block,
        "num_random_blocks": kind.random_blocks,
    }


_QUESTION_ANSWERING = ("ForQuestionAnswering", ("span", "span_mlp"))

BIGBIRD = dataclasses.replace(
    bert.BERT,
    name="big_bird",
    fields={
        "max_positions": 4096,
        "layer_kinds": (_kind({}),),
        "classifier_pooler": "gelu",
        "span_mlp": True,
    },
    student="",
    class_name="BigBird",
    classes=(
        *bert.TASK_CLASSES[:3],
        _QUESTION_ANSWERING,
        bert.PRETRAINING,
        bert.MASKED_LM,
        bert.WITH_POOLER,
    ),
    read_config=_read_config,
    write_config=_write_config,
    supported={
        **bert.BERT.supported,
        "attention_type": ("block_sparse", "original_full"),
        "use_bias": (True,),
        "rescale_embeddings": (False,),
    },
    known_keys=(*bert.BERT.known_keys, "block_size", "num_random_blocks"),
    activations={"gelu_new": "tanh", **bert.BERT.activations},
    modules={
        **bert.MODULES,
        "pooler": "pooler",
        "span": "qa_classifier.qa_outputs",
        "span_mlp/mlp_in": "qa_classifier.intermediate.dense",
        "span_mlp/mlp_out": "qa_classifier.output.dense",
        "span_mlp/norm": "qa_classifier.output.LayerNorm",
    },
    classifier_modules={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    idle_poolers=("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"),
    needs_sep_id=True,
)
