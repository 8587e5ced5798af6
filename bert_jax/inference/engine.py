"""Runs a model on any number of examples, in packed batches of few shapes."""

import collections
import dataclasses
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from bert_jax import kernel_check
from bert_jax.data.long_texts import fit_texts
from bert_jax.data.packing import Arrays, Example, power_of_two
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.heads.embedding import Embedder
from bert_jax.heads.head import Head
from bert_jax.heads.kind import Text, as_list, as_texts
from bert_jax.heads.registry import HEADS, model_of
from bert_jax.inference.batches import Shapes
from bert_jax.inference.weights import Replicas, apply, on_device, plain
from bert_jax.model.config import DTYPES, EncoderConfig
from bert_jax.model.encoder import Encoder
from bert_jax.storage.source import Source, expected_params, take_params

# What a text counts for beside its own, since an empty one too takes a slot.
_TEXT_CHARACTERS = 32
_LEAST_PLACES = 16
# The batches that an accelerator has to go on with while the next texts are tokenized.
_AHEAD = 32


class Truncated(UserWarning):
    """Texts were truncated to the length that the model reads."""


class Engine:
    """Computes on this host's devices, and gives float32 whatever its `dtype`."""

    def __init__(self, source: Source, dtype: str = "float32") -> None:
        if dtype not in DTYPES:
            raise UserError(f"dtype is {dtype!r}. It must be one of: {', '.join(DTYPES)}.")
        self.source, self.tokenizer = source, source.tokenizer
        # The heads may read several layers. Everything else means the last.
        self.head_config = source.config.with_compute(dtype=dtype)
        self.config = dataclasses.replace(self.head_config, read_layers=())
        self.params = on_device(source, self.config)
        self.shapes, self._replicas = Shapes.for_this_host(self.config), Replicas()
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
            why = family_of(self.config).absent_heads.get(kind, "")
            raise UserError(
                f"{self.source.name} has no {HEADS[kind].title} (it has: {own}). {why}"
                f"{' ' * bool(why)}Load a model that was trained with one, or train this one."
            )
        head = dataclasses.replace(self.source.head, kind=kind)
        if self.source.head.kind == kind or "kernel" not in self.params[kind]:
            return head
        outputs = self.params[kind]["kernel"].shape[-1]
        named = head.labels if len(head.labels) == outputs else ()
        return head.with_labels(named or tuple(map(str, range(outputs))))

    def use_prompts(self, query: str | None, document: str | None) -> None:
        """None keeps the model's own."""
        pooling = self.source.head.pooling.with_prompts(query, document)
        head = dataclasses.replace(self.source.head, pooling=pooling)
        self.source = dataclasses.replace(self.source, head=head)

    def length(self, wanted: int | None = None) -> int:
        """The tokens to read: those asked for, else as many as in its training, else all."""
        most = self.config.max_positions
        if wanted is not None and not 5 <= wanted <= most:
            raise UserError(f"max_length is {wanted}. It must be from 5 to the model's {most}.")
        return wanted or min(most, self.source.head.max_length or most)

    def examples(self, texts: Iterable[Text], max_length: int) -> list[Example]:
        """A long text is truncated with a warning, a pair from the end of its longer side."""
        windows, count = self._windows(_sides(texts), max_length, Head())
        self._warn(count, max_length, Head())
        return [example for (example,) in windows]

    def logits(self, kind: str, texts: Iterable[Text], max_length: int | None = None) -> np.ndarray:
        """[texts, outputs], of a head that gives one output for each text."""
        head = self.head(kind)
        each = self.by_text(model_of(self.head_config, head), texts, self.length(max_length), head)
        return np.stack(each) if each else np.zeros((0, len(head.labels) or 1), np.float32)

    def apply(self, module: nn.Module, part: str, *inputs: Any) -> jax.Array:
        """Runs a module on that part of the parameters."""
        return apply(module, self.params[part], *inputs)

    def by_text(
        self, model: nn.Module, texts: Iterable[Text], max_length: int, head: Head
    ) -> list[np.ndarray]:
        """For a model with an output for each slot: each text's, or the mean over its windows."""
        counts, cuts, outputs = list[int](), list[int](), dict[int, np.ndarray]()

        def started() -> Iterator[tuple[np.ndarray, np.ndarray, jax.Array]]:
            for portion in _portions(_sides(texts), self.shapes.portion):
                first, (windows, cut) = sum(counts), self._windows(portion, max_length, head)
                counts.extend(map(len, windows))
                cuts.append(cut)
                for batch in self.shapes.batches(list(itertools.chain(*windows))):
                    filled = batch["example_weights"] > 0
                    yield first + batch["example_ids"][filled], filled, self._start(model, batch)

        for indices, filled, output in _late(started(), 0 if self.shapes.on_cpu else _AHEAD):
            outputs.update(zip(indices, np.asarray(output)[filled], strict=True))
        self._warn(sum(cuts), max_length, head)
        return [
            np.mean([outputs[stop - 1 - i] for i in range(n)], 0) if n > 1 else outputs[stop - 1]
            for n, stop in zip(counts, itertools.accumulate(counts), strict=True)
        ]

    def by_token(
        self,
        model: nn.Module,
        examples: Sequence[Example],
        places: Sequence[Sequence[int]] | None = None,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The index and the [tokens, ...] output of each example, in any order.

        With `places`, an encoder gives each example's states at those positions alone.
        """

        def start(batch: Arrays) -> tuple[Any, Any]:
            spans, wanted = [], [list[int]() for _ in batch["token_ids"]]
            for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
                index, first = batch["example_ids"][row, slot], batch["cls_places"][row, slot]
                if places:
                    wanted[row] += [first + place for place in places[index]]
                    first = len(wanted[row]) - len(places[index])
                size = len(places[index] if places else examples[index].ids)
                spans.append((index, row, slice(first, first + size)))
            if not places:
                return spans, self._start(model, batch)
            width = power_of_two(max(_LEAST_PLACES, *map(len, wanted)))
            table = np.array([own + [0] * (width - len(own)) for own in wanted], np.int32)
            return spans, self._start(model, batch, None, table)

        for spans, output in _late(map(start, self.shapes.batches(examples)), 1):
            whole = np.asarray(output)
            yield from ((index, whole[row, span].copy()) for index, row, span in spans)

    def in_order(self, model: nn.Module, examples: Sequence[Example]) -> list[np.ndarray]:
        outputs = dict(self.by_token(model, examples))
        return [outputs[index] for index in range(len(examples))]

    def _windows(
        self, sides: Sequence[list[str]], max_length: int, head: Head
    ) -> tuple[list[list[Example]], int]:
        """For each text one example, or several if the head reads windows; and the number cut."""
        windows, is_cut = fit_texts(
            self.tokenizer,
            list(map(head.prompted, sides)),
            max_length,
            head.long_texts,
            head.max_windows,
        )
        return windows, int(is_cut.sum())

    def _warn(self, count: int, max_length: int, head: Head) -> None:
        if count:
            self.truncated += count
            size = f"{head.max_windows} windows of " if head.long_texts == "windows" else ""
            message = f"{count} text(s) were truncated to {size}{max_length} tokens."
            names = (
                f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())
            )
            ours = itertools.takewhile(lambda name: name.startswith("bert_jax."), names)
            warnings.warn(message, Truncated, stacklevel=1 + len(list(ours)))

    def _start(self, model: nn.Module, batch: Arrays, *more: Any) -> jax.Array:
        """The output may still be under way. A batch that one device can take runs on one."""
        self._check(model)
        rows, length = batch["token_ids"].shape
        config, height = vars(model).get("config"), self.shapes.height(length)
        if rows >= height and isinstance(config, EncoderConfig) and self._kernel:
            model = model.clone(config=dataclasses.replace(config, kernel=self._kernel))
        is_shared = rows > height
        params = self._replicas.of(self.params) if is_shared else self.params
        own = params["encoder"] if isinstance(model, Encoder) else params
        return (self._replicas.apply if is_shared else apply)(model, own, batch, *more)

    @functools.cached_property
    def _kernel(self) -> str:
        """Fused attention for a GPU's full batches. A few texts would not repay its check."""
        config = dataclasses.replace(self.config, frozen=True)
        best = kernel_check.kernel_for(config) if jax.default_backend() == "gpu" else ""
        return kernel_check.checked(dataclasses.replace(config, kernel=best), bool).kernel

    def _check(self, model: nn.Module) -> None:
        if model not in self._checked and not isinstance(model, Encoder | Embedder):
            shapes = jax.tree.map(
                lambda leaf: np.broadcast_to(np.float32(0), leaf.shape),
                jax.eval_shape(plain, self.params),
            )
            if absent := take_params(self.source, shapes, expected_params(model))[1]:
                raise UserError(f"{self.source.name} has no weights for: {', '.join(absent)}.")
            self._checked.add(model)


def _late(started: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Gives each once so many more have been started, so that the devices never wait for it."""
    waiting = collections.deque[Any]()
    for each in started:
        waiting.append(each)
        if len(waiting) > ahead:
            yield waiting.popleft()
    yield from waiting


def _sides(texts: Iterable[Text]) -> list[list[str]]:
    sides = [as_texts(t if isinstance(t, tuple | list) else [t]) for t in as_list(texts)]
    for number, both in enumerate(sides):
        if len(both) not in (1, 2):
            raise UserError(f"Text {number} has {len(both)} parts, which this model cannot take.")
    return sides


def _portions(sides: list[list[str]], characters: int) -> Iterator[list[list[str]]]:
    ends = itertools.accumulate(sum(map(len, both)) + _TEXT_CHARACTERS for both in sides)
    for _, some in itertools.groupby(zip(ends, sides, strict=True), lambda x: x[0] // characters):
        yield [both for _, both in some]
