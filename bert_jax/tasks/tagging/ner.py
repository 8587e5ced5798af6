"""A tag for each word (section 5.3): named entities, parts of speech, or any other."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import rules
from bert_jax.data import splitting
from bert_jax.data.packing import row_length
from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.heads.registry import model_of
from bert_jax.io.columns import Columns, ColumnSpec
from bert_jax.io.datasets.conll import read_tfds_conll
from bert_jax.io.datasets.spans import Annotated
from bert_jax.io.datasets.tagged import read_tagged
from bert_jax.io.labels import find_classes, read_names
from bert_jax.io.memory import InMemory
from bert_jax.io.tables import File, format_of
from bert_jax.model.encoder import Batch
from bert_jax.model.pooling import by_example
from bert_jax.scoring.entities import tags_of_model
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning, held_out, losses
from bert_jax.tasks.common import teacher as teaching
from bert_jax.tasks.common.class_weights import class_weights
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.tagging import tagged_words
from bert_jax.tasks.tagging.tagged_split import make_split
from bert_jax.tasks.tagging.tagged_words import Document, sentences_of
from bert_jax.tasks.tagging.taught_tags import raw_texts, taught_split
from bert_jax.training.task import Outline, Task, weighted

# Parts of a file's name that are tried after the usual names. CoNLL-2003 has testa and testb.
_PARTS = {"train": ("train",), "dev": ("testa", "dev", "valid", "eval"), "test": ("testb", "test")}


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.data.max_length - 2 * config.data.context < 10:
        raise UserError("data.max_length leaves no room beside the context. Lower data.context.")
    if config.mode != "train" and not source.head.labels:
        raise UserError(f"{source.name} has no tagger. Set init to a model fine-tuned for tagging.")
    teacher = teaching.named_in(config)
    documents, is_held_out = _read_splits(config, source)
    sentences = [s for own in documents.values() for s in sentences_of(own)]
    known = (
        {tag for s in sentences for tag in s.written}
        if config.mode == "train"
        else _without_special(source.head.labels)
    )
    tagged_words.to_bio(sentences, known)
    head = dataclasses.replace(source.head, kind="tagger")
    if config.mode == "train":
        # A rare type may have all of its entities among the held-out documents.
        own = sentences if is_held_out else sentences_of(documents["train"])
        names = find_classes([word for sentence in own for word in sentence.words])
        # Dev may have a long entity of a type that is always one word in train.
        if all(tag == "O" or tag[:2] in ("B-", "I-") for tag in names):
            names = ("O", *sorted({f"{p}-{tag[2:]}" for tag in names if tag != "O" for p in "BI"}))
        labels = finetuning.labels_in_use(config, source, names)
        labels = teaching.labels_of(teacher, names) if teacher else labels
        text, label = ((name,) if name else () for name in (config.data.text, config.data.label))
        pieces = bool(sentences[0].annotated)
        head = Head("tagger", labels, text_columns=text, label_columns=label, tags_pieces=pieces)

    identities = {split: _identities(own) for split, own in documents.items()}

    def make_test(labelled: bool) -> finetuning.Split:
        found = _read(config, source, "test", labelled)
        if labelled:
            tagged_words.to_bio(sentences_of(found), known)
            identities["test"] = _identities(found)
        return make_split(config, source, folder, "test", found, head.labels, labelled)

    splits = {
        s: make_split(config, source, folder, s, d, head.labels) for s, d in documents.items()
    }
    splits = finetuning.with_test(config, splits, make_test)
    tags = splits["train"].labels[splits["train"].labels >= 0] if "train" in splits else None
    if teacher:
        more = _read(config, source, "unlabelled", False) if config.data.unlabelled else []
        labelled = identities["train"] + identities.get("dev", [])
        more = list(itertools.compress(more, teaching.unseen(_identities(more), labelled)))
        splits["train"] = taught_split(
            config, source, teacher, folder, splits["train"], [*documents["train"], *more]
        )
        identities["train"] += _identities(more)
    task = _task(config, source, head, splits, tags)
    return held_out.with_overlap(task, source, identities)


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    make = functools.partial(
        _task, config, source, Head("tagger", source.head.labels or ("O",) * 9)
    )
    tags = np.zeros(row_length(config.data.max_length), np.int32)
    return finetuning.outline(config, device_count, tags, make)


def _task(
    config: ConfigDict,
    source: Source,
    head: Head,
    splits: Mapping[str, finetuning.Split],
    tags: np.ndarray | None = None,
) -> Task:
    """`tags` are those of the labelled training words."""
    weights = class_weights(config.train.class_weights, head.labels, tags)
    loss = functools.partial(_loss, weights=weights)
    is_plain = not config.objective.teacher
    return finetuning.make_task(
        config,
        model_of(source.config, head),
        functools.partial(losses.taught, loss, config.objective.temperature),
        splits,
        "f1" if tags_of_model(head.labels) else "accuracy",
        slots=16,
        head=head,
        trivial_loss=losses.baseline(tags, weights) if tags is not None and is_plain else 0,
    )


def _loss(logits: jax.Array, batch: Batch, weights: losses.Weights) -> losses.Loss:
    """Labels are [rows, slots, length]: a word's tag at its first piece, and -1 elsewhere.

    A teacher's have a probability for each tag, and zeros elsewhere. The output is the likeliest
    tag and its probability.
    """
    logits, _ = by_example(logits, batch)
    each, counted = losses.cross_entropy(logits, batch["labels"], weights)
    counted *= batch["example_weights"][..., None]
    output = jnp.stack([logits.argmax(-1), jax.nn.softmax(logits).max(-1)], axis=-1)
    return weighted(each, counted), output


def _without_special(labels: Sequence[str]) -> list[str]:
    scheme = tags_of_model(labels)
    return [label for label in labels if scheme.get(label) != "O" or label.upper() == "O"]


def _identities(documents: Sequence[Document]) -> list[splitting.Identity]:
    words = ([word.fields[0] for s in document for word in s.words] for document in documents)
    return list(map(splitting.of_words, words))


def _read_splits(config: ConfigDict, source: Source) -> tuple[dict[str, list[Document]], bool]:
    """The splits, and whether dev was drawn from the training data."""
    is_held_out = False

    def read(split: str, required: bool) -> list[Document]:
        return _read(config, source, split, required=required)

    def hold_out(documents: list[Document]) -> np.ndarray:
        nonlocal is_held_out
        is_held_out = True
        firsts = [document[0] for document in documents]
        rows = [first.annotated.row if first.annotated else first.words[0] for first in firsts]
        groups = held_out.groups_of(config, _files(config, "train"), rows)
        identities = _identities(documents)
        return held_out.held_out(config, source, rows[0].origin, identities, groups=groups)

    splits = held_out.train_and_dev(config, read, hold_out)
    return splits, is_held_out


def _files(config: ConfigDict, split: str, required: bool = True) -> list[File]:
    if config.data[split]:
        return finetuning.split_files(config, split)
    patterns = [f"{stem}.*" for stem in finetuning.STEMS[split]]
    patterns += [f"*{part}*{end}" for part in _PARTS[split] for end in (".conllu", "")]
    return finetuning.split_files(config, split, patterns, required)


def _read(
    config: ConfigDict, source: Source, split: str, labelled: bool = True, required: bool = True
) -> list[Document]:
    data, tokenizer = config.data, source.tokenizer
    column = data.column if labelled else None
    if not finetuning.names_files(config):
        return tagged_words.from_words(read_tfds_conll(split, column), tokenizer)
    trained = Head() if config.mode == "train" else source.head
    usual = Columns(trained.text_columns, trained.label_columns)
    wanted = ColumnSpec(data.text, "", data.label if labelled else None, usual)
    names, documents = read_names(data.label_names, data.encoding), []
    # A model that learnt from a CoNLL file may be scored on any other kind.
    is_inherited = config.mode != "train" and column == source.data.settings.get("column")
    for file in _files(config, split, required):
        if column and not is_inherited and format_of(file) != "text":
            raise UserError(f"data.column is for CoNLL files. For {file}, set data.label.")
        found: Any = raw_texts(file) if split == "unlabelled" else None
        found = read_tagged(file, column, wanted, names) if found is None else found
        if found and isinstance(found[0], Annotated):
            documents += tagged_words.from_spans(found, tokenizer, labelled)
        else:
            documents += tagged_words.from_words(found, tokenizer)
    if split != "unlabelled" and len({bool(document[0].annotated) for document in documents}) > 1:
        raise UserError(f"data.{split} mixes files of spans and of words. Name one kind.")
    return documents


def _entry(fields: list[Any], labelled: bool) -> str:
    rows = zip(*fields, strict=True) if labelled else ([word] for word in fields)
    lines = [list(map(str, row)) for row in rows]
    if not lines or any(len(x) != 1 + labelled or "\t".join(x).split() != x for x in lines):
        raise ValueError
    return "".join("\t".join(line) + "\n" for line in lines)


TASK = TaskKind(
    build,
    outline,
    budget=lambda draft, _: rules.TAUGHT_TAGS if draft["objective.teacher"] else rules.TAGS,
    in_memory=InMemory("(words, tags), where no word is empty or has a space", _entry, "conll"),
    lists_mistakes=True,
)
