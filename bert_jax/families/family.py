"""The record that describes an architecture."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from bert_jax.model.config import EncoderConfig

Json = dict[str, Any]


class Exported(NamedTuple):
    config: EncoderConfig
    # The end of its class's name.
    kind: str
    pad_id: int
    # Those between the texts of a pair.
    separators: int


@dataclasses.dataclass(frozen=True)
class Family:
    """`name` and `fields` are enough to train it. The rest is for exchange with transformers."""

    # The value of `model.family`, and transformers' `model_type`.
    name: str
    # The fields of `EncoderConfig` that set it apart from BERT at any size, such as `layer_kinds`.
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The rows of the position table that go unused, from the id of padding.
    position_offset: Callable[[int], int] = lambda pad_id: 0
    # What its head for sentence pairs predicts: "nsp" or "sop".
    pairs: str = "nsp"
    # The family of a student that is distilled from it. Empty: its own.
    student: str = ""

    # The start of its classes' names in transformers, such as "Bert". Empty if there are none.
    class_name: str = ""
    # The ends of those names, with the parts that each has beside the encoder. An export takes
    # the first whose parts the model has.
    classes: Sequence[tuple[str, tuple[str, ...]]] = ()
    # Other values of `model_type` that its releases have.
    other_types: Collection[str] = ()
    # From a release's `config.json` to one that transformers' own class reads. It raises ValueError
    # for a setting that would be lost.
    respell_config: Callable[[Json], Json] = lambda theirs: theirs
    # From that config and a stored tensor's name to the name as `modules` and `prefix` spell it, or
    # to "" for one that transformers' class does not read either.
    respell_tensor: Callable[[Json, str], str] = lambda theirs, name: name
    # The classes in `auto_map` that compute what this family does. Their code is never run.
    own_code: Collection[str] = ()
    # From `config.json` to the fields of `EncoderConfig`, and back. `hidden_act` is left out.
    read_config: Callable[[Json], Json] = lambda theirs: {}
    write_config: Callable[[EncoderConfig], Json] = lambda config: {}
    # Settings of `config.json` that change the computation, with the values that we implement.
    supported: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    # Its other keys: those that `read_config` reads, and those that change no result.
    known_keys: Collection[str] = ()
    # The keys of the dropout of hidden states and of attention weights, and their default.
    dropout_keys: tuple[str, str] = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    dropout: float = 0.1
    # The activation's key in `config.json`, and for each value our `gelu` or "silu", their default
    # first.
    activation_key: str = "hidden_act"
    activations: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Their name for each of our modules. A layer's number takes the place of each #.
    modules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # What differs from that in a sequence classifier.
    classifier_modules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # What differs in any class with a pooler.
    pooler_modules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Whether a class with a head keeps the pooler under the encoder's `prefix`.
    pooler_in_encoder: bool = True
    # Why its released models lack a head, by the head's name.
    absent_heads: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The classes that hold the encoder's pooler, and never use it.
    idle_poolers: Collection[str] = ()
    # The ends of their names for modules that are several of ours, one after another, with the
    # names that `modules` has for the parts.
    fused: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # A class with a head keeps the encoder's tensors under this name.
    prefix: str = ""
    # Whether transformers finds the end of a question by the `sep_token_id` of `config.json`.
    needs_sep_id: bool = False
    # Added to an export's `tokenizer_config.json`.
    tokenizer_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # How transformers would differ on an export, if it would.
    caveat: Callable[[Exported], str] = lambda exported: ""


def renaming(replacements: Mapping[str, str]) -> Callable[[Json, str], str]:
    """A `respell_tensor` that replaces these regular expressions in turn."""

    def respell(theirs: Json, name: str) -> str:
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    return respell
