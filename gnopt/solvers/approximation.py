"""An approximation of K + λI: what may be asked of it, and what it offers."""

import math
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gnopt.backend import Array, Indices, is_device, to_host
from gnopt.checks import format_bytes, positive_number, whole_number
from gnopt.errors import InputError
from gnopt.matrices.absent import AbsentMatrix
from gnopt.matrices.base import Matrix, as_columns
from gnopt.memory import memory_share
from gnopt.parallel import Communicator
from gnopt.pickling import PickledByValue
from gnopt.storage import PathLike
from gnopt.tensors import like
from gnopt.threads import serial_blas

if TYPE_CHECKING:
    from gnopt.solvers.base import Method

_BUILDING_FACTOR = 3
"""A solve peaks at about twice what its preconditioner stores, and training at four times. With a third of
the usual budget, either stays within two thirds of the memory."""

_FEW_VECTORS = 8
"""Below this, BLAS threads gain little, and go on spinning against the threads of K's next product."""

_TOL_MARGIN = 2
"""An error that few columns hold is estimated only to about this factor."""

_LOG_DAMPING_STEP = 1e-3
"""Of a central difference, whose relative error is then about the square of this."""

_NEGATIVE_MARGIN = 1e3
"""A diagonal entry may be below zero by this many times the rounding of the largest."""


@dataclass(frozen=True)
class Settings:
    """What the user asked of an approximation. None leaves the choice to the method.

    ``is_automatic`` says that gnopt chooses the method, and so must leave room for building it.
    """

    tol: float | None = None
    rank: int | None = None
    max_bytes: float | None = None
    seed: int = 0
    is_automatic: bool = False

    def __post_init__(self) -> None:
        whole_number(self.seed, "seed", 0)
        if self.tol is not None:
            positive_number(self.tol, "tol")
        if self.rank is not None:
            whole_number(self.rank, "rank")
        if self.max_bytes is not None:
            positive_number(self.max_bytes, "max_bytes")

    def rank_or(self, default: int) -> int:
        """Return the rank that was asked for, or else the default."""
        if self.rank is None:
            return default
        return self.rank

    def budget(self, K: Matrix, replicated: bool = False) -> float:
        """Return the bytes that P may store on all ranks together, or on each if it is ``replicated``.

        That is ``max_bytes``, or by default half of the ranks' memory. Collective.
        """
        if self.max_bytes is not None:
            return self.max_bytes
        budget = _memory_of_all_ranks(K) / 2
        if self.is_automatic:
            budget /= _BUILDING_FACTOR
        if replicated:
            budget /= K.comm.size
        return budget


def _memory_of_all_ranks(K: Matrix) -> float:
    if not is_device(K.xp):
        return K.comm.total(memory_share(K.xp))
    device = (socket.gethostname(), K.xp.cuda.Device().pci_bus_id)
    shares = K.comm.merge({device: memory_share(K.xp)})  # Ranks on one device count it once.
    return sum(shares.values())


