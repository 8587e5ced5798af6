"""Chooses and corrupts the tokens to predict (section 3.1), for `prepare` and at read time.

Shapes: B rows, L row length.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Masking:
    """How the tokens to predict are chosen and hidden. The defaults are the paper's."""

    # The share of each example's tokens that are predicted.
    rate: float = 0.15
    # Of those, the shares that become [MASK], stay as they are, and become a random token.
    shares: tuple[float, ...] = (0.8, 0.1, 0.1)
    # Chooses all the pieces of a word together.
    whole_word: bool = False
    # Chooses runs of whole words: these are the weights of runs of 1, 2, 3 ... words.
    spans: tuple[float, ...] = ()
    # Tokens that are chosen side by side share one fate: all [MASK], all kept or all random.
    by_span: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shares", tuple(self.shares))  # JSON gives a list.
        object.__setattr__(self, "spans", tuple(self.spans))
        if self.spans and not (min(self.spans) >= 0 and 0 < sum(self.spans) < math.inf):
            raise UserError(f"The weights of the spans are {self.spans}. None may be below 0.")
        if not 0 < self.rate <= 1:
            raise UserError(f"The mask rate is {self.rate}. It must be above 0, and 1 at most.")
        if len(self.shares) != 3 or min(self.shares) < 0 or not math.isclose(sum(self.shares), 1):
            raise UserError(
                f"The mask shares are {self.shares}. Give three that add up to 1, for [MASK], "
                "kept and random, as in 0.8,0.1,0.1."
            )

    def count(self, lengths: np.ndarray) -> np.ndarray:
        """The predictions in examples of these lengths."""
        return np.maximum(1, np.round(lengths * self.rate)).astype(np.int32)

    def predictions(self, length: int) -> int:
        """The slots of a row. As 20 is for 15% of 128, they are a little over the rate."""
        return min(length, math.ceil(round(length * self.rate * 25 / 24, 6)))


