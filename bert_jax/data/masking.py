"""Chooses and corrupts the tokens to predict (section 3.1), for `prepare` and at read time.

Shapes: B rows, L row length.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.text.wordpiece import WordPiece


@dataclasses.dataclass(frozen=True)
class Masking:
    # The share of each example's tokens that are predicted.
    rate: float = 0.15
    # Of those, the shares that become [MASK], stay as they are, and become a random token.
    shares: tuple[float, ...] = (0.8, 0.1, 0.1)
    # Chooses all the pieces of a word together.
    whole_word: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shares", tuple(self.shares))  # JSON gives a list.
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
    tokenizer: WordPiece,
    masking: Masking,
    predictions: int,
    seed: Sequence[int],
    rows: np.ndarray,
) -> dict[str, np.ndarray]:
    """Masks a clean batch. A row's mask depends on the seed and on its number in `rows` alone."""
    ids_BxL = batch["token_ids"]
    order_BxL, fate_BxL, token_BxL = _draws(seed, rows, ids_BxL.shape[1])
    chosen_BxL = _choose(batch, tokenizer, masking, order_BxL)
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
    batch: dict[str, np.ndarray], tokenizer: WordPiece, masking: Masking, order_BxL: np.ndarray
) -> np.ndarray:
    """As the original: each example takes its words in random order, and skips any too long."""
    ids, segments = batch["token_ids"], batch["segment_ids"]
    ordinary = (segments > 0) & (ids != tokenizer.cls_id) & (ids != tokenizer.sep_id)
    starts = ordinary
    if masking.whole_word:
        starts = ordinary & ~(tokenizer.continues_word[ids] & np.roll(ordinary, 1, axis=1))
    example_of_token = segments + np.arange(len(ids))[:, None] * (segments.max() + 1)
    wanted = masking.count(np.bincount(example_of_token.ravel()))

    word_of_token = np.cumsum(starts[ordinary]) - 1
    sizes, examples = np.bincount(word_of_token), example_of_token[starts]
    taken = np.zeros(len(sizes), bool)
    # Whole numbers sort alike whichever other rows are in the batch.
    waiting = np.argsort((examples << 36) + (order_BxL[starts] * 2**36).astype(np.int64))
    while (waiting := waiting[sizes[waiting] <= wanted[examples[waiting]]]).size:
        size, example = sizes[waiting], examples[waiting]
        before = np.cumsum(size) - size
        before -= np.maximum.accumulate(before * (np.diff(example, prepend=-1) > 0))
        fits = before + size <= wanted[example]
        taken[waiting[fits]] = True
        np.subtract.at(wanted, example[fits], size[fits])
        waiting = waiting[~fits]
    chosen_BxL = np.zeros(ids.shape, bool)
    chosen_BxL[ordinary] = taken[word_of_token]
    return chosen_BxL
