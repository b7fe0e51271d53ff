"""How far an approximation's variances are from the exact ones, measured on a few of them."""

from typing import Self

import numpy as np

from gnopt.backend import Array, Indices, to_host


class VarianceError(float):
    """The ``median`` of |variance/exact − 1| over ``count`` outputs, as a number, with the ``worst`` of them.

    ``ratios`` has each variance over the exact one.
    """

    ratios: Array

    def __new__(cls, ratios: Array) -> Self:
        error = super().__new__(cls, np.median(abs(ratios - 1)))
        error.ratios = ratios
        return error

    def __reduce__(self) -> tuple[type[Self], tuple[Array]]:
        return type(self), (self.ratios,)

    @property
    def median(self) -> float:
        return float(self)

    @property
    def worst(self) -> float:
        return float(abs(self.ratios - 1).max())

    @property
    def count(self) -> int:
        return len(self.ratios)

    def __repr__(self) -> str:
        return f"<median error {self.median:.2%}, and at worst {self.worst:.2%}, of {self.count} variances>"


def variance_error(variances: Array, exact: Array) -> VarianceError:
    """Compare the two. An output that no parameter moves has no variance in either."""
    variances = to_host(variances).ravel()
    exact = to_host(exact).ravel()
    return VarianceError(np.divide(variances, exact, out=np.ones(len(exact)), where=exact > 0))


def spread_outputs(samples: int, outputs: int, count: int, seed: int) -> Indices:
    """Return up to ``count`` increasing numbers of outputs, among those of all the samples.

    One sample's errors are alike, and so are one output's. So both are taken in turn, in random orders.
    """
    if samples * outputs <= count:
        return np.arange(samples * outputs)
    rng = np.random.default_rng(seed)
    turns = np.arange(count)
    # Once both orders would repeat together, the outputs move on by one, so that no pair comes twice.
    output_turns = turns + turns // np.lcm(samples, outputs)
    chosen_samples = rng.permutation(samples)[turns % samples]
    chosen_outputs = rng.permutation(outputs)[output_turns % outputs]
    return np.sort(chosen_samples * outputs + chosen_outputs)
