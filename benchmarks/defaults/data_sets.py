"""Public data sets, written as the files that a user would bring: one to train on, one to test."""

import collections
import csv
import dataclasses
import gzip
import json
import pathlib
import random
from collections.abc import Callable
from typing import Any

Rows = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class DataSet:
    kind: str
    config: str
    # The score to compare.
    score: str
    # From the folder of the data to its training rows and its test rows.
    read: Callable[[pathlib.Path], tuple[Rows, Rows]]
    # Whether the rules for the defaults were chosen with it.
    chose_rules: bool = False


def _table(file: pathlib.Path, **options: Any) -> Rows:
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, **options))


def _tsv(file: pathlib.Path, **options: Any) -> Rows:
    return _table(file, delimiter="\t", quoting=csv.QUOTE_NONE, **options)


def _json_lines(file: pathlib.Path) -> Rows:
    return [json.loads(line) for line in file.read_text().split("\n") if line]


def _picked(rows: Rows, **columns: str) -> Rows:
    return [{name: row[column] for name, column in columns.items()} for row in rows]


def _glue(name: str, **columns: str) -> Callable[[pathlib.Path], tuple[Rows, Rows]]:
    def read(data: pathlib.Path) -> tuple[Rows, Rows]:
        train, dev = (_tsv(data / name / f"{split}.tsv") for split in ("train", "dev"))
        return _picked(train, **columns), _picked(dev, **columns)

    return read


