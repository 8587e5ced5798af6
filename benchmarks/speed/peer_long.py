"""ModernBERT in transformers: HOW encode MODEL TEXTS, or HOW train MODEL ROWS RECORDS."""

import itertools
import json
import pathlib
import sys

import numpy as np
import torch
import transformers
from peer_tuning import DEVICE, serve, trainer, use_onednn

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
    serve(work)


def train(name, rows, records):
    """On rows that are all but full, cut to one length, so that it needs no padding and no mask."""
    settings = {"sparse_prediction": True, "attn_implementation": attention}
    if name == "mini":
        shape = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
        config = transformers.ModernBertConfig(**shape, intermediate_size=1024, **settings)
        model = transformers.ModernBertForMaskedLM(config)
    else:
        model = transformers.ModernBertForMaskedLM.from_pretrained(name, **settings)
    step, _ = trainer(model, how, lambda batch: model(**batch).loss, 1e-4)
    found = {key: torch.tensor(values).long() for key, values in np.load(records).items()}
    ids, labels = found["token_ids"], found["mlm_labels"].where(found["mlm_weights"] > 0, -100)
    labels = torch.full_like(ids, -100).scatter(1, found["mlm_places"], labels)
    lengths = found["segment_ids"].count_nonzero(1)
    full = lengths > 0.97 * ids.shape[1]
    parts = (x[full, : lengths[full].min()].to(DEVICE).split(int(rows))[:-1] for x in (ids, labels))
    batches = itertools.cycle(zip(*parts, strict=True))

    def work(steps):
        tokens = 0
        for ids, labels in itertools.islice(batches, steps):
            step({"input_ids": ids, "labels": labels})
            tokens += ids.numel()
        return {"tokens": tokens}

    serve(work)


{"encode": encode, "train": train}[job](*arguments)
