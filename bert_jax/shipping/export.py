"""An export with ONNX files. It is kept only if they give what the model gives."""

import dataclasses
import functools
import logging
import pathlib

import numpy as np

from bert_jax import paths
from bert_jax.console import aligned
from bert_jax.errors import UserError
from bert_jax.io import output
from bert_jax.shipping import onnx_files, trial
from bert_jax.shipping.onnx_files import FLOAT_FILE, INT8_FILE, Session
from bert_jax.storage import export, model_card
from bert_jax.storage.source import Source
from bert_jax.text.settings import SPECIAL_FILE
from bert_jax.text.tokenizer import SETTINGS_FILE

# Of the largest output. Float32's own rounding reaches a tenth of that in a deep model.
_TOLERANCE = 1e-3
# In points of the main score. Of a small split, that is less than a single example is worth.
_MARGIN, _MARGIN_EXAMPLES = 1.0, 2
# With no held-out data to score on, the outputs of int8 must be this near to ours.
_LEAST_COSINE = 0.95

_log = logging.getLogger(__name__)


def export_onnx(
    source: Source, place: paths.PathLike, encoder_only: bool, int8: bool, margin: float | None
) -> str:
    """As `storage.export.export`, and it logs how the files compare."""
    source = dataclasses.replace(source, read_params=functools.cache(source.read_params))
    with output.folder(place, last="config.json") as folder:
        model, local = onnx_files.portable(source, encoder_only), pathlib.Path(folder)
        class_name = export.write(source, folder, encoder_only)
        settings = paths.read_json(folder / SETTINGS_FILE)
        special = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
        paths.write_json(folder / SPECIAL_FILE, special)  # fastembed needs it.

        onnx_files.write(model, local / FLOAT_FILE)
        sessions = {FLOAT_FILE: Session(local / FLOAT_FILE)}
        ours, theirs = trial.outputs(source, model, sessions[FLOAT_FILE])
        gap = np.abs(ours - theirs).max()
        if not gap <= _TOLERANCE * max(1, np.abs(ours).max()):
            raise UserError(
                f"In ONNX Runtime, the outputs of {source.name} differ from its own by {gap:.2g}, "
                "so nothing is written. Export it without --onnx."
            )
        _log.info(f"In ONNX Runtime, {FLOAT_FILE} gives the model's outputs within {gap:.0e}.")
        if int8:
            onnx_files.quantise(model, local / FLOAT_FILE, local / INT8_FILE)
            sessions[INT8_FILE] = Session(local / INT8_FILE)

        scores = None
        if not encoder_only or source.is_embedding_model:
            scores = _scores(source, model, sessions)
        table = _table(source, sessions, scores)
        _log.info("\n".join(aligned(table)))
        if int8 and scores:
            _check_score(scores, margin)
        elif margin is not None:
            raise UserError(f"{source.name} has no data to score on. Leave out --margin.")
        if int8 and not (scores and scores.is_held_out):
            _check_direction(*trial.outputs(source, model, sessions[INT8_FILE]))
        model_card.add_onnx(folder, table, list(model.outputs), model.graph.inputs)
    return class_name


def _scores(
    source: Source, model: onnx_files.Portable, sessions: dict[str, Session]
) -> trial.Scores | None:
    """The float32 file gives the model's own outputs, so only int8 cannot do without the data."""
    try:
        return trial.scores(source, model, list(sessions.values()))
    except UserError as error:
        if INT8_FILE in sessions:
            raise UserError(
                f"{error}\nThe int8 file is scored on the run's data, so nothing is written. To do "
                "without that test, export the run without --int8, and then that folder with it."
            ) from None
        _log.warning("The file is not scored. %s", error)
        return None


def _table(
    source: Source, sessions: dict[str, Session], scores: trial.Scores | None
) -> list[list[str]]:
    rows = [["file", "MB", "ms for a text", "texts/s in batches"]]
    for name, session in sessions.items():
        latency, rate = trial.speed(source, session)
        rows.append([name, f"{session.bytes / 1e6:.1f}", f"{latency:.2f}", f"{rate:,.0f}"])
    if scores:
        cells = [scores.name, *(f"{value:.2f}" for value in scores.values)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    return rows


def _check_score(scores: trial.Scores, margin: float | None) -> None:
    if margin is None:
        margin = max(_MARGIN, 100 * _MARGIN_EXAMPLES / (scores.examples or np.inf))
    if not (lost := scores.values[0] - scores.values[1]) <= margin:
        raise UserError(
            f"In int8 the model loses {lost:.2f} points of {scores.name}, and the margin is "
            f"{margin:.2g}, so nothing is written. Leave out --int8, or raise --margin."
        )


def _check_direction(ours: np.ndarray, theirs: np.ndarray) -> None:
    cosine = np.vdot(ours, theirs) / (np.linalg.norm(ours) * np.linalg.norm(theirs))
    if not cosine >= _LEAST_COSINE:
        raise UserError(
            f"In int8 the outputs for sample texts have a cosine of only {cosine:.3f} with the "
            "model's own, so nothing is written. Leave out --int8."
        )
    _log.info(f"No held-out data is at hand. For sample texts, int8 has a cosine of {cosine:.4f}.")
