"""A robust loss that the user gives as a function, in SciPy's form."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import real_array
from gnopt.errors import InputError
from gnopt.pickling import pickled_by_value
from gnopt.problems.least_squares.robust import Loss


class CustomLoss(Loss):
    """``function(z)`` gives ρ, ρ′ and ρ″ at z = (r/scale)², as the rows of a 3 × m array."""

    function: Callable[[Array], Any]

    def cost(self, r: Array) -> float:
        return float(self._rows(r)[0].sum()) * self.scale**2 / 2

    def weights(self, r: Array) -> Array:
        slopes = self._rows(r)[1]
        if (slopes < 0).any():
            raise InputError("loss(z) has a negative derivative, so it would reward a larger residual")
        return slopes

    def curvatures(self, r: Array) -> Array:
        _, slopes, bends = self._rows(r)
        return slopes + 2 * (r / self.scale) ** 2 * bends

    def _rows(self, r: Array) -> Array:
        rows = real_array(self.function((r / self.scale) ** 2), "loss(z)")
        if rows.shape != (3, len(r)):
            raise InputError(f"loss(z) has shape {rows.shape}, but ρ, ρ′ and ρ″ need {3, len(r)}")
        return rows.astype(np.float64)

    def __reduce__(self) -> tuple[Any, ...]:
        return custom_loss, (_PortableFunction(self.function), self.scale)


def custom_loss(function: Callable[[Array], Any], scale: float) -> CustomLoss:
    loss = CustomLoss("custom", scale)
    loss.function = function
    return loss


class _PortableFunction:
    """Unpickles as the function that it holds, though that may be a lambda, which pickle refuses."""

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickled_by_value(self._function),)
