"""Prints what transformers makes of a pair with each exported folder: A B FOLDER..."""

import json
import sys

import torch
import transformers as hf

a, b, *folders = sys.argv[1:]
torch.set_grad_enabled(False)
found = []
for folder in folders:
    config = hf.AutoConfig.from_pretrained(folder)
    kind = config.architectures[0]
    model, loading = getattr(hf, kind).from_pretrained(folder, output_loading_info=True)
    inputs = hf.AutoTokenizer.from_pretrained(folder)(a, b, return_tensors="pt")
    given = {key: value[None] if "Choice" in kind else value for key, value in inputs.items()}
    result = model.eval()(**given, output_hidden_states=True)
    logits = [x for key, value in result.items() if "logits" in key for x in value.ravel().tolist()]
    found.append(
        {
            "problems": [str(item) for items in loading.values() for item in items],
            "ids": inputs["input_ids"][0].tolist(),
            "hidden": result.hidden_states[-1][0].tolist(),
            "logits": logits,
            "labels": list(config.id2label.values()),
        }
    )
print(json.dumps(found))
