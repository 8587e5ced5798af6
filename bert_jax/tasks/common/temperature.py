"""Calibrates a classifier at each evaluation of its training."""

import numpy as np
from ml_collections import ConfigDict

from bert_jax.heads.classifier import TEMPERATURE
from bert_jax.scoring import calibration


class Temperature:
    """Each checkpoint's dev split fits its own, which the splits after it take.

    It is stored with the dev scores, and whatever opens the checkpoint folds it into the head. So
    only training has anything to divide.
    """

    def __init__(self, config: ConfigDict) -> None:
        self._is_fitted = config.mode == "train" and config.train.calibrate
        self._value = 1.0

    def applied(
        self, split: str, logits: np.ndarray, gold: np.ndarray | None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Calibrates the logits in place, since they may be many. The scores say how well."""
        scores = {}
        if gold is not None and self._is_fitted and split == "dev":
            self._value = scores[TEMPERATURE] = calibration.best_temperature(logits, gold)
        logits /= self._value
        if gold is None:
            return logits, {}
        if self._is_fitted:
            scores["loss"] = calibration.cross_entropy(logits, gold)
        return logits, {"calibration_error": calibration.calibration_error(logits, gold)} | scores
