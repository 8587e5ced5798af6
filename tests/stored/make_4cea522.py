"""Wrote `4cea522/`, and is run only with that released commit, on Linux:

    git worktree add ../released 4cea522
    PYTHONPATH=../released python tests/stored/make_4cea522.py

Each run names as few keys as a small model allows, so that it depends on that release's defaults.
"""

import contextlib
import json
import os
import pathlib
import shutil
import signal
from unittest import mock

# This sets up the environment, and so comes before JAX.
from making import (
    GONE,
    NAMES,
    PETS,
    RANDOM,
    VOCAB,
    command,
    export_workdirs,
    freezing,
    outcome,
    run_sweep,
    sentence,
    table,
    write,
    write_json,
)

# isort: split
import observe  # noqa: I001 (the keeper is that release's)

import bert_jax
from bert_jax.training.keeper import Keeper

SHAPE = {"model.layers": 1, "model.width": 8, "model.heads": 1, "model.mlp_width": 12}
# It takes two layers to have both a global and a local one.
MODERN = SHAPE | {"model.layers": 2, "model.heads": 2, "data.vocab_size": 290}
SUBJECTS = [*(f"the {pet}" for pet in PETS), *NAMES]


def sentences(count, who=None):
    return [sentence(who or RANDOM.choice(SUBJECTS)) for _ in range(count)]


def distinct(count, draw):
    """No text comes twice, since rounding would decide the ranks of equal predictions."""
    found = {}
    while len(found) < count:
        found[draw(len(found))] = None
    return list(found)


def write_lines(file, records):
    write(file, "".join(json.dumps(record) + "\n" for record in records))


def write_corpora():
    """They have what another cleaning would treat otherwise: repeats, and kinds of white space."""

    def with_repeats(documents):
        first, second, third = documents[:3]
        documents += [first, [*second[:-1], "who sat in rome?"], [x.upper() for x in third]]
        return [[*lines, "another text by ann."] for lines in documents]

    def paragraphs(count):
        return [" ".join(sentences(RANDOM.randint(1, 3))) for _ in range(count)]

    documents = with_repeats([paragraphs(24 if i % 10 == 1 else 3) for i in range(60)])
    breaks = ("\n", "\n\n", "\n    ", "\r\n", "\n\t")
    texts = [breaks[i % 5].join(lines) for i, lines in enumerate(documents)]
    write_lines("data/corpus.jsonl", [{"text": text} for text in texts])
    documents = with_repeats([sentences(150) for _ in range(9)])
    write("data/long.txt", "\n\n".join(map("\n".join, documents)) + "\n")
    for file in "data/corpus.jsonl", "data/long.txt":
        os.utime(file, ns=(observe.MTIME_NS, observe.MTIME_NS))


def write_tables():
    """Each has texts that are longer than its task's default length."""

    def note(i):
        return " ".join(sentences(30 if i % 24 == 0 else 1, SUBJECTS[i % 2]) + sentences(1))

    notes = distinct(96, note)
    table("data/classes.tsv", [("text", "label"), *((x, PETS[i % 2]) for i, x in enumerate(notes))])
    named = [{"text": x, "labels": [w for w in ("cat", "tom", "mat") if w in x]} for x in notes]
    write_lines("data/labels.jsonl", named)

    def annotated(count):
        text, spans = "", []
        for _ in range(count):
            who = RANDOM.choice(NAMES)
            spans.append({"start": len(text), "end": len(text) + len(who), "label": "PER"})
            text += f"{sentence(who)[:-1]} in old rome. "
            spans.append({"start": len(text) - 10, "end": len(text) - 2, "label": "LOC"})
        return {"text": text.strip(), "spans": spans}

    write_lines("data/spans.jsonl", [annotated(1 if i % 8 else 32) for i in range(24)])


def write_search_data():
    def document(i):
        return " ".join(sentences(90 if i % 50 == 0 else 2))

    documents = distinct(200, document)
    queries = [f"who {' '.join(text.split()[1:9])}?" for text in documents]
    table("data/pairs.tsv", [("query", "positive"), *zip(queries, documents, strict=True)])
    for name, texts in ("corpus", documents), ("queries", queries):
        records = [{"_id": f"{name[0]}{i}", "text": text} for i, text in enumerate(texts[:40])]
        write_lines(f"data/beir/{name}.jsonl", records)
    for name, numbers in ("train", range(38)), ("test", range(38, 40)):
        rows = [(f"q{i}", f"c{i}", 1) for i in numbers]
        table(f"data/beir/qrels/{name}.tsv", [("query-id", "corpus-id", "score"), *rows])
    write("data/documents.txt", "\n".join(documents[:6]) + "\n")
    write("data/queries.txt", "\n".join(queries[:2]) + "\n")


def write_sources():
    """Their weights are large, so that no two of their predictions are within rounding."""
    write(GONE / "vocab" / "vocab.txt", "\n".join(VOCAB) + "\n")
    keys = {"data.train": "data/corpus.jsonl", "data.max_length": 32}
    keys |= {"train.steps": 10, "train.batch_size": 8, "train.init_std": 0.4}
    observe.run("adapt", SHAPE | keys | {"vocab": str(GONE / "vocab")}, GONE / "bert")
    observe.run("modern:small", MODERN | keys | {"model.max_positions": 8192}, GONE / "modern")
    # `checkpoint.export` wrote this one.
    shutil.copytree(GONE / "modern" / "exports" / "10", "exports/base")
    keys = {"init": "exports/base", "data.train": "data/pairs.tsv", "data.max_length": 24}
    keys |= {"model.query_prompt": "who? ", "model.document_prompt": "text. "}
    keys |= {"model.pooling": "max", "model.matryoshka": (4,)}
    observe.run("embedding", keys, "scratch/prompted")
    bert_jax.export("scratch/prompted", "exports/prompted")
    asked = {"base": ["tokenize_lines", "fill_mask"], "prompted": ["embed"]}
    return {name: observe.model(f"exports/{name}", queries) for name, queries in asked.items()}


