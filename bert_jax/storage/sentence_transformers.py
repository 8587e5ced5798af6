"""The files by which a sentence-transformers folder says how it makes one vector of a text."""

import json

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads.head import Head, Pooling

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
_SWITCHES = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
}


def read_head(folder: epath.Path) -> Head:
    """The pooling and the input length. Any other folder has the mean."""
    if not (folder / _MODULES).exists():
        return Head()
    try:
        listed = json.loads((folder / _MODULES).read_bytes())
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        settings = paths.read_json(folder / modules["Pooling"] / "config.json")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return _refusing(f"{folder / _MODULES} names no pooling ({error!r}).")
    except UserError as error:
        return _refusing(str(error))
    names = {switch: mode for mode, switch in _SWITCHES.items()}
    modes = [names.get(k, k) for k, on in settings.items() if k.startswith("pooling_mode_") and on]
    modes = settings.get("pooling_mode", modes)
    modes = [modes] if isinstance(modes, str) else modes
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or len(modes) != 1 or modes[0] not in _SWITCHES:
        return _refusing(f"bert_jax cannot embed with {' + '.join(others or modes)}.")
    pooling = Pooling(modes[0], "Normalize" in modules)

    # Newer releases leave the length to the tokenizer.
    for file, key in (_SETTINGS, "max_seq_length"), ("tokenizer_config.json", "model_max_length"):
        if (folder / file).exists() and (length := paths.read_json(folder / file).get(key)):
            return Head(pooling=pooling, max_length=int(length))
    return Head(pooling=pooling)


def _refusing(cause: str) -> Head:
    return Head(pooling=Pooling(refusal=cause))


def write_pooling(folder: epath.Path, pooling: Pooling, width: int, max_length: int) -> None:
    places = {"Transformer": "", "Pooling": "1_Pooling"}
    places |= {"Normalize": "2_Normalize"} if pooling.normalize else {}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(places.items())
    ]
    switches = {switch: mode == pooling.mode for mode, switch in _SWITCHES.items()}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    paths.write_json(
        folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | switches
    )
    paths.write_json(folder / _SETTINGS, {"max_seq_length": max_length, "do_lower_case": False})
    paths.write_json(folder / _MODULES, modules)
