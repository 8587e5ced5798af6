"""What the encoder itself gives: hidden states, embeddings of texts, and attention."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.data.packing import Example
from bert_jax.errors import UserError
from bert_jax.inference.engine import Engine, Text, batches
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.storage.source import layer_numbers

# From [tokens, width] states to one vector.
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
}


def layers_of(
    engine: Engine, examples: Sequence[Example], layers: Sequence[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """The index and the [layers, tokens, width] states of each example, in any order."""
    read = layer_numbers(engine.config, list(layers), "layers")
    encoder = Encoder(dataclasses.replace(engine.config, read_layers=read))
    for index, states in engine.by_token(encoder, examples):
        by_stack = states.reshape(len(states), -1, len(read), engine.config.width)
        yield index, by_stack.transpose(2, 0, 1, 3).reshape(len(read), len(states), -1)


def embed(
    engine: Engine, texts: Iterable[Text], pooling: str | None = None, max_length: int | None = None
) -> np.ndarray:
    own = engine.source.pooling
    if own.refusal and not pooling:
        raise UserError(f'{own.refusal} For the encoder\'s own states, pass pooling="mean".')
    if pooling and pooling not in POOLINGS:
        raise UserError(f"pooling is {pooling!r}. It must be one of: {', '.join(POOLINGS)}.")
    if pooling == "cls" and engine.config.direction != "both":
        raise UserError('Read from the left, [CLS] sees none of the text. Pass pooling="mean".')
    pool = POOLINGS[pooling or own.mode]
    examples = engine.examples(texts, engine.length(max_length))
    embeddings = np.zeros((len(examples), engine.config.output_width), np.float32)
    for index, states in layers_of(engine, examples, [-1]):
        embeddings[index] = pool(states[0])
    if own.normalize and not pooling:
        embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
    return embeddings


def attention(engine: Engine, example: Example) -> np.ndarray:
    """[layers, heads, queries, keys]."""
    size = len(example.ids)
    weights = _attention(Encoder(engine.config), engine.params["encoder"], next(batches([example])))
    return np.stack([np.asarray(layer)[0, :, :size, :size] for layer in weights])


@functools.partial(jax.jit, static_argnums=0)
def _attention(encoder: Encoder, params: Params, batch: Batch) -> list[jax.Array]:
    sown = encoder.apply({"params": params}, batch, mutable="intermediates")[1]["intermediates"]
    # A shared layer has an entry for each use. The heads of two stacks lie side by side.
    uses = {name: iter(layer["attention"]["weights"]) for name, layer in sown.items()}
    by_height = zip(*encoder.config.stacks.values(), strict=True)
    return [jnp.concatenate([next(uses[name]) for name in names], 1) for names in by_height]