class Approximation(PickledByValue, ABC):
    """A positive definite P that stands for K + λI, in float64. Ranks divide it, so its use is collective.

    To write one, give ``apply``, ``apply_inverse``, ``draw``, ``redamped``, ``logdet`` and ``nbytes``. Their
    arguments have been checked, and vectors are float64 columns, of shape (p, k), which must not be changed.

    ``built_by`` is the ``Method``, and ``method`` its name. ``is_exact`` says that P equals K + λI up to
    ``rounding_error``. ``is_singular`` says that building P showed K + λI to be singular in float64.
    ``met_tol`` is false if P was built for a ``tol`` and its measured error missed that. ``suspects`` are the
    columns in which P is the most likely to be wrong, and which ``error`` therefore always looks at.
    ``entries`` counts the entries of K that were read to build P, where a method counts them.

    ``@``, ``solve``, ``sample``, ``rounding_error``, ``effective_dimension`` and ``agreed_logdet`` give the
    same on every rank. If P ``is_divided``, its vectors come out of sums over the ranks. Otherwise each rank
    computes them for itself, with its own rounding, and rank 0's are taken. The methods that a subclass
    gives need not see to this.
    """

    __array_ufunc__ = None
    is_singular = False
    is_divided = False
    met_tol = True
    entries = 0
    suspects: Indices = np.zeros(0, np.intp)

    def __init__(self, K: Matrix, damping: float, built_by: "Method") -> None:
        self.matrix = K
        self.shape = K.shape
        self.damping = damping
        self.built_by = built_by
        self.method = built_by.name
        self.is_exact = built_by.is_exact

    # What each kind of approximation gives

    @abstractmethod
    def apply(self, vectors: Array) -> Array:
        """Return P·V."""

    @abstractmethod
    def apply_inverse(self, vectors: Array) -> Array:
        """Return P⁻¹·V."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return ``count`` columns drawn from N(0, P)."""

    @abstractmethod
    def redamped(self, damping: float) -> "Approximation":
        """Return the same approximation of K, with another λ added."""

    @abstractmethod
    def logdet(self) -> float:
        """log det P, exactly."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that P holds on this rank."""

    def rounding_error(self) -> float:
        """Return an estimate of how far rounding in P's factors can move log det(K + λI)."""
        return 0.0

    def effective_dimension(self) -> float:
        """Return Σ s/(s + λ) over the eigenvalues s of P − λI, for λ > 0. It is p − d(log det P)/d(log λ)."""
        above = self.with_damping(self.damping * math.exp(_LOG_DAMPING_STEP)).agreed_logdet()
        below = self.with_damping(self.damping / math.exp(_LOG_DAMPING_STEP)).agreed_logdet()
        slope = (above - below) / (2 * _LOG_DAMPING_STEP)
        return max(0.0, self.shape[0] - slope)

    # What follows from those

    def agreed_logdet(self) -> float:
        """Return rank 0's ``logdet``, since processors may round logarithms differently. Collective."""
        return self.matrix.comm.decide(self.logdet())

    def __matmul__(self, V: Any) -> Array:
        """P·V for V of shape (p,) or (p, k)."""
        return self._on_checked(self.apply, V, "V")

    def solve(self, b: Any) -> Array:
        """P⁻¹b for b of shape (p,) or (p, k). ``gnopt.solve`` turns this into a solution with K + λI."""
        return self._on_checked(self.precondition, b, "b")

    def precondition(self, residuals: Array) -> Array:
        """Return ``solve`` without its checks, for float64 columns that may differ by rounding over ranks."""
        if residuals.shape[1] < _FEW_VECTORS and not is_device(self.matrix.xp):
            with serial_blas():
                return self.apply_inverse(residuals)
        return self.apply_inverse(residuals)

    def inverse_for_iterations(self, is_rough: bool) -> Callable[[Array], Array]:
        """Return the quickest ``precondition`` for many calls. If ``is_rough``, it may round to float32."""
        return self.precondition

    def agrees_over(self, comm: Communicator) -> bool:
        """Return whether ``precondition`` gives these ranks the same bits, if they give it the same."""
        return self.is_divided and self.matrix.comm.size == comm.size

    def sample(self, count: int = 1, *, seed: int = 0, inverse: bool = False) -> Array:
        """``count`` columns drawn from N(0, P), or from N(0, P⁻¹) if ``inverse``."""
        with self.matrix.comm.validating() as same:
            seed = whole_number(seed, "seed", 0)
            count = whole_number(count, "count")
            same["settings"] = (count, seed, inverse)
        draws = self.draw(np.random.default_rng(seed), count)
        if inverse:
            draws = self.apply_inverse(draws)
        return self._agreed(draws)

    def with_damping(self, damping: float) -> "Approximation":
        """The approximation for another λ, without reading K again."""
        damping = positive_number(damping, "damping", or_zero=True)
        if damping == self.damping:
            return self
        redamped = self.redamped(damping)
        redamped.met_tol &= self.met_tol
        redamped.suspects = self.suspects
        K = self.matrix
        if isinstance(K, AbsentMatrix):  # The error cannot be measured again, but P − K − λI is the same.
            misfit = self.error * K.damped_norm(self.damping)
            redamped.error = misfit / first_nonzero(K.damped_norm(damping), 1.0)
        return redamped

    def save(self, path: PathLike) -> None:
        """Write P to one file, for ``gnopt.load_approximation``. It may replace only an earlier such file."""
        from gnopt.solvers.saved.file import save_approximation  # It imports every subclass.

        save_approximation(self, path)

    @cached_property
    def total_nbytes(self) -> int:
        """The memory that P holds on all ranks together. Its first use is collective."""
        return self.matrix.comm.total(self.nbytes)

    @cached_property
    def error(self) -> float:
        """An estimate of ‖P − K − λI‖_F / ‖K + λI‖_F against the true K. Its first use is collective."""
        from gnopt.solvers.error import measured_error  # It imports this module.

        return measured_error(self)

    def meets(self, tol: float) -> bool:
        """Return whether ``error`` is at most ``tol``, allowing for its being an estimate. Collective."""
        return self.matrix.comm.decide(self.error <= _TOL_MARGIN * tol)

    def __repr__(self) -> str:
        facts = [f"order {self.shape[0]:,}", f"damping {self.damping:g}", format_bytes(self.nbytes)]
        if "error" in vars(self):  # Measuring it is collective, which printing must not be.
            facts.append(f"error {self.error:.2g}")
        return f"<{self.method} approximation of {', '.join(facts)}>"

    def _on_checked(self, operation: Callable[[Array], Array], value: Any, name: str) -> Array:
        K = self.matrix
        with K.comm.validating() as same:
            vectors = as_columns(value, self.shape[0], name, K.xp).astype(np.float64, copy=False)
            same["vectors"] = vectors
        if vectors.size == 0:
            return like(vectors.copy().reshape(np.shape(value)), value)
        return like(self._agreed(operation(vectors)).reshape(np.shape(value)), value)

    def _agreed(self, vectors: Array) -> Array:
        if self.is_divided:
            return vectors
        return self.matrix.comm.broadcast(vectors)


