"""Draws a share of some examples, so that none of them has a twin among the rest.

The draw goes by a hash of the text, so every seed and every order of the rows has the same split.
"""

import collections
import dataclasses
import hashlib
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_LONG = 80  # Characters, without spaces.
_SPACING = re.compile("[\\s\u00ad\u200b-\u200f\u2060\ufeff]+")


class Identity(NamedTuple):
    """The digests by which an example is told from others. Workdirs store them."""

    # Its place in the draw.
    order: int
    # Of its texts as they are written.
    exact: int
    # The same for all of its twins.
    twin: int
    # Of each text that ties it to the other examples which have that text.
    shared: tuple[int, ...] = ()
    # Of the shorter text of a pair, if that is long too. It may be a claim that is checked against
    # every document, so it is the first tie to be given up, and makes no overlap.
    weakly_shared: tuple[int, ...] = ()


def plain_form(text: str) -> str:
    """The same for texts that differ only in case, spacing or Unicode form."""
    # Through upper case, a dotless i meets the i that its capital would be lowered to.
    folded = unicodedata.normalize("NFKD", text).upper().casefold()
    return _SPACING.sub("", unicodedata.normalize("NFKD", folded))


def of_texts(texts: Sequence[str]) -> Identity:
    """Of one text, or of a pair in either order."""
    written, forms = json.dumps(texts).encode(), sorted(map(plain_form, texts))
    longest_first = sorted(forms, key=len, reverse=True) if len(texts) > 1 else []
    long = _of_long(longest_first)
    return Identity(zlib.crc32(written), _digest(written), _of_forms(forms), long[:1], long[1:])


def of_words(words: Sequence[str]) -> Identity:
    written = json.dumps(words).encode()
    return Identity(zlib.crc32(written), _digest(written), _of_forms([plain_form("".join(words))]))


def of_query(query: str, documents: Iterable[str] = ()) -> Identity:
    """All examples of a query are one, and it shares the long ones among its documents."""
    shared = _of_long(map(plain_form, documents))
    order = zlib.crc32(query.encode(errors="replace"))
    return of_texts([query])._replace(order=order, shared=shared)


def of_scored_pair(first: str, second: str) -> Identity:
    """The first text may be a query, so it ties its pairs however short it is."""
    query, pair = of_query(first), of_texts([first, second])
    return query._replace(shared=(pair.twin, *pair.shared), weakly_shared=pair.weakly_shared)


def _of_long(forms: Iterable[str]) -> tuple[int, ...]:
    """They differ from the digests of twins, so that each kind of tie can be looked for alone."""
    return tuple(_digest(json.dumps(form).encode()) for form in forms if len(form) >= _LONG)


def _of_forms(forms: Sequence[str]) -> int:
    return _digest(json.dumps(forms).encode())


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def digests(examples: Sequence[Identity]) -> np.ndarray:
    return np.fromiter((x for e in examples for x in (e.exact, e.twin, *e.shared)), "<u8")


def are_among(examples: Sequence[Identity], known: np.ndarray) -> np.ndarray:
    """Whether each has one of these `digests`."""
    owners = np.repeat(np.arange(len(examples)), [2 + len(e.shared) for e in examples])
    return np.bincount(owners, np.isin(digests(examples), known), len(examples)) > 0


