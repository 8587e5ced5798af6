"""Puts several examples in a row. Segment ids keep them from seeing each other."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from bert_jax.text.tokenizer import Tokenizer

Ids = Sequence[int] | np.ndarray
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """[CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

    ids: np.ndarray
    # Where B starts: after [CLS], A and its [SEP].
    first_length: int
    # The type of B's tokens.
    second_type: int = 1


def join(tokenizer: Tokenizer, a: Ids, b: Ids | None = None) -> Example:
    """Adds the special tokens to the ids of one text, or of a pair."""
    before, between, after = tokenizer.frame(1 if b is None else 2)
    parts = before, a, between, () if b is None else b, after
    ids = np.concatenate(parts, dtype=np.int32, casting="unsafe")
    first = len(ids) if b is None else len(before) + len(a) + len(between)
    return Example(ids, first, tokenizer.second_type)


def truncated(tokenizer: Tokenizer, a: Ids, b: Ids | None, length: int) -> tuple[Example, bool]:
    """An example of `length` tokens at most, and whether it lost any."""
    sides = [a] if b is None else [a, b]
    sizes = len(a), 0 if b is None else len(b)
    kept = fitted_lengths(*sizes, length - tokenizer.specials(len(sides)))
    sides = [
        ids[len(ids) - n :] if tokenizer.truncates_left else ids[:n]
        for ids, n in zip(sides, kept, strict=False)
    ]
    return join(tokenizer, *sides), kept != sizes


def fitted_lengths(a: int, b: int, most: int) -> tuple[int, int]:
    """What is left of a pair when the longer side (B in a tie) loses tokens until both fit."""
    a = min(a, max(most - b, (most + 1) // 2))
    return a, min(b, most - a)


def pack(
    lengths: Sequence[int],
    length: int,
    slots: int,
    costs: Sequence[int] | None = None,
    budget: int = 0,
) -> list[list[int]]:
    """Best-fit decreasing. Gives the indices of each row's examples, `slots` at most.

    With `costs`, those of a row's examples also add up to `budget` at most.
    """
    rows: list[list[int]] = []
    spent: list[int] = []
    open_rows: dict[int, list[int]] = {}  # by the room left in them
    rooms: list[int] = []  # the sorted keys of open_rows
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        cost = costs[index] if costs else 0
        at = bisect.bisect_left(rooms, lengths[index])
        while at < len(rooms) and spent[open_rows[rooms[at]][-1]] + cost > budget:
            at += 1
        if at == len(rooms):
            room, row = length, len(rows)
            rows.append([])
            spent.append(0)
        else:
            room = rooms[at]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del open_rows[room], rooms[at]
        rows[row].append(index)
        spent[row] += cost
        room -= lengths[index]
        if room and len(rows[row]) < slots:
            if room not in open_rows:
                bisect.insort(rooms, room)
            open_rows.setdefault(room, []).append(row)
    return rows


def lay_out(
    examples: Sequence[Example], rows: Sequence[Sequence[int]], length: int, slots: int
) -> dict[str, np.ndarray]:
    """The batch for rows of example indices.

    Beside the encoder's inputs it has, for each slot of a row, the example's `cls_places`, its
    index as `example_ids`, and `example_weights` of 1 (0 in an empty slot).
    """
    token_ids, type_ids, segment_ids = np.zeros((3, len(rows), length), np.int32)
    example_ids = np.zeros((len(rows), slots), np.int32)
    for r, row in enumerate(rows):
        start = 0
        for slot, index in enumerate(row):
            example = examples[index]
            stop = start + len(example.ids)
            token_ids[r, start:stop] = example.ids
            type_ids[r, start + example.first_length : stop] = example.second_type
            segment_ids[r, start:stop] = slot + 1
            example_ids[r, slot] = index
            start = stop
    batch = {"token_ids": token_ids, "type_ids": type_ids, "example_ids": example_ids}
    return batch | segment_layout(segment_ids, slots)


def segment_layout(segment_ids: np.ndarray, slots: int) -> dict[str, np.ndarray]:
    """The segment ids with all that follows from them."""
    starts = np.diff(segment_ids, axis=1, prepend=0) > 0
    places = np.arange(segment_ids.shape[1], dtype=np.int32)
    positions = (places - np.maximum.accumulate(starts * places, axis=1)) * (segment_ids > 0)
    cls_places = np.zeros((len(segment_ids), slots), np.int32)
    weights = np.zeros((len(segment_ids), slots), np.float32)
    row, place = np.nonzero(starts)
    cls_places[row, segment_ids[row, place] - 1] = place
    weights[row, segment_ids[row, place] - 1] = 1
    return {
        "segment_ids": segment_ids,
        "positions": positions,
        "cls_places": cls_places,
        "example_weights": weights,
    }


def pad_rows(batch: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    """Adds empty rows, which have no weight, until there are `rows`."""
    extra = rows - len(batch["token_ids"])
    if not extra:
        return batch
    return {
        k: np.concatenate([v, np.zeros((extra, *v.shape[1:]), v.dtype)]) for k, v in batch.items()
    }


def row_length(longest: int) -> int:
    """For a set of labelled examples. Long rows suit the tiles of fused attention."""
    return round_up(longest, 16 if longest <= 512 else 128)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
