"""transformers with dynamic padding, in a plain loop: whole epochs, or turns if there are 0."""

import itertools
import json
import math
import pathlib
import random
import sys

import numpy as np
import torch
import transformers
from peer_tuning import DEVICE, serve, trainer

how, name, file, epochs, output = sys.argv[1:]
splits, rng = json.loads(pathlib.Path(file).read_text()), random.Random(0)
is_number = any("." in row[-1] for row in splits["dev"])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    name, num_labels=1 if is_number else 2, ignore_mismatched_sizes=True
)


def tokenized(rows):
    *texts, labels = map(list, zip(*rows, strict=True))
    found = tokenizer(*texts, truncation=True, max_length=128, return_token_type_ids=True)
    labels = map(float if is_number else int, labels)
    return list(zip(found["input_ids"], found["token_type_ids"], labels, strict=True))


def padded(examples):
    ids, types = np.zeros((2, len(examples), max(len(e[0]) for e in examples)), np.int64)
    for row, (own_ids, own_types, _) in enumerate(examples):
        ids[row, : len(own_ids)], types[row, : len(own_ids)] = own_ids, own_types
    batch = {"input_ids": ids, "attention_mask": ids > 0, "labels": [each[2] for each in examples]}
    batch |= {"token_type_ids": types} if model.config.model_type == "bert" else {}
    return {key: torch.as_tensor(value, device=DEVICE) for key, value in batch.items()}


def in_batches(examples, size=32):
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def epoch():
    """Grouped as the Trainer's sampler does: by length, within runs of 50 batches."""
    order = rng.sample(train, len(train))
    if "grouped" in how:
        order = [e for run in in_batches(order, 1600) for e in sorted(run, key=lambda e: len(e[0]))]
    batches = in_batches(order)
    return map(padded, rng.sample(batches, len(batches)))


def work(steps):
    batches = list(itertools.islice(endless, steps))
    for batch in batches:
        step(batch)
    return {"tokens": sum(int(batch["attention_mask"].sum()) for batch in batches)}


train, dev = tokenized(splits["train"]), tokenized(splits["dev"])
step, optimizer = trainer(model, how, lambda batch: model(**batch).loss, 3e-4 if output else 3e-5)
if not int(epochs):
    endless = (batch for _ in itertools.count() for batch in epoch())
    serve(work)
    sys.exit()

total = int(epochs) * math.ceil(len(train) / 32)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, total // 10, total)
for _ in range(int(epochs)):
    model.train()
    for batch in epoch():
        step(batch)
        schedule.step()
    with torch.no_grad():
        logits = torch.cat([model.eval()(**padded(some)).logits for some in in_batches(dev)]).cpu()
    gold = np.array([example[2] for example in dev])
    right = logits.argmax(1).numpy() == gold
    print("dev", np.corrcoef(logits[:, 0].numpy(), gold)[0, 1] if is_number else right.mean())
model.save_pretrained(f"{output}/peer")
