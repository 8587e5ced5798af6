"""Writes modern.npz: what transformers and sentence-transformers make of two newer releases.

Run it with torch and both of them installed.
"""

import pathlib

import numpy as np

MODERNBERT, MPNET = "answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"
GAP = "The capital of France is [MASK]."
PLACES = ["Zürich", "Lagos", "Osaka", "Quito", "Perth", "Tromsø", "Cairo"]
GOODS = ["timber", "salt", "copper wire", "rice", "glass"]
# Of about 50, 600 and 2,000 tokens.
TEXTS = [
    " ".join(
        f"In {1820 + 7 * i % 190}, {PLACES[i % 7]} sent {i + 3} tons of {GOODS[i % 5]} to "
        f"{PLACES[(3 * i + 1) % 7]} by rail."
        for i in range(sentences)
    )
    for sentences in (3, 33, 110)
]
# The numbers of a state that are kept, so that the file is small.
EVERY = 64

if __name__ == "__main__":
    import torch
    import transformers as hf
    from sentence_transformers import SentenceTransformer

    torch.set_grad_enabled(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODERNBERT)
    model = hf.AutoModelForMaskedLM.from_pretrained(MODERNBERT).eval()
    found = {"vectors": SentenceTransformer(MPNET).encode(TEXTS, convert_to_tensor=True)}
    for i, text in enumerate(TEXTS):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        found |= {f"{i}/ids": ids[0], f"{i}/states": model.model(ids)[0][0, :, ::EVERY]}
    ids = tokenizer(GAP, return_tensors="pt")["input_ids"]
    logits = model(ids).logits[ids == tokenizer.mask_token_id][0]
    found["gap_scores"], found["gap_ids"] = logits.softmax(0).topk(3)
    file = pathlib.Path(__file__).with_suffix(".npz")
    np.savez_compressed(file, **{key: x.numpy() for key, x in found.items()})
