"""The ways in which labelling tools count the characters of a text, and which one a file shows."""

import bisect
import functools
from collections.abc import Iterable

import regex

_ASTRAL = "[\U00010000-\U0010ffff]"
# What each way counts otherwise than Python does. The plainest come first, and win a tie.
COUNTINGS = {
    "Unicode characters": regex.compile("(?!)"),
    "an emoji as two characters": regex.compile(_ASTRAL),
    "CRLF as one character": regex.compile("\r\n"),
    "an emoji as two characters, and CRLF as one": regex.compile(f"{_ASTRAL}|\r\n"),
}
PLAIN = next(iter(COUNTINGS))
# Two letters or digits of a script that has spaces between its words.
_IN_A_WORD = regex.compile(r"[[\p{lb=AL}\p{lb=HL}\p{lb=NU}]&&\w]{2}", regex.VERSION1)


@functools.lru_cache(maxsize=len(COUNTINGS))
def _shifts(text: str, counting: str) -> tuple[list[int], list[int]]:
    """The offsets at which that counting drifts, and the drift before the first and after each."""
    places, shifts = [], [0]
    for match in COUNTINGS[counting].finditer(text):
        shifts.append(shifts[-1] + (1 if match[0] == "\r\n" else -1))
        places.append(match.end() - shifts[-1])
    return places, shifts


def in_characters(text: str, start: int, end: int, counting: str) -> tuple[int, int]:
    places, shifts = _shifts(text, counting)
    return start + shifts[bisect.bisect(places, start)], end + shifts[bisect.bisect(places, end)]


def counting_of(spans: Iterable[tuple[str, int, int]]) -> str:
    """The one by which the fewest spans cut a word or end past their text."""
    misfits = dict.fromkeys(COUNTINGS, 0)
    for text, start, end in spans:
        for counting in COUNTINGS:
            edges = in_characters(text, start, end, counting)
            cuts = any(at > 0 and _IN_A_WORD.fullmatch(text[at - 1 : at + 1]) for at in edges)
            misfits[counting] += cuts or edges[1] > len(text)
    return min(misfits, key=misfits.__getitem__)