def gaussian(K: Matrix, rng: np.random.Generator, rows: int, cols: int) -> Array:
    """Return standard normal columns, drawn on the host so that every device and rank gets the same."""
    return K.xp.asarray(rng.standard_normal((cols, rows)).T)


def peak(values: Array) -> float:
    """Return a scale to divide by: the largest magnitude among the values, or 1 if all are zero."""
    return first_nonzero(float(abs(values).max()), 1.0)


def first_nonzero(*numbers: float) -> float:
    """Return the first of the numbers that is not zero."""
    return next(number for number in numbers if number != 0)


def checked_diagonal(K: Matrix) -> Array:
    """Return K's diagonal on the host, or refuse a negative entry."""
    diagonal = to_host(K.diagonal())
    if diagonal.min() < -_NEGATIVE_MARGIN * K.rounding * abs(diagonal).max():
        place = diagonal.argmin()
        raise InputError(f"K is not positive semidefinite: K[{place}, {place}] is {diagonal[place]:.3g}")
    return np.maximum(diagonal, 0)


def sampled_columns(K: Matrix, rng: np.random.Generator, count: int) -> tuple[Indices, Array]:
    """Return at most ``count`` columns, with weights such that the mean of ‖weight·column‖² estimates ‖K‖²_F.

    A large diagonal entry is favoured.
    """
    order = K.shape[0]
    if order <= count:
        return np.arange(order), np.full(order, math.sqrt(order))
    diagonal = checked_diagonal(K)
    chances = diagonal + first_nonzero(diagonal.mean(), 1.0)
    chances /= chances.sum()
    cols = rng.choice(order, count, p=chances)
    return cols, chances[cols] ** -0.5
