"""The data of a curve fit: their conversion, their missing points, and the weights from ``sigma``."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from gnopt.backend import Array
from gnopt.checks import finite_array, one_of
from gnopt.errors import InputError


class CurveData:
    """``x`` is what the model gets, and ``y`` has the points that are fitted.

    Points that are masked, or NaN under ``nan_policy="omit"``, are left out. They are cut from the last axis
    of an array x. Any other x goes to the model whole, and they are cut from the model's values instead.
    """

    def __init__(self, xdata: Any, ydata: Any, sigma: Any, check_finite: Any, nan_policy: Any) -> None:
        if nan_policy is not None:
            one_of(nan_policy, ("raise", "omit"), "nan_policy")
        if check_finite is None:
            check_finite = nan_policy is None

        self.x = xdata
        self.y = _floats(ydata, "ydata")
        given = {"ydata": (self.y, ydata)}
        if isinstance(xdata, list | tuple | np.ndarray):
            self.x = _floats(xdata, "xdata")
            given["xdata"] = (self.x, xdata)
        elif _is_a_numeric_series(xdata):
            given["xdata"] = (_floats(xdata, "xdata"), xdata)

        is_missing = np.zeros(self.y.shape, bool)
        for name, (values, original) in given.items():
            gaps = _gaps(values, original, name, check_finite, nan_policy)
            if gaps is not None:
                is_missing |= _by_point(gaps, self.y.shape)

        self._kept_values: Array | None = None
        self._weights = _checked_sigma(sigma, self.y)
        if is_missing.any():
            self._keep(~is_missing)
        if not self.y.size:
            raise InputError("ydata is empty, or all of its points are missing")
        self._is_correlated = self._weights is not None and self._weights.ndim == 2
        if self._weights is not None:
            self._weights = _inverse_root(self._weights)

    def residual(self, f: Callable[..., Any]) -> Callable[[Array], Any]:
        """Return p ↦ W·(f(x, *p) − y), for the weights W with WᵀW = (the covariance of y)⁻¹."""

        def weighted_misfit(p: Array) -> Any:
            values = f(self.x, *p)
            if isinstance(values, list | tuple):
                values = np.stack(values)
            if self._kept_values is not None and np.ndim(values):
                values = values[self._kept_values]
            if getattr(values, "shape", ()) != self.y.shape:
                _require_matching_shape(np.shape(values), self.y.shape)
            misfit = values - self.y
            if self._weights is None:
                return misfit
            if self._is_correlated:
                return self._weights @ np.ravel(misfit)
            return self._weights * np.ravel(misfit)

        return weighted_misfit

    def jacobian(self, jac: Callable[..., Any], is_transposed: bool) -> Callable[[Array], Any]:
        """Return the Jacobian of ``residual``, given that of the model."""

        def weighted_jacobian(p: Array) -> Any:
            J = jac(self.x, *p)
            if is_transposed:
                J = np.transpose(J)
            if self._kept_values is not None:
                J = np.asarray(J)[self._kept_values.ravel()]
            if self._weights is None:
                return J
            if np.ndim(J) == 1 and len(p) == 1:
                J = np.reshape(J, (-1, 1))
            if np.shape(J) != (self.y.size, len(p)):
                raise InputError(f"jac gives shape {np.shape(J)}, but the fit needs {self.y.size, len(p)}")
            if self._is_correlated:
                return self._weights @ J
            return self._weights[:, None] * J

        return weighted_jacobian

    def _keep(self, is_kept: Array) -> None:
        self.y = self.y[is_kept]
        if isinstance(self.x, np.ndarray) and self.x.shape[-is_kept.ndim :] == is_kept.shape:
            self.x = self.x[..., is_kept]
        else:
            self._kept_values = is_kept
        if self._weights is not None:
            kept = np.flatnonzero(is_kept)
            self._weights = self._weights[np.ix_(*[kept] * self._weights.ndim)]


def _floats(values: Any, name: str) -> Array:
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex; fit its real and imaginary parts, joined")
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of real numbers: {error}") from None


def _is_a_numeric_series(xdata: Any) -> bool:
    return hasattr(xdata, "iloc") and xdata.ndim == 1 and xdata.dtype.kind in "biuf"


def _gaps(
    values: Array, original: Any, name: str, check_finite: bool, nan_policy: str | None
) -> Array | None:
    """Return which entries to leave out, or None for none. Refuse the values that the options refuse."""
    gaps = None
    if np.ma.is_masked(original):
        gaps = np.ma.getmaskarray(original)
        values = np.where(gaps, 0, values)
    if check_finite:
        finite_array(values, name)
    elif nan_policy is not None and np.isnan(values).any():
        if nan_policy == "raise":
            raise InputError(f"{name} contains NaN; nan_policy='omit' leaves such points out")
        if gaps is None:
            return np.isnan(values)
        return np.logical_or(gaps, np.isnan(values))
    return gaps


def _by_point(gaps: Array, shape: tuple[int, ...]) -> Array:
    """Return which points have a gap in any row, for gaps whose last axes have the points' shape."""
    if gaps.shape[gaps.ndim - len(shape) :] != shape:
        raise InputError(
            f"xdata has missing values, but its shape {gaps.shape} does not end in ydata's, {shape}"
        )
    return np.asarray(gaps.reshape(-1, *shape).any(axis=0))


def _checked_sigma(sigma: Any, y: Array) -> Array | None:
    """Return a vector with the deviation of each point, or their covariance matrix, or None."""
    if sigma is None:
        return None
    if np.ma.is_masked(sigma):  # NaN is refused, unless its point is left out.
        sigma = sigma.astype(np.float64).filled(np.nan)
    sigma = _floats(sigma, "sigma")
    if sigma.size == 1:
        return np.full(y.size, sigma.item())
    if sigma.shape in ((y.size,), y.shape):
        return sigma.ravel()
    if sigma.shape == (y.size, y.size):
        return sigma
    raise InputError(
        f"sigma has shape {sigma.shape}, but must be a number, or have shape {(y.size,)} or {y.size, y.size}"
    )


def _inverse_root(sigma: Array) -> Array:
    """Return 1/σ for deviations, and L⁻¹ for a covariance LLᵀ."""
    if sigma.ndim == 1:
        # An infinite deviation is a weight of zero.
        is_usable = abs(sigma) > 0
        if not is_usable.all():
            raise InputError(
                f"sigma is {sigma[is_usable.argmin()]} at a point, which gives it no finite weight"
            )
        return 1 / sigma
    try:
        root = scipy.linalg.cholesky(finite_array(sigma, "sigma"), lower=True)
    except np.linalg.LinAlgError:
        raise InputError("sigma must be positive definite, as the covariance matrix of ydata") from None
    return scipy.linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0]


def _require_matching_shape(model_shape: tuple[int, ...], data_shape: tuple[int, ...]) -> None:
    """One value may stand for all the points. Any other broadcast pairs values with the wrong points."""
    model_size = np.prod(model_shape)
    data_size = np.prod(data_shape)
    if model_size == 1 or data_size == 1:
        return
    try:
        is_matching = np.prod(np.broadcast_shapes(model_shape, data_shape)) == data_size
    except ValueError:
        is_matching = False
    if not is_matching:
        raise InputError(f"f gives values of shape {model_shape}, but ydata has shape {data_shape}")
