"""From the name of a slice to devices that can be compiled for."""

import importlib.util
import os
import re
from typing import Any

from jax.experimental import topologies

from bert_jax.errors import UserError
from bert_jax.runtime.hardware import TPUS, Tpu

_MOST_CHIPS = 4096


def parse(name: str) -> tuple[str, tuple[int, ...]]:
    """The generation, and the chips along each axis."""
    found = re.fullmatch(r"(\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
    if not found or found[1] not in TPUS:
        raise UserError(
            f"--topology is {name!r}. Name a slice such as v5e-16, of: {', '.join(TPUS)}."
        )
    tpu = TPUS[found[1]]
    chips, odd = divmod(int(found[2]), tpu.named_for_each_chip)
    if odd or chips.bit_count() != 1 or chips == 2 or chips > _MOST_CHIPS:
        raise UserError(f"{name} is not a slice of 1, 4, 8, 16 ... {_MOST_CHIPS} chips. Name one.")
    # The usual slices are as near to a square or a cube as can be, with a host's 2x2 first.
    sides = [1, 1, 1][: tpu.axes] if chips == 1 else [2, 2, 1][: tpu.axes]
    for _ in range(max(0, chips.bit_length() - 3)):
        sides[max(range(tpu.axes), key=lambda axis: (-sides[axis], axis))] *= 2
    return found[1], tuple(sides)


def devices_of(name: str) -> tuple[Tpu, list[Any]]:
    """Call it, and compile, inside `process.tpu_compiler_without_a_tpu`."""
    generation, sides = parse(name)
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UserError('The TPU compiler is not installed. In a clone, run pip install ".[tpu]".')
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if max(sides) == 1 else {}
    if generation == "v4":
        options["chip_config_name"] = "megacore"  # As on a real one: a chip is one device.
    shape = f"{generation}:{'x'.join(map(str, sides))}"
    try:
        return TPUS[generation], topologies.get_topology_desc(shape, "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"The compiler has no {name} ({error}). Name another slice.") from None
