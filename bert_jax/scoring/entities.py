"""Entities in any scheme of tags, and their F1 as conlleval and seqeval count it."""

import re
from collections.abc import Collection, Iterable, Sequence

# Its type, its first word or character, and the one after its last.
Entity = tuple[str, int, int]

_ROLES = "[BIESLUM]"
_SPECIAL = re.compile(r"\[\w+\]|</?\w+>|X|-100|_*(PAD|CLS|SEP|IGN(ORE)?)_*", re.IGNORECASE)
_NAMELESS = "ENTITY"
# How a tag may be spelt: B-PER, B_PER, PER-B, a bare B, BPER and PERB.
_SPELLINGS = [
    re.compile(f"(?P<role>{_ROLES})[-_](?P<type>.+)", re.IGNORECASE),
    re.compile(f"(?P<type>.+)[-_](?P<role>{_ROLES})", re.IGNORECASE),
    re.compile(f"(?P<role>{_ROLES})(?P<type>)"),
    re.compile(f"(?P<role>{_ROLES})[.:]?(?P<type>.+)"),
    re.compile(f"(?P<type>.+?)[.:]?(?P<role>{_ROLES})"),
]


def standard_tags(tags: Collection[str], mostly_outside: bool) -> dict[str, str]:
    """Each tag in the form B-PER or O. Those that fit no scheme are left out.

    It is empty if they are not the tags of entities, as parts of speech are not. Where most words
    are `mostly_outside`, a bare type such as PER has the IO scheme.
    """
    outside = {tag: "O" for tag in tags if tag.upper() == "O"}
    inside = set(tags) - set(outside)
    for number, spelling in enumerate(_SPELLINGS):
        found = {tag: match for tag in inside if (match := spelling.fullmatch(tag))}
        standard = {t: f"{m['role'].upper()}-{m['type'] or _NAMELESS}" for t, m in found.items()}
        all_fit, has_pair = len(found) == len(inside), _has_pair(standard.values())
        if number < 2:
            is_usual = number == 0 and any(tag[1] == "-" for tag in found)
            most_fit = 2 * len(found) >= len(inside) and (bool(outside) or has_pair)
            fits = most_fit or (all_fit or mostly_outside) and (is_usual or has_pair)
        else:  # Many a plain word starts or ends with one of those letters.
            fits = all_fit and bool(outside) and (has_pair or number == 2 and mostly_outside)
        if fits:
            return outside | standard
    return outside | {tag: f"I-{tag}" for tag in inside} if mostly_outside else {}


def _has_pair(tags: Collection[str]) -> bool:
    """Whether some type has two roles."""
    return len({tag[2:] for tag in tags}) < len(set(tags))


def tags_of_model(labels: Sequence[str]) -> dict[str, str]:
    """`standard_tags` of a tagger's labels, or nothing unless they all fit.

    A label for no word, such as [CLS] or the X of a word's later pieces, is outside any entity.
    """
    special = dict.fromkeys(filter(_SPECIAL.fullmatch, labels), "O")
    for tags in labels, [label for label in labels if label not in special]:
        may_be_types = "O" in tags and all(
            len(tag) > 1 and tag not in special for tag in tags if tag != "O"
        )
        found = standard_tags(tags, may_be_types)
        if found and len(found) == len(set(tags)):
            return special | found
    return {}


def entities(tags: Sequence[str]) -> list[Entity]:
    """Of standard tags. One that continues nothing starts an entity. L, U and M are E, S and I."""
    found: list[Entity] = []
    open_type = None
    for i, tag in enumerate(tags):
        role, kind = tag[0], tag[2:]
        if role in "IELM" and kind == open_type:
            found[-1] = (kind, found[-1][1], i + 1)
        elif role != "O":
            found.append((kind, i, i + 1))
        open_type = kind if role in "BIM" else None
    return found


def as_bio(found: Iterable[Entity], length: int) -> list[str]:
    bio = ["O"] * length
    for kind, start, stop in found:
        bio[start:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - start - 1)
    return bio


def entity_scores(
    gold: Iterable[Iterable[Entity]], predicted: Iterable[Iterable[Entity]]
) -> dict[str, float]:
    """Over all entities, and as `f1/TYPE` and so on for each type. Takes them by sentence."""
    true, said = (
        {(*entity, i) for i, own in enumerate(sentences) for entity in own}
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
