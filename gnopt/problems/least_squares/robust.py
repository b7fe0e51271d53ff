"""Robust losses under SciPy's names. The cost is ½Σ scale²·ρ(z), with z = (r/scale)²."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.tall import sum_of_squares


class _Formulas(NamedTuple):
    """ρ(z), ρ′(z), and ρ′ + 2zρ″, which is the cost's second derivative by r."""

    value: Callable[[Array], Array]
    weight: Callable[[Array], Array]
    curvature: Callable[[Array], Array]


ROBUST_LOSSES = {
    "linear": _Formulas(value=np.positive, weight=np.ones_like, curvature=np.ones_like),
    "soft_l1": _Formulas(
        value=lambda z: 2 * z / (np.sqrt(1 + z) + 1),  # 2(√(1 + z) − 1), without its cancellation.
        weight=lambda z: 1 / np.sqrt(1 + z),
        curvature=lambda z: (1 + z) ** -1.5,
    ),
    "huber": _Formulas(
        value=lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        weight=lambda z: 1 / np.sqrt(np.maximum(z, 1)),
        curvature=lambda z: np.where(z <= 1, 1.0, 0.0),
    ),
    "cauchy": _Formulas(
        value=np.log1p,
        weight=lambda z: 1 / (1 + z),
        curvature=lambda z: (1 - z) / (1 + z) / (1 + z),
    ),
    "arctan": _Formulas(
        value=np.arctan,
        weight=lambda z: 1 / (1 + z * z),
        curvature=lambda z: (4 / (1 + z * z) - 3) / (1 + z * z),
    ),
}


class Loss(NamedTuple):
    name: str
    scale: float

    def cost(self, r: Array) -> float:
        if self.name == "linear":
            return sum_of_squares(r) / 2
        values = ROBUST_LOSSES[self.name].value((r / self.scale) ** 2)
        return float(values.sum()) * self.scale**2 / 2

    def weights(self, r: Array) -> Array:
        """Return ρ′. The cost's derivative by r is the influence ψ = ρ′·r."""
        return ROBUST_LOSSES[self.name].weight((r / self.scale) ** 2)

    def curvatures(self, r: Array) -> Array:
        """Return ψ′."""
        return ROBUST_LOSSES[self.name].curvature((r / self.scale) ** 2)
