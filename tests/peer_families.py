"""Saves random models of transformers, with their outputs and gradients: FOLDER VOCAB

With FOLDER alone, it checks that the exports under it load whole and give the same outputs.
"""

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
DEBERTA = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
DEBERTA |= {"pos_att_type": "p2c|c2p", "position_biased_input": False, "position_buckets": 16}
GROUPED = MODERN | {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 1.5}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}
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
    "camembert": hf.CamembertConfig(**SHAPE, num_hidden_layers=1),
    "deberta": hf.DebertaV2Config(
        **SHAPE, **DEBERTA, num_hidden_layers=2, max_relative_positions=100
    ),
    "convolved": hf.DebertaV2Config(
        **WIDE, **DEBERTA, num_hidden_layers=2, conv_kernel_size=3, conv_act="gelu"
    ),
    "unbucketed": hf.DebertaV2Config(
        **SHAPE,
        **DEBERTA | {"position_buckets": -1, "position_biased_input": True},
        num_hidden_layers=1,
        max_relative_positions=20,
        type_vocab_size=2,
        conv_kernel_size=5,
    ),
    "euro": hf.EuroBertConfig(**MODERN, num_hidden_layers=2),
    "grouped": hf.EuroBertConfig(
        **GROUPED,
        num_hidden_layers=1,
        attention_bias=True,
        classifier_pooling="bos",
        rope_parameters=dict(LINEAR),
    ),
    "ultra": hf.UltrabertConfig(
        **MODERN, num_hidden_layers=4, sliding_window=8, prediction_head_size=12
    ),
    "listed": hf.UltrabertConfig(
        **GROUPED,
        num_hidden_layers=2,
        attention_windows=[None, 4],
        rope_theta=[300.0, 50.0],
        classifier_pooling="mean",
    ),
    "nomic": hf.NomicBertConfig(**SHAPE, num_hidden_layers=2),
    "dynamic": hf.NomicBertConfig(
        **WIDE,
        num_hidden_layers=1,
        max_position_embeddings=100,
        n_positions=512,
        rope_parameters=dict(DYNAMIC),
    ),
    "gte": hf.GteConfig(**SHAPE, num_hidden_layers=2),
    "scaled": hf.GteConfig(
        **WIDE, num_hidden_layers=1, type_vocab_size=0, rope_parameters=dict(LINEAR)
    ),
}
SECOND_SHAPES = "irregular", "wide", "coarse", "camembert", "convolved", "unbucketed", "grouped"
SECOND_SHAPES += "listed", "dynamic", "scaled"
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


def outputs(model, ids):
    is_choice = "Choice" in type(model).__name__
    mask = torch.ones_like(ids)[None] if is_choice else None
    result = model(ids[None] if is_choice else ids, attention_mask=mask)
    return torch.stack([x[0] for key, x in result.items() if "logits" in key], -1)


def save(top, vocab):
    found = {}
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        for head in HEADS[:2] if name in SECOND_SHAPES else HEADS:
            if type(config) not in (auto := getattr(hf, f"AutoModelFor{head}"))._model_mapping:
                continue
            model = auto.from_config(copy.deepcopy(config)).eval()
            for parameter in model.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
            # It stores some families under its own names, or under those of their releases.
            folder = top / f"{name}-{head}"
            model.save_pretrained(folder, save_original_format=name not in SECOND_SHAPES)
            shutil.copy(vocab, folder)
            for length in LENGTHS:
                ids = torch.randint(5, 58, (1, length))
                ids[0, [3, 4, -1]] = SEP
                logits = outputs(model, ids)
                found[f"{folder.name}/{length}/ids"] = ids[0]
                found[f"{folder.name}/{length}/logits"] = logits.detach()
                logits.sin().sum().backward()
            for key, parameter in model.named_parameters():
                if parameter.grad is not None:
                    found[f"{folder.name}/gradient/{key}"] = parameter.grad
    np.savez(top / "theirs.npz", **{key: value.numpy() for key, value in found.items()})


def check_exports(top):
    found = np.load(top / "theirs.npz")
    for folder in sorted(top.glob("exports/*")):
        auto = getattr(hf, f"AutoModelFor{folder.name.partition('-')[2]}")
        model, loading = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values()), (folder.name, loading)
        ids, logits = (found[f"{folder.name}/{LENGTHS[0]}/{key}"] for key in ("ids", "logits"))
        again = outputs(model.eval(), torch.tensor(ids)[None]).detach()
        np.testing.assert_allclose(again, logits, atol=1e-5, err_msg=folder.name)


hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
(save if sys.argv[2:] else check_exports)(*map(pathlib.Path, sys.argv[1:]))
