"""Writes tensors.json: the names that transformers gives the weights of each family and head.

Run it with torch and transformers installed.
"""

import json
import pathlib
import tempfile

import safetensors
import transformers as hf

FAMILIES = ["roberta", "xlm-roberta", "albert", "distilbert", "electra", "modernbert", "mpnet"]
FAMILIES += ["longformer", "big_bird", "camembert", "deberta-v2", "eurobert", "ultrabert"]
FAMILIES += ["nomic_bert", "gte"]
HEADS = ["MaskedLM", "SequenceClassification", "MultipleChoice", "TokenClassification"]
HEADS += ["QuestionAnswering"]

lines = []
for family in FAMILIES:
    layers = 3 if family == "ultrabert" else 2
    config = hf.AutoConfig.for_model(family, vocab_size=8, num_hidden_layers=layers)
    config.update({"hidden_size": 16, "num_attention_heads": 2, "embedding_size": 8})
    config.pad_token_id = 1
    if family == "deberta-v2":
        config.update({"relative_attention": True, "share_att_key": True, "embedding_size": 16})
        config.update({"norm_rel_ebd": "layer_norm", "position_biased_input": False})
    for head in HEADS + ["PreTraining"] * (family == "albert"):
        if type(config) not in (auto := getattr(hf, f"AutoModelFor{head}"))._model_mapping:
            continue
        model = auto.from_config(config)
        names = sorted(set(model.state_dict()) - set(model.all_tied_weights_keys))
        if family in ("nomic_bert", "gte"):  # They are stored under their releases' names.
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                names = sorted(safetensors.safe_open(f"{folder}/model.safetensors", "pt").keys())
        lines.append(f'"{family}/For{head}": {json.dumps(names)}')
pathlib.Path(__file__).with_name("tensors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