@dataclasses.dataclass(frozen=True)
class Pool:
    """Examples to hold some out of. `drawn` and `unseen` give a flag for each."""

    examples: Sequence[Identity]
    # Each stratum, such as a class, gives its share, and keeps at least one example for training.
    strata: Sequence[str]
    # Examples that have the same name here stay together. An empty name ties nothing.
    names: Sequence[str] | None = None
    # As `data.keep_together`.
    together: str = "similar"

    def drawn(self, share: float, trained: np.ndarray | None = None) -> np.ndarray:
        """It leaves out what is tied to the `trained` digests, and takes no others instead."""
        if self.together == "identical" and not self.names:
            return self._drawn_by_exact_text(share)
        held, examples = self._with_most_ties(share)
        return held if trained is None else held & self._is_unseen(examples, trained)

    def unseen(self, share: float, trained: np.ndarray) -> np.ndarray:
        """All that are not tied to one of the `trained` digests."""
        return self._is_unseen(self._with_most_ties(share)[1], trained)

    def folds(self, count: int) -> np.ndarray:
        """For each example, the number of its fold. Each stratum is dealt out over the folds."""
        groups = _groups(self._with_most_ties(1 / count)[1], self.names).tolist()
        places = [(s, x.order, x.exact) for s, x in zip(self.strata, self.examples, strict=True)]
        in_turn = dict.fromkeys(group for _, group in sorted(zip(places, groups, strict=True)))
        fold_of = {group: number % count for number, group in enumerate(in_turn)}
        return np.array([fold_of[group] for group in groups])

    def _is_unseen(self, examples: Sequence[Identity], trained: np.ndarray) -> np.ndarray:
        groups = _groups(examples, self.names)
        return ~np.isin(groups, groups[are_among(examples, trained)])

    def _with_most_ties(self, share: float) -> tuple[np.ndarray, Sequence[Identity]]:
        """The draw, and the examples with the ties that it kept.

        A kind of tie is given up if it joins nearly all examples into one group.
        """
        draws = []
        for examples in self._with_fewer_ties():
            draws.append((held := self._draw(share, _groups(examples, self.names)), examples))
            if held.sum() >= share * len(examples) / 4:
                return draws[-1]
        return next((draw for draw in draws if draw[0].any()), draws[-1])

    def _with_fewer_ties(self) -> Iterator[Sequence[Identity]]:
        examples = self.examples
        if self.together == "identical":
            yield [Identity(e.order, e.exact, e.exact) for e in examples]
            return
        yield examples
        if any(e.weakly_shared for e in examples):
            yield [e._replace(weakly_shared=()) for e in examples]
        if any(e.shared for e in examples):
            yield [Identity(e.order, e.exact, e.twin) for e in examples]

    def _draw(self, share: float, groups: np.ndarray) -> np.ndarray:
        """Takes each group in turn, if that brings the strata nearer to their shares."""
        members = collections.defaultdict(set)
        for group, example, stratum in zip(
            groups.tolist(), self.examples, self.strata, strict=True
        ):
            members[group].add((example.order, example.exact, stratum))
        left = collections.Counter(member[-1] for own in members.values() for member in own)
        total, wanted = left.total(), {name: _quota(share, count) for name, count in left.items()}
        in_turn = sorted(members, key=lambda group: min(members[group]))

        def counts_of(group: int) -> collections.Counter[str]:
            return collections.Counter(member[-1] for member in members[group])

        def can_spare(counts: collections.Counter[str]) -> bool:
            return all(count < left[name] for name, count in counts.items())

        taken = []
        for group in in_turn:
            counts = counts_of(group)
            gain = sum(abs(wanted[name]) - abs(wanted[name] - n) for name, n in counts.items())
            if gain > 0 and can_spare(counts):
                taken.append(group)
                left.subtract(counts)
                wanted.update({name: wanted[name] - n for name, n in counts.items()})
        if total - left.total() < share * total / 2:  # The other groups are all too large.
            rest = members.keys() - taken
            spare = [group for group in in_turn if group in rest and can_spare(counts_of(group))]
            smallest = sorted(spare, key=lambda group: len(members[group]))[:1]
            taken += [group for group in smallest if len(members[group]) <= total / 2]
        return np.isin(groups, taken)

    def _drawn_by_exact_text(self, share: float) -> np.ndarray:
        """Stored runs find their held-out rows again by this, so it must stay as it is."""
        orders = [example.order for example in self.examples]
        by_stratum = collections.defaultdict(set)
        for stratum, order in zip(self.strata, orders, strict=True):
            by_stratum[stratum].add(order)
        held = [x for own in by_stratum.values() for x in sorted(own)[: _quota(share, len(own))]]
        return np.isin(orders, held)


def _quota(share: float, count: int) -> int:
    return min(max(1, round(share * count)), count - 1)


def _groups(examples: Sequence[Identity], names: Sequence[str] | None) -> np.ndarray:
    """A number for each example, which is the same wherever a chain of ties joins two."""
    from scipy import sparse  # It takes a while to import.

    nodes: dict[object, int] = {}
    edges = [
        (number, nodes.setdefault(tie, len(examples) + len(nodes)))
        for number, example in enumerate(examples)
        for tie in (
            example.twin,
            *example.shared,
            *example.weakly_shared,
            names[number] if names else "",
        )
        if tie != ""
    ]
    size = len(examples) + len(nodes)
    graph = sparse.coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(size, size))
    return sparse.csgraph.connected_components(graph, directed=False)[1][: len(examples)]
