"""The forms of attention that skip work, against the dense one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_gradients_close, random_params

from bert_jax.data.packing import Example, lay_out
from bert_jax.families import preset
from bert_jax.model import long_attention, patterns
from bert_jax.model.config import LayerKind
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.storage.source import expected_params

LOCAL, WITH_GLOBALS = LayerKind(window=5), LayerKind(window=9, global_weights=True)
BLOCKS = LayerKind(block=4, random_blocks=2)


def encoder(kind, **changes):
    shape = {"layers": 1, "width": 8, "heads": 2, "vocab_size": 50, "max_positions": 8192}
    return Encoder(preset("tiny", layer_kinds=(kind,), **shape | changes))


def packed(lengths, rows, length):
    rng = np.random.default_rng(0)
    examples = [Example(rng.integers(0, 50, n), n) for n in lengths]
    batch = lay_out(examples, rows, length, max(map(len, rows)))
    is_global = (batch["positions"] % 50 < 2) & (batch["segment_ids"] > 0)
    return batch | {"global_places": patterns.places_of(is_global, 2 * length // 50 + 8)}


def states_and_gradient(model, batch, seeds=None):
    def loss(params):
        states = model.apply({"params": params}, batch, seeds)
        states *= (batch["segment_ids"] > 0)[..., None]
        return jnp.sin(states).sum(), states

    params = random_params(Encoder(dataclasses.replace(model.config, kernel="")))
    return jax.jit(jax.grad(loss, has_aux=True))(params)


@pytest.mark.parametrize(
    ("kind", "changes", "form"),
    [
        (LOCAL, {"relative_buckets": 32}, "local"),
        (LayerKind(window=40), {"direction": "left_to_right"}, "local"),
        (WITH_GLOBALS, {}, "local"),
        (BLOCKS, {}, "block_sparse"),
        (LayerKind(), {"relative_buckets": 32}, "chunked"),
        (LayerKind(), {"positions": "alibi"}, "chunked"),
        # An accelerator takes all heads at once.
        (LayerKind(), {"platform": "gpu"}, "chunked"),
        (WITH_GLOBALS, {"platform": "gpu"}, "local"),
    ],
)
def test_each_form_gives_the_dense_result_with_its_dropout(kind, changes, form, monkeypatch):
    # 36 tokens are the most that these blocks read densely.
    batch = packed((3, 150, 37, 90, 36, 301), [[0, 1, 2, 3], [4], [5], []], 301)
    model, seeds, used = encoder(kind, attention_dropout=0.3, **changes), row_seeds(0, 0, 4), []
    real = getattr(long_attention, form)
    monkeypatch.setattr(long_attention, form, lambda *x: used.append(1) or real(*x))
    monkeypatch.setattr(long_attention, "_MOST_DENSE_PAIRS", 0)
    found = states_and_gradient(model, batch, seeds)
    assert used
    monkeypatch.setattr(long_attention, "keys_in_blocks", lambda *_: 0)
    monkeypatch.setattr(long_attention, "is_large", lambda *_: False)
    dense = states_and_gradient(model, batch, seeds)
    for gradient, _ in found, dense:  # Softmax cancels it.
        gradient["layer_0"]["attention"].get("global_key", {}).pop("bias", None)
    assert_gradients_close(found, dense, 1e-4)


def test_splash_with_a_window_gives_the_dense_result():
    batch = packed((150, 37, 256), [[0, 1], [2]], 256)
    found, dense = (
        states_and_gradient(encoder(LayerKind(window=70), kernel=x), batch)
        for x in ("interpreted", "")
    )
    assert_gradients_close(found, dense, 1e-4)


def test_training_draws_blocks_that_are_not_read_anyway():
    positions, lengths = jnp.tile(jnp.arange(47), (200, 1)), jnp.full((200, 47), 47)
    picks = np.asarray(patterns.random_blocks(BLOCKS, positions, lengths, row_seeds(0, 0, 200)))
    for block in range(1, 11):
        own = picks[:, 4 * block : 4 * block + 4]
        assert (own == own[:, :1]).all()
        assert set(own.ravel()) == set(range(1, 11)) - {block - 1, block, block + 1}


@pytest.mark.parametrize("kind", [LayerKind(window=64), WITH_GLOBALS, BLOCKS, LayerKind()])
@pytest.mark.slow
def test_sparse_work_and_any_layers_memory_are_linear_in_the_length(kind):
    def cost(length):
        model, batch = encoder(kind), packed([length], [[0]], length)
        batch["global_places"] = batch["global_places"][:, :8]
        gradient = jax.jit(jax.grad(lambda p, b: jnp.sin(model.apply({"params": p}, b)).sum()))
        compiled = gradient.lower(expected_params(model), batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]

    memory, work = np.divide(cost(8192), cost(2048)) / 4
    assert memory < 1.3
    assert work < 1.3 or kind == LayerKind()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [LOCAL, WITH_GLOBALS, BLOCKS])
def test_rows_that_are_mostly_padding_have_finite_states_and_gradients(kind, dtype):
    found = states_and_gradient(encoder(kind, dtype=dtype), packed([5], [[0], []], 300))
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(found))
