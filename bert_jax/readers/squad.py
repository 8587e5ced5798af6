"""Reads questions in SQuAD's JSON layout, version 1.1 or 2.0."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from etils import epath

from bert_jax.errors import UserError
from bert_jax.readers import tfds
from bert_jax.textfiles import read_lines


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


def read_json(path: epath.Path) -> Any:
    """Parses a user's JSON file, in any encoding that `read_lines` takes."""
    try:
        return json.loads("\n".join(read_lines(path, longest=2**31)))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: is not JSON ({error.msg}). Correct it."
        ) from None
    except RecursionError:
        raise UserError(
            f"{path} is nested too deeply to be SQuAD's JSON. Check the file."
        ) from None


def read_questions(files: Sequence[epath.Path]) -> list[Question]:
    questions = []
    for file in files:
        stored, place = read_json(file), "the top level"
        try:
            for a, article in enumerate(stored["data"], 1):
                place = f"article {a}"
                for p, paragraph in enumerate(article["paragraphs"], 1):
                    place = f"article {a}, paragraph {p}"
                    questions += [
                        _question(str(file), qa, paragraph["context"]) for qa in paragraph["qas"]
                    ]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
            raise UserError(
                f"{file}: {place} {problem}. SQuAD's layout is data > paragraphs > context and "
                "qas > id, question, answers."
            ) from None
    if not questions:
        raise UserError(f"{files[0]} has no questions. Give a file with some.")
    seen = set()
    for question in questions:
        if question.id in seen:
            raise question.error("the id is used twice. Give each question its own.")
        seen.add(question.id)
    return questions


def read_tfds_questions(version: str, split: str) -> list[Question]:
    questions = []
    for example in sorted(tfds.read_split(f"squad/{version}", split), key=lambda e: e["id"]):
        pairs = zip(example["answers"]["answer_start"], example["answers"]["text"], strict=True)
        qa = example | {"answers": [{"answer_start": at, "text": text} for at, text in pairs]}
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
