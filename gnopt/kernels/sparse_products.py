"""Fused operations on P = UVᵀ, which is formed only at the cells that a sparse matrix needs.

X and W are m × n in any sparse format of SciPy's or CuPy's, U is m × k and V is n × k. Results follow the
factors' dtype. A cell of weight zero is skipped, so 0/0 and 0·log 0 give 0. A zero that is stored in X is an
observation. These are the weighted operators of Boehm et al., "SystemML: declarative machine learning on
Spark" (2016). Each is a sweep over the cells: see ``sparse_sweep``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import log_expit

from gnopt.backend import Array
from gnopt.checks import one_of
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import (
    LEFT,
    RIGHT,
    VALUES,
    at_cells,
    canonical,
    checked_factors,
    require_unpadded,
    sum_of_squares,
    sweep,
    with_values,
)
from gnopt.kernels.windows import require_shape, traceable


def _round_halves_up(p: Array) -> Array:
    below = np.floor(p)
    return below + (p - below >= 0.5)


def _sigmoid(p: Array) -> Array:
    """NumPy's exponential is vectorised, and so several times as fast as SciPy's ``expit``."""
    denominators = -p
    with np.errstate(over="ignore"):
        np.exp(denominators, out=denominators)
    denominators += 1
    return np.reciprocal(denominators, out=denominators)


def _sample_proportion(p: Array) -> Array:
    return p * (1 - p)


def _twice(p: Array) -> Array:
    return 2 * p


_SIDES = {"left": LEFT, "right": RIGHT}
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "ceil": np.ceil,
    "floor": np.floor,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "round": _round_halves_up,
    "sigmoid": _sigmoid,
    "sprop": _sample_proportion,
    "pow2": np.square,
    "mult2": _twice,
}


def weighted_squared_loss(X: Any, U: Any, V: Any, W: Any = None, weighting: str = "observed") -> float:
    """Σ (X − P)² over X's stored cells (``"observed"``) or all cells (``"none"``).

    With weights, ``"post"`` is Σ W∘(X − P)² and ``"pre"`` is Σ (X − W∘P)².
    """
    one_of(weighting, ("observed", "none", "post", "pre"), "weighting")
    needs_weights = weighting in ("post", "pre")
    if needs_weights and W is None:
        raise InputError(f"weighting={weighting!r} needs W")
    if not needs_weights and W is not None:
        raise InputError(f"weighting={weighting!r} does not use W")
    if weighting == "observed":
        require_unpadded(X, "X")
    X = canonical(X, "X", W, U, V)
    pattern, weights, targets = _cells(X, W)
    U, V = checked_factors(X, U, V)

    if weighting in ("observed", "post"):
        return sum_of_squares(pattern, U, V, weights, targets)
    if weighting == "none":
        # Outside X's cells the residual is P itself. Rounding could make this difference negative.
        outside = max(0.0, squared_norm(U, V) - sum_of_squares(X, U, V))
        return sum_of_squares(X, U, V, None, targets) + outside
    # Outside W's cells the residual is X itself.
    unweighted = X.data[at_cells(pattern, X) == 0].astype(float)
    inside = np.sum((targets - sweep(VALUES, pattern, U, V, weights)) ** 2, dtype=float)
    return float(inside + unweighted @ unweighted)


def squared_norm(U: Array, V: Array) -> float:
    """Return ‖UVᵀ‖² = Σ (UᵀU)∘(VᵀV), computed in float64."""
    U = U.astype(float)
    V = V.astype(float)
    return float(np.sum((U.T @ U) * (V.T @ V)))


def weighted_sigmoid(W: Any, U: Any, V: Any, negate: bool = False, log: bool = False) -> Any:
    """W∘σ(P), with −P if ``negate`` and log σ if ``log``, as a sparse array."""
    sigmoid = log_expit if log else _sigmoid
    if negate:
        return weighted_unary(W, U, V, lambda p: sigmoid(-p))
    return weighted_unary(W, U, V, sigmoid)


def weighted_cross_entropy(X: Any, U: Any, V: Any, eps: float = 0) -> float:
    """Σ X∘ln(P + eps), with no minus sign."""
    X = canonical(X, "X", U, V, drop_zeros=True)
    terms = sweep(VALUES, X, *checked_factors(X, U, V))
    terms += eps
    np.log(terms, out=terms)
    terms *= X.data
    return float(terms.sum(dtype=float))


def weighted_unary(W: Any, U: Any, V: Any, fn: str | Callable[[Array], Array], divide: bool = False) -> Any:
    """W∘f(P), or W/f(P), as a sparse array. ``fn`` is a function of a vector, or the name of one.

    The names are abs, round (halves go up), ceil, floor, exp, log, sqrt, sin, cos, sigmoid, sprop for
    p(1 − p), pow2 for p², and mult2 for 2p.
    """
    if not callable(fn):
        fn = _FUNCTIONS[one_of(fn, _FUNCTIONS, "function")]
    W = canonical(W, "W", U, V, drop_zeros=True)
    products = sweep(VALUES, W, *checked_factors(W, U, V))
    mapped = fn(products)
    require_shape(np.shape(mapped), products.shape, "the result of fn")
    values = W.data / mapped if divide else W.data * mapped
    values = values.astype(products.dtype, copy=False)
    return with_values(W, values)


@traceable
def sampled_product(W: Any, U: Any, V: Any) -> Any:
    """W∘P, as a sparse array. If a factor is traced, the result has only its ``data``, which is traced."""
    W = canonical(W, "W", U, V, drop_zeros=True)
    U, V = checked_factors(W, U, V)
    return with_values(W, sweep(VALUES, W, U, V, weights=W.data))


def weighted_matmul(W: Any, U: Any, V: Any, side: str, divide: bool = False, eps: float = 0) -> Array:
    """TᵀU (``"left"``, n × k) or TV (``"right"``, m × k), for T = W∘P, or T = W/(P + eps) if ``divide``."""
    if eps and not divide:
        raise InputError("eps is used only with divide=True")
    W = canonical(W, "W", U, V, drop_zeros=True)
    result = _SIDES[one_of(side, _SIDES, "side")]
    U, V = checked_factors(W, U, V)
    shift = float(eps) if divide else None
    return sweep(result, W, U, V, weights=W.data, shift=shift)


def residual_matmul(X: Any, U: Any, V: Any, side: str, W: Any = None) -> Array:
    """TᵀU (``"left"``) or TV (``"right"``), for T = P − X at X's stored cells, or for T = W∘(P − X)."""
    if W is None:
        require_unpadded(X, "X")
    pattern, weights, targets = _cells(canonical(X, "X", W, U, V), W)
    result = _SIDES[one_of(side, _SIDES, "side")]
    U, V = checked_factors(pattern, U, V)
    return sweep(result, pattern, U, V, weights, targets)


def _cells(X: Any, W: Any) -> tuple[Any, Array | None, Array]:
    """Return the cells to visit, which are W's or else X's, with their weights and targets."""
    if W is None:
        return X, None, X.data
    W = canonical(W, "W", X, drop_zeros=True)
    require_shape(W.shape, X.shape, "W")
    return W, W.data, at_cells(X, W)
