"""Classifies texts by the names or descriptions of the classes, with no training."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.heads import classifier, kind
from bert_jax.heads.head import Head
from bert_jax.heads.kind import HeadKind, Prediction, Request
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine

# The names of the classes, or for each name its description.
Labels = Iterable[str] | Mapping[str, str]
# From texts and the tokens to read, to [texts, classes] scores.
Scorer = Callable[[Sequence[str], int | None], np.ndarray]

# That of transformers' pipeline.
_HYPOTHESIS = "This example is {}."
# Most embedding models are trained with this factor on their cosines.
_SCALE = 20
_PAIRS_AT_ONCE = 2**14


def as_words(name: str) -> str:
    return " ".join(re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", name).split())


def head_for(
    engine: Engine, labels: Labels, template: str | None = None, multi_label: bool = False
) -> tuple[HeadKind, Head]:
    """A stand-in for a trained classifier of these classes."""
    names = kind.as_texts(labels)
    described = kind.as_texts(labels.values()) if isinstance(labels, Mapping) else names
    if len(set(names)) < len(names) or not all(map(str.strip, [*names, *described])):
        raise UserError(f"The labels {names[:20]} have an empty or a repeated one. Correct them.")
    if len(names) < 2 - multi_label:
        raise UserError("Give two labels or more. With multi_label (--multi-label), one will do.")
    if template is not None and "{}" not in template:
        raise UserError(f"The template {template!r} has no {{}}. Put that where the label goes.")
    if _entailment(engine) is not None:
        hypotheses = [(template or _HYPOTHESIS).replace("{}", text) for text in described]
        scorer = _by_entailment(engine, hypotheses, multi_label)
    elif not engine.source.is_embedding_model:
        raise UserError(
            f"{engine.source.name} is neither an embedding model nor an NLI model with a class "
            "named entailment, so it cannot take labels. Leave them out, or name such a model, "
            "as sentence-transformers/all-MiniLM-L6-v2 is."
        )
    elif multi_label:
        raise UserError("A similarity says only which label is nearest. Name an NLI model.")
    else:
        phrases = [(template or "{}").replace("{}", as_words(text)) for text in described]
        scorer = _by_similarity(engine, phrases)
    head = Head("zero_shot", tuple(names), "labels" if multi_label else "class")

    def predict(request: Request, texts: list[str]) -> list[Prediction]:
        texts = kind.as_texts(texts)
        logits = scorer(texts, request.max_length) if texts else np.zeros((0, len(names)))
        return list(classifier.decode(head, logits))

    stand_in = dataclasses.replace(
        classifier.KIND, title="zero-shot classifier", predict=predict, text_counts=range(1, 2)
    )
    return stand_in, head


def refuse_idle(template: str | None, multi_label: bool) -> None:
    if template is not None or multi_label:
        raise UserError("template and multi_label go with labels (--labels). Give those too.")


def _entailment(engine: Engine) -> int | None:
    labels = engine.source.head.labels if classifier.NAME in engine.heads else ()
    return next((i for i, name in enumerate(labels) if name.lower().startswith("entail")), None)


def _by_entailment(engine: Engine, hypotheses: Sequence[str], multi_label: bool) -> Scorer:
    """Entailment competes with that of the other labels, or else with its own contradiction."""
    yes, names = _entailment(engine), [name.lower() for name in engine.source.head.labels]
    others = [i for i in range(len(names)) if i != yes]
    no = next((i for i in others if names[i].startswith("contra")), others[-1 if yes == 0 else 0])

    def score(texts: Sequence[str], max_length: int | None) -> np.ndarray:
        count, parts = max(1, _PAIRS_AT_ONCE // len(hypotheses)), []
        for start in range(0, len(texts), count):
            pairs = [(text, each) for text in texts[start : start + count] for each in hypotheses]
            logits = engine.logits(classifier.NAME, pairs, max_length)
            parts.append(logits[:, yes] - (logits[:, no] if multi_label else 0))
        return np.concatenate(parts).reshape(len(texts), -1)

    return score


def _by_similarity(engine: Engine, phrases: Sequence[str]) -> Scorer:
    def embed(texts: Sequence[str], max_length: int | None = None) -> np.ndarray:
        vectors = hidden_states.embed(engine, texts, None, max_length, "query")
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    classes = embed(phrases)
    return lambda texts, max_length: _SCALE * embed(texts, max_length) @ classes.T
