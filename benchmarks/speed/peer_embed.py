"""sentence-transformers' own `encode`, which sorts by length: HOW MODEL TEXTS LENGTH."""

import json
import pathlib
import re
import sys

import torch
from peer_tuning import DEVICE, serve, use_onednn
from sentence_transformers import SentenceTransformer

how, name, file, length = sys.argv[1:]
texts = json.loads(pathlib.Path(file).read_text())
model = SentenceTransformer(name, device=DEVICE)
model.to(torch.bfloat16 if "bf16" in how else torch.float32).max_seq_length = int(length)
tokens = int(model.preprocess(texts)["attention_mask"].sum())
if "onednn" in how:
    use_onednn(model)
if "compiled" in how:
    model.compile(dynamic=True)


def work(steps):
    for _ in range(steps):
        model.encode(texts, batch_size=int(re.search(r"batch(\d+)", how)[1]))
    return {"tokens": steps * tokens}


serve(work)
