"""Finds the head that a model predicts with, and runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.heads.kind import HeadKind, Request, Text, as_list
from bert_jax.heads.registry import HEADS
from bert_jax.inference.engine import Engine


def main_kind(engine: Engine, text_count: int = 0) -> HeadKind:
    """The model's first head that can predict, and for a table one that reads so many texts."""
    if (own := engine.source.head.kind) in engine.heads and own not in HEADS:
        raise UserError(
            f"{engine.source.name} has the head {own!r}, which is defined outside bert_jax. "
            "Name the file that calls core.register_head for it with --register, or in Python "
            "make that call first."
        )
    usable = [HEADS[name] for name in engine.heads if HEADS[name].predict or HEADS[name].decode]
    fitting = [kind for kind in usable if text_count in kind.text_counts]
    of_lines = [kind for kind in usable if min(kind.text_counts) <= 2]
    if fitting or of_lines:
        return (fitting or of_lines)[0]
    if engine.source.given.unused:
        engine.head(next(iter(HEADS)))  # It names the weight.
    raise UserError(
        f"{engine.source.name} has no head that reads single texts. Use embed, or name the classes "
        "with --labels, or for multiple choice give a table and --choices."
    )


def request_for(
    engine: Engine,
    top_k: int | None = None,
    max_length: int | None = None,
    text_columns: Sequence[str] = (),
    is_for_file: bool = False,
    stand_in: tuple[HeadKind, Head] | None = None,
) -> tuple[HeadKind, Request]:
    """`stand_in` takes the place of the model's own head, as `zero_shot.head_for` gives it."""
    kind = stand_in[0] if stand_in else main_kind(engine, len(text_columns))
    if max_length and kind.reads_whole:
        raise UserError("--max-length is for classifiers. This model reads texts whole.")
    head = stand_in[1] if stand_in else engine.head(kind.name)
    return kind, Request(engine, head, top_k, max_length, text_columns, is_for_file)


def fault(kind: HeadKind, request: Request, texts: Sequence[str]) -> str:
    """What is wrong with one input of this head, if anything."""
    if len(texts) in kind.text_counts:
        return kind.fault(request, texts)
    needed = "a pair of texts, as in A ||| B" if len(texts) == 1 else "one text"
    return f"the {kind.title} of this model needs {needed}."


def predict(kind: HeadKind, request: Request, texts: Iterable[Text]) -> list[Any]:
    inputs = as_list(texts)
    for text in inputs:
        parts = text if isinstance(text, tuple | list) else [text]
        if len(parts) not in kind.text_counts:
            raise UserError(f"A text is {text!r:.50}, and {fault(kind, request, parts)}")
    if kind.predict:
        return list(kind.predict(request, inputs))
    assert kind.decode
    logits = request.engine.logits(kind.name, inputs, request.max_length)
    return list(kind.decode(request.head, logits))
