"""sentence-transformers' own trainer and evaluator: MODEL TRAIN TEST BATCH RATE SEED OUTPUT."""

import collections
import json
import pathlib
import random
import sys

import datasets
import sentence_transformers as st
from sentence_transformers.sentence_transformer import evaluation, losses

name, train, test, size, rate, seed, output = sys.argv[1:]


def rows(file):
    return [json.loads(line) for line in pathlib.Path(file).read_bytes().splitlines()]


relevant = collections.defaultdict(set)
if (test := pathlib.Path(test)).is_dir():
    corpus = {r["_id"]: f"{r['title']} {r['text']}" for r in rows(test / "corpus.jsonl")}
    queries = {row["_id"]: row["text"] for row in rows(test / "queries.jsonl")}
    for query, document, _ in map(
        str.split, (test / "qrels/test.tsv").read_text().splitlines()[1:]
    ):
        relevant[query].add(document)
else:
    corpus, queries = ({row[k]: row[k] for row in rows(test)} for k in ("positive", "query"))
    for row in rows(test):
        relevant[row["query"]].add(row["positive"])

model = st.SentenceTransformer(name, device="cpu")
model.max_seq_length = 256
settings = st.SentenceTransformerTrainingArguments(
    output,
    num_train_epochs=1,
    per_device_train_batch_size=int(size),
    learning_rate=float(rate),
    warmup_steps=0.1,
    weight_decay=0.01,
    adam_epsilon=1e-6,
    seed=int(seed),
    batch_sampler="no_duplicates",
    save_strategy="no",
    report_to="none",
)
# It takes no empty cell, so a row without a negative gets a random one.
table, rng = rows(train), random.Random(0)
others = [row["negative_1"] for row in table if row.get("negative_1")]
filled = [{key: text or rng.choice(others) for key, text in row.items()} for row in table]
pairs, loss = datasets.Dataset.from_list(filled), losses.MultipleNegativesRankingLoss(model)
st.SentenceTransformerTrainer(model, settings, pairs, loss=loss).train()
evaluator = evaluation.InformationRetrievalEvaluator(
    queries, corpus, relevant, precision_recall_at_k=[100], batch_size=8
)
found = evaluator(model)
scores = {
    key.replace("@", "_at_"): 100 * found[f"cosine_{key}"]
    for key in ("ndcg@10", "mrr@10", "recall@100")
}
pathlib.Path(output, "results.json").write_text(json.dumps({"test": scores}))
