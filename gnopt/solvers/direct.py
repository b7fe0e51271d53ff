"""The two extremes: ``"direct"``, which factorises all of K + λI, and ``"cg"``, which builds nothing."""

import math
from functools import cached_property

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.base import Matrix
from gnopt.parallel import Communicator
from gnopt.solvers.approximation import Approximation, Settings, first_nonzero, gaussian
from gnopt.solvers.bands import Bands
from gnopt.solvers.base import Method
from gnopt.solvers.cholesky import CholeskyFactor
from gnopt.solvers.divided_cholesky import factorized, loaded_cholesky
from gnopt.solvers.saved.archive import Archive, Arrays
from gnopt.solvers.strips import Strip, Triangle


class DirectMethod(Method):
    """The Cholesky factorisation of K + λI."""

    name = "direct"
    is_exact = True

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        return 8 * K.shape[0] ** 2

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        order = K.shape[0]
        factorising = order**3 / 5  # Cholesky's p³/6 multiply-adds, rounded up.
        if K.has_entries:
            return order**2 * K.costs.entry / 2 + factorising
        return order * K.costs.product + factorising

    def build(self, K: Matrix, damping: float, settings: Settings) -> "Direct":
        return Direct(K, damping, factorized(_upper_triangle(K), damping))


class PlainMethod(Method):
    """Conjugate gradients with no preconditioner."""

    name = "cg"
    is_identity = True

    def build(self, K: Matrix, damping: float, settings: Settings) -> "Identity":
        return Identity(K, damping)


DIRECT = DirectMethod()
PLAIN = PlainMethod()


def _upper_triangle(K: Matrix) -> Triangle:
    """Return this rank's rows of K, from the diagonal on."""
    bands = Bands(K.shape[0], K.comm)
    if K.comm.size == 1:
        return Triangle.of_rows(bands, K.dense_entries())
    strips = []
    for panel in bands.panels(K.shape[0] * K.dtype.itemsize):
        first = panel.rows.start
        block = K.block(panel.rows, slice(first, None))
        for band in panel.bands:
            if band.owner == K.comm.rank:
                start = band.rows.start - first
                strips.append(Strip(band, block[start : start + band.height, start:].copy()))
        del block  # Free it before the next is computed.
    return Triangle(bands, strips, K.dtype, K.xp)


class Direct(Approximation):
    """P = LLᵀ = K + λI."""

    is_divided = True

    def __init__(self, K: Matrix, damping: float, factor: CholeskyFactor) -> None:
        super().__init__(K, damping, DIRECT)
        self.factor = factor
        self.is_singular = factor.is_singular()
        self.is_exact = not self.is_singular

    def apply(self, vectors: Array) -> Array:
        return self.factor.product(vectors)

    def apply_inverse(self, vectors: Array) -> Array:
        return self.factor.solve(vectors)

    def whiten(self, vectors: Array) -> Array:
        """Return W with WᵀW = VᵀP⁻¹V, for the columns V."""
        return self.factor.whiten(vectors)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self.factor.color(gaussian(self.matrix, rng, self.shape[0], count))

    def redamped(self, damping: float) -> "Direct":
        return Direct(self.matrix, damping, self.factor.refactored(damping))

    def logdet(self) -> float:
        return self.factor.logdet()

    def rounding_error(self) -> float:
        return self._rounding_error

    @cached_property
    def _rounding_error(self) -> float:
        return self.factor.rounding_error()

    @property
    def nbytes(self) -> int:
        return self.factor.nbytes

    def to_arrays(self) -> Arrays:
        return self.factor.to_arrays()

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "Direct":
        return cls(K, damping, loaded_cholesky(archive, damping, Bands(K.shape[0], K.comm), K.xp))


class Identity(Approximation):
    """P = λI, or I if λ is 0."""

    nbytes = 0

    def __init__(self, K: Matrix, damping: float) -> None:
        super().__init__(K, damping, PLAIN)
        self._eigenvalue = first_nonzero(damping, 1.0)

    def agrees_over(self, comm: Communicator) -> bool:
        return True  # A division rounds alike on every processor.

    def apply(self, vectors: Array) -> Array:
        return vectors * self._eigenvalue

    def apply_inverse(self, vectors: Array) -> Array:
        return vectors / self._eigenvalue

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return gaussian(self.matrix, rng, self.shape[0], count) * math.sqrt(self._eigenvalue)

    def redamped(self, damping: float) -> "Identity":
        return Identity(self.matrix, damping)

    def logdet(self) -> float:
        return self.shape[0] * math.log(self._eigenvalue)

    def to_arrays(self) -> Arrays:
        return {}

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "Identity":
        return cls(K, damping)
