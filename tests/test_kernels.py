"""Fused attention against the plain path, and the rules for where it is used."""

import dataclasses

import jax
import numpy as np
import pytest
from support import assert_trees_close

from bert_jax import kernel_check
from bert_jax.data.packing import Example, lay_out
from bert_jax.families import preset
from bert_jax.model import kernels
from bert_jax.model.attention import Layout
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.runtime import compiler
from bert_jax.storage.source import expected_params

SMALL = preset("tiny", layers=3, width=32, heads=2, vocab_size=50, attention_dropout=0)


@pytest.mark.parametrize(("direction", "scan"), [("both", True), ("two_way", False)])
def test_splash_gives_the_plain_states_and_gradients_in_packed_rows(direction, scan):
    rng = np.random.default_rng(0)
    examples = [Example(rng.integers(0, 50, n), n // 2) for n in (70, 9, 40, 128)]
    batch = lay_out(examples, [[0, 1, 2], [3], []], 128, 3)
    config = dataclasses.replace(SMALL, direction=direction, scan=scan, layers=3 if scan else 1)
    shapes = expected_params(Encoder(config))
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), shapes)

    def run(kernel):
        def total(params):
            encoder = Encoder(dataclasses.replace(config, kernel=kernel))
            states = encoder.apply({"params": params}, batch, row_seeds(0, 0, 3))
            return (states * (batch["segment_ids"] > 0)[..., None]).var()

        traced = jax.jit(jax.value_and_grad(total)).trace(params)
        assert ("pallas_call" in str(traced.jaxpr)) == bool(kernel)
        return traced.lower().compile()(params)

    assert_trees_close(run("interpreted"), run(""), atol=1e-6, rtol=1e-3)


def test_the_compiler_knows_our_options_and_the_user_s_flags_win(monkeypatch):
    first, *rest = options = compiler.options()
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", f"--{first}=1")
    assert list(compiler.options()) == rest


@pytest.mark.parametrize(
    ("change", "kernel"),
    [
        ({"platform": "tpu"}, "splash"),
        ({"platform": "gpu"}, "cudnn"),
        ({"platform": "gpu", "layer_kinds": (LayerKind(), LayerKind(window=8))}, "cudnn"),
        ({"platform": "gpu", "attention_dropout": 0.1}, ""),
        ({"platform": "gpu", "attention_dropout": 0.1, "frozen": True}, "cudnn"),
        ({"platform": "tpu", "relative_buckets": 32}, ""),
        ({"platform": "tpu", "layer_kinds": (LayerKind(block=16),)}, ""),
        ({"platform": "cpu"}, ""),
        ({"platform": "tpu", "attention_dropout": 0.1}, ""),
        ({"platform": "tpu", "positions": "alibi"}, ""),
        ({"platform": "gpu", "dtype": "float32"}, ""),
    ],
)
def test_a_kernel_is_chosen_only_where_the_settings_allow(change, kernel):
    config = dataclasses.replace(SMALL, **{"dtype": "bfloat16"} | change)
    assert kernel_check.kernel_for(config) == kernel


@dataclasses.dataclass(frozen=True)
class WithScoreTerms(EncoderConfig):
    """A setting that the kernels have not heard of, as a researcher would add one."""

    disentangled: bool = False


def test_a_setting_that_is_not_listed_gets_plain_attention():
    def uses_kernel(config):
        batch = lay_out([Example(np.ones(128, np.int32), 128)], [[0]], 128, 1)
        encoder = Encoder(dataclasses.replace(config, kernel="interpreted", layers=1))
        variables = {"params": expected_params(encoder)}
        return "pallas_call" in str(jax.make_jaxpr(encoder.apply)(variables, batch))

    off = WithScoreTerms(**vars(SMALL) | {"platform": "tpu", "dtype": "bfloat16"})
    on = dataclasses.replace(off, disentangled=True)
    assert (kernel_check.kernel_for(off), uses_kernel(off)) == ("splash", True)
    assert (kernel_check.kernel_for(on), uses_kernel(on)) == ("", False)


def kept(kernel, monkeypatch):
    monkeypatch.setattr(kernel_check, "_LENGTHS", (128,))
    return kernel_check.checked(dataclasses.replace(SMALL, kernel=kernel, dtype="bfloat16")).kernel


def test_the_start_up_check_keeps_a_right_kernel_and_drops_one_that_fails(monkeypatch, messages):
    assert kept("interpreted", monkeypatch) == "interpreted"
    assert kept("cudnn", monkeypatch) == ""  # This is a CPU.
    assert "cudnn failed its check" in messages.text


@pytest.mark.parametrize(("masks", "scale"), [(False, 1), (True, 1.1), (True, np.nan)])
def test_the_start_up_check_drops_a_kernel_with_wrong_numbers(masks, scale, monkeypatch, messages):
    def wrong(config, q, k, v, segments, visible, _):
        return jax.nn.dot_product_attention(q, k, v, mask=visible if masks else None, scale=scale)

    monkeypatch.setattr(kernels, "attend", wrong)
    assert kept("interpreted", monkeypatch) == ""
    assert "differs from plain attention" in messages.text


def test_the_start_up_check_sees_a_term_that_the_encoder_hands_down(monkeypatch):
    """As DeBERTa's does, it comes from a table above the layers, here wrongly listed as known."""
    monkeypatch.setattr(kernels, "_SUPPORTED_SETTINGS", {"relative_buckets"})
    monkeypatch.setattr(kernels, "_SUPPORTED_INPUTS", {*Layout._fields})
    config = dataclasses.replace(SMALL, kernel="interpreted", relative_buckets=32)
    assert "100% in the gradient of relative_bias" in kernel_check.fault(config)
