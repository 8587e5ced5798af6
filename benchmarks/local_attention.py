"""The time and the memory of one of ModernBERT-base's local layers, for each token of a row.

python benchmarks/local_attention.py
"""

import statistics
import timeit

import jax
import jax.numpy as jnp

import bert_jax
from bert_jax.families import preset
from bert_jax.model.attention import Layout
from bert_jax.model.encoder import Layer

bert_jax.tune_process()
config = preset("base", family="modernbert", mlp_width=1152)
layer = Layer(config, config.kind_of(1))


def forward(params, x, layout):
    return layer.apply(params, x, layout, None, None)


def gradient(params, x, layout):
    return jax.grad(lambda *each: jnp.square(forward(*each, layout)).sum(), (0, 1))(params, x)


print("| Pass | Tokens | Microseconds a token | kB of buffers a token |\n|---|---|---|---|")
for function in forward, gradient:
    for length in 1024, 2048, 4096, 8192:
        x = jax.random.normal(jax.random.key(0), (1, length, config.width))
        layout = Layout(jnp.ones((1, length), int), jnp.arange(length)[None])
        inputs = jax.jit(layer.init)(jax.random.key(1), x, layout, None, None), x, layout
        compiled = jax.jit(function).lower(*inputs).compile()
        times = timeit.repeat(lambda f=compiled, x=inputs: jax.block_until_ready(f(*x)), number=1)
        each = 1e6 * statistics.median(times) / length
        memory = compiled.memory_analysis().temp_size_in_bytes / 1e3 / length
        print(f"| {function.__name__} | {length:,} | {each:.0f} | {memory:.0f} |", flush=True)
