"""transformers with the MLM head on masked positions only, and its batches waiting in memory."""

import itertools
import sys

import numpy as np
import torch
import transformers
from peer_tuning import DEVICE, serve, trainer
from torch.nn import functional

how, size, rows, records = sys.argv[1:]
layers, width = {"tiny": (2, 128), "base": (12, 768), "large": (24, 1024)}[size]
with torch.device(DEVICE):
    model = transformers.BertForPreTraining(
        transformers.BertConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
        )
    )


def loss_of(batch):
    encoded = model.bert(batch["token_ids"], batch["segment_ids"], batch["type_ids"])
    places = batch["mlm_places"][..., None].expand(-1, -1, width)
    mlm, nsp = model.cls(encoded.last_hidden_state.gather(1, places), encoded.pooler_output)
    labels = torch.where(batch["mlm_weights"] > 0, batch["mlm_labels"], -100)
    mlm_loss = functional.cross_entropy(mlm.flatten(0, 1), labels.flatten())
    return mlm_loss + functional.cross_entropy(nsp, batch["nsp_labels"][:, 0])


step, _ = trainer(model, how, loss_of, 1e-4)
columns = {
    key: torch.tensor(values, device=DEVICE).long().split(int(rows))[:-1]
    for key, values in np.load(records).items()
}
batches = itertools.cycle(
    [dict(zip(columns, v, strict=True)) for v in zip(*columns.values(), strict=True)]
)


def work(steps):
    tokens = 0
    for batch in itertools.islice(batches, steps):
        step(batch)
        tokens += batch["segment_ids"].sum()
    return {"tokens": int(tokens)}


serve(work)
