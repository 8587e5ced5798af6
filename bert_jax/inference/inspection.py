"""Looking inside a model: attention maps and a linear probe of each layer, with their plots."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from bert_jax.errors import UserError
from bert_jax.heads.kind import Text, as_list
from bert_jax.inference.engine import Engine
from bert_jax.inference.hidden_states import layers_of

_FOLDS = 5
_MOST_NAMED_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class AttentionMaps:
    tokens: list[str]
    # [layers, heads, queries, keys]. Each query's weights add up to 1.
    weights: np.ndarray = dataclasses.field(repr=False)

    def plot(self, layer: int = 1) -> Any:
        """A Matplotlib figure of each head of a layer, counted from 1, or back from -1."""
        count = len(self.weights)
        if not 1 <= abs(layer) <= count:
            raise UserError(f"layer is {layer}. Give one from 1 to {count}, or count back from -1.")
        layer = layer % (count + 1)
        heads, size = self.weights[layer - 1], len(self.tokens)
        columns = min(4, len(heads))
        rows, side = math.ceil(len(heads) / columns), float(np.clip(0.14 * size, 2.6, 5))
        figure, grid = _figure(rows, columns, (columns * side + 1.5, rows * side + 1))
        names = [token.replace("$", r"\$") for token in self.tokens]
        for number, (axes, weights) in enumerate(zip(grid.flat, heads, strict=False), 1):
            image = axes.imshow(weights, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
            axes.set_title(f"head {number}", fontsize=9)
            if size <= _MOST_NAMED_TOKENS:
                axes.set_xticks(range(size), names, rotation=90, fontsize=7)
                axes.set_yticks(range(size), names, fontsize=7)
        for axes in grid.flat[len(heads) :]:
            axes.remove()
        figure.colorbar(image, ax=grid.flat[: len(heads)].tolist(), shrink=0.6)
        figure.suptitle(f"Layer {layer}: each row's token attends to the columns")
        return figure


@dataclasses.dataclass(frozen=True)
class Probe:
    """Accuracies in percent, over five folds. Layer 0 is the embeddings."""

    accuracy: list[float]
    # The standard deviation between the folds.
    spread: list[float]
    # That of always naming the commonest label.
    baseline: float

    def __repr__(self) -> str:
        layers = ", ".join(f"{value:.1f}" for value in self.accuracy)
        return f"Probe(accuracy=[{layers}], baseline={self.baseline:.1f})"

    def plot(self) -> Any:
        """A Matplotlib figure."""
        figure, ((axes,),) = _figure(1, 1, (6, 3.5))
        layers = range(len(self.accuracy))
        axes.errorbar(
            layers, self.accuracy, self.spread, marker="o", capsize=3, label="linear probe"
        )
        axes.axhline(self.baseline, color="grey", linestyle="--", label="commonest label")
        axes.set(xticks=layers, xlabel="layer (0 is the embeddings)", ylabel="accuracy, %")
        axes.legend()
        return figure


def probe(engine: Engine, texts: Iterable[Text], labels: Iterable[Hashable]) -> Probe:
    from sklearn import linear_model, model_selection, pipeline, preprocessing

    examples, names = engine.examples(texts, engine.length()), list(map(str, as_list(labels)))
    counts = collections.Counter(names)
    if len(names) != len(examples) or len(counts) < 2 or min(counts.values()) < _FOLDS:
        raise UserError(
            f"There are {len(examples)} texts, and of labels {dict(counts.most_common(9))}. Give "
            f"one for each text: two classes or more, with {_FOLDS} texts or more in each."
        )
    layers = range(engine.config.layers + 1)
    features = np.zeros((len(layers), len(examples), engine.config.output_width), np.float32)
    for index, states in layers_of(engine, examples, layers):
        features[:, index] = states.mean(1)
    model = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=1000)
    )
    folds = model_selection.StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    scores = 100 * np.array(
        [model_selection.cross_val_score(model, x, names, cv=folds) for x in features]
    )
    baseline = 100 * max(counts.values()) / len(names)
    return Probe(scores.mean(1).tolist(), scores.std(1, ddof=1).tolist(), baseline)


def _figure(rows: int, columns: int, size: tuple[float, float]) -> Any:
    """Made by pyplot, so that a notebook can show it, and closed, so that it shows it once."""
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    pyplot.close(figure)
    return figure, grid
