"""The architectures, one file each."""

from typing import Any

from bert_jax.families import (
    albert,
    bert,
    bigbird,
    deberta,
    distilbert,
    electra,
    eurobert,
    gte,
    longformer,
    modernbert,
    mpnet,
    nomic,
    roberta,
    ultrabert,
)
from bert_jax.families.family import Family
from bert_jax.model.config import SIZES, EncoderConfig

_BUILT_IN = (
    bert.BERT,
    roberta.ROBERTA,
    roberta.XLM_ROBERTA,
    roberta.CAMEMBERT,
    albert.ALBERT,
    distilbert.DISTILBERT,
    electra.ELECTRA,
    modernbert.MODERNBERT,
    mpnet.MPNET,
    longformer.LONGFORMER,
    bigbird.BIGBIRD,
    deberta.DEBERTA,
    eurobert.EUROBERT,
    ultrabert.ULTRABERT,
    nomic.NOMIC,
    gte.GTE,
)
FAMILIES = {family.name: family for family in _BUILT_IN}


def register_family(family: Family) -> None:
    """Makes an architecture of your own a value of `model.family`, in this process."""
    if any(family.name == each.name for each in _BUILT_IN):
        raise ValueError(f"{family.name} is a built-in family. Give yours another name.")
    FAMILIES[family.name] = family


def family_of(config: EncoderConfig) -> Family:
    """A workdir stores its layers as data, so it opens even where its family is not registered."""
    return FAMILIES.get(config.family, Family(config.family))


def preset(size: str, **changes: Any) -> EncoderConfig:
    """The config of a named size. Unless changed, heads are 64 wide and the MLP is 4 x width."""
    layers, width = SIZES[size]
    width = changes.get("width", width)
    shape = {"layers": layers, "width": width, "heads": max(1, width // 64), "mlp_width": 4 * width}
    fields = {**shape, **FAMILIES[changes.get("family", "bert")].fields, **changes}
    if (table_width := fields.get("embedding_width") or width) == width:
        # Only ALBERT projects embeddings that already have the layers' width.
        fields["embedding_width"] = table_width if fields.get("shared_layers") else 0
    return EncoderConfig(**fields)
