"""Show what a classifier or a tagger gets wrong, and how far its scores can be trusted."""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bert_jax import paths
from bert_jax.console import aligned
from bert_jax.errors import UserError
from bert_jax.io import output, plots
from bert_jax.scoring.mistakes import NONE, Mistakes, read_mistakes

_COVERAGES = (100, 95, 90, 80, 70, 50, 25)
_MOST_PLOTTED = 30

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workdir", metavar="WORKDIR", help="of a classify or ner run")
    add("--split", choices=("dev", "test"), default="dev", help="default: %(default)s")
    add("--top", type=int, default=10, metavar="N", help="rows in each list; default: %(default)s")
    add("--plot", metavar="FILE", help="also draw the confusion matrix: .png, .svg or .pdf")
    about = "do not look for wrong labels, which runs the model on every training row"
    add("--no-training-rows", action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    if args.top < 1:
        raise UserError(f"--top is {args.top}. It must be 1 or more.")
    if args.plot:
        output.format_of(args.plot, plots.FORMATS, "--plot")
    files = [
        paths.absolute(args.workdir) / f"{args.split}_predictions.{x}" for x in ("jsonl", "conll")
    ]
    if not (files := [file for file in files if file.exists()]):
        raise UserError(
            f"{args.workdir} has no predictions for the {args.split} split. Name the workdir of a "
            f"classify or ner run that scored data.{args.split}."
        )
    found = read_mistakes(max(files, key=lambda file: file.stat().mtime))
    if found.numbers:
        if args.plot:
            raise UserError("The target is a number, which has no confusion matrix. Remove --plot.")
        worst = sorted(found.numbers, key=lambda line: -abs(line.get("error", 0)))[: args.top]
        rows = [(x["line"], x["gold"], f"{x['value']:.4g}", _short(x["text"])) for x in worst]
        _table("The largest errors", ("line", "true", "predicted", "text"), rows)
        return
    _print(found, args.top)
    if args.plot:
        plots.save(args.plot, "bert-jax errors", lambda: _figure(found))
    if args.split == "dev" and not args.no_training_rows:
        try:
            _print_suspects(args.workdir, args.top)
        except UserError as error:
            _log.warning("The labels of the training rows are not checked. %s", error)


def _print_suspects(workdir: str, top: int) -> None:
    from bert_jax.runner.wrong_labels import suspects_of

    sys.stdout.flush()  # The rest takes a while.
    if (found := suspects_of(workdir)) is None:
        return
    has_files = len({each.row.origin for each in found}) > 1
    rows = [
        (
            f"{os.path.basename(x.row.origin)}:{x.row.line}" if has_files else x.row.line,
            f"{x.score:.4f}",
            x.row.fields[-1],
            x.likelier,
            " ||| ".join(x.row.fields[:-1]),
        )
        for x in found[:top]
    ]
    title = f"Training rows whose labels may be wrong ({len(found):,}), the least likely first"
    _table(title, ("line", "score", "label", "likelier", "text"), rows)


def _print(found: Mistakes, top: int) -> None:
    rows: list[Any] = [
        (x, *(f"{v:.1f}" for v in scores), n) for x, *scores, n in found.by_class()[:top]
    ]
    _table("The worst classes", ("class", "F1", "precision", "recall", "examples"), rows)
    rows = [(*both, count) for both, count in found.confusions()[:top]]
    _table("The commonest confusions", ("true", "predicted", "count"), rows)
    rows = [
        (d.line, "" if d.score is None else f"{d.score:.3f}", d.gold, d.predicted, _short(d.text))
        for d in found.surest()[:top]
    ]
    title = "The most confident mistakes" if found.texts else "The first mistakes"
    _table(title, ("line", "score", "true", "predicted", "text"), rows)
    if found.texts:
        scores, coverage, accuracy = found.coverage()
        picks = dict.fromkeys(np.searchsorted(coverage, np.array(_COVERAGES) - 1e-9).tolist())
        # Rounded down, so that the texts of that very score are still covered.
        rows = [
            (f"{np.floor(1e4 * scores[i]) / 1e4:.4f}", f"{coverage[i]:.1f}", f"{accuracy[i]:.1f}")
            for i in picks
        ]
        title = "Accuracy against coverage, if texts below a score go to a person"
        _table(title, ("score from", "% covered", "% right"), rows)


def _short(text: str) -> str:
    shown = " ".join("".join(c if c.isprintable() else " " for c in text[:200]).split())
    return shown if len(shown) <= 70 else f"{shown[:67]}..."


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([_short(str(cell)) for cell in row] for row in rows)]
    text = "\n".join(aligned(lines))
    print(f"{title}\n{textwrap.indent(text if lines[1:] else 'There are none.', '  ')}\n")


def _figure(found: Mistakes) -> Any:
    """Of many classes, it shows those of the commonest confusions."""
    from matplotlib.figure import Figure

    confused = [name for both, _ in found.confusions() for name in both]
    every = list(dict.fromkeys([*confused, *(row[0] for row in found.by_class())]))
    names = sorted(every[:_MOST_PLOTTED], key=lambda name: (name == NONE, name))
    index, counts = (
        {name: i for i, name in enumerate(names)},
        np.zeros((len(names), len(names) + 1), int),
    )
    for decision in (d for d in found.decisions if d.gold in index):
        counts[index[decision.gold], index.get(decision.predicted, -1)] += 1
    shares, counts = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[:, :-1], counts[:, :-1]

    side = 3.5 + 0.25 * len(names)
    figure = Figure((side + 4.5 * bool(found.texts), side), layout="constrained")
    axes = figure.subplots(
        1, 1 + bool(found.texts), squeeze=False, width_ratios=[side, 4][: 1 + bool(found.texts)]
    )[0]
    axes[0].imshow(shares, vmin=0, vmax=1, cmap="Blues")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes[0].text(column, row, count or "", ha="center", va="center", size=7, color=colour)
    shown = [_short(name)[:30].replace("$", r"\$") for name in names]
    axes[0].set_xticks(range(len(names)), shown, rotation=90, size=8)
    axes[0].set_yticks(range(len(names)), shown, size=8)
    part = f": the {len(names)} most confused of {len(every)}" if len(every) > len(names) else ""
    axes[0].set(xlabel="predicted", ylabel="true", title=f"Confusion matrix{part}")
    if found.texts:
        axes[1].plot(*found.coverage()[1:])
        axes[1].set(
            xlabel="texts covered, %", ylabel="accuracy, %", title="Accuracy against coverage"
        )
        axes[1].set_box_aspect(1)
    return figure
