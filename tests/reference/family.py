"""Writes family.npz: what transformers makes of released models and of a small random ELECTRA.

Run it with torch and transformers installed. No ELECTRA release was at hand.
"""

import pathlib
import shutil

import numpy as np

HERE = pathlib.Path(__file__).parent
RELEASED = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
]
TEXTS = [
    ("The cat sat on the mat.",),
    ("Wo liegt Zürich?", "Zürich liegt in der Schweiz, 瑞士最大的城市."),
    ("  Naïve ``café''\tprices rose ﬁve-fold (to €3.50!) 🙂 ",),
]
# Every 16th number of a state keeps the file small.
EVERY = 16

if __name__ == "__main__":
    import torch
    import transformers as hf

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = hf.ElectraConfig(
        vocab_size=58, embedding_size=8, num_hidden_layers=2, max_position_embeddings=64, **shape
    )
    electra = hf.ElectraForPreTraining(config)
    for weight in electra.parameters():
        weight += 0.3 * torch.randn_like(weight)
    electra.save_pretrained(HERE / "electra")
    shutil.copy(HERE / "pretraining" / "vocab.txt", HERE / "electra")

    found = {}
    for name in [*RELEASED, "electra"]:
        small = name == "electra"
        tokenizer = hf.AutoTokenizer.from_pretrained(HERE / name if small else name)
        model = (electra if small else hf.AutoModelForMaskedLM.from_pretrained(name)).eval()
        if "albert" in name:
            # The file has the trained bias here, and zeros under the name that transformers reads.
            model.predictions.decoder.bias = model.predictions.bias
        for i, text in enumerate(TEXTS):
            # ALBERT was trained with types, which its tokenizer gives only when asked.
            typed = {"return_token_type_ids": True} if "albert" in name else {}
            inputs = tokenizer(*text, return_tensors="pt", **typed)
            result = model(**inputs, output_hidden_states=True)
            found[f"{name}/{i}/ids"] = inputs["input_ids"][0]
            found[f"{name}/{i}/states"] = result.hidden_states[-1][0, :, :: 1 if small else EVERY]
            if small:
                found[f"{name}/{i}/logits"] = result.logits[0]
        if not small:
            gap = f"The capital of France is {tokenizer.mask_token}."
            inputs = tokenizer(gap, return_tensors="pt")
            logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][0]
            found[f"{name}/gap_scores"], found[f"{name}/gap_ids"] = logits.softmax(0).topk(3)
    np.savez_compressed(HERE / "family.npz", **{key: x.numpy() for key, x in found.items()})
