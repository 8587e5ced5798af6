"""Sentence pairs and masks by the paper's recipe (section 3.1 and appendix A.2), in packed rows."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.packing import Example, fitted_lengths, join, lay_out, pack
from bert_jax.data.tfrecords import Shape
from bert_jax.text.wordpiece import WordPiece

_MASK_RATE = 0.15
_SHORT_SHARE = 0.1

# The ids of its sentences, none of them empty.
TokenizedDocument = list[list[int]]


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    a: list[int]
    b: list[int]
    random_b: bool


def row_shape(length: int, packed: bool) -> Shape:
    """Rows have the original's 20 predictions at length 128, and 80 at 512."""
    slots = min(max(length // 32, 2), 16) if packed else 1
    return Shape(length, predictions=-(-length * 5 // 32), slots=slots)


def masked_rows(
    documents: Sequence[TokenizedDocument], tokenizer: WordPiece, shape: Shape, rng: random.Random
) -> dict[str, np.ndarray]:
    """One pass over two or more documents, as a batch of shuffled rows."""
    examples, random_b = [], []
    for index in range(len(documents)):
        for pair in sentence_pairs(documents, index, shape.length - 3, rng):
            examples.append(join(tokenizer, pair.a, pair.b))
            random_b.append(pair.random_b)
    masks = [_mask(example, tokenizer, shape.predictions, rng) for example in examples]

    lengths, costs = [len(e.ids) for e in examples], [len(places) for places, _ in masks]
    rows = pack(lengths, shape.length, shape.slots, costs, shape.predictions)
    rng.shuffle(rows)
    batch = lay_out(examples, rows, shape.length, shape.slots)

    places, labels = np.zeros((2, len(rows), shape.predictions), np.int32)
    for r, row in enumerate(rows):
        at = 0
        for start, index in zip(batch["cls_places"][r], row, strict=False):
            places[r, at : at + costs[index]] = start + masks[index][0]
            labels[r, at : at + costs[index]] = masks[index][1]
            at += costs[index]
    return batch | {
        "mlm_places": places,
        "mlm_labels": labels,
        "mlm_weights": (places > 0).astype(np.float32),
        "nsp_labels": (np.take(random_b, batch["example_ids"]) * batch["example_weights"]).astype(
            int
        ),
    }


def sentence_pairs(
    documents: Sequence[TokenizedDocument], index: int, max_tokens: int, rng: random.Random
) -> Iterator[Pair]:
    """Walks through one document. A random B comes from one of the others."""
    document = documents[index]
    target = rng.randint(2, max_tokens) if rng.random() < _SHORT_SHARE else max_tokens
    start = 0
    while start < len(document):
        stop = _reach(document, start, target)
        cut = rng.randrange(start + 1, stop) if stop - start > 1 else stop
        a = _joined(document[start:cut])
        random_b = cut == stop or rng.random() < 0.5
        if random_b:
            other = documents[(index + rng.randrange(1, len(documents))) % len(documents)]
            first = rng.randrange(len(other))
            b = _joined(other[first : _reach(other, first, target - len(a))])
            start = cut  # The sentences after A were not used, and start the next chunk.
        else:
            b = _joined(document[cut:stop])
            start = stop
        length_a, length_b = fitted_lengths(len(a), len(b), max_tokens)
        yield Pair(_trim(a, length_a, rng), _trim(b, length_b, rng), random_b)


def _reach(document: TokenizedDocument, start: int, tokens: int) -> int:
    """Where a run of one or more sentences stops once it has `tokens`."""
    for stop in range(start, len(document)):
        tokens -= len(document[stop])
        if tokens <= 0:
            return stop + 1
    return len(document)


def _joined(sentences: TokenizedDocument) -> list[int]:
    return list(itertools.chain.from_iterable(sentences))


def _trim(ids: list[int], length: int, rng: random.Random) -> list[int]:
    """A coin for each token too many says whether it leaves from the front or the back."""
    front = rng.getrandbits(len(ids) - length).bit_count()
    return ids[front : front + length]


def _mask(
    example: Example, tokenizer: WordPiece, most: int, rng: random.Random
) -> tuple[np.ndarray, np.ndarray]:
    """Corrupts the example in place. Gives the chosen places and the ids that were there."""
    ids = example.ids
    count = min(most, max(1, round(len(ids) * _MASK_RATE)))
    places = np.array(sorted(rng.sample(range(1, len(ids) - 2), count)))
    places += places >= example.first_length - 1  # Steps over the first [SEP].
    labels = ids[places]
    for place in places:
        draw = rng.random()
        if draw < 0.8:
            ids[place] = tokenizer.mask_id
        elif draw < 0.9:
            ids[place] = rng.randrange(len(tokenizer))
    return places, labels
