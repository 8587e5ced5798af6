"""SpanBERT-Large (Joshi et al. 2020). `:small` runs on a laptop."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "spanbert"
    config.model.size = "large"
    config.mesh.fsdp = -1
    config.objective.name = "span"
    config.data.usual_vocab = "google-bert/bert-base-cased"
    config.data.usual_flags = "--max-length 512 --dupe-factor 1"
    config.data.pairs = "none"
    config.data.mask_spans = tuple(0.8**n for n in range(10))  # Geometric: p = 0.2, up to 10 words.
    config.data.mask_by_span = True

    config.train.steps = 2_400_000
    config.train.phases = (0.0, 1.0)  # Long rows only.
    config.optimizer.warmup = 10_000 / 2_400_000
    config.optimizer.epsilon = 1e-8
    config.optimizer.bias_correction = True
    return at_size(config, size)
