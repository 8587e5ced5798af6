"""What training for search gains on real data, beside sentence-transformers with the same settings.

    python benchmarks/search.py --scifact DIR --squad TRAIN DEV --output DIR --peer-python PYTHON

A run whose results are in the output folder is not run again. The peer needs
`sentence-transformers[train]`.
"""

import argparse
import json
import pathlib
import subprocess
import sys

MINILM, TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SCORES = "ndcg_at_10", "mrr_at_10", "recall_at_100"


def once(name, command):
    if not (file := args.output / name / "results.json").exists():
        subprocess.run(list(map(str, command)), check=True)
    scores = json.loads(file.read_text())["test"]
    for prefix in ("", "first_stage_", "bm25_"):
        if prefix + SCORES[0] in scores:
            cells = (f"{scores[prefix + score]:.2f}" for score in SCORES)
            print("|", " | ".join([name, prefix.strip("_"), *cells]), "|", flush=True)


def ours(name, config="embedding", **keys):
    flags = (f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items())
    main = sys.executable, "-m", "bert_jax.main"
    once(name, [*main, f"--config={config}", f"--workdir={args.output / name}", *flags])


def trained(name, init, train, test, size, rate):
    """One epoch on each side. The settings were fixed before any score was seen."""
    for seed in args.seeds:
        keys = {"data__dir" if test.is_dir() else "data__test": test, "data__train": train}
        keys |= {"train__batch_size": size, "optimizer__learning_rate": rate}
        keys |= {"train__epochs": 1, "data__dev_share": 0}
        if "ours" in args.sides:
            ours(f"{name}-{seed}", init=init, seed=seed, data__max_length=256, **keys)
        if "peer" in args.sides:
            script, own = pathlib.Path(__file__).with_name("peer_search.py"), f"{name}-peer-{seed}"
            given = init, train, test, size, rate, seed, args.output / own
            once(own, [args.peer_python, script, *given])


def mined(source, negatives):
    if not (file := args.output / f"{source.stem}-mined.jsonl").exists():
        flags = f"--negatives={negatives}", f"--output={file}"
        subprocess.run(
            [sys.executable, "-m", "bert_jax", "mine", "bm25", source, *flags], check=True
        )
    return file


def questions(path):
    """Each question with its paragraph."""
    articles = json.loads(path.read_bytes())["data"]
    rows = (
        json.dumps({"query": question["question"], "positive": paragraph["context"]}) + "\n"
        for article in articles
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    )
    (file := args.output / f"{path.stem}.jsonl").write_text("".join(rows))
    return file


def scifact():
    ours("scifact-before", init=MINILM, mode="eval", data__dir=args.scifact)
    trained("scifact", MINILM, mined(args.scifact, 1), args.scifact, 32, 5e-5)


def squad():
    train, dev = map(questions, args.squad)
    ours("squad-before", init=TINY, mode="eval", data__test=dev, data__max_length=256)
    trained("squad", TINY, train, dev, 64, 3e-4)


def rerank():
    """The released MiniLM's best ten, by the released reranker and after training by default."""
    ours("scifact-before", init=MINILM, mode="eval", data__dir=args.scifact)
    first = args.output / "scifact-before/test_run.trec"
    keys = {"data__dir": args.scifact, "data__first_stage": first, "data__candidates": 10}
    ours("scifact-reranked", "reranker", init=RERANKER, mode="eval", **keys)
    ours(
        "scifact-reranked-256", "reranker", init=RERANKER, mode="eval", data__max_length=256, **keys
    )
    ours("scifact-reranker", "reranker", init=RERANKER, data__train=mined(args.scifact, 1), **keys)


WORKS = {work.__name__: work for work in (scifact, squad, rerank)}
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
add = parser.add_argument
add("--scifact", type=pathlib.Path, required=True, help="BEIR's folder")
add("--squad", type=pathlib.Path, nargs=2, required=True, metavar=("TRAIN", "DEV"))
add("--output", type=pathlib.Path, required=True)
add("--peer-python", required=True)
add("--works", nargs="+", choices=WORKS, default=list(WORKS))
add("--sides", nargs="+", choices=("ours", "peer"), default=("ours", "peer"))
add("--seeds", nargs="+", type=int, default=(0, 1, 2))
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)
for work in args.works:
    WORKS[work]()