def runs():
    """For each workdir: its config, its keys, the step at which it is killed, and what to ask."""
    # Of the 20 steps, the last 4 have the decay, the falling mask rate, and the two later phases.
    modern = {"data.train": f"{observe.HERE}/data/corpus.jsonl", "data.row_lengths": (16, 64, 160)}
    modern |= MODERN | {"train.steps": 20, "train.batch_size": 512}
    longer = {
        "data.train": f"{observe.HERE}/data/long.txt",
        "train.steps": 6,
        "train.batch_size": 4,
    }
    logged = {"log.every": 1}
    bert = logged | {"init": str(GONE / "bert")}
    pairs = logged | {"init": str(GONE / "modern"), "data.train": "data/pairs.tsv"}
    # Its `init` stays, so a resume also compares that model with the stored digest.
    nothing_else = {"init": "exports/base", "data.train": "data/classes.tsv"}
    return {
        "modern": ("modern", logged | modern, 17, ["tokenize_lines", "fill_mask"]),
        "longer": ("longer", bert | longer, 4, ["fill_mask"]),
        "defaults": ("classify", nothing_else, 5, ["classify_longest"]),
        "multi_label": ("classify", bert | {"data.train": "data/labels.jsonl"}, 5, ["classify"]),
        "tagger": ("ner", bert | {"data.train": "data/spans.jsonl"}, 5, ["tag"]),
        "embedding": ("embedding", pairs, 2, ["embed_longest"]),
        "reranker": ("reranker", bert | {"data.dir": "data/beir"}, 3, ["rank"]),
    }


def write_killed(name, spec, keys, step):
    """The process gets a SIGTERM during that step, as when its machine is pre-empted."""
    watch = Keeper.observe

    def watch_and_kill(keeper, fetched_step, values):
        if fetched_step == step - 1:  # A step's values are fetched during the next one.
            signal.raise_signal(signal.SIGTERM)
        return watch(keeper, fetched_step, values)

    with (
        mock.patch.object(Keeper, "observe", watch_and_kill),
        contextlib.suppress(bert_jax.Stopped),
    ):
        observe.run(spec, keys, f"workdirs/{name}")
    assert max(map(int, os.listdir(f"workdirs/{name}/checkpoints"))) == step
    assert not os.path.exists(f"workdirs/{name}/results.json")


def continued(name, spec, keys, step, queries):
    copy = shutil.copytree(f"workdirs/{name}", pathlib.Path("scratch", name))
    model, before = observe.model(copy, queries), observe.weights(f"{copy}@{step}")
    assert all(model["answers"].values())
    found = outcome(copy, step, observe.run(spec, keys, copy))
    after = observe.weights(f"{copy}@{found['log'][-1]['step']}")
    call = {"config": spec, "keys": keys, "examples": {}, "step": step}
    found["distance"] = observe.distance(before, after)
    found["directions"] = observe.directions(before, after)
    return call | {"model": model} | found


def write_records():
    command(
        "prepare data/corpus.jsonl --vocab exports/base --output records --max-length 64 "
        "--dupe-factor 1 --no-nsp --workers 1"
    )
    keys = {"init": "exports/base", "data.dir": "records", "mode": "eval"}
    splits = {"dev": keys, "train": keys | {"data.dev": "records/train-*.tfrecord"}}
    return {
        split: {"keys": own, "results": observe.run("modern:small", own, f"scratch/{split}")}
        for split, own in splits.items()
    }


def write_vectors():
    found = {}
    for name in "embedding", "prompted":
        line = f"search exports/{name} data/documents.txt data/queries.txt --vectors vectors/{name}"
        command(f"{line} --output scratch/{name}.jsonl")
        found[name] = {"command": line, "lines": observe.read_lines(f"scratch/{name}.jsonl")}
    return found


def write_sweep():
    """Its data's path is relative, since a sweep refuses finished trials whose keys differ."""
    return run_sweep(
        f"sweep --init {GONE}/bert --tasks classify --output sweep "
        "--config.data.train=data/classes.tsv"
    )


@freezing("4cea522")
def main():
    write_corpora()
    write_tables()
    write_search_data()
    write_json("expected/sources.json", write_sources())
    write_json("expected/records.json", write_records())
    planned = runs()
    for name, (spec, keys, step, _) in planned.items():
        write_killed(name, spec, keys, step)
    write_json("expected/sweep.json", write_sweep())
    shutil.rmtree(GONE)
    for name, run in planned.items():
        write_json(f"expected/workdirs/{name}.json", continued(name, *run))
    exported = ("modern", "multi_label", "tagger", "embedding", "reranker")
    write_json("expected/exports.json", export_workdirs({n: planned[n][-1] for n in exported}))
    write_json("expected/vectors.json", write_vectors())


if __name__ == "__main__":
    main()
