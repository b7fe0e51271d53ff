"""Minima at which a large J is singular, as when a node lies in line with the two that it is too far from.

The residual *folds* back there, as x² + 1 does at zero. J promises a decrease along the fold, and only the
cost's own curvature shows that there is none.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gnopt.problems.least_squares.sparse_model import SparseModel

# A change within this many times the cost's rounding cannot be told from none.
_ROUNDING_MARGIN = 1e4
# Probes start at this share of the full step, and grow by the factor up to the whole of it.
_SHORTEST_PROBE = 1e-18
_GROWTH = 4
# At twice the distance a parabola is 4 times as high. The wall of a flat valley that curves is 16 times.
_PARABOLIC_RATIOS = (3, 5)


def is_at_a_fold(model: "SparseModel") -> bool:
    """Return whether there is no gradient, and the cost is a rising parabola along the full step."""
    least_change = _ROUNDING_MARGIN * model.value_rounding
    if model.steepest(model.norms) ** 2 > least_change:
        return False
    full_step = model.full_step(model.free)

    def rise(share: float) -> float:
        return model.problem.probed_value(model.moved(share * full_step)) - model.value

    share = _SHORTEST_PROBE
    while share < 1 and abs(rise(share)) <= least_change:
        share *= _GROWTH
    lowest, highest = _PARABOLIC_RATIOS
    return all(0 < lowest * rise(side) < rise(2 * side) < highest * rise(side) for side in (share, -share))
