"""Prints each sentence's pseudo-log-likelihood in transformers: MODEL SENTENCE..."""

import json
import sys

import torch
import transformers as hf

name, *sentences = sys.argv[1:]
torch.set_grad_enabled(False)
tokenizer = hf.AutoTokenizer.from_pretrained(name)
model = hf.AutoModelForMaskedLM.from_pretrained(name).eval()
scores = []
for sentence in sentences:
    ids = torch.tensor(tokenizer(sentence)["input_ids"])
    copies = torch.where(torch.eye(len(ids), dtype=bool)[1:-1], tokenizer.mask_token_id, ids)
    logs = model(copies).logits.log_softmax(-1)
    scores.append(sum(logs[i - 1, i, ids[i]].item() for i in range(1, len(ids) - 1)))
print(json.dumps(scores))
