"""The encoder's shape, and the published sizes."""

import dataclasses
from typing import Any

POSITIONS = ("learned", "rotary", "alibi")
GELUS = ("erf", "tanh")
DIRECTIONS = ("both", "left_to_right", "right_to_left", "two_way")

# What sets each architecture of transformers apart from BERT, whatever its size.
FAMILIES: dict[str, dict[str, Any]] = {
    "bert": {},
    "roberta": {"type_count": 1, "norm_epsilon": 1e-5},
    "xlm-roberta": {"type_count": 1, "norm_epsilon": 1e-5},
    "albert": {"shared_layers": True},
    "distilbert": {"type_count": 0, "pooler": "relu"},
    "electra": {"pooler": "gelu"},
}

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
    # "tanh", DistilBERT's "relu" or ELECTRA's "gelu".
    pooler: str = "tanh"
    # The layers whose states the heads read, side by side; 0 is the embeddings. Empty: the last.
    read_layers: tuple[int, ...] = ()
    dropout: float = 0.1
    attention_dropout: float = 0.1
    # How the encoder computes. The parameters are float32, in one layout, whatever these say.
    dtype: str = "float32"
    remat: bool = False
    # One compiled loop over the layers, in place of a copy of the code for each.
    scan: bool = False
    # A frozen encoder has no dropout and passes no gradient.
    frozen: bool = False
    # Fused attention where it applies: "splash" or "cudnn". Empty: the plain one.
    kernel: str = ""
    # The devices that it is compiled for, if they are not this process's own.
    platform: str = ""

    # The architecture that it is exported as. The encoder reads only the fields below.
    family: str = "bert"
    # Embeddings of another width are projected to the layers' (ALBERT, ELECTRA). 0: the same.
    embedding_width: int = 0
    # Every layer has the first one's weights (ALBERT).
    shared_layers: bool = False
    # The rows of the position table before the first one in use (RoBERTa).
    position_offset: int = 0
    # What a token sees. "two_way" is a stack of layers for each side, joined only at the top.
    direction: str = "both"

    def __post_init__(self) -> None:
        object.__setattr__(self, "read_layers", tuple(self.read_layers))  # JSON gives a list.
        if self.positions not in POSITIONS:
            raise ValueError(f"positions is {self.positions!r}, not one of {POSITIONS}")
        if self.gelu not in GELUS:
            raise ValueError(f"gelu is {self.gelu!r}, not one of {GELUS}")
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction is {self.direction!r}, not one of {DIRECTIONS}")
        if self.heads < 1 or self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ValueError("rotary positions need heads of an even width")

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


def preset(size: str, **changes: Any) -> EncoderConfig:
    """The config of one of `SIZES`. Unless changed, heads are 64 wide and the MLP 4 x width."""
    layers, width = SIZES[size]
    width = changes.get("width", width)
    shape = {"layers": layers, "width": width, "heads": max(1, width // 64), "mlp_width": 4 * width}
    fields = shape | FAMILIES[changes.get("family", "bert")] | changes
    if (table_width := fields.get("embedding_width") or width) == width:
        # Only ALBERT projects embeddings that already have the layers' width.
        fields["embedding_width"] = table_width if fields.get("shared_layers") else 0
    return EncoderConfig(**fields)
