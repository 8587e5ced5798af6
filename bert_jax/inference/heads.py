"""What each head answers, for many inputs at once."""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import logsumexp, softmax

from bert_jax.data import spans
from bert_jax.data.packing import join
from bert_jax.data.words import word_windows
from bert_jax.errors import UserError
from bert_jax.inference.engine import Engine, Text, apply, checked, power_of_two
from bert_jax.inference.results import Answer, Candidate, Prediction, Tagged
from bert_jax.inference.states import layers_of
from bert_jax.model.heads import Classifier, MaskedLMHead, TokenClassifier
from bert_jax.scoring.entities import entities, is_entity_tag

_MASKS_IN_BATCH = 64
# The paper's, for SQuAD.
_ANSWER_LENGTH, _STRIDE, _LONGEST_QUESTION, _LONGEST_ANSWER = 384, 128, 64, 30


def mask_pattern(engine: Engine) -> str:
    """[MASK], or the model's own spelling. It stands for a word with the space before it."""
    return rf" ?(?:\[MASK\]|{re.escape(engine.tokenizer.vocab[engine.tokenizer.mask_id])})"


def fill_masks(engine: Engine, texts: Iterable[str], top_k: int) -> list[list[list[Candidate]]]:
    engine.require("mlm")
    if top_k < 1:
        raise UserError(f"top_k is {top_k}. It must be 1 or more.")
    tokenizer, room = engine.tokenizer, engine.config.max_positions - 2
    # Each mask is a window's number and a place in it. A long text has a window around each mask.
    windows, masks = [], []
    for text in checked(texts):
        first, *rest = tokenizer.piece_ids(re.split(mask_pattern(engine), text))
        if not rest:
            raise UserError("The text has no [MASK]. Put one, in capitals, for each gap.")
        ids = first + [i for part in rest for i in (tokenizer.mask_id, *part)]
        own, begun = [], None
        for place in np.flatnonzero(np.array(ids) == tokenizer.mask_id).tolist():
            if (start := max(0, min(place - room // 2, len(ids) - room))) != begun:
                windows.append(join(tokenizer, ids[start : start + room]))
            own.append((len(windows) - 1, place - start + 1))
            begun = start
        masks.append(own)

    wanted: dict[int, list[int]] = {}
    for window, place in itertools.chain.from_iterable(masks):
        wanted.setdefault(window, []).append(place)
    states = {
        (w, p): x[0, p].copy() for w, x in layers_of(engine, windows, [-1]) for p in wanted[w]
    }
    found = dict(zip(states, _likeliest(engine, list(states.values()), top_k), strict=True))
    return [[found[mask] for mask in own] for own in masks]


def _likeliest(engine: Engine, states: list[np.ndarray], top_k: int) -> Iterable[list[Candidate]]:
    tokenizer, table = engine.tokenizer, engine.params["encoder"]["tokens"]["embedding"]
    for start in range(0, len(states), _MASKS_IN_BATCH):
        some = np.stack(states[start : start + _MASKS_IN_BATCH])
        padded = np.resize(some, (1, power_of_two(len(some)), some.shape[1]))
        logits = apply(MaskedLMHead(engine.config), engine.params["mlm"], padded, table)
        # Rows of a padded embedding table are no tokens.
        for row in softmax(np.asarray(logits)[: len(tokenizer), : len(some)].T, axis=1):
            best = np.argpartition(-row, min(top_k, len(row)) - 1)[:top_k]
            ranked = best[np.argsort(-row[best])].tolist()
            yield [Candidate(tokenizer.spelling(i), float(row[i])) for i in ranked]


def logits(
    engine: Engine, head: str, texts: Iterable[Text], max_length: int | None = None
) -> np.ndarray:
    """[texts, outputs], of a head that reads [CLS]."""
    engine.require(head)
    model = Classifier(engine.head_config, len(engine.params[head]["bias"]), head)
    return engine.by_example(model, engine.examples(texts, engine.length(max_length)))


def classify(
    engine: Engine, texts: Iterable[Text], max_length: int | None = None
) -> list[Prediction]:
    found, notes = logits(engine, "classifier", texts, max_length), engine.source.notes
    labels = _labels(engine, "classifier")
    if len(labels) == 1:
        scores = found.astype(float) * notes.get("target_spread", 1) + notes.get("target_mean", 0)
    else:
        scores = softmax(found, axis=1) if len(found) else found
    return [
        Prediction(
            labels[row.argmax()], float(row.max()), dict(zip(labels, row.tolist(), strict=True))
        )
        for row in scores
    ]


def _labels(engine: Engine, head: str) -> Sequence[str]:
    count, named = len(engine.params[head]["bias"]), engine.source.labels
    return named if len(named) == count else [str(i) for i in range(count)]


def answer(
    engine: Engine, pairs: Sequence[tuple[str, str]], null_threshold: float | None = None
) -> list[Answer]:
    """For each question and its context, which is read in windows."""
    engine.require("span")
    tokenizer, notes = engine.tokenizer, engine.source.notes
    threshold = notes.get("null_threshold") if null_threshold is None else null_threshold
    length = min(notes.get("max_length", _ANSWER_LENGTH), engine.config.max_positions)
    longest = min(_LONGEST_QUESTION, length // 2)
    questions = engine.examples(checked(q for q, _ in pairs), longest + 2)
    contexts = [spans.tokenize_context(tokenizer, text) for text in checked(c for _, c in pairs)]
    windows = [
        spans.make_windows(tokenizer, question.ids[1:-1].tolist(), context, length, _STRIDE)
        for question, context in zip(questions, contexts, strict=True)
    ]
    model = TokenClassifier(engine.head_config, 2, "span")
    outputs = iter(engine.in_order(model, [w.example for own in windows for w in own]))

    answers = []
    for context, own in zip(contexts, windows, strict=True):
        both = np.full((len(own), length, 2), -np.inf)
        for row, window in zip(both, own, strict=True):
            first, output = window.example.first_length, next(outputs)
            row[0], row[first : len(output) - 1] = output[0], output[first:-1]
        if not own:
            answers.append(Answer("", 0, 0, 1.0))
            continue
        (best,) = spans.best_spans(context, own, both, 1, _LONGEST_ANSWER)
        null = spans.Span("", 0, 0, *both[both[:, 0].sum(-1).argmin(), 0])
        best = null if threshold is not None and null.logit - best.logit > threshold else best
        score = np.exp(best.logit - logsumexp(both, axis=(0, 1)).sum())
        answers.append(Answer(best.text, best.start, best.end, float(score)))
    return answers


def tag(engine: Engine, texts: Iterable[str]) -> list[list[Tagged]]:
    """A word's tag is that of its first piece. A long text is read in windows."""
    engine.require("tagger")
    tokenizer, labels, length = engine.tokenizer, _labels(engine, "tagger"), engine.length()
    texts = checked(texts)
    split = [tokenizer.split(text) for text in texts]
    windows = [
        list(word_windows(tokenizer, [[word.ids for word in words]], length, length // 8))
        for words in split
    ]
    model = TokenClassifier(engine.head_config, len(labels), "tagger")
    outputs = iter(engine.in_order(model, [example for own in windows for example, _ in own]))

    results = []
    for text, words, own in zip(texts, split, windows, strict=True):
        scores = [row for _, places in own for row in softmax(next(outputs)[places], axis=1)]
        tags = [labels[row.argmax()] for row in scores]
        single, found = [(name, i, i + 1) for i, name in enumerate(tags)], []
        for label, first, stop in entities(tags) if all(map(is_entity_tag, labels)) else single:
            start, end = words[first].start, words[stop - 1].end
            score = float(np.max(scores[first:stop], axis=1).mean())
            found.append(Tagged(text[start:end], label, start, end, score))
        results.append(found)
    return results
