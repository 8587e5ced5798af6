"""Every config key with its default; loading, overriding and checking configs."""

import ast
import difflib
import inspect
import math
import pathlib
import runpy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict, config_dict

from bert_jax.errors import UserError
from bert_jax.model.config import DIRECTIONS, FAMILIES, GELUS, POSITIONS, SIZES

# Each fine-tuning task's own keys under `data`.
_TASK_DATA: dict[str, dict[str, Any]] = {
    "glue": {"name": ""},
    "squad": {
        "name": "v1.1",
        "stride": 128,
        "max_question_length": 64,
        "max_answer_length": 30,
        "n_best": 20,
    },
    "swag": {},
    "ner": {"column": 0},
    "classify": {"text": "", "pair": "", "label": "", "target": "auto", "dev_share": 0.1},
}
_TASK_DATA["xnli"] = {"languages": ""}
_TASK_DATA["xquad"] = _TASK_DATA["squad"] | _TASK_DATA["xnli"]

# Keys under `data` that `eval` and `predict` take from the model's training, unless they are set.
INHERITED = ("max_length", "context")


def _lengths(task: str) -> dict[str, int]:
    own = {"squad": {"max_length": 384}, "ner": {"max_length": 256, "context": 64}}
    own["xquad"] = own["squad"]
    return {} if task == "pretrain" else own.get(task, {"max_length": 128})


def fill_lengths(config: ConfigDict, trained_with: Mapping[str, Any]) -> None:
    """Sets those of `INHERITED` that are unset: as in training, or else to the task's usual."""
    for key, usual in _lengths(config.task).items():
        if config.data[key] is None:
            config.data[key] = trained_with.get(key, usual)


def default_config(task: str) -> ConfigDict:
    """The keys of a task, which a config file then sets. docs/config.md explains each."""
    config: dict[str, Any] = {
        "task": task,
        "name": task,
        "mode": "train",
        "init": "",
        "vocab": "",
        "lowercase": config_dict.placeholder(bool),
        "seed": 0,
        "model": {
            "size": "base",
            "layers": config_dict.placeholder(int),
            "width": config_dict.placeholder(int),
            "heads": config_dict.placeholder(int),
            "mlp_width": config_dict.placeholder(int),
            "max_positions": config_dict.placeholder(int),
            "positions": "learned",
            "gelu": "erf",
            "family": "bert",
            "embedding_width": config_dict.placeholder(int),
            "direction": "both",
            "dropout": 0.1,
            "attention_dropout": config_dict.placeholder(float),
        },
        "data": {"dir": "", "train": "", "dev": ""},
        "train": {
            "steps": 0,
            "epochs": 0.0,
            "batch_size": 32,
            "accumulation": 1,
            "dtype": "auto",
            "remat": False,
            "scan": config_dict.placeholder(bool),
            "fused_attention": True,
        },
        "mesh": {"fsdp": 1},
        "optimizer": {
            "name": "adamw",
            "learning_rate": 1e-4,
            "warmup": 0.1,
            "decay_power": 1.0,
            "bias_correction": True,
            "beta1": 0.9,
            "beta2": 0.999,
            "epsilon": 1e-6,
            "weight_decay": 0.01,
            "clip_norm": 1.0,
            "layer_decay": 1.0,
        },
        "log": {"every": 100, "profile_at": 0},
        "eval": {"every": 0, "at_start": False},
        "checkpoint": {"every": 1000, "keep": 3, "keep_every": 0, "keep_best": True},
    }
    if task == "pretrain":
        config["data"] |= {
            "embedded": False,
            "redraw_masks": False,
            "mask_rate": config_dict.placeholder(float),
            "mask_shares": (),
            "mask_spans": (),
            "mask_by_span": config_dict.placeholder(bool),
            "mask_smoothing": 0.0,
            "pairs": "any",
            "usual_vocab": "",
            "usual_flags": "--max-length 128,512",
            "whole_word": config_dict.placeholder(bool),
            "raw_text": False,
            "max_length": 128,
            "nsp": config_dict.placeholder(bool),
            "dev_share": 0.05,
            "text_field": "text",
            "language": "en",
            "document": "auto",
        }
        config["objective"] = {
            "name": "mlm",
            "generator_share": 0.25,
            "detection_weight": 50.0,
            "teacher": "",
            "temperature": 2.0,
            "distil_weights": (5.0, 2.0, 1.0),
        }
        config["model"] |= {"add_tokens": ""}
        config["train"] |= {"near_start": False}
        config["train"] |= {"phases": (0.9, 0.1), "phase_batches": (), "unigram_bias": False}
        config["optimizer"] |= {"phase_rates": (), "phase_warmups": ()}
    elif task in _TASK_DATA:
        config["data"] |= {"test": "", "pack": True} | _TASK_DATA[task]
        config["data"] |= {key: config_dict.placeholder(int) for key in _lengths(task)}
        if task in ("squad", "xquad"):
            config["data"]["null_threshold"] = config_dict.placeholder(float)
        config["model"] |= {"read_layers": ()}
        config["train"] |= {"epochs": 3.0, "freeze_encoder": False}
        config["optimizer"] |= {"learning_rate": 3e-5}
        config["log"] |= {"every": 50}
        config["checkpoint"] |= {"keep": 1}
    else:
        raise UserError(f"task is {task!r}. It must be one of: pretrain, {', '.join(_TASK_DATA)}.")
    return ConfigDict(config).lock()


