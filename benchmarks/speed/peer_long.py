"""ModernBERT in transformers: HOW encode MODEL TEXTS, or HOW train RECORDS."""

import itertools
import json
import pathlib
import sys

import numpy as np
import torch
import transformers
import turns
from peer_tuning import trainer, use_onednn

how, job, *arguments = sys.argv[1:]
attention = "flex_attention" if "flex" in how else "sdpa"


def encode(name, file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation=attention).eval()
    texts = json.loads(pathlib.Path(file).read_text())
    if "onednn" in how:
        use_onednn(model)
    model = torch.compile(model) if "compiled" in how else model

    @torch.no_grad()
    def work(_):
        ids = tokenizer(texts, return_tensors="pt")["input_ids"]
        model(ids)
        return {"tokens": ids.numel()}

    if "compiled" in how:  # Its second call compiles again, and must not be a timed one.
        work(1)
    turns.serve(work)


def train(records):
    shape = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
    config = transformers.ModernBertConfig(
        **shape, intermediate_size=1024, sparse_prediction=True, attn_implementation=attention
    )
    model = transformers.ModernBertForMaskedLM(config)
    step, _ = trainer(model, how, lambda batch: model(**batch).loss, 1e-4)
    found = np.load(records)
    keys = "token_ids", "segment_ids", "mlm_places", "mlm_labels", "mlm_weights"
    rows = itertools.cycle(zip(*(torch.tensor(found[key]).long() for key in keys), strict=True))

    def work(steps):
        tokens = 0
        for ids, segments, places, labels, weights in itertools.islice(rows, steps):
            ids, wanted = ids[segments > 0], torch.full_like(ids, -100)
            wanted[places[weights > 0]] = labels[weights > 0]
            step({"input_ids": ids[None], "labels": wanted[None, : len(ids)]})
            tokens += len(ids)
        return {"tokens": tokens}

    turns.serve(work)


{"encode": encode, "train": train}[job](*arguments)
