"""Writes examples from memory as the file that their task reads, which the workdir then keeps."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError

_SEARCH = ("embedding", "reranker")
_SHAPES = {
    "pretrain": "a text",
    "classify": "(text, label), (text, pair, label) or a dict",
    "swag": "(start, [four endings], number of the right one) or a dict",
    "squad": "(question, context, answer), with an empty answer for none",
    "ner": "(words, tags), where no word is empty or has a space",
    **dict.fromkeys(_SEARCH, "(query, positive, negatives...), (text, text, score) or a dict"),
}


def write_examples(task: str, split: str, examples: Any, folder: epath.Path) -> epath.Path:
    """Takes any iterable, or a pandas table. The file is named by its contents."""
    if task not in _SHAPES:
        raise UserError(f"{task} reads only its own files. For examples in memory, use classify.")
    if hasattr(examples, "columns") and hasattr(examples, "to_json"):
        examples = json.loads(examples.to_json(orient="records", double_precision=15))
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise UserError(f"{split} must be a list of examples. For files, set config.data.{split}.")
    entries = []
    for number, example in enumerate(examples, 1):
        try:
            entries.append(_entry(task, example, number, labelled=split != "test"))
        except (TypeError, ValueError, KeyError, AttributeError):
            shape = _SHAPES[task] + ", without the answer" * (split == "test")
            raise UserError(f"{split} example {number} is {example!r:.80}. Give {shape}.") from None
    if not entries:
        raise UserError(f"{split} has no examples. Give some, or leave it out.")
    content = "\n".join(entries) + "\n"
    if task == "squad":
        content = f'{{"data": [{{"paragraphs": [{", ".join(entries)}]}}]}}'
    digest = hashlib.sha256(content.encode(errors="backslashreplace")).hexdigest()[:16]
    file = folder / f"{split}-{digest}.{ {'squad': 'json', 'ner': 'conll'}.get(task, 'jsonl') }"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        paths.write_text(file, content)
    return file


def _entry(task: str, example: Any, number: int, labelled: bool) -> str:
    if isinstance(example, Mapping) and task in ("pretrain", "classify", "swag", *_SEARCH):
        return json.dumps(dict(example), default=_plain)
    given = [example] if isinstance(example, str) else list(example)
    if task == "ner":
        rows = zip(*given, strict=True) if labelled else ([word] for word in given)
        fields = [list(map(str, row)) for row in rows]
        if not fields or any(len(r) != 1 + labelled or "\t".join(r).split() != r for r in fields):
            raise ValueError
        return "".join("\t".join(row) + "\n" for row in fields)
    if task == "squad":
        question, context, answer = given if labelled else [*given, ""]
        answers = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
        asked = {"id": str(number), "question": question, "answers": answers}
        return json.dumps({"context": context, "qas": [asked]})
    if task == "pretrain" or task in _SEARCH and len(given) == 1:
        names = ["text"]
    elif task in _SEARCH and isinstance(given[-1], str):
        names, given = ["query", "positive", "negatives"], [*given[:2], given[2:]]
    elif task in _SEARCH:
        names = ["sentence1", "sentence2", "score"]
    elif task == "swag":
        names = ["startphrase", "choices", *["answer"] * labelled]
    else:
        names = [*["text", "pair"][: max(1, len(given) - labelled)], *["label"] * labelled]
    return json.dumps(dict(zip(names, given, strict=True)), default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist()  # NumPy's numbers and arrays.
