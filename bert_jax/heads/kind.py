"""What a kind of head declares, and what it is given when a loaded model predicts with it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import numpy as np

from bert_jax.errors import UserError
from bert_jax.heads.head import Head
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.model.graph import Graph, Output

if TYPE_CHECKING:
    from bert_jax.inference.engine import Engine

# One text, or several that belong together, such as a pair.
Text = str | tuple[str, ...]


class Result:
    """Prints its scores with four digits."""

    def __repr__(self) -> str:
        fields = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in vars(self).items()
            if name != "scores"
        ]
        return f"{type(self).__name__}({', '.join(fields)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction(Result):
    label: str
    # The label's probability. From a model with one output, that number.
    score: float
    # The same for every label.
    scores: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Request:
    """What is asked of a head, beside the texts."""

    # It runs the model.
    engine: "Engine"
    head: Head
    # The value of `--top-k`, if one was given.
    top_k: int | None = None
    max_length: int | None = None
    # The names of the table's columns that the texts come from.
    text_columns: Sequence[str] = ()
    # Whether the results are only written out, so that they need hold no more than is shown.
    is_for_file: bool = False


@dataclasses.dataclass(frozen=True)
class OutputColumns:
    """What `bert-jax predict` adds to a table."""

    # The type of each column's values, by its name.
    types: Mapping[str, type]
    # From a text's result to a value for each column.
    values: Callable[[Any], Sequence[Any]]
    # Whether they follow `--top-k`, which is otherwise refused.
    ranked: bool = False


def _plain_columns(request: Request) -> OutputColumns:
    def values(result: Any) -> list[Any]:
        if isinstance(result, Prediction):
            return [result.label, result.score]
        is_record = dataclasses.is_dataclass(result)
        return [vars(result) if is_record else np.asarray(result).tolist(), None]

    return OutputColumns({"prediction": str, "score": float}, values)


def _plain_json(request: Request, result: Any) -> dict[str, Any]:
    return vars(result) if dataclasses.is_dataclass(result) else {"prediction": result}


@dataclasses.dataclass(frozen=True)
class HeadKind:
    """How a kind of head is built, and how its outputs become predictions."""

    # `Head.kind`, which is also the name of its part of the parameters.
    name: str
    # The encoder with this head on it.
    model: Callable[[EncoderConfig, Head], nn.Module] | None = None
    # For a model that gives [rows, slots, ...]: from [examples, ...] to a result for each.
    decode: Callable[[Head, np.ndarray], Sequence[Any]] | None = None
    # What messages call it.
    title: str = ""
    # Whether its outputs are named by `Head.labels`, so that other labels need new weights.
    labelled: bool = True
    # The columns that it adds to a table. By default they are `prediction` and `score`.
    columns: Callable[[Request], OutputColumns] = _plain_columns
    # The fields of a result, for input that is not a table.
    as_json: Callable[[Request, Any], dict[str, Any]] = _plain_json
    # In place of `decode`, for a head that runs the model itself, as in windows.
    predict: Callable[[Request, list[Any]], Sequence[Any]] | None = None
    # The numbers of texts that one input may have.
    text_counts: range = range(1, 3)
    # Gives what else is wrong with an input, or nothing.
    fault: Callable[[Request, Sequence[str]], str] = lambda request, texts: ""
    # Whether it reads texts whole and unchanged, as it must if its results have offsets.
    reads_whole: bool = False
    # Takes its weights and a checkpoint's dev scores to the weights that are loaded and exported.
    tuned: Callable[[Params, Mapping[str, float]], Params] = lambda weights, scores: weights
    # Takes weights that were trained with one `Head` to those that predict the same with another.
    converted: Callable[[Params, Head, Head], Params] = lambda weights, trained, wanted: weights
    # Writes `model` for ONNX, from all the weights, and gives its outputs by transformers' names.
    graph: Callable[[Graph, Params], dict[str, Output]] | None = None


def ranked_types(count: int, numbered: bool = False) -> dict[str, type]:
    """The columns of so many predictions. The first has a number only if `numbered`."""
    types: dict[str, type] = {}
    for rank in range(1, count + 1):
        end = f"_{rank}" if numbered or rank > 1 else ""
        types |= {f"prediction{end}": str, f"score{end}": float}
    return types


def likeliest(scores: Mapping[str, float], count: int) -> list[tuple[str, float]]:
    return sorted(scores.items(), key=lambda item: -item[1])[:count]


def label_columns(request: Request, label_count: int) -> OutputColumns:
    """For results that are `Prediction`s: the likeliest labels, each beside its score."""
    count = min(request.top_k or 1, label_count)

    def values(result: Prediction) -> list[Any]:
        return [cell for pair in likeliest(result.scores, count) for cell in pair]

    return OutputColumns(ranked_types(count), values, ranked=True)


def predictions(labels: Sequence[str], scores: np.ndarray) -> list[Prediction]:
    """From [examples, labels] scores."""
    by_label = (dict(zip(labels, row, strict=True)) for row in scores.tolist())
    best = zip(scores.argmax(1).tolist(), by_label, strict=True)
    return [Prediction(labels[i], each[labels[i]], each) for i, each in best]


def as_list(texts: Iterable[Any]) -> list[Any]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise UserError(f"This takes a list of texts, not {texts!r:.50}. For one, pass [text].")
    return list(texts)


def as_texts(texts: Iterable[Any]) -> list[str]:
    texts = as_list(texts)
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"A text is {text!r:.50}, not a string.")
    return texts
