"""sentence-transformers with in-batch negatives, in a plain loop: HOW MODEL PAIRS BATCH."""

import json
import pathlib
import random
import re
import sys

import torch
from peer_tuning import serve, trainer
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

how, name, file, size = sys.argv[1:]
pairs = [json.loads(line) for line in pathlib.Path(file).read_bytes().splitlines()]
model, rng = SentenceTransformer(name, device="cpu"), random.Random(0)
model.max_seq_length = 256
if chunk := re.search(r"cached(\d+)", how):
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=int(chunk[1]))
else:
    loss = losses.MultipleNegativesRankingLoss(model)
step, _ = trainer(model, how, lambda columns: loss(columns, torch.zeros(int(size))), 2e-5)


def work(steps):
    for _ in range(steps):
        some = rng.sample(pairs, int(size))
        step([model.preprocess([pair[key] for pair in some]) for key in ("query", "positive")])
    return {"tokens": steps * int(size), "unit": "pairs"}


serve(work)
