"""The TPU path without a TPU: meshes of stand-in devices, and steps lowered for 16 of them."""

import dataclasses
import itertools
import math
import os

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from support import abstract, configure, source_on_tpu

from bert_jax import UserError
from bert_jax.config import checked
from bert_jax.planning import topology
from bert_jax.planning.outline import outline
from bert_jax.runner import settings
from bert_jax.runtime import devices
from bert_jax.runtime.hardware import TPUS
from bert_jax.training import step
from bert_jax.training.evaluation import make_eval_step


@dataclasses.dataclass(frozen=True)
class Device:
    """With the attributes that JAX's own mesh code reads."""

    id: int
    process_index: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0
    client = None


def tpu_slice(kind, sides, index=0):
    """As on a real one, coordinates start again in each slice, and ids jump."""
    places = itertools.product(*map(range, (*sides, 1)[:3]))
    first = index * math.prod(sides)
    return [
        Device(100_000 * index + i, (first + i) // 4, "tpu", kind, index, coords)
        for i, coords in enumerate(places)
    ]


def check_every_divisor(chips, in_slice):
    for fsdp in [-1, *(n for n in range(1, in_slice + 1) if in_slice % n == 0)]:
        grid = devices.make_mesh(fsdp, chips).devices
        assert grid.shape[1] == (in_slice if fsdp == -1 else fsdp)
        assert sorted(device.id for device in grid.flat) == sorted(chip.id for chip in chips)
        assert all(len({device.slice_index for device in group}) == 1 for group in grid)


@pytest.mark.parametrize("generation", ["v4", "v5e", "v5p", "v6e"])
def test_a_mesh_is_built_for_every_divisor_of_every_slice(generation):
    tpu = TPUS[generation]
    names = [f"{generation}-{2**n * tpu.named_for_each_chip}" for n in range(3, 9)]
    shapes = [topology.parse(name)[1] for name in names] + [(4, 4, 12)] * (tpu.axes == 3)
    for kind, sides in itertools.product(tpu.kinds, shapes):
        check_every_divisor(tpu_slice(kind, sides), math.prod(sides))


def test_a_mesh_is_built_of_both_devices_of_each_tpu7x_chip():
    chips = tpu_slice("TPU7x", topology.parse("tpu7x-32")[1])
    both = [
        dataclasses.replace(chip, id=2 * chip.id + core, core_on_chip=core)
        for chip in chips
        for core in (0, 1)
    ]
    check_every_divisor(both, 32)


@pytest.mark.parametrize(
    "chips",
    [
        tpu_slice("TPU v6 lite", (4, 4), 0) + tpu_slice("TPU v6 lite", (4, 4), 1),
        tpu_slice("TPU v4", (2, 2, 4), 1) + tpu_slice("TPU v4", (2, 2, 4), 0),
        # srun deals its tasks out to the nodes in turn with --distribution=cyclic.
        [Device(i, i, "gpu", "NVIDIA H100", i % 2) for i in range(16)],
    ],
    ids=["v6e", "v4", "GPU nodes"],
)
def test_fsdp_stays_inside_a_slice_or_a_node(chips):
    check_every_divisor(chips, len(chips) // 2)
    with pytest.raises(UserError, match=f"mesh.fsdp is {len(chips)}.* of a slice or node"):
        devices.make_mesh(len(chips), chips)


@pytest.mark.parametrize(
    ("layers", "fsdp", "fused"),
    [
        (2, 16, True),
        pytest.param(2, 1, True, marks=pytest.mark.slow),
        pytest.param(2, 1, False, marks=pytest.mark.slow),
        pytest.param(24, 16, False, marks=pytest.mark.slow),  # The config as it stands.
    ],
)
def test_the_steps_of_large_tpu_lower_for_16_tpu_devices(layers, fsdp, fused):
    """This proves shapes, shardings and the kernels' lowering, and nothing of memory or speed."""
    keys = {"model.layers": layers} | ({"model.attention_dropout": 0} if fused else {})
    config = checked(configure("large_tpu", keys))
    task, batches = outline(config, source_on_tpu(config), 16)
    assert (task.encoder.width, task.encoder.dtype, task.encoder.scan) == (1024, "bfloat16", False)
    assert [batch["token_ids"].shape for batch in batches] == [(256, 128), (256, 512)]

    mesh = AbstractMesh((16 // fsdp, fsdp), devices.AXES, (AxisType.Auto,) * 2)
    state = step.abstract_state(task, optimizer := settings.optimizer(config, task))
    state = abstract(state, devices.state_shardings(mesh, state))
    train_step = step.make_train_step(task, optimizer, mesh, state, 0, 1)
    for batch in (abstract(batch, devices.by_rows(mesh)) for batch in batches):
        for function, first in (train_step, state), (make_eval_step(task, mesh), state.params):
            exported = jax.export.export(function, platforms=["tpu"])(first, batch)
            text, training = exported.mlir_module(), function is train_step
            assert (exported.nr_devices, exported.platforms) == (16, ("tpu",))
            assert ("tpu_custom_call" in text) == fused and "all_reduce" in text
            assert ("reduce_scatter" in text) == (training and fsdp > 1)
            # A device sees its own 16 rows of activations.
            assert f"16x{np.shape(batch['token_ids'])[1]}x4096xbf16" in text


@pytest.mark.parametrize(
    ("spec", "keys", "shapes"),
    [
        # A turn of global and local layers. The config's own depth takes minutes.
        *(
            pytest.param(
                spec,
                {} if os.environ.get("BERT_JAX_TEST_FULL_DEPTH") else {"model.layers": 3},
                [(2048, 128), (512, 1024), (64, 8192)],
                marks=pytest.mark.slow,
            )
            for spec in ("modern", "modern:large")
        ),
        ("embedding", {"model.layers": 1, "train.accumulation": 2}, [(128, 512)]),
        ("reranker", {"model.layers": 1, "objective.loss": "listwise"}, [(160, 512)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_phase_of_the_later_configs_lowers_for_16_tpu_devices(spec, keys, shapes):
    config = checked(configure(spec, keys))
    task, batches = outline(config, source_on_tpu(config), 16)
    assert [batch["token_ids"].shape for batch in batches] == shapes
    mesh = AbstractMesh((1, 16), devices.AXES, (AxisType.Auto,) * 2)
    state = step.abstract_state(task, optimizer := settings.optimizer(config, task))
    state = abstract(state, devices.state_shardings(mesh, state))
    for leaf in jax.tree.leaves(state.optimizer):
        assert leaf.size < 2**18 or leaf.sharding.shard_shape(leaf.shape) != leaf.shape
    train_step = step.make_train_step(task, optimizer, mesh, state, 0, config.train.accumulation)
    for batch in (abstract(batch, devices.by_rows(mesh)) for batch in batches):
        exported = jax.export.export(train_step, platforms=["tpu"])(state, batch)
        assert exported.nr_devices == 16 and "reduce_scatter" in exported.mlir_module()
        assert ("tpu_custom_call" in exported.mlir_module()) == spec.startswith("modern")
