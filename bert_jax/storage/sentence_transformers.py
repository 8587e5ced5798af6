"""The files by which a sentence-transformers folder says how it makes one vector of a text."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads.embedding import ACTIVATIONS, POOLINGS, SIMILARITIES
from bert_jax.heads.head import Pooling
from bert_jax.model.encoder import Params
from bert_jax.storage.locations import WEIGHTS_FILE
from bert_jax.storage.tensor_files import read_tensors, weight_files

_MODULES, _SETTINGS, _MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# The older spelling of the modes, in the order in which their vectors are joined.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings that bert_jax has with this value only.
_FIXED = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
}
_HARMLESS = {
    *("__version__", "unpad_inputs", "word_embedding_dimension", "embedding_dimension"),
    *("in_features", "out_features", "bias", "dropout"),
}


@dataclasses.dataclass(frozen=True)
class Pipeline:
    pooling: Pooling = Pooling()
    max_length: int | None = None
    # All its files, by their paths in the folder.
    files: Mapping[str, epath.Path] = dataclasses.field(default_factory=dict)
    read_params: Callable[[], Params] = dict
    # A cross-encoder's default one.
    pair_prompt: str = ""


def read(folder: epath.Path) -> Pipeline:
    """Any other folder has the mean. What cannot be followed stops `embed` alone."""
    model = paths.read_json(folder / _MODEL) if (folder / _MODEL).exists() else {}
    is_cross_encoder = model.get("model_type") == "CrossEncoder"
    if not (is_cross_encoder or (folder / _MODULES).exists()):
        return Pipeline()
    patterns = _MODULES, "sentence_*_config.json", _MODEL, "[0-9]*_*/*"
    found = [file for pattern in patterns for file in paths.matching(folder, pattern)]
    files = {str(file).removeprefix(f"{folder}/"): file for file in found if not file.is_dir()}
    if is_cross_encoder:
        return dataclasses.replace(_cross_encoder(folder, model), files=files)
    try:
        return dataclasses.replace(_followed(folder, files), files=files)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return Pipeline(
            Pooling(refusal=f"{folder / _MODULES} is malformed ({error!r})."), files=files
        )
    except UserError as error:
        return Pipeline(Pooling(refusal=str(error)), files=files)


def _cross_encoder(folder: epath.Path, model: Mapping[str, Any]) -> Pipeline:
    """`rank` gives the logit, whose order no activation changes."""
    settings = paths.read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    if settings.get("do_lower_case") or settings.get("processing_kwargs"):
        raise UserError(
            f"{folder / _SETTINGS}: bert_jax cannot follow do_lower_case or processing_kwargs "
            "for a cross-encoder."
        )
    prompts, default = _prompts(folder, model)
    refusal = Pooling(refusal=f"{folder} is a cross-encoder, which makes no vectors.")
    return Pipeline(refusal, settings.get("max_seq_length"), pair_prompt=prompts.get(default, ""))


def _prompts(folder: epath.Path, model: Mapping[str, Any]) -> tuple[dict[str, str], str]:
    """By their names, and the name of the default one."""
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name") or ""
    if default and default not in prompts:
        raise UserError(f"{folder / _MODEL}: default_prompt_name is not among the prompts.")
    return {name: text or "" for name, text in prompts.items()}, default


def _settings(file: epath.Path, followed: Collection[str], output: str = "") -> dict[str, Any]:
    values = paths.read_json(file) if file.exists() else {}
    fixed = _FIXED | {"module_output_name": output or "sentence_embedding"}
    for key, value in values.items():
        if value and key not in (*followed, *_HARMLESS) and value != fixed.get(key):
            raise UserError(f"{file}: {key} is {value!r:.80}, which bert_jax cannot follow.")
    return values


def _followed(folder: epath.Path, files: Mapping[str, epath.Path]) -> Pipeline:
    listed = json.loads((folder / _MODULES).read_bytes())
    modules = [(module["type"], folder / module["path"]) for module in listed]
    kinds = [
        t.rpartition(".")[2] if t.startswith("sentence_transformers.") else t for t, _ in modules
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {
        "Dense",
        "Normalize",
        "Dropout",
    }:
        raise UserError(f"bert_jax cannot embed with {' + '.join(kinds)}.")
    own = next(
        (file for name, file in files.items() if name.startswith("sentence_")), folder / _SETTINGS
    )
    first = _settings(own, ("max_seq_length", "do_lower_case"), "token_embeddings")
    model = _settings(
        folder / _MODEL, ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    )
    file = modules[1][1] / "config.json"
    paths.read_json(file)  # It must be there.
    pooled = _settings(file, ("pooling_mode", "include_prompt", *_SWITCHES.values()))
    modes = pooled.get("pooling_mode") or [m for m, key in _SWITCHES.items() if pooled.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - set(POOLINGS):
        raise UserError(f"{file}: bert_jax has no pooling_mode {unknown.pop()}.")

    steps: list[str] = []
    weights = {}
    for kind, (_, place) in zip(kinds[2:], modules[2:], strict=True):
        values = _settings(place / "config.json", ("activation_function",))
        if kind == "Dense":
            name = values.get("activation_function", "torch.Tanh")
            if (
                not name.startswith("torch.")
                or (kind := name.rpartition(".")[2]) not in ACTIVATIONS
            ):
                raise UserError(f"{place}: bert_jax has no activation_function {name} for Dense.")
            weights[str(len(steps))] = weight_files(place, place)[0]
        steps += [kind] * (kind != "Dropout")
    prompts, default = _prompts(folder, model)
    similarity = (model.get("similarity_fn_name") or "cosine").removesuffix("_product")
    if similarity not in SIMILARITIES:
        raise UserError(f"{folder / _MODEL}: bert_jax has no similarity_fn_name {similarity}.")
    normalize = steps[-1:] == ["Normalize"]
    pooling = Pooling(
        "+".join(modes),
        normalize,
        steps=tuple(steps[: len(steps) - normalize]),
        prompts=tuple(prompts.items()),
        default_prompt=default,
        include_prompt=pooled.get("include_prompt", True),
        lowercase=bool(first.get("do_lower_case")),
        dimensions=model.get("truncate_dim") or 0,
        similarity=similarity,
    )

    def read_params() -> Params:
        layers = {step: _read_dense(file) for step, file in weights.items()}
        return {"projection": layers} if layers else {}

    return Pipeline(pooling, first.get("max_seq_length"), read_params=read_params)


def _read_dense(file: epath.Path) -> Params:
    tensors = read_tensors(file)
    if set(tensors) - {"linear.bias"} != {"linear.weight"}:
        raise UserError(f"{file} has {sorted(tensors)}, and bert_jax's Dense one linear layer.")
    bias = {"bias": tensors["linear.bias"]} if "linear.bias" in tensors else {}
    return {"kernel": tensors["linear.weight"].T} | bias


def _write_dense(folder: epath.Path, layer: Params, activation: str) -> None:
    tensors = {"linear.weight": np.ascontiguousarray(layer["kernel"].T)}
    tensors |= {"linear.bias": np.asarray(layer["bias"])} if "bias" in layer else {}
    module = "linear" if activation == "Identity" else "activation"
    settings = dict(zip(("in_features", "out_features"), layer["kernel"].shape, strict=True))
    settings["bias"] = "bias" in layer
    settings["activation_function"] = f"torch.nn.modules.{module}.{activation}"
    folder.mkdir(exist_ok=True)
    paths.write_json(folder / "config.json", settings)
    (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))


def write(folder: epath.Path, pooling: Pooling, layers: Params, width: int, length: int) -> None:
    """For a model from a workdir. `layers` is the part `projection` of its parameters."""
    places = [("Transformer", ""), ("Pooling", "1_Pooling")]
    for number, step in enumerate([*pooling.steps, *["Normalize"] * pooling.normalize]):
        kind = step if step == "Normalize" else "Dense"
        places.append((kind, f"{len(places)}_{kind}"))
        if kind == "Dense":
            _write_dense(folder / places[-1][1], layers[str(number)], step)
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(places)
    ]
    modes = pooling.mode.split("+")
    pooled: dict[str, Any] = {key: mode in modes for mode, key in _SWITCHES.items()}
    if modes != [mode for mode in _SWITCHES if mode in modes]:
        pooled = {"pooling_mode": modes}
    pooled |= {"word_embedding_dimension": width, "include_prompt": pooling.include_prompt}
    model = {
        "prompts": dict(pooling.prompts),
        "default_prompt_name": pooling.default_prompt or None,
    }
    model |= {"similarity_fn_name": pooling.similarity}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    paths.write_json(folder / "1_Pooling/config.json", pooled)
    paths.write_json(
        folder / _SETTINGS, {"max_seq_length": length, "do_lower_case": pooling.lowercase}
    )
    paths.write_json(
        folder / _MODEL,
        model | ({"truncate_dim": pooling.dimensions} if pooling.dimensions else {}),
    )
    paths.write_json(folder / _MODULES, modules)


def write_prompts(folder: epath.Path, pooling: Pooling) -> None:
    """Adds those that a copied folder's model was given because of its name."""
    model = paths.read_json(folder / _MODEL) if (folder / _MODEL).exists() else {}
    if any(text for _, text in pooling.prompts) and not any((model.get("prompts") or {}).values()):
        paths.write_json(folder / _MODEL, model | {"prompts": dict(pooling.prompts)})


def write_cross_encoder(folder: epath.Path, prompt: str) -> None:
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    outputs = {"text": {"method": "forward", "method_output_name": "logits"}}
    task = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
    model = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    paths.write_json(folder / _MODULES, [module])
    paths.write_json(folder / _SETTINGS, task | {"modality_config": outputs})
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"}
    paths.write_json(folder / _MODEL, model | prompts)