def paper_recipe() -> ConfigDict:
    """Pre-training as in the paper's appendix A.2, for the Base and Large configs to share."""
    config = default_config("pretrain")
    config.train.steps = 1_000_000
    config.train.batch_size = 256
    config.train.phases = (0.9, 0.1)  # Length 128, then 512.
    config.optimizer.learning_rate = 1e-4
    config.optimizer.warmup = 0.01  # 10,000 steps.
    config.optimizer.bias_correction = False  # The original's Adam has none.
    config.eval.every = 10_000
    config.checkpoint.every = 2_000
    config.checkpoint.keep_every = 100_000
    return config


def get_config(spec: str) -> ConfigDict:
    """Loads `FILE.py`, or a shipped config by name. `:ARGUMENT` goes to its `get_config`."""
    name, _, argument = spec.partition(":")
    package = pathlib.Path(__file__).parent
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
    bool: (lambda text: _BOOLEANS[text.lower()], "true or false"),
    int: (_whole_number, "a whole number"),
    float: (float, "a number"),
    tuple: (_numbers, "numbers with commas between them"),
}

_CHOICES = {
    "mode": ("train", "eval", "predict"),
    "model.size": tuple(SIZES),
    "model.positions": POSITIONS,
    "model.gelu": GELUS,
    "model.family": tuple(FAMILIES),
    "model.direction": DIRECTIONS,
    "objective.name": ("mlm", "lm", "span", "electra", "distil"),
    "train.dtype": ("auto", "float32", "bfloat16"),
    "data.pairs": ("any", "none", "nsp", "sop"),
    "data.target": ("auto", "class", "number"),
    "data.document": ("auto", "line", "file"),
    "optimizer.name": ("adamw", "lamb"),
}
# Inclusive. Any other number must be 0 or more.
_RANGES = {
    "seed": (0, 2**31 - 1),
    "model.layers": (1, 1024),
    "model.width": (1, 65536),
    "model.embedding_width": (1, 65536),
    "objective.generator_share": (0.01, 1),
    "objective.temperature": (0.01, 100),
    "data.mask_smoothing": (0, 1),
    "model.heads": (1, 1024),
    "model.mlp_width": (1, 262144),
    "model.max_positions": (8, 65536),
    "model.dropout": (0, 0.99),
    "model.attention_dropout": (0, 0.99),
    "data.max_length": (5, 65536),
    "data.stride": (1, 65536),
    "data.max_question_length": (1, 65536),
    "data.max_answer_length": (1, 65536),
    "data.n_best": (1, 1000),
    "data.null_threshold": (-1e9, 1e9),
    "data.dev_share": (0.001, 0.5),
    "optimizer.layer_decay": (0, 1),
    "train.steps": (0, 2**31 - 1),
    "train.batch_size": (1, 2**20),
    "train.accumulation": (1, 2**16),
    "mesh.fsdp": (-1, 2**16),
    "optimizer.warmup": (0, 1),
    "optimizer.beta1": (0, 0.999999),
    "optimizer.beta2": (0, 0.999999),
    "optimizer.epsilon": (1e-30, 1),
    "log.every": (1, 2**31 - 1),
    "checkpoint.keep": (1, 2**31 - 1),
}


def checked(config: ConfigDict) -> ConfigDict:
    """A whole copy of the config, with defaults for keys it lacks. Refuses what cannot run."""
    whole = default_config(config.task)
    known = flatten(whole)
    for key, value in flatten(config).items():
        _check_known(key, known)
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key} is {value!r}. It must be one of: {', '.join(_CHOICES[key])}.")
        if isinstance(value, int | float):
            low, high = _RANGES.get(key, (0, math.inf))
            if not (low <= value <= high and math.isfinite(value)):
                bounds = f"from {low} to {high}" if high < math.inf else "finite, and 0 or more"
                raise UserError(f"{key} is {value}. It must be {bounds}.")
    whole.update(config.to_dict())
    if whole.mode == "train":
        fill_lengths(whole, {})
        if not (whole.train.steps or whole.train.epochs):
            raise UserError("train.steps and train.epochs are both 0. Set one of them.")
    return whole


def _check_known(key: str, known: Iterable[str]) -> None:
    known = list(known)
    if key not in known:
        same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        close = same_name or difflib.get_close_matches(key, known, n=2)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Keys: {', '.join(known)}."
        raise UserError(f"The config has no key {key}. {hint}")
