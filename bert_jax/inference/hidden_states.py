"""What the encoder itself gives: hidden states, embeddings of texts, and attention."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.data.packing import Example
from bert_jax.errors import UserError
from bert_jax.heads.embedding import POOLINGS, Embedder, dense_shapes, prompt_tokens
from bert_jax.heads.head import Head
from bert_jax.heads.kind import Text, as_list, as_texts
from bert_jax.inference.engine import Engine
from bert_jax.inference.weights import plain
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.storage.source import layer_numbers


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
    engine: Engine,
    texts: Iterable[Text],
    pooling: str | None = None,
    max_length: int | None = None,
    prompt: str | None = None,
    dimensions: int | None = None,
) -> np.ndarray:
    own = engine.source.head.pooling
    if own.refusal and not pooling:
        raise UserError(f'{own.refusal} For the encoder\'s own states, pass pooling="mean".')
    if pooling and pooling not in POOLINGS:
        raise UserError(f"pooling is {pooling!r}. It must be one of: {', '.join(POOLINGS)}.")
    if pooling == "cls" and engine.config.direction != "both":
        raise UserError('Read from the left, [CLS] sees none of the text. Pass pooling="mean".')
    if pooling:
        own = dataclasses.replace(own, mode=pooling, steps=(), normalize=False, dimensions=0)
    first = own.prompt(prompt)

    def prepared(text: Text) -> tuple[str, ...]:
        start, *rest = as_texts(text if isinstance(text, tuple | list) and text else [text])
        return own.prepared(first, start), *(own.prepared("", each) for each in rest)

    shapes = dense_shapes(engine.config, own, engine.params.get("projection", {}))
    model = Embedder(engine.config, own, shapes, (prompt_tokens(engine.tokenizer, own, first),))
    if dimensions is not None and not 1 <= dimensions <= model.width:
        raise UserError(f"dimensions is {dimensions}. It must be from 1 to {model.width}.")
    found = engine.by_text(model, map(prepared, as_list(texts)), engine.length(max_length), Head())
    vectors = np.array(found, np.float32).reshape(-1, model.width)
    return vectors[:, : dimensions or own.dimensions or None]


def attention(engine: Engine, example: Example) -> np.ndarray:
    """[layers, heads, queries, keys]."""
    size, (batch,) = len(example.ids), engine.shapes.batches([example])
    weights = _attention(Encoder(engine.config), engine.params["encoder"], batch)
    return np.stack([np.asarray(layer)[0, :, :size, :size] for layer in weights])


@functools.partial(jax.jit, static_argnums=0)
def _attention(encoder: Encoder, params: Params, batch: Batch) -> list[jax.Array]:
    variables = {"params": plain(params)}
    sown = encoder.apply(variables, batch, mutable="intermediates")[1].get("intermediates")
    if not sown:
        raise UserError("This model has an attention of its own, which shows no weights.")
    # A shared layer has an entry for each use. The heads of two stacks lie side by side.
    uses = {name: iter(layer["attention"]["weights"]) for name, layer in sown.items()}
    by_height = zip(*encoder.config.stacks.values(), strict=True)
    return [jnp.concatenate([next(uses[name]) for name in names], 1) for names in by_height]
