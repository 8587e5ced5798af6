"""Prints what sentence-transformers makes of the jobs in a JSON file: losses, or vectors."""

import json
import pathlib
import sys

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from sentence_transformers.cross_encoder import losses as cross
from sentence_transformers.sentence_transformer import losses


def scaled_cosine(a, b):
    return 20 * util.pairwise_cos_sim(a, b)


LOSSES = {
    "in_batch": losses.MultipleNegativesRankingLoss,
    "cosent": losses.CoSENTLoss,
    "kl": lambda model: losses.DistillKLDivLoss(model, scaled_cosine),
    "margin_mse": lambda model: losses.MarginMSELoss(model, scaled_cosine),
    "pointwise": cross.BinaryCrossEntropyLoss,
    "listwise": cross.ListNetLoss,
}


def descend(job):
    """Gives the loss, and saves the model after a step of gradient descent at a rate of 1."""
    is_cross, columns, labels = (
        job["loss"] in ("pointwise", "listwise"),
        job["columns"],
        job["labels"],
    )
    model = (CrossEncoder if is_cross else SentenceTransformer)(job["folder"], device="cpu").eval()
    loss = LOSSES[job["loss"]](model)
    if job.get("widths"):
        loss = losses.MatryoshkaLoss(model, loss, job["widths"])
    if not is_cross:
        prompts = [job.get("prompts", [None] * 2)[i > 0] for i in range(len(columns))]
        columns = [model.preprocess(x, prompt=p) for x, p in zip(columns, prompts, strict=True)]
    labels = torch.tensor(labels)
    value = loss(columns, list(labels) if job["loss"] == "listwise" else labels)
    value.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    model.save(job["output"])
    return value.item()


def encode(job):
    model = SentenceTransformer(job["folder"], device="cpu", truncate_dim=job.get("width"))
    queries, documents = model.encode_query(job["queries"]), model.encode_document(job["documents"])
    scores = model.similarity(queries, documents)
    return {"queries": queries.tolist(), "documents": documents.tolist(), "scores": scores.tolist()}


def rank(job):
    return CrossEncoder(job["folder"], device="cpu").predict(job["pairs"]).tolist()


jobs = json.loads(pathlib.Path(sys.argv[1]).read_text())
print(json.dumps([globals()[job["do"]](job) for job in jobs]))
