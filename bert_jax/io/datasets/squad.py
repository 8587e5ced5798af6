"""Reads questions in SQuAD's JSON layout, or with one in each row as `datasets` writes them."""

import dataclasses
import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from bert_jax.errors import UserError
from bert_jax.io.datasets import tfds
from bert_jax.io.rows import as_text
from bert_jax.io.tables import File, format_of, open_table
from bert_jax.textfiles import head, is_named_as_table, read_lines

_MALFORMED = KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Question:
    origin: str
    id: str
    text: str
    context: str
    # (first character, text). Empty if the context has no answer, None if the file does not say.
    answers: tuple[tuple[int, str], ...] | None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.origin}, question {self.id}: {problem}")


def read_json(file: File) -> Any:
    """Parses a user's JSON file, in any encoding that `read_lines` takes."""
    try:
        return json.loads("\n".join(read_lines(file.path, file.encoding, longest=2**31)))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno}: is not JSON ({error.msg}). Correct it."
        ) from None
    except RecursionError:
        raise UserError(
            f"{file} is nested too deeply to be SQuAD's JSON. Check the file."
        ) from None


def read_questions(files: Sequence[File]) -> list[Question]:
    questions = [q for file in files for q in (_in_rows if _has_rows(file) else _nested)(file)]
    if not questions:
        raise UserError(f"{files[0]} has no questions. Give a file with some.")
    seen = set()
    for question in questions:
        if question.id in seen:
            raise question.error("the id is used twice. Give each question its own.")
        seen.add(question.id)
    return questions


def _has_rows(file: File) -> bool:
    if (kind := format_of(file)) != "json":
        return kind != "text" or is_named_as_table(file.path.name)
    start = head(file.path).replace(b"\0", b"")
    return not re.search(rb'"(data|version|paragraphs)"\s*:', start)


def _nested(file: File) -> list[Question]:
    stored, place, questions = read_json(file), "the top level", []
    try:
        for a, article in enumerate(stored["data"], 1):
            place = f"article {a}"
            for p, paragraph in enumerate(article["paragraphs"], 1):
                place = f"article {a}, paragraph {p}"
                questions += [
                    _question(str(file), qa, paragraph["context"]) for qa in paragraph["qas"]
                ]
    except _MALFORMED as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(
            f"{file}: {place} {problem}. SQuAD's layout is data > paragraphs > context and "
            "qas > id, question, answers."
        ) from None
    return questions


def _in_rows(file: File) -> list[Question]:
    """A row without an id of its own is known by its line."""
    table = open_table(file, lambda table: table.has("question", "context"))
    if table.format == "json" and table.has("data"):
        return _nested(file)
    if not table.has("question", "context"):
        raise table.lacks("question and context", "Give those columns, or SQuAD's own layout.")
    columns = ["question", "context", *filter(table.has, ("id", "answers", "answer"))]
    questions: dict[str, Question] = {}
    for row, cells in table.cells(columns):
        qa = dict(zip(columns, cells, strict=True))
        qa["id"] = as_text(qa.get("id")) or str(row.line)
        if qa["id"] in questions:
            _log.warning("%s, line %d: the id %s is used twice.", file, row.line, qa["id"])
            qa["id"] += f"#{row.line}"
        try:
            if "answers" in qa or "answer" in qa:
                qa["answers"] = _answers(qa.get("answers", qa.get("answer")))
            qa["question"] = as_text(qa["question"])
            questions[qa["id"]] = _question(str(file), qa, as_text(qa["context"]))
        except _MALFORMED:
            raise row.error(
                'has no answers like {"text": ["Oslo"], "answer_start": [13]}. Correct the line.'
            ) from None
    return list(questions.values())


def _answers(cell: Any) -> Any:
    """From lists side by side, a list of answers, or the text of one answer."""
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[{")):
        cell = json.loads(cell)
    if isinstance(cell, dict):
        pairs = zip(cell["answer_start"], cell["text"], strict=True)
        return [{"answer_start": at, "text": text} for at, text in pairs]
    if isinstance(cell, list):
        return [{"text": answer} if isinstance(answer, str) else answer for answer in cell]
    return [{"text": text}] if (text := as_text(cell).strip()) else []


def read_tfds_questions(version: str, split: str) -> list[Question]:
    questions = []
    for example in sorted(tfds.read_split(f"squad/{version}", split), key=lambda e: e["id"]):
        qa = example | {"answers": _answers(example["answers"])}
        questions.append(_question(f"squad/{version} {split}", qa, example["context"]))
    return questions


def _question(origin: str, qa: dict[str, Any], context: str) -> Question:
    answers: tuple[tuple[int, str], ...] | None = None
    if qa.get("is_impossible") in (True, "true", "True"):
        answers = ()
    elif "answers" in qa:
        answers = tuple((int(a.get("answer_start", 0)), str(a["text"])) for a in qa["answers"])
    question = Question(origin, str(qa["id"]), qa["question"].strip(), context, answers)
    if not question.text or not context.strip():
        raise question.error("the question or its context is empty. Correct or remove it.")
    return question
