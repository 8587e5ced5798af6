"""BERT (Devlin et al. 2018). The other families are written as changes to it."""

from bert_jax.families.family import Family, Json
from bert_jax.model.config import EncoderConfig

# Our field for each key of `config.json`.
SHAPE_KEYS = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "mlp_width",
    "vocab_size": "vocab_size",
}
CLASSIFIER = ("ForSequenceClassification", ("classifier", "pooler"))
TAGGER, ANSWERER = ("ForTokenClassification", ("tagger",)), ("ForQuestionAnswering", ("span",))
TASK_CLASSES = (CLASSIFIER, ("ForMultipleChoice", ("chooser", "pooler")), TAGGER, ANSWERER)
MASKED_LM = ("ForMaskedLM", ("mlm",))
PRETRAINING = ("ForPreTraining", ("mlm", "nsp", "pooler"))
WITH_POOLER, WITHOUT_POOLER = ("Model", ("pooler",)), ("Model", ())


def layer_modules(place: str, **theirs: str) -> dict[str, str]:
    """`theirs` has their name in a layer for each of our modules."""
    inside = {"query", "key", "value", "output"}
    return {
        f"encoder/layer_#/{'attention/' * (ours in inside)}{ours}": f"{place}.{name}"
        for ours, name in theirs.items()
    }


def mlm_modules(bias: str, transform: str, norm: str, decoder: str = "") -> dict[str, str]:
    parts = {"transform": transform, "norm": norm, "decoder": decoder or f"{bias}.decoder"}
    return {"mlm": bias} | {f"mlm/{ours}": theirs for ours, theirs in parts.items()}


def read_config(theirs: Json) -> Json:
    return {ours: theirs[key] for key, ours in SHAPE_KEYS.items()} | {
        "max_positions": theirs.get("max_position_embeddings", 512),
        "type_count": theirs.get("type_vocab_size", 2),
        "norm_epsilon": theirs.get("layer_norm_eps", 1e-12),
    }


def check_head_width(theirs: Json) -> None:
    usual = theirs["hidden_size"] // theirs["num_attention_heads"]
    if theirs.get("head_dim") not in (None, usual):
        raise ValueError(f"head_dim is {theirs['head_dim']}, and bert_jax has only {usual}")


def write_config(config: EncoderConfig) -> Json:
    return {key: getattr(config, ours) for key, ours in SHAPE_KEYS.items()} | {
        "max_position_embeddings": config.max_positions,
        "type_vocab_size": config.type_count,
        "layer_norm_eps": config.norm_epsilon,
    }


MODULES = {
    "encoder/tokens": "embeddings.word_embeddings",
    "encoder/types": "embeddings.token_type_embeddings",
    "encoder/positions": "embeddings.position_embeddings",
    "encoder/embedding_norm": "embeddings.LayerNorm",
    **layer_modules(
        "encoder.layer.#",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        mlp_in="intermediate.dense",
        mlp_out="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    "pooler": "pooler.dense",
    **mlm_modules(
        "cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
    ),
    "nsp": "cls.seq_relationship",
    "span": "qa_outputs",
}

BERT = Family(
    "bert",
    student="distilbert",
    class_name="Bert",
    classes=(
        *TASK_CLASSES,
        PRETRAINING,
        MASKED_LM,
        ("ForNextSentencePrediction", ("nsp", "pooler")),
        WITH_POOLER,
    ),
    read_config=read_config,
    write_config=write_config,
    supported={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    known_keys=(
        *(*SHAPE_KEYS, "max_position_embeddings", "type_vocab_size", "layer_norm_eps"),
        # Heads have the dropout of the hidden states, and new ones are drawn as BERT's are.
        *("classifier_dropout", "classifier_dropout_prob", "summary_last_dropout"),
        "initializer_range",
        # Google's releases have these, and no library reads them.
        *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_type"),
        *("pooler_num_fc_layers", "pooler_size_per_head", "down_scale_factor", "gap_size"),
        *("net_structure_type", "num_memory_blocks", "layers_to_keep", "embedding_size"),
    ),
    activations={
        "gelu": "erf",
        "gelu_pytorch_tanh": "tanh",
        "gelu_new": "tanh",
        "gelu_fast": "tanh",
    },
    modules=MODULES,
    prefix="bert",
)
