"""A split of tagged sentences: its windows and targets, its scores and its prediction file."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data.packing import Example, row_length
from bert_jax.heads.tagger import word_windows
from bert_jax.io.labels import class_ids, label_key
from bert_jax.scoring.entities import Entity, as_bio, entities, entity_scores, tags_of_model
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.tagging.tagged_words import Document, Sentence, sentences_of
from bert_jax.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def _gold(
    sentences: Sequence[Sentence], labels: Sequence[str], is_foreign: bool
) -> tuple[np.ndarray, bool]:
    """Each word's tag among the labels, and whether they can spell all that the file says.

    A model from elsewhere keeps its own scheme, which may not be BIO.
    """
    ids, scheme = {label: i for i, label in enumerate(labels)}, tags_of_model(labels)
    written = [tag for sentence in sentences for tag in sentence.written]
    if is_foreign and not sentences[0].annotated and ids.keys() >= set(written):
        return np.array([ids[tag] for tag in written], np.int32), True
    nearest = {
        f"{role}{tag[1:]}": ids[own] for own, tag in scheme.items() for role in "BI" if tag != "O"
    }
    known = nearest | {tag: ids[own] for own, tag in scheme.items()} | ids
    words = [word for sentence in sentences for word in sentence.words]
    return class_ids(words, known), not (is_foreign and scheme)


def laid_out(
    tokenizer: Tokenizer, documents: Sequence[Sequence[Sequence[list[int]]]], *lengths: int
) -> tuple[list[Example], tuple[np.ndarray, np.ndarray]]:
    """The `word_windows` of all, and for each word the window and the place of its first piece."""
    windows = [window for each in documents for window in word_windows(tokenizer, each, *lengths)]
    numbers = np.repeat(np.arange(len(windows)), [len(places) for _, places in windows])
    homes = numbers, np.concatenate([places for _, places in windows])
    return [example for example, _ in windows], homes


def make_split(
    config: ConfigDict,
    source: Source,
    folder: epath.Path,
    split: str,
    documents: Sequence[Document],
    labels: Sequence[str],
    labelled: bool = True,
) -> finetuning.Split:
    sentences, scheme = sentences_of(documents), tags_of_model(labels)
    bounds = np.cumsum([len(sentence.words) for sentence in sentences])
    is_foreign = config.mode != "train" and source.head.context is None
    gold, is_exact = np.zeros(bounds[-1], np.int32), True
    if labelled:
        gold, is_exact = _gold(sentences, labels, is_foreign)
    pieces = [[sentence.pieces for sentence in document] for document in documents]
    windows, homes = laid_out(source.tokenizer, pieces, config.data.max_length, config.data.context)
    longest = row_length(max(len(example.ids) for example in windows))
    targets = np.full((len(windows), longest), -1, np.int32)
    targets[homes] = gold
    _log.info(f"{split}: {len(sentences):,} sentences, {bounds[-1]:,} words.")
    types = {label_key(tag[2:]): tag[2:] for tag in scheme.values()}

    def named(ids: np.ndarray) -> list[list[str]]:
        return [[labels[i] for i in own] for own in np.split(ids, bounds[:-1])]

    def found_in(tags: Sequence[str]) -> list[Entity]:
        return entities([scheme.get(tag, tag) for tag in tags]) if scheme else []

    def true_entities(sentence: Sentence, tags: Sequence[str]) -> list[Entity]:
        found = found_in(tags if is_exact else [word.fields[-1] for word in sentence.words])
        given = sentence.annotated.spans if sentence.annotated else found
        return [(types.get(label_key(kind), kind), start, end) for kind, start, end in given]

    def score(output: np.ndarray) -> dict[str, float]:
        best, probabilities = output[homes].T
        predicted, golden = named(best.astype(int)), named(gold)
        said = list(map(found_in, predicted))
        true = list(map(true_entities, sentences, golden)) if labelled else None
        right: Any = best == gold
        if not is_exact:
            bio = (
                tag
                for s, own in zip(sentences, said, strict=True)
                for tag in as_bio(own, len(s.words))
            )
            words = (word.fields[-1] for sentence in sentences for word in sentence.words)
            right = [a.lower() == b.lower() for a, b in zip(bio, words, strict=True)]
        if sentences[0].annotated:
            lines = _span_lines(sentences, true, said, np.split(probabilities, bounds[:-1]))
            finetuning.write_predictions(
                config, folder / f"{split}_predictions.jsonl", "".join(lines)
            )
            said = list(map(Sentence.in_characters, sentences, said))
        else:
            blocks = _conll_blocks(sentences, golden if labelled and is_exact else None, predicted)
            finetuning.write_predictions(
                config, folder / f"{split}_predictions.conll", "\n".join(blocks)
            )
        if true is None:
            return {}
        scores = {"accuracy": 100 * float(np.mean(right))}
        return scores | entity_scores(true, said) if scheme else scores

    return finetuning.Split(windows, targets, score)


def _conll_blocks(
    sentences: Sequence[Sentence], gold: Sequence[list[str]] | None, predicted: Sequence[list[str]]
) -> Iterator[str]:
    for i, sentence in enumerate(sentences):
        rows = (word.fields for word in sentence.words)
        if gold:
            rows = (
                [word.fields[0], tag] for word, tag in zip(sentence.words, gold[i], strict=True)
            )
        yield "".join(
            "\t".join([*row, tag]) + "\n" for row, tag in zip(rows, predicted[i], strict=True)
        )


def _span_lines(
    sentences: Sequence[Sentence],
    true: Sequence[list[Entity]] | None,
    said: Sequence[list[Entity]],
    probabilities: Sequence[np.ndarray],
) -> Iterator[str]:
    """In Prodigy's layout, so that the file can be read again, or corrected there."""
    for i, sentence in enumerate(sentences):
        assert sentence.annotated
        (text,) = sentence.annotated.row.fields

        def listed(found: Sequence[Entity], text: str = text) -> list[dict[str, Any]]:
            return [
                {"start": a, "end": b, "label": kind, "text": text[a:b]} for kind, a, b in found
            ]

        spans = listed(sentence.in_characters(said[i]))
        for span, (_, first, stop) in zip(spans, said[i], strict=True):
            span["score"] = float(probabilities[i][first:stop].mean())
        line = {"line": sentence.annotated.row.line, "text": text, "spans": spans}
        yield (
            json.dumps(line | ({"gold": listed(true[i])} if true else {}), ensure_ascii=False)
            + "\n"
        )
