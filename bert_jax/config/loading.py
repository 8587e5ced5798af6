"""Loads a config, and applies flags to it. A key that is None is unset."""

import ast
import dataclasses
import difflib
import hashlib
import inspect
import math
import pathlib
import runpy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict, config_dict

from bert_jax.config.key import KINDS, Key
from bert_jax.config.tasks import CUSTOM, keys_of
from bert_jax.errors import UserError

_SHORT_NAMES = {"lr": "learning_rate", "wd": "weight_decay"}
_ANY_NUMBER = -math.inf, math.inf


def default_config(task: str) -> ConfigDict:
    """The keys of a task, all unset, for a config file to set some. A run chooses the others."""
    config: dict[str, Any] = {}
    for name in keys_of(task):
        section, _, leaf = name.rpartition(".")
        # A run checks the type, since the key may also be given `as_default`.
        place = config.setdefault(section, {}) if section else config
        place[leaf] = config_dict.placeholder(object)
    locked = ConfigDict(config | {"task": task}).lock()
    with locked.unlocked():
        locked.custom = _Open()
    return locked


class _Open(ConfigDict):
    """The section `custom`, which takes new keys."""

    def lock(self) -> "_Open":
        return self


@dataclasses.dataclass(frozen=True)
class Code:
    """What a config file defines beside `get_config`, as `bert_jax.run` takes it."""

    build: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    on_log: Callable[..., Any] | None = None

    @property
    def fingerprint(self) -> str:
        """Of the files that define `build` and `optimizer`, without comments or `get_config`."""
        functions = (x for x in (self.build, self.optimizer) if inspect.isfunction(x))
        files = {pathlib.Path(function.__code__.co_filename) for function in functions}
        described = []
        for file in sorted(file for file in files if file.is_file()):  # A notebook has none.
            statements = ast.parse(file.read_bytes()).body
            own = [x for x in statements if getattr(x, "name", "") not in ("get_config", "on_log")]
            digest = hashlib.sha256("\n".join(map(ast.unparse, own)).encode()).hexdigest()
            described.append(f"{file.name} {digest[:6]}")
        return ", ".join(described)


def get_config(spec: str) -> ConfigDict:
    """Loads `FILE.py`, or a shipped config by name. `:ARGUMENT` goes to its `get_config`."""
    name, _, argument = spec.partition(":")
    package = pathlib.Path(__file__).parents[1]
    # A wheel has the configs inside the package, a checkout beside it.
    shipped = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    file = pathlib.Path(name).expanduser()
    if not file.is_file() and str(file.parent) in (".", "configs"):
        file = shipped / f"{file.name.removesuffix('.py')}.py"
    if not file.is_file():
        names = ", ".join(sorted(path.stem for path in shipped.glob("*.py")))
        raise UserError(f"There is no config {name}. Name a Python file, or one of: {names}.")
    try:
        defined = runpy.run_path(str(file))
        make = defined["get_config"]
        if argument and not inspect.signature(make).parameters:
            raise UserError(f"{file.name} takes no argument. Remove :{argument}.")
        config = make(argument) if argument else make()
    except UserError:
        raise
    except Exception as error:
        frames = inspect.getinnerframes(error.__traceback__)  # type: ignore[arg-type]
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise UserError(
            f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}\n"
            "A config file defines get_config(), which returns a changed default_config(task)."
        ) from error
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise UserError(f"get_config() in {file} must return a changed default_config(task).")
    if code := {name: defined[name] for name in vars(Code()) if callable(defined.get(name))}:
        with config.unlocked():  # It may have started from another file's config.
            config.code = dataclasses.replace(config.get("code", Code()), **code)
    return config.lock()


def keys_in(config: ConfigDict) -> dict[str, Key]:
    """Those of its task, and those that it has under `custom`."""
    keys = dict(keys_of(config.task))
    for leaf, value in config.get("custom", {}).items():
        value = getattr(value, "value", value)  # Of `as_default`.
        if not isinstance(
            value := tuple(value) if isinstance(value, list) else value, tuple(KINDS)
        ):
            raise UserError(
                f"custom.{leaf} is {value!r}. Give it text, a number, a tuple of numbers or a bool."
            )
        kind = next(kind for kind in KINDS if isinstance(value, kind))
        keys[f"custom.{leaf}"] = Key(f"custom.{leaf}", kind, "", CUSTOM, range=_ANY_NUMBER)
    return keys


def flatten(config: ConfigDict | dict[str, Any]) -> dict[str, Any]:
    """The values by dotted key. Tuples become lists, as they do in JSON."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            flat |= {f"{name}.{leaf}": inner for leaf, inner in value.items()}
        elif not isinstance(value, Code):
            flat[name] = value
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def with_flags(config: ConfigDict, flags: Sequence[str]) -> ConfigDict:
    """Applies `--config.KEY=VALUE`, `--config.KEY VALUE`, and a bare `--config.KEY` for true.

    It also follows `--register FILE`.
    """
    rest = list(flags)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if flag == "--register" and (has_value or rest):
            register(value if has_value else rest.pop(0))
            continue
        if not flag.startswith("--config."):
            raise UserError(f"{flag} is not a flag. Set a key with --config.KEY=VALUE.")
        key = flag.removeprefix("--config.")
        if not has_value:
            bare = not rest or rest[0].startswith("--")
            check_known(key, keys := keys_in(config))
            if bare and keys[key].kind is not bool:
                raise UserError(f"{flag} needs a value. Write {flag}=VALUE.")
            value = "true" if bare else rest.pop(0)
        override(config, key, value)
    return config


def register(name: str) -> None:
    """Runs a file of the user's for the heads, blocks and families that it registers."""
    if not (file := pathlib.Path(name).expanduser()).is_file():
        raise UserError(f"--register is {name}, which is not there. Name a Python file.")
    runpy.run_path(str(file))


def override(config: ConfigDict, key: str, text: str) -> None:
    """Sets a dotted key from the text of a flag. `None` unsets it, unless its value is text."""
    check_known(key, keys := keys_in(config))
    kind = keys[key].kind
    try:
        value = None if text == "None" and kind is not str else _PARSERS[kind](text)
    except (ValueError, KeyError, SyntaxError, TypeError):
        raise UserError(f"{key} is {text!r}. It must be {KINDS[kind]}.") from None
    section, _, leaf = key.rpartition(".")
    if section == "custom" and value is None:
        raise UserError(f"{key} cannot be unset. It must be {KINDS[kind]}.")
    (config[section] if section else config)[leaf] = value


def _whole_number(text: str) -> int:
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _numbers(text: str) -> tuple[float, ...]:
    value = ast.literal_eval(text)
    return tuple(map(float, value if isinstance(value, tuple | list) else [value]))


_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_PARSERS: dict[type, Callable[[str], Any]] = {
    str: str,
    bool: lambda text: _BOOLEANS[text.lower()],
    int: _whole_number,
    float: float,
    tuple: _numbers,
}


def check_known(key: str, known: Iterable[str]) -> None:
    known, leaf = list(known), key.rpartition(".")[2]
    if key not in known:
        leaf = _SHORT_NAMES.get(leaf, leaf)
        same_name = [other for other in known if other.rpartition(".")[2] == leaf]
        close = same_name or difflib.get_close_matches(key, known, n=2)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Keys: {', '.join(known)}."
        raise UserError(f"The config has no key {key}. {hint}")
