"""An export's README.md. It has no text, label or file name of the user's."""

import json
from collections.abc import Mapping, Sequence

from etils import epath

from bert_jax import paths
from bert_jax.storage.source import Source

FILE = "README.md"

_SETTINGS = (
    *("task", "train.epochs", "train.steps", "train.tokens", "train.batch_size", "optimizer.name"),
    *("optimizer.learning_rate", "model.keep_layers", "data.max_length", "data.folds", "seed"),
)
_PIPELINES = {
    "ForSequenceClassification": ("text-classification", '"A text."'),
    "ForTokenClassification": ("token-classification", '"A text."'),
    "ForMaskedLM": ("fill-mask", 'f"A {model.tokenizer.mask_token}."'),
}
_FOLDER = 'folder = "."  # The folder of this file.'
_WITH_ONNX = """\
import json

import numpy as np
import onnxruntime
import tokenizers

{folder}
with open(f"{{folder}}/tokenizer_config.json", encoding="utf-8") as file:
    settings = json.load(file)
tokenizer = tokenizers.Tokenizer.from_file(f"{{folder}}/tokenizer.json")
length, side = settings["model_max_length"], settings.get("truncation_side", "right")
texts = {texts}
if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later.
    tokenizer.truncation = tokenizers.Truncation(length, direction=side)
    tokenizer.padding = tokenizers.Padding()
    rows = tokenizer.compile().encode_batch(texts, encode_special_tokens=True)
else:
    tokenizer.enable_truncation(length, direction=side)
    tokenizer.enable_padding()
    tokenizer.encode_special_tokens = True
    rows = tokenizer.encode_batch(texts)
fields = {fields}
inputs = {{k: np.int64([getattr(row, x) for row in rows]){axis} for k, x in fields.items()}}
session = onnxruntime.InferenceSession(f"{{folder}}/onnx/model.onnx")
print(session.run({outputs}, inputs))
"""
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def write(folder: epath.Path, source: Source, class_name: str, kind: str) -> None:
    """`kind` is the end of the class's name."""
    config, base = source.config, source.revision.partition("@")[0]
    has_modules = kind == "Model" and (folder / "modules.json").exists()
    about = {
        "library_name": "sentence-transformers" if has_modules else "transformers",
        "pipeline_tag": _PIPELINES.get(kind, [""])[0],
        "base_model": base,
    }
    lines = ["---", *(f"{key}: {json.dumps(x)}" for key, x in about.items() if x), "---", ""]
    lines += [f"# {class_name}", ""]
    shape = f"This model has {config.layers} layers of width {config.width}, and is from bert_jax."
    origin = f" It began as `{source.revision}`, whose licence applies to it." if base else ""
    lines += [shape + origin, ""]
    stored = source.data.config
    if settings := [[key, str(stored[key])] for key in _SETTINGS if stored.get(key)]:
        lines += ["## Training", "", *_table([["Setting", "Value"], *settings])]
    # A name with a slash is that of one label, or of a folder.
    if scores := [[k, f"{v:.4g}"] for k, v in source.data.scores.items() if "/" not in k]:
        how = "cross-validation" if stored.get("data.folds") else "the dev split"
        lines += [f"## Scores from {how}", "", *_table([["Score", "Value"], *scores])]
    lines += ["## Use", "", "```python", *_usage(class_name, kind, has_modules), "```", ""]
    paths.write_text(folder / FILE, "\n".join(lines))


def add_onnx(
    folder: epath.Path,
    table: Sequence[Sequence[str]],
    outputs: Sequence[str],
    inputs: Mapping[str, Sequence[str]],
) -> None:
    has_choices = len(inputs["input_ids"]) > 2
    texts = '[("A text.", "Another."), ("A text.", "A third.")]'
    code = _WITH_ONNX.format(
        folder=_FOLDER,
        texts=texts if has_choices or "start_logits" in outputs else '["A text.", "Another."]',
        fields=json.dumps({name: _FIELDS[name] for name in inputs}),
        axis="[None]" * has_choices,
        outputs=json.dumps(outputs),
    )
    lines = [
        "## ONNX",
        "",
        "The speeds are for texts of 20 words, on the machine that exported it.",
    ]
    lines += ["", *_table(table), f"```python\n{code}```", ""]
    paths.write_text(folder / FILE, "\n".join([(folder / FILE).read_text(), *lines]))


def _usage(class_name: str, kind: str, has_modules: bool) -> list[str]:
    if has_modules:
        run = 'print(SentenceTransformer(folder).encode(["A text."]))'
        return ["from sentence_transformers import SentenceTransformer", "", _FOLDER, run]
    if kind in _PIPELINES:
        task, text = _PIPELINES[kind]
        cut = ", truncation=True" * (kind == "ForSequenceClassification")
        run_it = [f'model = transformers.pipeline("{task}", folder)', f"print(model({text}{cut}))"]
        return ["import transformers", "", _FOLDER, *run_it]
    axis = "[None]" * (kind == "ForMultipleChoice")
    return [
        *("import transformers", "", _FOLDER),
        f"model = transformers.{class_name}.from_pretrained(folder)",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)",
        'inputs = tokenizer("A text.", return_tensors="pt")',
        f"print(model(**{{name: x{axis} for name, x in inputs.items()}}))",
    ]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [header, "|---" * len(rows[0]) + "|", *body, ""]
