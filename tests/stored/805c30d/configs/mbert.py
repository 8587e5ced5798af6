"""Multilingual BERT: the paper's Base on many languages. `:small` runs on a laptop."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "mbert"
    config.data.usual_vocab = "google-bert/bert-base-multilingual-cased"
    # Give each language as one input. Its share then goes with its size to the power 0.7.
    config.data.usual_flags = "--max-length 128,512 --exponent 0.7"
    return at_size(config, size)
