"""A tag for each word (section 5.3): named entities, parts of speech, or any other."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data.packing import row_length
from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.heads.kinds import model_of
from bert_jax.heads.tagger import word_windows
from bert_jax.model.encoder import Batch
from bert_jax.model.heads import by_example
from bert_jax.readers.conll import Document, Sentence, read_conll, read_tfds_conll
from bert_jax.readers.labels import class_ids, find_classes
from bert_jax.scoring.entities import entity_scores, is_entity_tag, to_bio
from bert_jax.storage.source import Source
from bert_jax.tasks import finetuning, losses
from bert_jax.training.task import Outline, Task, weighted

# Parts of a file's name that are tried after the usual names. CoNLL-2003 has testa and testb.
_PARTS = {"train": ("train",), "dev": ("testa", "dev", "valid"), "test": ("testb", "test")}

_log = logging.getLogger(__name__)


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.data.max_length - 2 * config.data.context < 10:
        raise UserError("data.max_length leaves no room beside the context. Lower data.context.")
    documents = {s: found for s in finetuning.wanted_splits(config) if (found := _read(config, s))}
    if config.mode == "train":
        tags = find_classes(
            [word for sentence in _sentences(documents["train"]) for word in sentence]
        )
        # Dev may have a long entity of a type that is always one word in train.
        if all(map(is_entity_tag, tags)):
            tags = ("O", *sorted({f"{p}-{tag[2:]}" for tag in tags if tag != "O" for p in "BI"}))
        labels = finetuning.labels_in_use(config, source, tags)
    elif not (labels := source.labels):
        raise UserError(f"{source.name} has no tagger. Set init to a model fine-tuned for tagging.")

    splits = {s: _make_split(config, source, folder, s, d, labels) for s, d in documents.items()}
    best_by = "f1" if all(map(is_entity_tag, labels)) else "accuracy"
    return _task(config, source, labels, best_by, splits)


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    make = functools.partial(_task, config, source, source.labels or ("O",) * 9, "")
    tags = np.zeros(row_length(config.data.max_length), np.int32)
    return finetuning.outline(config, device_count, tags, make)


def _task(
    config: ConfigDict,
    source: Source,
    labels: tuple[str, ...],
    best_by: str,
    splits: Mapping[str, finetuning.Split],
) -> Task:
    model = model_of(source.config, head := Head("tagger", labels))
    return finetuning.make_task(config, model, _loss, splits, best_by, slots=16, head=head)


def _loss(logits: jax.Array, batch: Batch) -> losses.Loss:
    """Labels are [rows, slots, length]: a word's tag at its first piece, and -1 elsewhere."""
    labels = batch["labels"]
    logits, _ = by_example(logits, batch)
    each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return weighted(each, (labels >= 0) * batch["example_weights"][..., None]), logits.argmax(-1)


def _sentences(documents: Sequence[Document]) -> list[Sentence]:
    return list(itertools.chain.from_iterable(documents))


def _read(config: ConfigDict, split: str) -> list[Document]:
    """Entity tags come back as BIO, whatever their scheme in the file."""
    column = None if split == "test" else config.data.column
    if finetuning.names_files(config):
        patterns = [f"{stem}.*" for stem in finetuning.STEMS[split]]
        patterns += [f"*{part}*{end}" for part in _PARTS[split] for end in (".conllu", "")]
        documents = read_conll(finetuning.split_files(config, split, patterns), column)
    else:
        documents = read_tfds_conll(split, column)
    if column is not None:
        _entities_to_bio(_sentences(documents))
    return documents


def _entities_to_bio(sentences: Sequence[Sentence]) -> None:
    """Tags mark entities if most are O or have a prefix. Others are left as they are."""
    words = [word for sentence in sentences for word in sentence]
    others = [word for word in words if not is_entity_tag(word.fields[-1])]
    if len(others) >= len(words) / 2:
        return
    prefixed = len(words) - len(others) - sum(word.fields[-1].upper() == "O" for word in words)
    for word in others:
        tag = word.fields[-1]
        if prefixed:
            raise word.error(f"the tag {tag!r} is neither O nor like B-PER. Correct it.")
        # A bare prefix has one nameless type, and a bare type has the IO scheme.
        word.fields[-1] = f"{tag}-ENTITY" if tag in ("B", "I", "E", "S") else f"I-{tag}"
    for sentence in sentences:
        for word, tag in zip(sentence, to_bio([w.fields[-1] for w in sentence]), strict=True):
            word.fields[-1] = tag


def _make_split(
    config: ConfigDict,
    source: Source,
    folder: epath.Path,
    split: str,
    documents: Sequence[Document],
    labels: Sequence[str],
) -> finetuning.Split:
    sentences = _sentences(documents)
    words = [word for sentence in sentences for word in sentence]
    ids = {label: i for i, label in enumerate(labels)}
    gold = np.zeros(len(words), np.int32) if split == "test" else class_ids(words, ids)

    spellings = list({word.fields[0] for word in words})
    pieces = dict(zip(spellings, source.tokenizer.word_ids(spellings), strict=True))
    windows = [
        window
        for document in documents
        for window in word_windows(
            source.tokenizer,
            [[pieces[word.fields[0]] for word in sentence] for sentence in document],
            config.data.max_length,
            config.data.context,
        )
    ]
    # The window, and the place in it, of each word's first piece.
    homes = (
        np.repeat(np.arange(len(windows)), [len(places) for _, places in windows]),
        np.concatenate([places for _, places in windows]),
    )
    longest = row_length(max(len(example.ids) for example, _ in windows))
    targets = np.full((len(windows), longest), -1, np.int32)
    targets[homes] = gold
    _log.info(f"{split}: {len(sentences):,} sentences, {len(words):,} words.")

    def by_sentence(tag_ids: np.ndarray) -> list[list[str]]:
        names = (labels[i] for i in tag_ids)
        return [list(itertools.islice(names, len(sentence))) for sentence in sentences]

    def score(output: np.ndarray) -> dict[str, float]:
        predicted = by_sentence(output[homes])
        blocks = [
            "".join("\t".join([*word.fields, tag]) + "\n" for word, tag in zip(*both, strict=True))
            for both in zip(sentences, predicted, strict=True)
        ]
        file = folder / f"{split}_predictions.conll"
        finetuning.write_predictions(config, file, "\n".join(blocks))
        if split == "test":
            return {}
        scores = {"accuracy": 100 * float(np.mean(output[homes] == gold))}
        if all(map(is_entity_tag, labels)):
            scores |= entity_scores(by_sentence(gold), predicted)
        return scores

    return finetuning.Split([example for example, _ in windows], targets, score)
