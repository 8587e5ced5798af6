"""A model to start from, and the strict check of its weights against what a task expects."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from flax import traverse_util

from bert_jax.errors import UserError
from bert_jax.heads import embedding
from bert_jax.heads.head import Head, Pooling, Thresholds
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.model.config import BLOCKS, Blocks, EncoderConfig
from bert_jax.model.encoder import Layer, Params
from bert_jax.model.layers import gather
from bert_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """What is known of the data that a model was trained on here."""

    task: str = ""
    # Its keys under `data`. An export has none that name a file.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Gives `Task.trained_texts`, where they were stored.
    read_texts: Callable[[], np.ndarray | None] = lambda: None
    # Only for a workdir: all of its keys by their dotted names, and the checkpoint's dev scores.
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ObjectiveState:
    """What pre-training keeps beside the encoder, such as the shapes of its other networks."""

    teacher: EncoderConfig | None = None
    generator_share: float | None = None
    # The positions that the model had before this run gave it more.
    earlier_limit: int | None = None
    # Of all its pre-training, if that began here. The position table is untrained past it.
    longest_row: int | None = None
    # For each phase of that, the steps before it, and the positions that its documents trained.
    reaches: tuple[tuple[int, int], ...] = ()

    def at_step(self, step: int) -> "ObjectiveState":
        """For a checkpoint, which a later run counts its own steps from."""
        reached = [reach for first, reach in self.reaches if first < max(step, 1)]
        return dataclasses.replace(self, reaches=((0, max(reached)),) if reached else ())

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ObjectiveState":
        teacher = stored.get("teacher")
        return cls(
            EncoderConfig(**teacher) if teacher else None,
            stored.get("generator_share"),
            stored.get("earlier_limit"),
            stored.get("longest_row"),
            tuple(map(tuple, stored.get("reaches", ()))),
        )

    def to_json(self) -> dict[str, Any]:
        values = vars(self) | {"teacher": self.teacher and self.teacher.architecture()}
        return {key: value for key, value in values.items() if value not in (None, ())}


@dataclasses.dataclass(frozen=True)
class HfExtras:
    """What a Hugging Face folder holds beside what bert_jax computes with, for an export of it."""

    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tokenizer_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Those of sentence-transformers, by their paths in the folder.
    files: Mapping[str, epath.Path] = dataclasses.field(default_factory=dict)
    # Tensors of a head that bert_jax does not have.
    unused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Source:
    """A model to start from: its shape, its tokenizer, its head, and a reader of its weights."""

    name: str
    config: EncoderConfig
    tokenizer: Tokenizer
    # Reads all the weights it has, as NumPy arrays. Random weights have none.
    read_params: Callable[[], Params] = dict
    # Its task's `Task.notes`, and its dev scores.
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Spells a parameter's path as the source does, for messages.
    spell: Callable[[str], str] = str
    # Outputs that have no names have the labels "0", "1" and so on.
    head: Head = Head()
    thresholds: Thresholds = Thresholds()
    objective: ObjectiveState = ObjectiveState()
    data: TrainingData = TrainingData()
    given: HfExtras = HfExtras()
    # ORG/NAME@COMMIT, of the Hub's model that it is, or that it was trained from.
    revision: str = ""

    def __post_init__(self) -> None:
        for config in filter(None, [self.config, self.objective.teacher]):
            check_blocks(config, self.name)
        if len(self.tokenizer) > self.config.vocab_size:
            raise UserError(
                f"{self.name}: the vocabulary has {len(self.tokenizer):,} tokens, and the "
                f"embedding table only {self.config.vocab_size:,} rows. Use the vocab.txt that "
                "the model was trained with."
            )

    @property
    def is_random(self) -> bool:
        return self.read_params is dict

    @property
    def is_embedding_model(self) -> bool:
        """Whether it was last trained for its vectors, here or with sentence-transformers."""
        head = self.head
        has_pooling = head.kind == embedding.NAME or self.given.files or head.pooling != Pooling()
        is_other = head.labels or head.pooling.refusal or self.data.task == "pretrain"
        return bool(has_pooling and not is_other)

    @property
    def limit(self) -> int:
        """The longest input that it has trained positions for."""
        trained = self.objective.longest_row if self.config.position_table else None
        return min(trained or self.config.max_positions, self.config.max_positions)


def check_blocks(config: EncoderConfig, owner: str) -> None:
    if not config.blocks.name and config.blocks != Blocks():
        raise UserError(f"{owner} has blocks without a name. Name them for core.register_blocks.")
    for name in {config.blocks.name, config.family_blocks} - BLOCKS.keys():
        raise UserError(
            f"{owner} has the blocks {name!r}, which are defined outside bert_jax. "
            "Name the file that calls core.register_blocks for them with --register, or in Python "
            "make that call first."
        )


def head_from_notes(head: Head, notes: Mapping[str, Any]) -> Head:
    """Exports, and workdirs of format 1, keep these fields of the head among their notes."""
    fields = "max_length", "context", "text_columns", "target_mean", "target_spread"
    return dataclasses.replace(head, **{key: notes[key] for key in fields if key in notes})


def layer_numbers(config: EncoderConfig, chosen: Sequence[float], name: str) -> tuple[int, ...]:
    """Counted from 0, the embeddings. `name` is the key or the argument that gave them."""
    last = config.layers
    if not chosen or any(layer not in range(-last - 1, last + 1) for layer in chosen):
        raise UserError(
            f"{name} is {chosen}. Give layers from 0 (the embeddings) to {last}, or count "
            "back from -1."
        )
    return tuple(int(layer) % (last + 1) for layer in chosen)


def checked_params(source: Source) -> Params:
    """All its weights, with those of the encoder and of any MLM head checked against its config."""
    found = source.read_params()
    for name, part in found.items():
        paths = traverse_util.flatten_dict({name: part}, sep="/")
        is_encoder = any(
            path.endswith(("embedding_norm/scale", "final_norm/scale")) for path in paths
        )
        inside = [path for path in paths if re.search(r"layer_\d.*(attention|mlp_)", path)]
        if inside and not is_encoder and name not in ("encoder", source.head.kind):
            raise UserError(
                f"{source.name} has the weight {inside[0]}, which is for a layer of the encoder "
                "and lies outside it, so it would be skipped. Train such weights as core.Blocks."
            )
    model = MaskedLM(dataclasses.replace(source.config, read_layers=(), kernel=""))
    return found | take_params(source, found, expected_params(model))[0]


def expected_params(model: nn.Module) -> Params:
    """The shapes of an encoder with a head."""
    keys = (
        "token_ids type_ids positions segment_ids mlm_places cls_places example_weights example_ids"
    )
    batch = dict.fromkeys(keys.split(), np.zeros((1, 1), np.int32))
    traced, copies = dict[Any, tuple[str, ...]](), dict[tuple[str, ...], tuple[str, ...]]()

    def once(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Layers that are alike have the same shapes, and tracing each would delay every load."""
        if isinstance(layer := context.module, Layer) and context.method_name == "__call__":
            first = traced.setdefault((layer.config, layer.kind, layer.is_first), layer.path)
            if first != layer.path:
                copies[layer.path] = first
                return gather(args[0], args[2])
        return call(*args, **kwargs)

    with nn.intercept_methods(once):
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), batch))["params"]
    leaves = traverse_util.flatten_dict(shapes)
    for copy, first in copies.items():
        own = {path: leaf for path, leaf in leaves.items() if path[: len(first)] == first}
        leaves |= {copy + path[len(first) :]: leaf for path, leaf in own.items()}
    return traverse_util.unflatten_dict(leaves)


