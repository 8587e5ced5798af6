"""What each head answers, for many inputs at once."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from bert_jax.data.packing import join, power_of_two
from bert_jax.errors import UserError
from bert_jax.heads import classifier
from bert_jax.heads import span as spans
from bert_jax.heads.kinds import HEADS, model_of
from bert_jax.heads.results import Answer, Candidate, Tagged
from bert_jax.heads.tagger import word_windows
from bert_jax.inference.engine import Engine, Text, checked, listed
from bert_jax.inference.weights import apply
from bert_jax.model.encoder import Encoder
from bert_jax.model.heads import MaskedLMHead
from bert_jax.scoring.entities import entities, tags_of_model

_MASKS_IN_BATCH = 64
# The paper's, for SQuAD.
_ANSWER_LENGTH = 384


def mask_pattern(engine: Engine) -> str:
    """[MASK], or the model's own spelling. It stands for a word with the space before it."""
    return rf" ?(?:\[MASK\]|{re.escape(engine.tokenizer.vocab[engine.tokenizer.mask_id])})"


def fill_masks(engine: Engine, texts: Iterable[str], top_k: int) -> list[list[list[Candidate]]]:
    engine.head("mlm")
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

    wanted: list[list[int]] = [[] for _ in windows]
    for window, place in itertools.chain.from_iterable(masks):
        wanted[window].append(place)
    states = {
        (window, place): state
        for window, own in engine.by_token(Encoder(engine.config), windows, wanted)
        for place, state in zip(wanted[window], own, strict=True)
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
    engine: Engine, kind: str, texts: Iterable[Text], max_length: int | None = None
) -> np.ndarray:
    """[texts, outputs], of a head that gives one output for each text."""
    head = engine.head(kind)
    model = model_of(engine.head_config, head)
    found = engine.by_text(model, texts, engine.length(max_length), head)
    return np.stack(found) if found else np.zeros((0, len(head.labels) or 1), np.float32)


def decoded(
    engine: Engine, kind: str, texts: Iterable[Text], max_length: int | None = None
) -> list[Any]:
    """A result for each text, by the kind's own `decode`."""
    head, decode, found = (
        engine.head(kind),
        HEADS[kind].decode,
        logits(engine, kind, texts, max_length),
    )
    assert decode
    if kind == "classifier":
        return classifier.decode(head, found, engine.source.thresholds)
    return list(decode(head, found))


def main_kind(engine: Engine) -> str:
    """The kind of head that `predict` uses."""
    for kind in engine.heads:
        if kind not in HEADS:
            raise UserError(
                f"{engine.source.name} has the head {kind!r}, which is defined outside bert_jax. "
                "In Python, pass its HeadKind to core.register_head before you predict."
            )
        if HEADS[kind].decode or kind in ("span", "tagger", "mlm"):
            return kind
    if engine.source.given.unused:
        engine.head("classifier")  # It names the weight.
    raise UserError(
        f"{engine.source.name} has no head that reads single texts. Use embed, or for multiple "
        "choice give a table and --choices."
    )


def predict(
    engine: Engine, texts: Iterable[Text], top_k: int = 5, max_length: int | None = None
) -> list[Any]:
    kind, given = main_kind(engine), listed(texts)
    if HEADS[kind].decode:
        return decoded(engine, kind, given, max_length)
    if max_length:
        raise UserError("--max-length is for classifiers. This model reads texts whole.")
    if kind == "span":
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in given):
            raise UserError("This model answers questions. Give (question, context) pairs.")
        return answer(engine, given)
    return tag(engine, given) if kind == "tagger" else fill_masks(engine, given, top_k)


def answer(
    engine: Engine, pairs: Sequence[tuple[str, str]], null_threshold: float | None = None
) -> list[Answer]:
    """For each question and its context, which is read in windows."""
    head, tokenizer = engine.head("span"), engine.tokenizer
    threshold = (
        engine.source.thresholds.null_threshold if null_threshold is None else null_threshold
    )
    length, stride = min(head.max_length or _ANSWER_LENGTH, engine.length()), head.stride
    if not head.max_length and engine.length() > 512:  # A model for long inputs, from elsewhere.
        length, stride = engine.length(), engine.length() * stride // _ANSWER_LENGTH
    longest = head.max_question_length
    if length <= longest + tokenizer.specials(2):  # A model too short for the usual lengths.
        longest = length // 2
    questions = engine.examples(checked(q for q, _ in pairs), longest + 2)
    contexts = [spans.tokenize_context(tokenizer, text) for text in checked(c for _, c in pairs)]
    windows = [
        spans.make_windows(tokenizer, question.ids[1:-1].tolist(), context, length, stride)
        for question, context in zip(questions, contexts, strict=True)
    ]
    model = model_of(engine.head_config, head)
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
        (best,) = spans.best_spans(context, own, both, 1, head.max_answer_length)
        best = spans.decide(best, spans.null_span(both), threshold)
        score = np.exp(best.logit - logsumexp(both, axis=(0, 1)).sum())
        answers.append(Answer(best.text, best.start, best.end, float(score)))
    return answers


def tag(engine: Engine, texts: Iterable[str]) -> list[list[Tagged]]:
    """A word's tag is that of its first piece. A long text is read in windows."""
    head, tokenizer, length = engine.head("tagger"), engine.tokenizer, engine.length()
    labels, context = head.labels, length // 8 if head.context is None else head.context
    texts = checked(texts)
    split = [tokenizer.words_to_tag(text, head.tags_pieces) for text in texts]
    windows = [
        list(word_windows(tokenizer, [[word.ids for word in words]], length, context))
        for words in split
    ]
    model = model_of(engine.head_config, head)
    outputs = iter(engine.in_order(model, [example for own in windows for example, _ in own]))

    results, scheme = [], tags_of_model(labels)
    for text, words, own in zip(texts, split, windows, strict=True):
        scores = [row for _, places in own for row in softmax(next(outputs)[places], axis=1)]
        tags = [labels[row.argmax()] for row in scores]
        single, found = [(name, i, i + 1) for i, name in enumerate(tags)], []
        for label, first, stop in entities([scheme[x] for x in tags]) if scheme else single:
            start, end = words[first].start, words[stop - 1].end
            score = float(np.max(scores[first:stop], axis=1).mean())
            found.append(Tagged(text[start:end], label, start, end, score))
        results.append(found)
    return results
