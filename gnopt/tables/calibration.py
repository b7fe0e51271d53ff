"""How predictions did on rows that their fit had not seen, and whether their uncertainty was honest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from gnopt.backend import Array

COVERAGE = 0.95

_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
_BINS = 10

Curves = dict[str, tuple[list[float], list[float]]]
"""By label, the stated probabilities and the shares of the rows for which they came true."""


@dataclass(frozen=True, eq=False)
class Regression:
    """The arrays have shape (rows, targets), and are in the targets' own units."""

    names: list[str]
    targets: Array
    means: Array
    deviations: Array

    def scores(self) -> dict[str, Any]:
        """Return the number of ``rows``, and by target its ``r2``, ``rmse`` and 95% ``coverage``."""
        size = np.maximum(abs(self.targets).max(axis=0), np.finfo(float).tiny)  # It keeps squares finite.
        error = np.sqrt(np.mean(((self.targets - self.means) / size) ** 2, axis=0))
        deviation = np.std(self.targets / size, axis=0)
        unexplained = np.divide(error, deviation, out=np.ones_like(error), where=deviation > 0) ** 2
        by_target = {"r2": 1 - unexplained, "rmse": size * error, "coverage": self._coverage(COVERAGE)}
        scores = {
            key: dict(zip(self.names, values.tolist(), strict=True)) for key, values in by_target.items()
        }
        return {"rows": len(self.targets), **scores}

    def curves(self) -> Curves:
        """Return how often each target lay in its central interval, at several levels."""
        shares = np.array([self._coverage(level) for level in _LEVELS])
        return {name: (_LEVELS.tolist(), shares[:, k].tolist()) for k, name in enumerate(self.names)}

    def _coverage(self, level: float) -> Array:
        return np.mean(abs(self.targets - self.means) <= ndtri((1 + level) / 2) * self.deviations, axis=0)


@dataclass(frozen=True, eq=False)
class Classification:
    """``labels`` are the true classes' numbers, and ``probabilities`` has shape (rows, classes)."""

    labels: Array
    probabilities: Array

    @property
    def log_loss(self) -> float:
        of_truth = self.probabilities[np.arange(len(self.labels)), self.labels.astype(int)]
        return float(-np.mean(np.log(np.maximum(of_truth, np.finfo(float).tiny))))

    def scores(self) -> dict[str, Any]:
        """Return the number of ``rows``, the ``accuracy`` and the ``log_loss``."""
        accuracy = float(np.mean(self.probabilities.argmax(axis=1) == self.labels))
        return {"rows": len(self.labels), "accuracy": accuracy, "log_loss": self.log_loss}

    def curves(self) -> Curves:
        """Return how often a class was the true one, in bins of the probability that it was given."""
        stated = self.probabilities.ravel()
        came_true = (self.labels[:, None] == np.arange(self.probabilities.shape[1])).ravel()
        bins = np.minimum(stated * _BINS, _BINS - 1).astype(int)
        groups = [bins == number for number in np.unique(bins)]
        means = [float(stated[group].mean()) for group in groups]
        shares = [float(came_true[group].mean()) for group in groups]
        return {"all classes": (means, shares)}
