"""What an encoder is, how it computes, and the published sizes. Imports no JAX."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

POSITIONS = ("learned", "rotary", "alibi")
DTYPES = ("float32", "bfloat16")
GELUS = ("erf", "tanh")
ACTIVATIONS = ("gelu", "silu")
DIRECTIONS = ("both", "left_to_right", "right_to_left", "two_way")
# The fields of `EncoderConfig` that say how it computes. They are not stored.
COMPUTE_FIELDS = ("dtype", "remat", "scan", "frozen", "frozen_layers", "kernel", "platform")

# (layers, width). The names of the small ones are those of Turc et al. 2019.
SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
} | {
    f"L-{layers}_H-{width}": (layers, width)
    for layers in range(2, 13, 2)
    for width in (128, 256, 512, 768)
}


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, not one of {choices}")


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """How a layer is built. The defaults are the paper's."""

    # LayerNorm comes after each residual sum ("post"), or at the start of each branch ("pre").
    norm: str = "post"
    # "gated" multiplies the MLP's activation by a second projection (GeGLU, SwiGLU).
    mlp: str = "plain"
    # One of `POSITIONS`, for this layer's attention. Empty: the encoder's.
    positions: str = ""
    # A token attends to this many positions on either side. 0: to its whole example.
    window: int = 0
    # The base of the rotary positions' wavelengths.
    rope_theta: float = 10_000.0
    # Beside a window, the batch's global tokens see and are seen by their whole example. They
    # have queries, keys and values of their own for what they see (Longformer).
    global_weights: bool = False
    # In blocks of this many tokens, each reads the first, the last, its two neighbours and
    # `random_blocks` others, and the first and last read all (BigBird). 0: no blocks.
    block: int = 0
    random_blocks: int = 0
    # Rotary positions are divided by this.
    rope_scale: float = 1.0
    # In an example of over `rope_length` tokens, theta grows with its length by this factor
    # ("dynamic NTK"). 0: it does not grow.
    rope_growth: float = 0.0
    rope_length: int = 0

    def __post_init__(self) -> None:
        _check_choice("norm", self.norm, ("post", "pre"))
        _check_choice("mlp", self.mlp, ("plain", "gated"))
        _check_choice("positions", self.positions, ("", *POSITIONS))
        for name in "window", "block", "random_blocks":
            if getattr(self, name) < 0:
                raise ValueError(f"{name} is {getattr(self, name)}, not 0 or more")
        if self.block and self.window or self.global_weights and not self.window:
            raise ValueError("global_weights needs a window, and block needs none")

    @property
    def dense_length(self) -> int:
        """In an example of up to this many tokens, all blocks read each other."""
        return (5 + 2 * self.random_blocks) * self.block


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Flax modules of your own, which take the place of BERT's in every layer.

    An `attention` or `mlm` module can be exported as ONNX if it has a static method `graph`.
    """

    # What a workdir stores. A process that opens it must have called `register_blocks`.
    name: str = ""
    # Made as `attention(config, kind)`. It takes [rows, length, width] states, the `Layout` and the
    # seeds, and gives states of the same shape. No fused kernel ever stands in for it.
    attention: Any = None
    # Made as `mlp(config)`. It takes states, and gives states of the same shape.
    mlp: Any = None
    # A subclass of `nn.Dense`, for the dense layers of the built-in attention and MLP.
    dense: Any = None
    # From the config to the shapes of tables that all layers share, which are `Layout.tables`.
    tables: Callable[["EncoderConfig"], Mapping[str, tuple[int, int]]] | None = None
    # Whether each of those tables passes through a LayerNorm of its own.
    normed_tables: bool = False
    # Made as `after_first(config)`. It takes the embeddings, the first layer's states, the `Layout`
    # and the seeds, and gives the states that the second layer reads.
    after_first: Any = None
    # Made as `mlm(config)`, for all of the MLM head but its output table. It takes states, and
    # gives vectors as wide as the table. Such a head has no bias.
    mlm: Any = None


BLOCKS = {"": Blocks()}


def register_blocks(blocks: Blocks) -> Blocks:
    """Lets this process train and open models that have these blocks, and gives them back."""
    if not blocks.name:
        raise ValueError("Blocks need a name.")
    BLOCKS[blocks.name] = blocks
    return blocks


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The defaults are the paper's BERT-Base."""

    layers: int = 12
    width: int = 768
    heads: int = 12
    mlp_width: int = 3072
    vocab_size: int = 30522
    max_positions: int = 512
    # 0 for a model without type embeddings, such as DistilBERT.
    type_count: int = 2
    # "rotary" and "alibi" act inside attention, in addition to the learned table.
    positions: str = "learned"
    gelu: str = "erf"
    norm_epsilon: float = 1e-12
    # "tanh", DistilBERT's "relu", ELECTRA's "gelu", "none", or ModernBERT's "transform", which is
    # built as the first half of the MLM head is, starts from it, and precedes the token heads too.
    pooler: str = "tanh"
    # The layers whose states the heads read, side by side; 0 is the embeddings. Empty: the last.
    read_layers: tuple[int, ...] = ()
    dropout: float = 0.1
    attention_dropout: float = 0.1
    # That of the matrix multiplications. Weights, LayerNorm and softmax are float32.
    dtype: str = "float32"
    # Whether each layer is computed again in the backward pass.
    remat: bool = False
    # Whether the layers are one compiled loop, in place of a copy of the code for each.
    scan: bool = False
    # A frozen encoder has no dropout and passes no gradient.
    frozen: bool = False
    # Fused attention where it applies: a name in `kernels.KERNELS`. Empty: the plain one.
    kernel: str = ""
    # The devices that it is compiled for, if they are not this process's own.
    platform: str = ""

    # The name in `families` that it is exported by. The encoder does not read it.
    family: str = "bert"
    # Embeddings of another width are projected to the layers' (ALBERT, ELECTRA). 0: the same.
    embedding_width: int = 0
    # Every layer has the first one's weights (ALBERT).
    shared_layers: bool = False
    # The rows of the position table before the first one in use (RoBERTa).
    position_offset: int = 0
    # What a token sees. "two_way" is a stack of layers for each side, joined only at the top.
    direction: str = "both"
    # The layers take these in turn, from the bottom up.
    layer_kinds: tuple[LayerKind, ...] = (LayerKind(),)
    # A LayerNorm after the last layer, which pre-norm layers need.
    final_norm: bool = False
    # The MLM head has an output table of its own, in place of the token embeddings.
    own_decoder: bool = False
    # Without it, only attention knows the positions.
    position_table: bool = True
    # Whether the dense layers and LayerNorms have biases. A head's last layer always has one.
    biases: bool = True
    # Whether the first layer normalises before its attention. The embeddings just have been.
    first_norm: bool = True
    # The rows of a table of biases by distance, which all layers add to their scores (MPNet).
    relative_buckets: int = 0
    # What a classifier reads: the state at "cls", the "mean" of an example's states, that after a
    # LayerNorm with no weights ("normed_mean"), or the mean of what the pooler gives ("late").
    summary: str = "cls"
    # The pooler of a sequence classifier, where it differs from that of the other heads.
    classifier_pooler: str = ""
    # The question-answering head starts with an MLP, and gives the context type 1 (BigBird).
    span_mlp: bool = False
    # Modules that take the place of the built-in ones.
    blocks: Blocks = Blocks()
    # The embeddings and this many of the lowest layers do not train. None: all of them train.
    frozen_layers: int | None = None
    # Of the MLPs, and of the MLM head.
    activation: str = "gelu"
    # RMSNorm, which subtracts no mean and has no bias, takes the place of every LayerNorm.
    rms_norm: bool = False
    embedding_norm: bool = True
    # Each head of keys and values serves several heads of queries. 0: each serves one.
    key_heads: int = 0
    # The names of the dense layers in a layer that have no bias, where the rest has `biases`.
    unbiased: tuple[str, ...] = ()
    # The name of the family's own `Blocks`, and the settings that only those read.
    family_blocks: str = ""
    block_settings: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        # JSON gives lists and dicts.
        kinds = (LayerKind(**k) if isinstance(k, dict) else k for k in self.layer_kinds)
        object.__setattr__(self, "layer_kinds", tuple(kinds))
        object.__setattr__(self, "read_layers", tuple(self.read_layers))
        object.__setattr__(self, "unbiased", tuple(self.unbiased))
        object.__setattr__(self, "block_settings", tuple(sorted(dict(self.block_settings).items())))
        if isinstance(self.blocks, str):
            object.__setattr__(self, "blocks", BLOCKS.get(self.blocks, Blocks(self.blocks)))
        _check_choice("positions", self.positions, POSITIONS)
        _check_choice("summary", self.summary, ("cls", "mean", "normed_mean", "late"))
        _check_choice("activation", self.activation, ACTIVATIONS)
        _check_choice("gelu", self.gelu, GELUS)
        _check_choice("direction", self.direction, DIRECTIONS)
        if not self.layer_kinds or (self.shared_layers and len(self.layer_kinds) > 1):
            raise ValueError("layer_kinds needs one kind or more, and only one if they are shared")
        if self.direction != "both" and any(k.block or k.global_weights for k in self.layer_kinds):
            raise ValueError("global tokens and blocks need the direction both")
        if self.heads < 1 or self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        if self.key_heads < 0 or self.heads % (self.key_heads or 1):
            raise ValueError(f"{self.heads} heads do not divide into {self.key_heads} groups")
        if "rotary" in self.attention_positions and self.width // self.heads % 2:
            raise ValueError("rotary positions need heads of an even width")

    @property
    def attention_positions(self) -> set[str]:
        return {kind.positions or self.positions for kind in self.layer_kinds}

    @property
    def modules(self) -> Blocks:
        """The user's blocks, and the family's for whatever those leave."""
        own = {name: value for name, value in vars(self.blocks).items() if value}
        return dataclasses.replace(BLOCKS[self.family_blocks], **own)

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def output_width(self) -> int:
        return self.width * len(self.stacks) * max(1, len(self.read_layers))

    @property
    def stacks(self) -> dict[str, list[str]]:
        """For each direction that has layers of its own, their names from the bottom up."""
        names = [f"layer_{0 if self.shared_layers else i}" for i in range(self.layers)]
        if self.direction != "two_way":
            return {self.direction: names}
        return {"left_to_right": names, "right_to_left": [f"reverse_{name}" for name in names]}

    def kind_of(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer % len(self.layer_kinds)]

    def shared_tables(self) -> dict[str, tuple[int, int]]:
        """The shapes of the tables that every layer's attention may read."""
        tables = dict(shapes(self)) if (shapes := self.modules.tables) else {}
        if self.relative_buckets:
            tables["relative_bias"] = self.relative_buckets, self.heads
        return tables

    def with_compute(self, **fields: Any) -> "EncoderConfig":
        """The same architecture, with these of `COMPUTE_FIELDS` and the defaults of the others."""
        defaults = {name: getattr(EncoderConfig, name) for name in COMPUTE_FIELDS}
        return dataclasses.replace(self, **(defaults | fields))

    def architecture(self) -> dict[str, Any]:
        """What the model is, as JSON values. `EncoderConfig(**values)` reads them back."""
        values = json.loads(json.dumps(vars(self) | {"blocks": self.blocks.name}, default=vars))
        return {key: value for key, value in values.items() if key not in COMPUTE_FIELDS}
