"""Runs a model on any number of examples, in packed batches of few shapes."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from bert_jax.data.long_texts import fitted
from bert_jax.data.packing import Example, lay_out, pack, pad_rows
from bert_jax.errors import UserError
from bert_jax.heads.embedding import Embedder
from bert_jax.heads.head import Head
from bert_jax.heads.kinds import HEADS
from bert_jax.model.config import Compute
from bert_jax.model.encoder import Encoder, Params
from bert_jax.model.roles import trainable
from bert_jax.storage.source import Source, checked_params, expected_params, take_params

# One text, or a pair.
Text = str | tuple[str, ...]

_TOKENS_IN_BATCH = 1024
# Shorter examples share rows. A longer one does not make the others' rows as long as its own.
_SHARED_LENGTH = 128


class Truncated(UserWarning):
    """Texts were truncated to the length that the model reads."""


class Engine:
    """Computes in float32 on one device."""

    def __init__(self, source: Source) -> None:
        self.source, self.tokenizer = source, source.tokenizer
        # The heads may read several layers. Everything else means the last.
        self.head_config = source.config.with_compute(Compute())
        self.config = dataclasses.replace(self.head_config, read_layers=())
        leaves, tree = jax.tree.flatten(trainable(checked_params(source), self.config))
        for i, leaf in enumerate(leaves):  # One by one, so that the host never has them all twice.
            leaves[i] = jax.device_put(np.asarray(leaf, np.float32)).block_until_ready()
        self.params: Params = jax.tree.unflatten(tree, leaves)
        # How many texts have been truncated so far.
        self.truncated = 0
        self._checked: set[nn.Module] = set()

    @property
    def heads(self) -> list[str]:
        """The kinds that it has weights for, with the one that it was trained for first."""
        kinds = dict.fromkeys([self.source.head.kind, *HEADS])
        return [kind for kind in kinds if kind in self.params]

    def head(self, kind: str) -> Head:
        """Refuses a kind that the model lacks. Outputs without names are numbered."""
        if kind not in self.params and (unused := self.source.given.unused):
            raise UserError(
                f"{self.source.name} has no {HEADS[kind].title} that bert_jax can run: its head "
                f"has the weight {unused[0]}. Fine-tune a new head on its encoder."
            )
        if kind not in self.params:
            own = ", ".join(HEADS[k].title if k in HEADS else k for k in self.heads) or "no head"
            tune = "" if kind in ("mlm", "nsp") else ", or fine-tune this one"
            raise UserError(
                f"{self.source.name} has no {HEADS[kind].title} (it has: {own}). Load a model that "
                f"was trained with one{tune}."
            )
        head = dataclasses.replace(self.source.head, kind=kind)
        if self.source.head.kind == kind or "kernel" not in self.params[kind]:
            return head
        outputs = self.params[kind]["kernel"].shape[-1]
        named = head.labels if len(head.labels) == outputs else ()
        return head.with_notes(named or tuple(map(str, range(outputs))), {})

    def length(self, wanted: int | None = None) -> int:
        """The tokens to read: those asked for, else as many as in its training, else all."""
        most = self.config.max_positions
        if wanted is not None and not 5 <= wanted <= most:
            raise UserError(f"max_length is {wanted}. It must be from 5 to the model's {most}.")
        return wanted or min(most, self.source.head.max_length or most)

    def examples(self, texts: Iterable[Text], max_length: int) -> list[Example]:
        """A long text is truncated with a warning, a pair from the end of its longer side."""
        return [example for (example,) in self.windows(texts, max_length, Head())]

    def windows(self, texts: Iterable[Text], max_length: int, head: Head) -> list[list[Example]]:
        """For each text one example, or several if the head reads a long text in windows."""
        sides = [checked(t if isinstance(t, tuple | list) else [t]) for t in listed(texts)]
        pieces = iter(self.tokenizer.piece_ids([side for both in sides for side in both]))
        examples, count, way = [], 0, head.long_texts
        for number, both in enumerate(sides):
            if len(both) not in (1, 2):
                raise UserError(
                    f"Text {number} has {len(both)} parts, which this model cannot take."
                )
            a, b = next(pieces), next(pieces) if len(both) == 2 else None
            own, is_cut = fitted(self.tokenizer, a, b, max_length, way, head.max_windows)
            examples.append(own)
            count += is_cut
        if count:
            self.truncated += count
            size = f"{head.max_windows} windows of " * (way == "windows") + str(max_length)
            warnings.warn(
                f"{count} text(s) were truncated to {size} tokens.", Truncated, stacklevel=5
            )
        return examples

    def by_token(
        self, model: nn.Module, examples: Sequence[Example]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The index and the [tokens, ...] output of each example, in any order."""
        for batch in batches(examples):
            output = np.asarray(apply(model, self._params_of(model), batch))
            for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
                yield (
                    batch["example_ids"][row, slot],
                    output[row, batch["segment_ids"][row] == slot + 1],
                )

    def in_order(self, model: nn.Module, examples: Sequence[Example]) -> list[np.ndarray]:
        outputs = dict(self.by_token(model, examples))
        return [outputs[index] for index in range(len(examples))]

    def by_example(self, model: nn.Module, examples: Sequence[Example]) -> np.ndarray:
        """The [examples, ...] outputs of a model that gives one for each slot of a row."""
        outputs: dict[int, np.ndarray] = {}
        for batch in batches(examples):
            filled = batch["example_weights"] > 0
            output = np.asarray(apply(model, self._params_of(model), batch))
            outputs.update(zip(batch["example_ids"][filled], output[filled], strict=True))
        return np.array([outputs[index] for index in range(len(examples))])

    def _params_of(self, model: nn.Module) -> Params:
        if isinstance(model, Encoder):
            return self.params["encoder"]
        if model not in self._checked and not isinstance(model, Embedder):
            shapes = jax.tree.map(
                lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), self.params
            )
            if absent := take_params(self.source, shapes, expected_params(model))[1]:
                raise UserError(f"{self.source.name} has no weights for: {', '.join(absent)}.")
            self._checked.add(model)
        return self.params


@functools.partial(jax.jit, static_argnums=0)
def apply(model: nn.Module, params: Params, *inputs: Any) -> Any:
    return model.apply({"params": params}, *inputs)


def listed(texts: Iterable[Any]) -> list[Any]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise UserError(f"This takes a list of texts, not {texts!r:.50}. For one, pass [text].")
    return list(texts)


def checked(texts: Iterable[Any]) -> list[str]:
    texts = listed(texts)
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"A text is {text!r:.50}, not a string.")
    return texts


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def batches(examples: Sequence[Example]) -> Iterator[dict[str, np.ndarray]]:
    """Few shapes are ever compiled: powers of two, and for long rows the lengths between them."""
    sizes = [len(example.ids) for example in examples]
    shared = min(_SHARED_LENGTH, power_of_two(max(32, sum(sizes))))
    by_length = collections.defaultdict(list)
    for index, size in enumerate(sizes):
        length = max(shared, power_of_two(size))
        is_between = _TOKENS_IN_BATCH < size <= length * 3 // 4
        by_length[length * 3 // 4 if is_between else length].append(index)
    for length, indices in by_length.items():
        slots = length // 8 if length == shared else 1
        rows = [
            [indices[i] for i in row] for row in pack([sizes[i] for i in indices], length, slots)
        ]
        height = max(1, _TOKENS_IN_BATCH // length)
        for start in range(0, len(rows), height):
            some = rows[start : start + height]
            # A last, short batch has the shape of those before it.
            size = height if start else power_of_two(len(some))
            yield pad_rows(lay_out(examples, some, length, slots), size)