def unmask(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Puts the original tokens back."""
    ids = batch["token_ids"].copy()
    row, slot = np.nonzero(batch["mlm_weights"])
    ids[row, batch["mlm_places"][row, slot]] = batch["mlm_labels"][row, slot]
    return batch | {"token_ids": ids}


def mask(
    batch: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    masking: Masking,
    predictions: int,
    seed: Sequence[int],
    rows: np.ndarray,
    token_weights: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Masks a clean batch. A row's mask depends on the seed and on its number in `rows` alone.

    `token_weights`, 1 or more for each id, makes some tokens likelier to be chosen than others.
    """
    ids_BxL = batch["token_ids"]
    order_BxL, fate_BxL, token_BxL = _draws(seed, rows, ids_BxL.shape[1])
    if token_weights is not None:
        # A weighted sample without replacement (Efraimidis and Spirakis 2006).
        order_BxL = -np.expm1(np.log1p(-order_BxL) / token_weights[ids_BxL])
    sizes_BxL = _draws([*seed, 1], rows, ids_BxL.shape[1])[0] if masking.spans else None
    chosen_BxL = _choose(batch, tokenizer, masking, order_BxL, sizes_BxL)
    if masking.by_span:
        begins_BxL = chosen_BxL & ~np.roll(chosen_BxL, 1, axis=1)
        firsts_BxL = np.maximum.accumulate(begins_BxL * np.arange(ids_BxL.shape[1]), axis=1)
        fate_BxL = np.take_along_axis(fate_BxL, firsts_BxL, axis=1)
    slot_BxL = np.cumsum(chosen_BxL, axis=1) - 1
    row, place = np.nonzero(chosen_BxL & (slot_BxL < predictions))

    places, labels = np.zeros((2, len(ids_BxL), predictions), np.int32)
    weights = np.zeros(places.shape, np.float32)
    slot, label = slot_BxL[row, place], ids_BxL[row, place]
    places[row, slot], labels[row, slot], weights[row, slot] = place, label, 1
    fate = np.searchsorted(np.cumsum(masking.shares[:2]), fate_BxL[row, place], side="right")
    random = (token_BxL[row, place] * len(tokenizer)).astype(np.int32)
    ids_BxL = ids_BxL.copy()
    ids_BxL[row, place] = np.choose(fate, [tokenizer.mask_id, label, random])
    masked = {"mlm_places": places, "mlm_labels": labels, "mlm_weights": weights}
    return batch | masked | {"token_ids": ids_BxL}


def _draws(seed: Sequence[int], rows: np.ndarray, length: int) -> np.ndarray:
    """Three uniform numbers for each token. The generator jumps over the rows of other hosts."""
    runs = []
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        bits = np.random.PCG64(list(seed)).advance(int(run[0]) * 3 * length)
        runs.append(np.random.Generator(bits).random((len(run), 3, length)))
    return np.concatenate(runs).swapaxes(0, 1)


def _choose(
    batch: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    masking: Masking,
    order_BxL: np.ndarray,
    sizes_BxL: np.ndarray | None,
) -> np.ndarray:
    """Each example takes its words in random order. Here a word may be a single piece."""
    ids, segments = batch["token_ids"], batch["segment_ids"]
    ordinary = (segments > 0) & (ids != tokenizer.cls_id) & (ids != tokenizer.sep_id)
    starts = ordinary
    if masking.whole_word or masking.spans:
        starts = ordinary & ~(tokenizer.continues_word[ids] & np.roll(ordinary, 1, axis=1))
    example_of_token = segments + np.arange(len(ids))[:, None] * (segments.max() + 1)
    wanted = masking.count(np.bincount(example_of_token.ravel()))

    word_of_token = np.cumsum(starts[ordinary]) - 1
    sizes, examples = np.bincount(word_of_token), example_of_token[starts]
    # Whole numbers sort alike whichever other rows are in the batch.
    waiting = np.argsort((examples << 36) + (order_BxL[starts] * 2**36).astype(np.int64))
    if sizes_BxL is None:
        taken = _take_words(waiting, sizes, examples, wanted)
    else:
        bounds = np.cumsum(masking.spans)
        runs = 1 + np.searchsorted(bounds, sizes_BxL[starts] * bounds[-1], side="right")
        sentences = np.cumsum(~ordinary.ravel())[starts.ravel()]
        taken = _take_spans(
            *(x.tolist() for x in (waiting, sizes, examples, wanted, runs, sentences))
        )
    chosen_BxL = np.zeros(ids.shape, bool)
    chosen_BxL[ordinary] = taken[word_of_token]
    return chosen_BxL


def _take_words(
    waiting: np.ndarray, sizes: np.ndarray, examples: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """As the original, it skips any word that has more pieces than its example still wants."""
    taken = np.zeros(len(sizes), bool)
    while (waiting := waiting[sizes[waiting] <= wanted[examples[waiting]]]).size:
        size, example = sizes[waiting], examples[waiting]
        before = np.cumsum(size) - size
        before -= np.maximum.accumulate(before * (np.diff(example, prepend=-1) > 0))
        fits = before + size <= wanted[example]
        taken[waiting[fits]] = True
        np.subtract.at(wanted, example[fits], size[fits])
        waiting = waiting[~fits]
    return taken


def _take_spans(
    waiting: list[int],
    sizes: list[int],
    examples: list[int],
    wanted: list[int],
    runs: list[int],
    sentences: list[int],
) -> np.ndarray:
    """A span crosses no [SEP], and touches no other, so that its neighbours stay in sight.

    Its length is drawn first and kept until a place fits, or long spans would be too rare. Only
    an example's last span is cut short.
    """
    taken = [False] * len(sizes)
    for example, words in itertools.groupby(waiting, examples.__getitem__):
        order, left = list(words), wanted[example]
        low, high = min(order), max(order) + 1
        lengths = iter(runs[low:high])
        length = next(lengths)
        for first in order:
            ends = list(itertools.accumulate(sizes[first : min(first + length, high)]))
            stop = first + bisect.bisect_right(ends, left)
            runs_out = len(ends) < length and ends[-1] < left
            if stop == first or runs_out or sentences[stop - 1] != sentences[first]:
                continue
            if not any(taken[max(first - 1, low) : min(stop + 1, high)]):
                taken[first:stop] = [True] * (stop - first)
                left, length = left - ends[stop - first - 1], next(lengths, 1)
                if not left:
                    break
    return np.array(taken, bool)
