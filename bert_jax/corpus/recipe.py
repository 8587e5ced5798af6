"""The settings that decide what `prepare` writes."""

import dataclasses
import math
from collections.abc import Sequence

from bert_jax.corpus.text_layouts import Reading
from bert_jax.data.masking import Masking
from bert_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The inputs' shares of the text. By default, each has the share of its size."""

    # One for each input.
    weights: tuple[float, ...] = ()
    # Or shares that go with each size to this power: 0.7 in multilingual BERT.
    exponent: float = 1.0

    def __post_init__(self) -> None:
        if not all(0 < weight < math.inf for weight in self.weights):
            raise UserError(f"--weights is {self.weights}. Each must be above 0.")
        if not 0 <= self.exponent <= 1:
            raise UserError(f"--exponent is {self.exponent}. It must be from 0 to 1.")
        if self.weights and self.exponent != 1:
            raise UserError("--weights and --exponent both set the shares. Give one of them.")

    def check(self, inputs: Sequence[object]) -> None:
        if self.weights and len(self.weights) != len(inputs):
            raise UserError(
                f"There are {len(self.weights)} --weights for {len(inputs)} inputs. Give one for "
                "each, and quote a glob so that it stays one input."
            )

    def weight(self, source: int, size: float) -> float:
        return self.weights[source] if self.weights else size**self.exponent


@dataclasses.dataclass(frozen=True)
class Recipe:
    max_lengths: tuple[int, ...] = (128, 512)
    # The passes over the text, each with its own pairs and masks.
    dupe_factor: int = 2
    # The share of the text for the held-out split, which stops growing at a million tokens.
    held_out: float = 0.01
    packed: bool = True
    seed: int = 0
    # Sentence pairs. Without, an example is one stretch of a document.
    nsp: bool = True
    masking: Masking = Masking()
    mixture: Mixture = Mixture()
    reading: Reading = Reading()
    # B always comes from beside A, and half of the pairs are swapped (ALBERT).
    sentence_order: bool = False
    # Each length's share of the training text. If empty, every length has all of it.
    length_shares: tuple[float, ...] = ()
    # Whether near-duplicates go, and lines that many documents have. Exact copies always do.
    dedup: bool = True
    # About so many are read. 0: all.
    tokens: int = 0

    @property
    def pairs(self) -> str:
        """What the label of a pair says. Empty without pairs."""
        return "sop" if self.sentence_order else "nsp" if self.nsp else ""

    def __post_init__(self) -> None:
        if self.sentence_order and not self.nsp:
            raise UserError("Sentence order needs pairs. Leave out --no-nsp, or data.pairs=none.")
        if not self.max_lengths or not all(8 <= n <= 65536 for n in self.max_lengths):
            raise UserError(f"--max-length is {self.max_lengths}. Give lengths from 8 to 65536.")
        if (shares := self.length_shares) and not (
            len(shares) == len(self.max_lengths) == len(set(self.max_lengths))
            and all(0 < share < math.inf for share in shares)
        ):
            raise UserError(
                f"--length-shares is {shares}. Give a number above 0 for each of the distinct "
                f"lengths {self.max_lengths}."
            )
        if not 1 <= self.dupe_factor <= 1000:
            raise UserError(f"--dupe-factor is {self.dupe_factor}. It must be from 1 to 1000.")
        if not 0 <= self.held_out <= 0.5:
            raise UserError(f"--held-out is {self.held_out}. It must be a share from 0 to 0.5.")
        if self.tokens < 0:
            raise UserError(f"--tokens is {self.tokens}. It must be above 0.")
        if not 0 <= self.seed < 2**31:
            raise UserError(f"--seed is {self.seed}. It must be from 0 to {2**31 - 1}.")