def _banking(data: pathlib.Path) -> tuple[Rows, Rows]:
    train, test = (_table(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    columns = {"text": "text", "label": "category"}
    return _picked(train, **columns), _picked(test, **columns)


def _banking_few(data: pathlib.Path) -> tuple[Rows, Rows]:
    train, test = _banking(data)
    by_label = collections.defaultdict(list)
    for row in _shuffled(train):
        by_label[row["label"]].append(row)
    return [row for rows in by_label.values() for row in rows[:8]], test


def _hyperpartisan(data: pathlib.Path) -> tuple[Rows, Rows]:
    train, test = (_json_lines(data / "hyperpartisan" / f"{x}.jsonl") for x in ("train", "test"))
    return _picked(train, text="text", label="label"), _picked(test, text="text", label="label")


def _contracts(data: pathlib.Path) -> tuple[Rows, Rows]:
    def rows(*files: str) -> Rows:
        found = []
        for file in files:
            stored = json.loads((data / "contract_nli" / file).read_text())
            for document in stored["documents"]:
                for name, answer in document["annotation_sets"][0]["annotations"].items():
                    claim = stored["labels"][name]["hypothesis"]
                    found.append(
                        {
                            "premise": document["text"],
                            "hypothesis": claim,
                            "label": answer["choice"],
                        }
                    )
        return found

    return rows("train_50docs.json"), rows("dev.json")


def _emotions(data: pathlib.Path) -> tuple[Rows, Rows]:
    names = (data / "goemotions" / "labels.txt").read_text().split()

    def rows(split: str) -> Rows:
        table = _tsv(data / "goemotions" / f"{split}.tsv", fieldnames=["text", "labels", "id"])
        return [
            {"text": row["text"], "labels": [names[int(i)] for i in row["labels"].split(",")]}
            for row in table
        ]

    return rows("train"), rows("test")


def _sentences(text: str, word: int, tag: int) -> Rows:
    blocks = [
        [line.split("\t" if "\t" in line else " ") for line in block.split("\n") if line.strip()]
        for block in text.replace("\n\t\n", "\n\n").split("\n\n")
    ]
    if word:  # CoNLL-U, whose other lines are comments and contractions.
        blocks = [[fields for fields in block if fields[0].isdigit()] for block in blocks]
    return [
        {"tokens": [fields[word] for fields in block], "tags": [fields[tag] for fields in block]}
        for block in blocks
        if block and block[0][0] != "-DOCSTART-"
    ]


def _wnut(data: pathlib.Path) -> tuple[Rows, Rows]:
    files = (data / "ner" / "wnut17" / x for x in ("wnut17train.conll", "emerging.dev.conll"))
    train, test = (_sentences(file.read_text(), 0, -1) for file in files)
    return train, test


def _treebank(data: pathlib.Path) -> tuple[Rows, Rows]:
    train = gzip.decompress((data / "ud_ewt" / "en_ewt-ud-train.conllu.gz").read_bytes()).decode()
    test = (data / "ud_ewt" / "en_ewt-ud-test.conllu").read_text()
    return _sentences(train, 1, 3), _sentences(test, 1, 3)


def _prodigy(data: pathlib.Path) -> tuple[Rows, Rows]:
    files = (data / "ner_spans" / f"prodigy_fashion_brands_{x}.jsonl" for x in ("training", "eval"))
    train, test = map(_json_lines, files)
    return train, test


def _wikigold_spans(data: pathlib.Path) -> tuple[Rows, Rows]:
    rows = []
    text = (data / "ner" / "wikigold" / "wikigold.conll.txt").read_text()
    for sentence in _sentences(text, 0, -1):
        spans: Rows = []
        start, before = 0, "O"
        for word, tag in zip(sentence["tokens"], sentence["tags"], strict=True):
            if tag != "O" and tag == before:
                spans[-1]["end"] = start + len(word)
            elif tag != "O":
                spans.append({"start": start, "end": start + len(word), "label": tag[2:]})
            start, before = start + len(word) + 1, tag
        rows.append({"text": " ".join(sentence["tokens"]), "spans": spans})
    return rows[:-400], rows[-400:]


_PAIR = {"sentence1": "#1 String", "sentence2": "#2 String", "label": "Quality"}
_QUESTION = {"sentence1": "question", "sentence2": "sentence", "label": "label"}
_SCORED = {"sentence1": "sentence1", "sentence2": "sentence2", "score": "score"}

DATA_SETS = {
    "banking77": DataSet("classes", "classify", "accuracy", _banking, True),
    "banking77-8": DataSet("classes", "classify", "accuracy", _banking_few, True),
    "hyperpartisan": DataSet("long texts", "classify", "accuracy", _hyperpartisan, True),
    "mrpc": DataSet("pairs", "classify", "accuracy", _glue("glue/MRPC", **_PAIR), True),
    "wnut17": DataSet("tags", "ner", "f1", _wnut, True),
    "prodigy": DataSet("spans", "ner", "f1", _prodigy, True),
    "sst2": DataSet(
        "classes", "classify", "accuracy", _glue("glue/SST-2", text="sentence", label="label")
    ),
    "stsb": DataSet("numbers", "classify", "pearson", _glue("glue/STS-B", **_SCORED)),
    "goemotions": DataSet("several labels", "classify", "f1", _emotions),
    "contracts": DataSet("long texts", "classify", "accuracy", _contracts),
    "qnli": DataSet("pairs", "classify", "accuracy", _glue("glue_rebuilt/QNLI", **_QUESTION)),
    "ewt": DataSet("tags", "ner", "accuracy", _treebank),
    "wikigold": DataSet("spans", "ner", "f1", _wikigold_spans),
}


def _shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))


def _labels(row: dict[str, Any]) -> set[str]:
    return set(row.get("labels", ()))


def write(spec: str, data: pathlib.Path, output: pathlib.Path) -> tuple[DataSet, pathlib.Path]:
    """`spec` is NAME, NAME:ROWS for a sample to train on, or NAME:ROWS:TEST_ROWS.

    The folder that it gives has train.jsonl and test.jsonl.
    """
    name, *counts = spec.split(":")
    data_set, folder = DATA_SETS[name], output / spec.replace(":", "_")
    if not (folder / "test.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        splits = dict(zip(("train", "test"), data_set.read(data), strict=True))
        for split, count in zip(splits, counts, strict=False):
            splits[split] = _shuffled(splits[split])[: int(count)]
        known = set().union(*map(_labels, splits["train"]))  # A sample may lack a rare label.
        splits["test"] = [row for row in splits["test"] if _labels(row) <= known]
        for split, rows in splits.items():
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    return data_set, folder
