"""Lays examples out for inference: in full rows, and in few shapes, since each is compiled."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from bert_jax.data.batching import few_sizes
from bert_jax.data.packing import Arrays, Example, lay_out, pack, pad_rows, power_of_two, round_up
from bert_jax.model.config import EncoderConfig

# Shorter examples share rows. A longer one does not make the others' rows as long as its own.
_SHARED_LENGTH, _TOKENS_IN_SLOT = 128, 8
# Past this, a length between each two powers of two always pays.
_LONG = 1024
# A CPU's batch stays in its cache. An accelerator's has to fill it.
_CPU_TOKENS, _ACCELERATOR_TOKENS = {"float32": 1024, "bfloat16": 2048}, 16_384
# Compiling takes a CPU as long as running on this many tokens over the width squared.
_COMPILE_COST = 2e9


@dataclasses.dataclass(frozen=True)
class Shapes:
    on_cpu: bool = True
    devices: int = 1
    # The tokens of padding that a further row length has to save.
    compile_cost: float = math.inf
    dtype: str = "float32"

    @classmethod
    def for_this_host(cls, config: EncoderConfig) -> "Shapes":
        if jax.default_backend() == "cpu":
            cost = _COMPILE_COST / config.width**2
            return cls(True, jax.local_device_count(), cost, config.dtype)
        return cls(False, jax.local_device_count())

    @property
    def tokens(self) -> int:
        """In one device's part of a batch."""
        return _CPU_TOKENS[self.dtype] if self.on_cpu else _ACCELERATOR_TOKENS

    @property
    def scale(self) -> int:
        """How many times more texts than a CPU's fill the devices."""
        return self.tokens * self.devices // _CPU_TOKENS[self.dtype]

    @property
    def portion(self) -> int:
        """The characters to tokenize at one time. An accelerator meanwhile runs the last ones."""
        return 2**23 if self.on_cpu else 2**21 * self.devices

    def height(self, length: int) -> int:
        """The most rows on one device. A batch of more is shared by all of them."""
        return max(1, self.tokens // length)

    def batches(self, examples: Sequence[Example]) -> Iterator[Arrays]:
        for length, slots, rows in self._rows(np.array([len(each.ids) for each in examples])):
            height = self.height(length)
            if len(rows) > height:  # A last, short batch has the shape of those before it.
                size = height * self.devices
            else:
                base = 2 if self.on_cpu else 8
                size = min(height, next(base**n for n in range(16) if base**n >= len(rows)))
            for start in range(0, len(rows), size):
                yield pad_rows(lay_out(examples, rows[start : start + size], length, slots), size)

    def _rows(self, sizes: np.ndarray) -> Iterator[tuple[int, int, list[list[int]]]]:
        """For each row length, its slots and the indices of each row's examples."""
        if len(short := np.flatnonzero(sizes <= _SHARED_LENGTH)):
            own, length = sizes[short], _SHARED_LENGTH
            if self.on_cpu:  # Attention takes less in a shorter row.
                wanted = max(own.sum(), len(own) * _TOKENS_IN_SLOT)
                needed = max(own.max(), min(wanted, _SHARED_LENGTH // 2))
                length = power_of_two(max(32, int(needed)))
            slots = length // _TOKENS_IN_SLOT
            yield length, slots, [short[row].tolist() for row in pack(own.tolist(), length, slots)]
        groups = collections.defaultdict(list)
        for index in np.flatnonzero(sizes > _SHARED_LENGTH).tolist():
            top = power_of_two(size := int(sizes[index]))
            groups[top * 3 // 4 if _LONG < size <= top * 3 // 4 else top].append(index)
        for top, indices in groups.items():
            step = power_of_two(top) // 8
            needed = np.array([round_up(size, step) for size in sizes[indices]])
            lengths = few_sizes(needed, top, self.compile_cost / len(indices))
            chosen = np.take(lengths, np.searchsorted(lengths, needed))
            for length in np.unique(chosen).tolist():
                yield length, 1, [[index] for index in np.compress(chosen == length, indices)]
