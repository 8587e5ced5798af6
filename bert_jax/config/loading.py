"""Loads a config, applies flags to it, and checks it against the declared keys."""

import ast
import difflib
import inspect
import json
import pathlib
import runpy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict, config_dict

from bert_jax.config.key import as_default, is_given
from bert_jax.config.tasks import TASKS, keys_of
from bert_jax.errors import UserError
from bert_jax.textfiles import check_encoding

# Where a config file marks both `as_default`, the first gives way when the user sets the second.
_GIVES_WAY = {"train.steps": "train.epochs", "optimizer.warmup_steps": "optimizer.warmup"}


def default_config(task: str) -> ConfigDict:
    """The keys of a task with their defaults, which a config file then changes."""
    config: dict[str, Any] = {}
    for key in keys_of(task).values():
        section, _, leaf = key.name.rpartition(".")
        place = config.setdefault(section, {}) if section else config
        if isinstance(key.default, type):
            place[leaf] = config_dict.placeholder(key.default)
        elif section == "data" or key.structured:
            # A field of the type str would make a plain string of its value.
            kind = object if isinstance(key.default, str) else type(key.default)
            place[leaf] = config_dict.FieldReference(as_default(key.default), kind)
        elif any(key.name in pair for pair in _GIVES_WAY.items()):
            place[leaf] = config_dict.FieldReference(key.default, type(key.default))
        else:
            place[leaf] = key.default
    return ConfigDict(config).lock()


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
        build = runpy.run_path(str(file))["get_config"]
        if argument and not inspect.signature(build).parameters:
            raise UserError(f"{file.name} takes no argument. Remove :{argument}.")
        config = build(argument) if argument else build()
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
    return config.lock()


def flatten(config: ConfigDict | dict[str, Any]) -> dict[str, Any]:
    """The values by dotted key. Tuples become lists, as they do in JSON."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | dict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat


def with_flags(config: ConfigDict, flags: Sequence[str]) -> ConfigDict:
    """Applies `--config.KEY=VALUE`, `--config.KEY VALUE`, and a bare `--config.KEY` for true."""
    rest = list(flags)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"{flag} is not a flag. Set a key with --config.KEY=VALUE.")
        key = flag.removeprefix("--config.")
        if not has_value:
            bare = not rest or rest[0].startswith("--")
            if bare and isinstance(flatten(config).get(key), str):
                raise UserError(f"{flag} needs a value. Write {flag}=VALUE.")
            value = "true" if bare else rest.pop(0)
        override(config, key, value)
    return config


def override(config: ConfigDict, key: str, text: str) -> None:
    """Sets a dotted key from the text of a command-line flag."""
    _check_known(key, flatten(config))
    *sections, leaf = key.split(".")
    for section in sections:
        config = config[section]
    kind = config.get_type(leaf)
    parse, expected = _PARSERS[kind]
    try:
        config[leaf] = parse(text)
    except (ValueError, KeyError, SyntaxError, TypeError):
        raise UserError(f"{key} is {text!r}. It must be {expected}.") from None


def _whole_number(text: str) -> int:
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _numbers(text: str) -> tuple[float, ...]:
    value = ast.literal_eval(text)
    return tuple(map(float, value if isinstance(value, tuple | list) else [value]))


_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    str: (str, "text"),
    object: (str, "text"),
    bool: (lambda text: _BOOLEANS[text.lower()], "true or false"),
    int: (_whole_number, "a whole number"),
    float: (float, "a number"),
    tuple: (_numbers, "numbers with commas between them"),
}


def checked(config: ConfigDict) -> ConfigDict:
    """A whole copy of the config, with defaults for keys it lacks. Refuses what cannot run."""
    whole = default_config(config.task)
    known, values = keys_of(config.task), config.to_dict()
    for section, leaf in (key.name.split(".") for key in known.values() if key.structured):
        if not isinstance(value := values.get(section, {}).get(leaf, ""), str):
            values[section][leaf] = json.dumps(value, default=lambda array: array.tolist())
    for key, value in flatten(values).items():
        _check_known(key, known)
        known[key].check(value)
    whole.update(values)
    flat = flatten(whole)
    for key, other in _GIVES_WAY.items():
        if not is_given(flat[key]) and is_given(flat[other]):
            whole.update_from_flattened_dict({key: 0})
    if whole.data.get("row_lengths") and is_given(whole.data.max_length):
        whole.data.row_lengths = (whole.data.max_length,)
    if not is_given(whole.optimizer.momentum) and whole.optimizer.name != "muon":
        whole.optimizer.momentum = None  # A config's own was for Muon.
    check_encoding(whole.data.encoding)
    if whole.mode == "train":
        usual = TASKS[whole.task].lengths
        whole.data.update({key: usual[key] for key in usual if whole.data[key] is None})
        if not (whole.train.steps or whole.train.epochs or whole.train.get("tokens")):
            raise UserError("train.steps and train.epochs are both 0. Set one of them.")
    return whole


def _check_known(key: str, known: Iterable[str]) -> None:
    known = list(known)
    if key not in known:
        same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        close = same_name or difflib.get_close_matches(key, known, n=2)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Keys: {', '.join(known)}."
        raise UserError(f"The config has no key {key}. {hint}")
