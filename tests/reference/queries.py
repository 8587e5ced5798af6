"""Writes `queries.json`: what transformers and sentence-transformers answer. It needs both.

python tests/reference/queries.py
"""

import json
import pathlib

import sentence_transformers
import torch
import transformers as hf

HERE = pathlib.Path(__file__).parent
PAIR = ["a cat", "by the log."]
SENTENCE = "the cat sat on a mat. a dog ran by the log."
PASSAGES = [
    "How long is the Danube?",
    "Bread needs flour, water and time.",
    "The Danube flows for 2,850 km to the Black Sea.",
    "Vienna lies on a river. " * 50,
]


def outputs(name, kind, *texts, **options):
    inputs = hf.BertTokenizer.from_pretrained(HERE / name)(
        *texts, return_offsets_mapping=True, return_tensors="pt"
    )
    model = kind.from_pretrained(HERE / name, attn_implementation="eager").eval()
    wanted = ["input_ids"] + ["token_type_ids"] * (model.config.model_type == "bert")
    return model(**{key: inputs[key] for key in wanted}, **options), inputs, model.config


def best_answer():
    """Every span of the context, with the probabilities over it and [CLS]."""
    result, inputs, _ = outputs("distilled_span", hf.AutoModelForQuestionAnswering, *PAIR)
    places = [0] + [i for i, side in enumerate(inputs.sequence_ids()) if side == 1]
    starts, ends = (x[0, places].softmax(0) for x in (result.start_logits, result.end_logits))
    pairs = [(i, j) for i in range(1, len(places)) for j in range(i, len(places))]
    i, j = max(pairs, key=lambda pair: starts[pair[0]] * ends[pair[1]])
    offsets = inputs["offset_mapping"][0, places].tolist()
    start, end = offsets[i][0], offsets[j][1]
    return {
        "text": PAIR[1][start:end],
        "start": start,
        "end": end,
        "score": float(starts[i] * ends[j]),
    }


torch.set_grad_enabled(False)
whole, _, _ = outputs(
    "pretraining", hf.BertForPreTraining, *PAIR, output_hidden_states=True, output_attentions=True
)
classes, _, config = outputs("distilled_classifier", hf.AutoModelForSequenceClassification, *PAIR)
tagger = hf.pipeline("ner", str(HERE / "tagger"), aggregation_strategy="first", device="cpu")
embedder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
ranker = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
known = {
    "pair": PAIR,
    "hidden_states": torch.cat(whole.hidden_states),
    "attentions": torch.cat(whole.attentions),
    "next_sentence": whole.seq_relationship_logits[0].softmax(0)[0],
    "classes": {config.id2label[i]: p for i, p in enumerate(classes.logits[0].softmax(0))},
    "answer": best_answer(),
    "sentence": SENTENCE,
    "entities": [[e["start"], e["end"], e["entity_group"]] for e in tagger(SENTENCE)],
    "passages": PASSAGES,
    "embeddings": embedder.encode(PASSAGES)[:, :16],
    "ranks": ranker.rank(PASSAGES[0], PASSAGES[1:]),
}
text = json.dumps(known, default=lambda value: value.tolist())
(HERE / "queries.json").write_text(
    json.dumps(json.loads(text, parse_float=lambda x: round(float(x), 7))) + "\n"
)
