"""A user's residual function, as a map from one flat vector to another."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gnopt.autodiff.tracer import Tracer
from gnopt.autodiff.transforms import as_float
from gnopt.backend import Array
from gnopt.checks import finite_array
from gnopt.errors import InputError
from gnopt.kernels.tall import all_finite
from gnopt.problems.least_squares.kept_state import SavedState, without_leaks

# How Python's math module, and a fractional power of a negative float, report a point outside the domain.
_DOMAIN_MESSAGE = re.compile("math domain error|expected a .*, got|real numbers, but has dtype complex")
_FLOAT64 = np.dtype(np.float64)
_FLOAT_TYPES = frozenset([float, np.float64])


class Residual:
    """r(x) as a float64 vector, for x as a flat vector within the bounds ``lower`` and ``upper``.

    The function runs once at ``x0``, which fixes the number of its entries and which of them are masked.
    ``kept`` has the positions of the others, or is None if none is masked. ``rounding`` is the machine
    epsilon of the least precise result so far. ``everywhere`` marks all parameters. ``trials`` counts the
    start and the points that searches have tried, which are only some of the ``evaluations``.
    """

    def __init__(self, function: Callable[[Array], Any], x0: Array, lower: Array, upper: Array) -> None:
        self.function = function
        self.parameter_shape = x0.shape
        self.lower = lower
        self.upper = upper
        self.is_bounded = bool(np.count_nonzero(np.isfinite(lower) | np.isfinite(upper)))
        self.everywhere = np.ones(x0.size, bool)
        self.evaluations = 0
        self.trials = 1
        self.rounding = sys.float_info.epsilon

        start = x0.ravel()
        terms = _as_terms(self._result(start))
        if any(np.iscomplexobj(term) for term in terms):
            raise InputError(
                "the residual is complex; return its two parts, as [r.real, r.imag], to minimise Σ|r|²"
            )
        values, self._mask = self._joined(terms)
        self.term_shapes = [np.shape(term) for term in terms]
        self.full_length = len(values)
        self.kept = None if self._mask is None else np.flatnonzero(~self._mask)
        self._latest_r = self._without_masked(values)
        if not all_finite(self._latest_r):
            finite_array(self._with_masked(self._latest_r, 0), "residual(x0)")
        if not len(self._latest_r):
            raise InputError("the residual is empty, or all of it is masked")
        # Points are kept as bytes, which are quick to copy and to compare.
        self._latest_x = start.tobytes()
        self._latest_defined = self._latest_x
        self._first_state = SavedState(function, with_entries=True)

    def __call__(self, x: Array) -> Array:
        key = x.tobytes()
        if key != self._latest_x:
            self._latest_r = self._evaluated(x)
            self._latest_x = key
        return self._latest_r

    def tried(self, x: Array) -> Array:
        """Return r(x) at a trial point, or NaN outside the function's domain."""
        return self._or_undefined(x, _is_of_the_domain)

    def probed(self, x: Array) -> Array:
        """Return r(x) at a point that only a check needs, or NaN if the function will not take it."""
        if self.is_bounded:
            x = np.minimum(np.maximum(x, self.lower), self.upper)
        # A check must not end a fit that would itself never have come here.
        return self._or_undefined(x, lambda error: True)

    def without_leaks(self) -> AbstractContextManager[None]:
        """Return a context for a traced call, which keeps traced values out of the function's state."""
        is_unchanged = self.evaluations == 1
        return without_leaks(self.function, self._first_state if is_unchanged else None)

    def traceable(self, x: Array) -> Array:
        """Return r(x) for a traced x."""
        return self._without_masked(_flat_values(self.traceable_terms(x)))

    def traceable_terms(self, x: Array) -> list[Any]:
        """Return the arrays that make up r(x), for a traced x."""
        return _as_terms(self.function(x.reshape(self.parameter_shape)))

    def as_terms(self, r: Array) -> list[Array]:
        """Return the arrays from which ``r`` was flattened, with NaN in their masked entries."""
        values = self._with_masked(r, np.nan)
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.term_shapes])
        pieces = np.split(values, ends[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.term_shapes, strict=True)]

    def _evaluated(self, x: Array) -> Array:
        result = self._result(x)
        if type(result) is np.ndarray and result.dtype is _FLOAT64:
            # The usual case. It is copied, since the function may use its array again.
            values = result.flatten()
            mask = None
        else:
            values, mask = self._joined(_as_terms(result))
        if len(values) != self.full_length:
            raise InputError(f"the residual's length changed from {self.full_length} to {len(values)}")
        if self._mask is not None:
            unmasked = self._mask if mask is None else self._mask & ~mask
            if unmasked.any():
                raise InputError(
                    f"entry {unmasked.argmax()} of the residual is masked at x0 but not elsewhere; "
                    "mask only the data, and start where the model is defined"
                )
        if mask is None:
            return values
        # np.ma masks what is outside a function's domain. Leaving that out would reward leaving the domain.
        values[mask] = np.nan
        return self._without_masked(values)

    def _result(self, x: Array) -> Any:
        self.evaluations += 1
        # The function may write to its argument.
        return self.function(x.reshape(self.parameter_shape).copy())

    def _joined(self, terms: list[Any]) -> tuple[Array, Array | None]:
        """Return all entries as a new float64 vector, and which of them are masked, if any is."""
        if _FLOAT_TYPES.issuperset(map(type, terms)):  # A loop over the points may give thousands.
            return np.array(terms), None
        values = _flat_values(terms)
        if values.dtype != _FLOAT64:
            self.rounding = max(self.rounding, float(np.finfo(values.dtype).eps))
        mask = None
        if any(isinstance(term, np.ma.MaskedArray) and np.ma.is_masked(term) for term in terms):
            mask = np.concatenate([np.ma.getmaskarray(term).ravel() for term in terms])
        return np.array(values, np.float64), mask

    def _with_masked(self, r: Array, filling: float) -> Array:
        values = np.full(self.full_length, float(filling))
        values[slice(None) if self.kept is None else self.kept] = r
        return values

    def _without_masked(self, values: Array) -> Array:
        return values if self.kept is None else values[self.kept]

    def _or_undefined(self, x: Array, is_excused: Callable[[Exception], bool]) -> Array:
        try:
            r = self(x)
        except Exception as error:
            if not is_excused(error):
                raise
            r = np.full_like(self._latest_r, np.nan)
        if all_finite(r):
            self._latest_defined = self._latest_x
        elif self._first_state.has_changed() and not self._is_still_defined():
            # NaN has got into a warm start, from where it would spoil every later call.
            self._first_state.restore()
        return r

    def _is_still_defined(self) -> bool:
        try:
            return bool(all_finite(self._evaluated(np.frombuffer(self._latest_defined))))
        except Exception:  # It ran there before.
            return False


def _is_of_the_domain(error: Exception) -> bool:
    """Return whether Python's own arithmetic has raised where NumPy's would give NaN."""
    if isinstance(error, ArithmeticError | np.linalg.LinAlgError):
        return True
    return isinstance(error, ValueError) and _DOMAIN_MESSAGE.search(str(error)) is not None


def _as_terms(result: Any) -> list[Any]:
    """A list may hold numbers, or arrays of any shapes, such as interior and boundary terms."""
    if isinstance(result, list | tuple) and result:
        return list(result)
    return [result]


def _flat_values(terms: list[Any]) -> Array:
    if len(terms) > 1 and all(isinstance(term, Tracer) and term.shape == () for term in terms):
        return as_float(np.stack(terms), "the residual")
    pieces = []
    for term in terms:
        values = term.data if isinstance(term, np.ma.MaskedArray) else term
        pieces.append(np.ravel(as_float(values, "the residual")))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
