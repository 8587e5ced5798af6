"""Writes tensors.json: the names that transformers gives the weights of each family and head.

Run it with torch and transformers installed.
"""

import json
import pathlib

import transformers as hf

FAMILIES = ["roberta", "xlm-roberta", "albert", "distilbert", "electra", "modernbert", "mpnet"]
FAMILIES += ["longformer", "big_bird"]
HEADS = ["MaskedLM", "SequenceClassification", "MultipleChoice", "TokenClassification"]
HEADS += ["QuestionAnswering"]

lines = []
for family in FAMILIES:
    config = hf.AutoConfig.for_model(family, vocab_size=8, num_hidden_layers=2)
    config.update({"hidden_size": 16, "num_attention_heads": 2, "embedding_size": 8})
    config.pad_token_id = 1
    for head in HEADS + ["PreTraining"] * (family == "albert"):
        model = getattr(hf, f"AutoModelFor{head}").from_config(config)
        names = sorted(set(model.state_dict()) - set(model.all_tied_weights_keys))
        lines.append(f'"{family}/For{head}": {json.dumps(names)}')
pathlib.Path(__file__).with_name("tensors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
