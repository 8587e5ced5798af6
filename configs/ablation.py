"""The paper's ablations of BERT-Base: `ablation.py:NAME`, or `ablation.py:NAME:small`.

They all read the same records, so that nothing differs but what the name says.
"""

from typing import Any

from ml_collections import ConfigDict

from bert_jax import UserError
from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size

# Table 8: the percentages that become [MASK], stay, and become a random token.
_SHARES = ((100, 0, 0), (80, 0, 20), (80, 20, 0), (0, 20, 80), (0, 0, 100))
# Table 6: layers, width and heads. Base is among them, since `:small` scales these its own way.
_SHAPES = ((3, 768, 12), (6, 768, 3), (6, 768, 12), (12, 768, 12), (12, 1024, 16), (24, 1024, 16))

ABLATIONS: dict[str, dict[str, Any]] = {
    "bert": {},
    # Table 5.
    "no_nsp": {"data.pairs": "none"},
    "left_to_right": {"objective.name": "lm", "model.direction": "left_to_right"},
    "two_way": {"objective.name": "lm", "model.direction": "two_way"},
    **{
        f"mask_{a}_{b}_{c}": {"data.mask_shares": (a / 100, b / 100, c / 100)}
        for a, b, c in _SHARES
    },
    **{
        f"L{layers}_H{width}_A{heads}": {
            "model.layers": layers,
            "model.width": width,
            "model.heads": heads,
        }
        for layers, width, heads in _SHAPES
    },
}


def get_config(argument: str = "") -> ConfigDict:
    name, _, size = argument.partition(":")
    if name not in ABLATIONS:
        raise UserError(f"Use ablation:NAME with one of: {', '.join(ABLATIONS)}.")
    config = paper_recipe()
    config.name = name
    at_size(config, size or "published").update_from_flattened_dict(ABLATIONS[name])
    if config.objective.name == "mlm" and config.data.pairs is None:
        config.data.pairs = "nsp"  # On other records it would pass for another ablation.
    if size == "small" and config.model.layers:  # A third as deep, and a sixth as wide.
        config.model.layers //= 3
        config.model.heads = -(-config.model.heads // 6)
        config.model.width = 64 * round(config.model.width / 6 / 64)
    return config
