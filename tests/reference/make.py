"""Writes the reference outputs that the tests compare with. Needs torch and transformers.

    python tests/reference/make.py

Small random models go in folders, with their outputs and gradients in `expected.npz`. For released
models, `released.npz` holds a few outputs.
"""

import pathlib

import numpy as np
import torch
import transformers as hf

HERE = pathlib.Path(__file__).parent
LETTERS = "abcdefghijklmnopqrstuvwxyz"
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *LETTERS, *(f"##{c}" for c in LETTERS)]
BERT = {
    "vocab_size": 64,  # Padded past the vocabulary's 58.
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
}
DISTILBERT = {"vocab_size": 64, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
DISTILBERT |= {"max_position_embeddings": 64}
TAGS = {"id2label": {0: "O", 1: "I-X", 2: "B-X"}}
MOODS = {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}}
MODELS = {
    "pretraining": (hf.BertForPreTraining, hf.BertConfig(**BERT)),
    "tagger": (hf.BertForTokenClassification, hf.BertConfig(**BERT, **TAGS, hidden_act="gelu_new")),
    "distilled_classifier": (
        hf.DistilBertForSequenceClassification,
        hf.DistilBertConfig(**DISTILBERT, **MOODS),
    ),
    "distilled_span": (hf.DistilBertForQuestionAnswering, hf.DistilBertConfig(**DISTILBERT)),
}
TEXTS = ["The capital of France is [MASK].", "Zoë didn't buy 3 [MASK] in São Paulo; she [MASK]."]


def small_models():
    random = np.random.RandomState(0)
    lengths, first_lengths = np.array([14, 9, 6]), np.array([6, 4, 3])
    real = np.arange(14) < lengths[:, None]
    ids = random.randint(5, len(VOCAB), (3, 14)) * real
    types = ((np.arange(14) >= first_lengths[:, None]) & real).astype(int)
    mlm = np.full((3, 14), -100)
    mlm[:, [1, 4]] = random.randint(5, len(VOCAB), (3, 2))
    labels = {
        "pretraining": {"labels": mlm, "next_sentence_label": np.array([1, 0, 1])},
        "tagger": {},
        "distilled_classifier": {},
        "distilled_span": {},
    }
    out = {"ids": ids, "types": types, "lengths": lengths, "first_lengths": first_lengths}
    out |= labels["pretraining"]
    for name, (kind, config) in MODELS.items():
        torch.manual_seed(0)
        model = kind(config).eval()
        with torch.no_grad():  # The usual small weights and zero biases would hide mistakes.
            for parameter in model.parameters():
                parameter.add_(0.25 * torch.randn_like(parameter))
        model.save_pretrained(HERE / name)
        (HERE / name / "vocab.txt").write_text("\n".join(VOCAB) + "\n")
        inputs = {"input_ids": ids, "attention_mask": real.astype(int), **labels[name]}
        if config.model_type == "bert":
            inputs["token_type_ids"] = types
        result = model(**{k: torch.tensor(v) for k, v in inputs.items()}, output_hidden_states=True)
        out[f"{name}/hidden_states"] = torch.stack(result.hidden_states).detach()
        out |= {f"{name}/{key}": v.detach() for key, v in result.items() if torch.is_tensor(v)}
        if labels[name]:
            result.loss.backward()
            out |= {f"gradient/{key}": value.grad for key, value in model.named_parameters()}
    np.savez_compressed(HERE / "expected.npz", **{k: np.asarray(v) for k, v in out.items()})


@torch.no_grad()
def released_models():
    name = "google-bert/bert-base-uncased"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.BertForPreTraining.from_pretrained(name).eval()
    out = {"texts": TEXTS}
    for i, text in enumerate(TEXTS):
        inputs = tokenizer(text, return_tensors="pt")
        result = model(**inputs)
        plain = tokenizer(text.replace("[MASK]", "here"), return_tensors="pt")
        masks = inputs["input_ids"][0] == tokenizer.mask_token_id
        top = result.prediction_logits[0, masks].softmax(-1).topk(50)
        out |= {
            f"{i}/ids": inputs["input_ids"][0],
            f"{i}/plain_ids": plain["input_ids"][0],
            f"{i}/hidden": model.bert(**plain).last_hidden_state[0],
            f"{i}/top_ids": top.indices,
            f"{i}/top_scores": top.values,
            f"{i}/nsp": result.seq_relationship_logits[0].softmax(-1),
        }
    np.savez_compressed(HERE / "released.npz", **{k: np.asarray(v) for k, v in out.items()})


if __name__ == "__main__":
    small_models()
    released_models()
