"""A config on its way from what the user set to the locked copy that a run uses."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict, FrozenConfigDict

from bert_jax import paths
from bert_jax.config import rules
from bert_jax.config.loading import Code, check_known, flatten, keys_in
from bert_jax.errors import UserError
from bert_jax.textfiles import check_encoding

_LENGTHS_OF_RUN = ("train.steps", "train.epochs", "train.tokens")


@dataclasses.dataclass(frozen=True)
class Default:
    value: Any


def as_default(value: Any) -> Default:
    """For a config file: the key stays unset, and this is its default.

    A function gives the default from the other keys, as in `lambda config: config["seed"] + 1`.
    """
    return Default(value)


class Draft:
    """A key's value is the user's, or else the first that is chosen for it, or else its default."""

    def __init__(self, config: ConfigDict) -> None:
        """Refuses a key or a value that the task cannot have."""
        self.task: str = config.task
        self.keys = keys_in(config)
        self.code: Code = config.get("code", Code())
        self.given: dict[str, Any] = {}
        self.chosen: dict[str, Any] = {}
        # For those of the chosen keys that are worth a line of the log.
        self.reasons: dict[str, str] = {}
        self._defaults = {name: key.fallback for name, key in self.keys.items()}
        for name, value in flatten(config).items():
            check_known(name, self.keys)
            if isinstance(value, Default) and callable(value.value):
                self._defaults[name] = value.value
            elif isinstance(value, Default):
                self._defaults[name] = self.keys[name].checked(value.value)
            elif value is not None:
                self.given[name] = self.keys[name].checked(value)
        check_encoding(self["data.encoding"])
        self._follow_what_is_given()

    def __getitem__(self, key: str) -> Any:
        """None for a key that the task lacks."""
        if key in self.given:
            return self.given[key]
        if key in self.chosen:
            return self.chosen[key]
        default: Any = self._defaults.get(key)
        return self.keys[key].checked(default(self)) if self.has_rule(key) else default

    def has_rule(self, key: str) -> bool:
        """Whether the config file gives the key's default as a function."""
        return callable(self._defaults.get(key))

    def is_unset(self, key: str) -> bool:
        return key in self.keys and key not in self.given and key not in self.chosen

    def choose(self, key: str, value: Any, reason: str = "") -> None:
        """It does nothing unless the key is still unset."""
        if self.is_unset(key):
            self.change(key, value, reason)

    def change(self, key: str, value: Any, reason: str = "") -> None:
        """For another spelling of the user's value, or a choice that has to be made again."""
        value = None if value is None else self.keys[key].checked(value)
        (self.given if key in self.given else self.chosen)[key] = value
        if reason:
            self.reasons[key] = reason

    def set_default(self, key: str, value: Any) -> None:
        self._defaults[key] = value

    def workdir(self, named: paths.PathLike | None) -> epath.Path:
        """By default `runs/NAME`. Evaluating some other model gets a folder of its own."""
        if named:
            return paths.absolute(named)
        name = self["name"]
        if self["mode"] != "train" and self["init"]:
            name += f"_{self['mode']}"
        return paths.root() / "runs" / name

    def locked(self) -> ConfigDict:
        """A copy with every key, which cannot be changed."""
        values = {key: self[key] for key in self.keys}
        for key, value in _dependent_defaults(values).items():
            if values[key] is None:
                values[key] = value
        sections: dict[str, Any] = {}
        for key, value in values.items():
            section, _, leaf = key.rpartition(".")
            (sections.setdefault(section, {}) if section else sections)[leaf] = value
        return FrozenConfigDict(sections)

    def lines(self, keys: Iterable[str] | None = None) -> list[str]:
        """Each key with its value, and with why it has that if the user did not set it."""
        values = flatten(self.locked())
        return [f"{key} = {values[key]!r}{self._origin(key)}" for key in keys or values]

    def _origin(self, key: str) -> str:
        if key in self.given:
            return ""
        return f"  # chosen: {self.reasons[key]}" if key in self.reasons else "  # default"

    def _follow_what_is_given(self) -> None:
        """A key that the user set leaves no room for others that say the same in another way."""
        given = self.given
        if any(given.get(key) for key in _LENGTHS_OF_RUN):
            for key in self.keys.keys() & _LENGTHS_OF_RUN:
                given.setdefault(key, self.keys[key].checked(0))
        elif self["data.raw_text"] and not self["train.steps"]:
            self._defaults["train.epochs"] = float(rules.FURTHER_PRETRAINING.epochs[0])
        if self["mode"] == "train" and not any(self[key] for key in _LENGTHS_OF_RUN):
            raise UserError("train.steps and train.epochs are both 0. Set one of them.")
        if "optimizer.warmup" in given:
            given.setdefault("optimizer.warmup_steps", 0)
        if self["data.row_lengths"] and "data.max_length" in given:
            given["data.row_lengths"] = (given["data.max_length"],)
        elif self["data.row_lengths"]:
            self._defaults["data.max_length"] = None
        if self["optimizer.name"] != "muon":  # A config file's default is for Muon.
            self._defaults["optimizer.momentum"] = None


def _dependent_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of the keys that mean something only with a certain value of another."""
    defaults: dict[str, Any] = {}
    if values["optimizer.name"] in ("adamw", "lamb"):  # As in BERT's code.
        defaults |= {"optimizer.beta1": 0.9, "optimizer.beta2": 0.999}
        defaults |= {"optimizer.epsilon": 1e-6, "optimizer.weight_decay": 0.01}
    if values["optimizer.schedule"] == "wsd":
        defaults["optimizer.decay_share"] = 0.1
    if values.get("data.long_texts") == "windows":
        defaults["data.max_windows"] = 16
    return defaults


def checked(config: ConfigDict) -> ConfigDict:
    """A locked copy with plain defaults: what is known before a model or any data is opened."""
    return Draft(config).locked()
