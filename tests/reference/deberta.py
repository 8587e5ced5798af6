"""Writes deberta.npz: what transformers makes of a released DeBERTa-v3.

Run it with torch and transformers installed.
"""

import pathlib

import numpy as np

NAME = "cross-encoder/nli-deberta-v3-xsmall"
PLACES = ["Zürich", "Lagos", "Osaka", "Quito", "Perth", "Tromsø", "Cairo"]
# Of about 20, 200 and 500 tokens.
PAIRS = [
    (
        " ".join(
            f"In {1820 + 7 * i}, {PLACES[i % 7]} sent {i + 3} tons  of salt." for i in range(n)
        ),
        " Osaka sent ﬁne salt.\u200b",
    )
    for n in (1, 19, 48)
]
# The numbers of a state that are kept, so that the file is small.
EVERY = 32

if __name__ == "__main__":
    import torch
    import transformers as hf

    torch.set_grad_enabled(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME)
    model, found = hf.AutoModelForSequenceClassification.from_pretrained(NAME).eval(), {}
    for i, pair in enumerate(PAIRS):
        inputs = tokenizer(*pair, return_tensors="pt")
        result = model(**inputs, output_hidden_states=True)
        found[f"{i}/ids"], found[f"{i}/scores"] = (
            inputs["input_ids"][0],
            result.logits[0].softmax(0),
        )
        found[f"{i}/states"] = result.hidden_states[-1][0, :, ::EVERY]
    file = pathlib.Path(__file__).with_suffix(".npz")
    np.savez_compressed(file, **{key: x.numpy() for key, x in found.items()})
