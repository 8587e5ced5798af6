"""Entities in IOB1, BIO or BIOES tags, and their F1 as conlleval and seqeval count it."""

import re
from collections.abc import Iterable, Sequence

# Its type, its first word, and the word after its last.
Entity = tuple[str, int, int]

_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+", re.IGNORECASE)


def is_entity_tag(tag: str) -> bool:
    return bool(_ENTITY_TAG.fullmatch(tag))


def entities(tags: Sequence[str]) -> list[Entity]:
    """An `I-` tag that continues nothing starts an entity. `L` and `U` are `E` and `S`."""
    found: list[Entity] = []
    open_type = None
    for i, tag in enumerate(tags):
        prefix, kind = tag[0].upper(), tag[2:]
        if prefix in "IEL" and kind == open_type:
            found[-1] = (kind, found[-1][1], i + 1)
        elif prefix != "O":
            found.append((kind, i, i + 1))
        open_type = kind if prefix in "BI" else None
    return found


def to_bio(tags: Sequence[str]) -> list[str]:
    bio = ["O"] * len(tags)
    for kind, start, stop in entities(tags):
        bio[start:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - start - 1)
    return bio


def entity_scores(
    gold: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]
) -> dict[str, float]:
    """Over all entities, and as `f1/TYPE` and so on for each type. Takes tags by sentence."""
    true, said = (
        {(*entity, i) for i, tags in enumerate(sentences) for entity in entities(tags)}
        for sentences in (gold, predicted)
    )
    scores = _scores(true, said)
    for kind in sorted({entity[0] for entity in true | said}):
        its_true, its_said = ({e for e in side if e[0] == kind} for side in (true, said))
        its_scores = _scores(its_true, its_said) | {"examples": len(its_true)}
        scores |= {f"{name}/{kind}": value for name, value in its_scores.items()}
    return scores


def _scores(
    true: set[tuple[str, int, int, int]], said: set[tuple[str, int, int, int]]
) -> dict[str, float]:
    right = len(true & said)
    return {
        "precision": 100 * right / max(len(said), 1),
        "recall": 100 * right / max(len(true), 1),
        "f1": 200 * right / max(len(true) + len(said), 1),
    }
