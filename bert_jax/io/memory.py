"""Writes examples from memory as the file that their task reads, which the workdir then keeps."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class InMemory:
    """How a task takes examples from memory."""

    # What an example looks like, for messages.
    shape: str
    # From an example's fields, and whether they end with a label, to its text in the file.
    entry: Callable[[list[Any], bool], str]
    suffix: str = "jsonl"
    # From the entries to the file's contents.
    joined: Callable[[list[str]], str] = lambda entries: "\n".join(entries) + "\n"


def write_examples(form: InMemory, split: str, examples: Any, folder: epath.Path) -> epath.Path:
    """Takes any iterable, or a pandas table. The file is named by its contents."""
    if hasattr(examples, "columns") and hasattr(examples, "to_json"):
        examples = json.loads(examples.to_json(orient="records", double_precision=15))
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise UserError(f"{split} must be a list of examples. For files, set config.data.{split}.")
    entries = []
    for number, example in enumerate(examples, 1):
        try:
            if isinstance(example, Mapping) and form.suffix == "jsonl":
                entries.append(json_line(example, example.values()))
            else:
                fields = [example] if isinstance(example, str) else list(example)
                entries.append(form.entry(fields, split != "test"))
        except (TypeError, ValueError, KeyError, AttributeError):
            shape = f"{form.shape}, without the answer" if split == "test" else form.shape
            raise UserError(f"{split} example {number} is {example!r:.80}. Give {shape}.") from None
    if not entries:
        raise UserError(f"{split} has no examples. Give some, or leave it out.")
    content = form.joined(entries)
    digest = hashlib.sha256(content.encode(errors="backslashreplace")).hexdigest()[:16]
    file = folder / f"{split}-{digest}.{form.suffix}"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        paths.write_text(file, content)
    return file


def json_line(names: Iterable[str], values: Iterable[Any]) -> str:
    """It also takes NumPy's numbers and arrays."""
    return json.dumps(dict(zip(names, values, strict=True)), default=lambda value: value.tolist())
