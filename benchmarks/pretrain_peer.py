"""The peer's side of pretrain.py: transformers, tuned.

The MLM head runs on masked positions only, AdamW is fused, and the batches wait in memory.
"""

import itertools
import json
import sys
import time

import numpy as np
import torch
import transformers
from torch.nn import functional

size, rows, records, how = sys.argv[1:]
layers, width = {"tiny": (2, 128), "base": (12, 768)}[size]
model = transformers.BertForPreTraining(
    transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
    )
).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, fused=True)


def through_onednn(layer):
    """On some processors oneDNN's products are far faster than the default ones."""
    layer.forward = lambda x: OneDNNLinear.apply(x, layer.weight) + layer.bias


def product(x, weight):
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return product(grad, weight.T), product(grad.flatten(0, -2).T, x.flatten(0, -2).T)


def loss_of(batch):
    encoded = model.bert(batch["token_ids"], batch["segment_ids"], batch["type_ids"])
    places = batch["mlm_places"][..., None].expand(-1, -1, width)
    mlm, nsp = model.cls(encoded.last_hidden_state.gather(1, places), encoded.pooler_output)
    labels = torch.where(batch["mlm_weights"] > 0, batch["mlm_labels"], -100)
    mlm_loss = functional.cross_entropy(mlm.flatten(0, 1), labels.flatten())
    return mlm_loss + functional.cross_entropy(nsp, batch["nsp_labels"][:, 0])


if "onednn" in how:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            through_onednn(module)
if "compiled" in how:
    loss_of = torch.compile(loss_of)
columns = {key: torch.tensor(v).long().split(int(rows))[:-1] for key, v in np.load(records).items()}
batches = itertools.cycle(
    [dict(zip(columns, v, strict=True)) for v in zip(*columns.values(), strict=True)]
)

for line in sys.stdin:
    began, tokens = time.perf_counter(), 0
    for batch in itertools.islice(batches, int(line)):
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        tokens += int(batch["segment_ids"].sum())
    print(json.dumps({"tokens": tokens, "seconds": time.perf_counter() - began}), flush=True)
