"""Saves a figure of Matplotlib's as a command's output."""

import logging
from collections.abc import Callable
from typing import Any

from bert_jax.io import output

FORMATS = {name: name for name in ("png", "svg", "pdf")}

_log = logging.getLogger(__name__)


def save(name: str, mark: str, draw: Callable[[], Any]) -> None:
    """It replaces only a picture that has the same `mark`, which names the command."""
    kind = output.format_of(name, FORMATS, "--plot")
    with output.file(name, lambda path: mark.encode() in path.read_bytes()) as stream:
        figure = draw()
        _make_legible(figure)
        figure.savefig(stream, format=kind, dpi=120, metadata={"Creator": mark})


def _make_legible(figure: Any) -> None:
    """A text gets an installed font that has its letters, or a number that the log explains."""
    from matplotlib import font_manager, text

    def can_show(file: str, content: str) -> bool:
        font = font_manager.get_font(file)
        return all(font.get_char_index(ord(letter)) for letter in content if letter.isprintable())

    usual, numbers = font_manager.findfont("sans"), dict[str, int]()
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]

    def legible(label: Any) -> str:
        if can_show(usual, content := label.get_text()):
            return content
        if font := next((font for font in fonts if can_show(font.fname, content)), None):
            label.set_fontfamily(font.name)
            return content
        return f"#{numbers.setdefault(content, len(numbers) + 1)}"

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = axis.get_ticklabels()  # An axis would write its own again when it is drawn.
        if not all(
            label.get_text().isascii() or can_show(usual, label.get_text()) for label in labels
        ):
            axis.set_ticklabels(list(map(legible, labels)))
    for label in figure.findobj(text.Text):
        label.set_text(legible(label))
    if numbers:
        key = ", ".join(f"#{number} is {content}" for content, number in numbers.items())
        _log.info(f"No installed font has the letters of some names. In the plot, {key}.")
