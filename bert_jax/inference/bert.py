"""A model that is ready to query."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from bert_jax.data.packing import Example, join, lay_out, pack, pad_rows
from bert_jax.errors import UserError
from bert_jax.model.encoder import Encoder, Params
from bert_jax.model.heads import MaskedLM
from bert_jax.text.wordpiece import Tokens
from bert_jax.training import devices
from bert_jax.weights.source import Source, take_params

_TOKENS_IN_BATCH = 2048


@dataclasses.dataclass(frozen=True)
class Candidate:
    token: str
    # Its probability.
    score: float


class Bert:
    """Computes in float32 on one device. `config`, `params` and `tokenizer` are its parts."""

    def __init__(self, source: Source) -> None:
        devices.set_up()
        self._source = source
        self.config = dataclasses.replace(source.config, dtype="float32", read_layers=())
        self.tokenizer = source.tokenizer
        found = source.read_params()
        expected = jax.eval_shape(MaskedLM(self.config).init, jax.random.key(0), self._sample())
        taken, _ = take_params(source, found, expected["params"])
        self.params: Params = jax.device_put(found | taken)

    def __repr__(self) -> str:
        return (
            f"Bert({self._source.name!r}, layers={self.config.layers}, width={self.config.width})"
        )

    def tokenize(self, text: str, pair: str | None = None) -> Tokens:
        """The ids, tokens and character offsets of a text or a pair, whatever its length."""
        _check_texts([text] if pair is None else [text, pair])
        return self.tokenizer.tokenize(text, pair)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The last layer's [tokens, width] states for each text, with [CLS] and [SEP].

        A text that is longer than the model is cut, with a warning.
        """
        if isinstance(texts, str):
            raise UserError("encode takes a list of texts. For one text, call encode([text])[0].")
        pieces = self.tokenizer.piece_ids(_check_texts(texts))
        most = self.config.max_positions - 2
        if cut := sum(len(ids) > most for ids in pieces):
            warnings.warn(f"{cut} text(s) were cut to {most + 2} tokens.", stacklevel=2)
        examples = [join(self.tokenizer, ids[:most]) for ids in pieces]
        states = {}
        for batch in _batches(examples):
            hidden = np.asarray(_apply(Encoder(self.config), self.params["encoder"], batch))
            for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
                inside = batch["segment_ids"][row] == slot + 1
                states[batch["example_ids"][row, slot]] = hidden[row, inside]
        return [states[i] for i in range(len(examples))]

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """For each [MASK] in the text, the likeliest tokens. Only here is "[MASK]" special."""
        if "mlm" not in self.params:
            raise UserError(f"{self._source.name} has no MLM head. Load a pre-trained model.")
        if top_k < 1:
            raise UserError(f"top_k is {top_k}. It must be 1 or more.")
        first, *rest = self.tokenizer.piece_ids(_check_texts([text])[0].split("[MASK]"))
        if not rest:
            raise UserError("The text has no [MASK]. Put one, in capitals, for each gap.")
        ids = first + [i for part in rest for i in (self.tokenizer.mask_id, *part)]
        if len(ids) + 2 > self.config.max_positions:
            raise UserError(
                f"The text has {len(ids) + 2} tokens, and the model takes "
                f"{self.config.max_positions}. Shorten it."
            )
        batch = next(_batches([join(self.tokenizer, ids)]))
        places = np.flatnonzero(batch["token_ids"][0] == self.tokenizer.mask_id)[: len(rest)]
        batch["mlm_places"] = np.resize(places, (1, _power_of_two(len(places))))
        logits = _apply(MaskedLM(self.config), self.params, batch)
        # Rows of a padded embedding table are no tokens.
        scores = np.asarray(jax.nn.softmax(logits[: len(self.tokenizer)], 0)).T[: len(places)]
        return [
            [Candidate(self.tokenizer.vocab[i], float(row[i])) for i in np.argsort(-row)[:top_k]]
            for row in scores
        ]

    def _sample(self) -> dict[str, np.ndarray]:
        batch = next(_batches([join(self.tokenizer, [])]))
        return batch | {"mlm_places": batch["cls_places"]}


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: nn.Module, params: Params, batch: dict[str, np.ndarray]) -> Any:
    return model.apply({"params": params}, batch)


def _check_texts(texts: Sequence[str]) -> list[str]:
    texts = list(texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"Text {i} is {text!r:.50}, not a string.")
    return texts


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _batches(examples: Sequence[Example]) -> Iterator[dict[str, np.ndarray]]:
    """Packed batches whose sides are powers of two, so that few shapes are ever compiled."""
    lengths = [len(example.ids) for example in examples]
    length = _power_of_two(max([32, *lengths]))
    rows = pack(lengths, length, slots=length // 2)
    height = max(1, _TOKENS_IN_BATCH // length)
    for start in range(0, len(rows), height):
        some = rows[start : start + height]
        yield pad_rows(lay_out(examples, some, length, length // 2), _power_of_two(len(some)))
