"""Saves random models of transformers, with their outputs and gradients: FOLDER VOCAB"""

import copy
import pathlib
import shutil
import sys

import numpy as np
import torch
import transformers as hf

SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
WIDE, SEP = SHAPE | {"hidden_size": 24, "num_attention_heads": 3}, 3
MODERN = SHAPE | dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0
)
CONFIGS = {
    "modern": hf.ModernBertConfig(
        **MODERN, num_hidden_layers=3, local_attention=16, classifier_pooling="mean"
    ),
    "irregular": hf.ModernBertConfig(
        **MODERN,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        local_rope_theta=500.0,
        tie_word_embeddings=False,
    ),
    "mpnet": hf.MPNetConfig(**SHAPE, num_hidden_layers=2),
    "longformer": hf.LongformerConfig(
        **SHAPE, num_hidden_layers=2, attention_window=[8, 32], sep_token_id=SEP
    ),
    "wide": hf.LongformerConfig(**WIDE, num_hidden_layers=1, attention_window=256),
    "bigbird": hf.BigBirdConfig(
        **SHAPE, num_hidden_layers=2, block_size=8, num_random_blocks=2, sep_token_id=SEP
    ),
    "coarse": hf.BigBirdConfig(**WIDE, num_hidden_layers=1, block_size=32, num_random_blocks=3),
}
SECOND_SHAPES = "irregular", "wide", "coarse"
HEADS = [
    "MaskedLM",
    "SequenceClassification",
    "TokenClassification",
    "QuestionAnswering",
    "MultipleChoice",
]
# Below and above the windows, and no multiples of a block.
# The long one is first, since a short one switches BigBird to full attention for good.
LENGTHS = 403, 9

top, found = pathlib.Path(sys.argv[1]), {}
torch.manual_seed(0)
for name, config in CONFIGS.items():
    for head in HEADS[:2] if name in SECOND_SHAPES else HEADS:
        model = getattr(hf, f"AutoModelFor{head}").from_config(copy.deepcopy(config)).eval()
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder := top / f"{name}-{head}")
        shutil.copy(sys.argv[2], folder)
        for length in LENGTHS:
            ids = torch.randint(5, 58, (1, length))
            ids[0, [3, 4, -1]] = SEP
            result = model(
                ids[None] if "Choice" in head else ids,
                attention_mask=torch.ones_like(ids)[None] if "Choice" in head else None,
            )
            logits = torch.stack([x[0] for key, x in result.items() if "logits" in key], -1)
            found |= {
                f"{folder.name}/{length}/ids": ids[0],
                f"{folder.name}/{length}/logits": logits.detach(),
            }
            logits.sin().sum().backward()
        for key, parameter in model.named_parameters():
            if parameter.grad is not None:
                found[f"{folder.name}/gradient/{key}"] = parameter.grad
np.savez(top / "theirs.npz", **{key: value.numpy() for key, value in found.items()})