def take_params(
    source: Source, found: Params, expected: Params, may_lack: bool = False
) -> tuple[Params, list[str]]:
    """The parts of `expected` that `found` has, and the names of the heads that it lacks.

    A head is there whole or not at all. Any other missing or misshapen weight is an error, but
    with `may_lack` one that either side lacks is left out.
    """
    absent = [name for name in expected if name not in found and name != "encoder"]
    have = traverse_util.flatten_dict(found, sep="/")
    wanted = traverse_util.flatten_dict(
        {name: part for name, part in expected.items() if name not in absent}, sep="/"
    )
    if may_lack:
        wanted = {path: leaf for path, leaf in wanted.items() if path in have}
    for path, leaf in wanted.items():
        if path not in have:
            raise UserError(
                f"{source.name} lacks the weight {source.spell(path)}. Copy or download the "
                "model again, and check that its config, and any code of your own, belong to its "
                "weights."
            )
        if have[path].shape != leaf.shape:
            raise UserError(
                f"{source.name}: the weight {source.spell(path)} has shape {have[path].shape}, "
                f"and the model needs {leaf.shape}. Check that its config belongs to its weights."
            )
    extra = [path for path in have if path.startswith("encoder/") and path not in wanted]
    if extra and not may_lack:
        raise UserError(
            f"{source.name} has the weight {source.spell(extra[0])}, for which its config has no "
            "place. Check that its config belongs to its weights."
        )
    taken = {path: np.asarray(have[path], np.float32) for path in wanted}
    return traverse_util.unflatten_dict(taken, sep="/"), absent
