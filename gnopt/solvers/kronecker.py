"""Forms that are diagonal in a basis of each layer's own: P = Q·diag(QᵀKQ)·Qᵀ + λI, with Q orthogonal.

A layer's weights form a grid of units × inputs. Parameters outside any grid keep K's diagonal.

- ``"kronecker"`` takes for Q the Kronecker product of the eigenvectors of the second moments of a layer's
  sensitivities and of its inputs.
- ``"units"`` takes the eigenvectors of each unit's exact block of K, which also follows how the inputs vary
  with that unit's sensitivity.
- ``"diagonal"`` takes Q = I, which is Jacobi's preconditioner.

Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate curvature", 2015.
George, Laurent, Bouthillier, Ballas and Vincent, "Fast approximate natural gradient descent in a
Kronecker-factored eigenbasis", 2018.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches, eigh, namespace, to_host, tuned
from gnopt.matrices.base import Matrix
from gnopt.matrices.jacobian import KroneckerFactors
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.solvers.approximation import Approximation, Settings, checked_diagonal, first_nonzero, gaussian
from gnopt.solvers.base import Method
from gnopt.solvers.saved.archive import Archive, Arrays, by_rows
from gnopt.threads import threaded_map

_SMALLEST_SHIFT = 1e-14
"""Without damping, this share of the largest eigenvalue keeps P definite."""

_THREAD_PIECES = 16
"""On the host, a layer's blocks are decomposed in about this many pieces, for the threads to share."""

_FEWEST_SKETCHED_ROWS = 2000
_ROWS_PER_UNIT = 4
"""The second moments take at least so many rows. With fewer than units, they would not have full rank."""

# Rough counts of the set-up: passes over the data, in products of K, and multiply-adds for each number of
# the bases, which are a share of an entry of K to form it and a constant to decompose it.
_NETWORK_PRODUCTS = 10
_FACTORIZATION_PRODUCTS = 5
_ENTRY_SHARE = 1 / 3
_DECOMPOSITION_WORK = 4000


class _Layerwise(Method):
    """What ``"kronecker"`` and ``"units"`` share."""

    is_block_diagonal = True
    is_replicated = True

    @abstractmethod
    def basis_numbers(self, K: Matrix) -> int:
        """Return how many numbers Q takes, or 0 if K has no grids of this kind."""

    def basis_bytes(self, K: Matrix) -> int:
        return 8 * self.basis_numbers(K)

    def unmet_need(self, K: Matrix) -> str | None:
        if self.basis_numbers(K) == 0:
            return "a network with a dense or convolutional layer"
        return None

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        return self.basis_bytes(K) + 8 * K.shape[0]

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        work_for_each_number = _ENTRY_SHARE * K.costs.entry + _DECOMPOSITION_WORK
        return _NETWORK_PRODUCTS * K.costs.product + self.basis_numbers(K) * work_for_each_number


class KroneckerMethod(_Layerwise):
    """The eigenvalue-corrected Kronecker form of each layer."""

    name = "kronecker"

    def basis_numbers(self, K: Matrix) -> int:
        if K.jacobian is None:
            return 0
        return sum(units**2 + inputs**2 for units, inputs in K.jacobian.kronecker_shapes())

    def build(self, K: Matrix, damping: float, settings: Settings) -> "RotatedDiagonal":
        A = WholeJacobian(K)
        moments = []
        most_units = max(units for units, _ in A.own.kronecker_shapes())
        # Any orthogonal Q will do, so it may come from a sketch. The diagonal in it is exact.
        for factors in A.kronecker_factors(max(_FEWEST_SKETCHED_ROWS, _ROWS_PER_UNIT * most_units)):
            moments += [factors.outputs, factors.inputs]
        eigenvectors = K.comm.map(_eigenvectors, moments, K.xp)
        bases = list(map(KroneckerFactors, eigenvectors[::2], eigenvectors[1::2]))

        grids = A.own.kronecker_grids()
        values = _rotated_diagonal(K, grids, A.kronecker_diagonals(bases))
        layers = [
            _KroneckerBasis(K.xp.asarray(grid), basis) for grid, basis in zip(grids, bases, strict=True)
        ]
        return RotatedDiagonal(K, damping, self, layers, values)


class UnitBlocks(_Layerwise):
    """The exact block of each unit's weights. Each rank keeps the bases of its share of a layer's units."""

    name = "units"

    def basis_numbers(self, K: Matrix) -> int:
        if K.jacobian is None:
            return 0
        return sum(units * inputs**2 for units, inputs in K.jacobian.unit_shapes())

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        if KRONECKER.basis_numbers(K) == 0:  # A matrix factorisation, whose blocks are tiny.
            return _FACTORIZATION_PRODUCTS * K.costs.product
        return super().setup_work(K, settings)

    def build(self, K: Matrix, damping: float, settings: Settings) -> "RotatedDiagonal":
        A = WholeJacobian(K)
        grids = A.own.unit_grids()
        layers = []
        diagonals = []
        for grid, blocks in zip(grids, A.unit_blocks(), strict=True):
            own_units = K.comm.share(len(grid))
            eigenvalues, eigenvectors = eigh_in_pieces(K, blocks[own_units])
            layers.append(_UnitBases(K.xp.asarray(grid[own_units]), eigenvectors))
            diagonals.append(K.comm.join(eigenvalues))

        values = _rotated_diagonal(K, grids, diagonals)
        return RotatedDiagonal(K, damping, self, layers, values, is_divided=K.comm.size > 1)


class Diagonal(Method):
    """K's diagonal."""

    name = "diagonal"
    is_block_diagonal = True
    is_replicated = True

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        return 8 * K.shape[0]

    def least_bytes(self, K: Matrix, settings: Settings) -> float:
        return 0.0  # It is never refused, since any solve holds several vectors of that size.

    def build(self, K: Matrix, damping: float, settings: Settings) -> "RotatedDiagonal":
        return RotatedDiagonal(K, damping, self, [], K.xp.asarray(checked_diagonal(K), float))


KRONECKER = KroneckerMethod()
UNITS = UnitBlocks()
DIAGONAL = Diagonal()


def _eigenvectors(moment: Array) -> Array:
    """After an overflow any basis will do, since the diagonal in it shows the overflow too."""
    xp = namespace(moment)
    return eigh(xp.where(xp.isfinite(moment), moment, 0))[1]


def eigh_in_pieces(K: Matrix, blocks: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of a stack of blocks, which may be empty."""
    piece_length = tuned(K.xp, host=1 + len(blocks) // _THREAD_PIECES, device=len(blocks))
    pieces = [blocks[part] for part in batches(len(blocks), piece_length)] or [blocks]
    values, vectors = zip(*threaded_map(eigh, pieces, K.xp), strict=True)
    return K.xp.concatenate(values), K.xp.concatenate(vectors)


def _rotated_diagonal(K: Matrix, grids: list[Indices], diagonals: Iterable[Array]) -> Array:
    """Return diag(QᵀKQ), given its part on each grid."""
    grids_cover_all = sum(grid.size for grid in grids) == K.shape[0]
    values = K.xp.empty(K.shape[0]) if grids_cover_all else K.diagonal().astype(float)
    for grid, diagonal in zip(grids, diagonals, strict=True):
        values[grid] = diagonal
    return values


# Q on one layer. ``grid`` has the parameters' indices, and ``weights`` the shape (k, units, inputs).


class _KroneckerBasis(NamedTuple):
    grid: Array
    sides: KroneckerFactors

    @property
    def nbytes(self) -> int:
        return self.sides.outputs.nbytes + self.sides.inputs.nbytes

    def to_basis(self, weights: Array) -> Array:
        return self.sides.outputs.T @ weights @ self.sides.inputs

    def from_basis(self, weights: Array) -> Array:
        return self.sides.outputs @ weights @ self.sides.inputs.T

    def to_arrays(self, K: Matrix) -> Arrays:
        return {"grid": self.grid, "outputs": self.sides.outputs, "inputs": self.sides.inputs}

    @classmethod
    def from_arrays(cls, archive: Archive, layer: int, grid: Indices, K: Matrix) -> "_KroneckerBasis":
        units, features = grid.shape
        outputs = archive.array(f"{layer}/outputs", (units, units))
        inputs = archive.array(f"{layer}/inputs", (features, features))
        return cls(K.xp.asarray(grid), KroneckerFactors(K.xp.asarray(outputs), K.xp.asarray(inputs)))


class _UnitBases(NamedTuple):
    grid: Array
    eigenvectors: Array
    """Of shape (units, inputs, inputs)."""

    @property
    def nbytes(self) -> int:
        return self.eigenvectors.nbytes

    def to_basis(self, weights: Array) -> Array:
        return (weights.swapaxes(0, 1) @ self.eigenvectors).swapaxes(0, 1)

    def from_basis(self, weights: Array) -> Array:
        return (weights.swapaxes(0, 1) @ self.eigenvectors.mT).swapaxes(0, 1)

    def to_arrays(self, K: Matrix) -> Arrays:
        grid = K.comm.join(to_host(self.grid))
        own_units = np.arange(len(grid))[K.comm.share(len(grid))]
        return {"grid": grid, "eigenvectors": by_rows(self.eigenvectors, own_units, len(grid))}

    @classmethod
    def from_arrays(cls, archive: Archive, layer: int, grid: Indices, K: Matrix) -> "_UnitBases":
        units, features = grid.shape
        own_units = np.arange(units)[K.comm.share(units)]
        eigenvectors = archive.rows(f"{layer}/eigenvectors", (units, features, features), own_units)
        return cls(K.xp.asarray(grid[own_units]), K.xp.asarray(eigenvectors))


class RotatedDiagonal(Approximation):
    """P = Q·diag(``values`` + λ)·Qᵀ. If it ``is_divided``, each rank has Q only for its own units."""

    def __init__(
        self,
        K: Matrix,
        damping: float,
        built_by: Method,
        layers: Sequence[_KroneckerBasis | _UnitBases],
        values: Array,
        is_divided: bool = False,
    ) -> None:
        super().__init__(K, damping, built_by)
        self.values = K.xp.maximum(values, 0)
        self._layers = layers
        self.is_divided = is_divided
        self._shift = damping
        if damping == 0:
            self._shift = first_nonzero(_SMALLEST_SHIFT * float(values.max()), 1.0)

    def apply(self, vectors: Array) -> Array:
        return self._from_basis(self._to_basis(vectors) * self._eigenvalues())

    def apply_inverse(self, vectors: Array) -> Array:
        return self._from_basis(self._to_basis(vectors) / self._eigenvalues())

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self._from_basis(gaussian(self.matrix, rng, self.shape[0], count) * self._eigenvalues() ** 0.5)

    def redamped(self, damping: float) -> "RotatedDiagonal":
        return RotatedDiagonal(
            self.matrix, damping, self.built_by, self._layers, self.values, self.is_divided
        )

    def kronecker_bases(self) -> list[tuple[Indices, KroneckerFactors]]:
        """Return the grid and the two sides of Q for each layer that has a Kronecker basis."""
        return [
            (to_host(layer.grid), layer.sides) for layer in self._layers if isinstance(layer, _KroneckerBasis)
        ]

    def logdet(self) -> float:
        return float(self.matrix.xp.log(self._eigenvalues()).sum())

    def effective_dimension(self) -> float:
        values = to_host(self.values)
        return float(np.sum(values / (values + self.damping)))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(layer.nbytes for layer in self._layers)

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {"values": self.values, "grids": len(self._layers)}
        for number, layer in enumerate(self._layers):
            arrays |= {f"{number}/{name}": array for name, array in layer.to_arrays(self.matrix).items()}
        return arrays

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "RotatedDiagonal":
        order = K.shape[0]
        basis = _UnitBases if built_by is UNITS else _KroneckerBasis
        layers = []
        for number in range(archive.count("grids")):
            grid = archive.indices(f"{number}/grid", (None, None), order)
            layers.append(basis.from_arrays(archive, number, grid, K))
        values = K.xp.asarray(archive.array("values", (order,)))
        return cls(K, damping, built_by, layers, values, is_divided=built_by is UNITS and K.comm.size > 1)

    def _eigenvalues(self) -> Array:
        return self.values[:, None] + self._shift

    def _to_basis(self, vectors: Array) -> Array:
        """Return Qᵀ·V. If P is divided, only the rows of this rank's units are right."""
        rows = vectors.T.copy()
        for layer in self._layers:
            rows[:, layer.grid] = layer.to_basis(rows.take(layer.grid, axis=1))
        return rows.T

    def _from_basis(self, vectors: Array) -> Array:
        """Return Q·V. If P is divided, only the rows of this rank's units need be right in V."""
        rows = vectors.T.copy()
        for layer in self._layers:
            rows[:, layer.grid] = layer.from_basis(rows.take(layer.grid, axis=1))
        if self.is_divided:
            self._collect_units(rows.T)
        return rows.T

    def _collect_units(self, vectors: Array) -> None:
        """Give each unit's rows, in place, the values that they have on the rank that owns the unit."""
        K = self.matrix
        own = K.xp.zeros_like(vectors)
        for layer in self._layers:
            own[layer.grid] = vectors[layer.grid]
        vectors[self._of_any_unit] = K.comm.sum(own[self._of_any_unit])

    @cached_property
    def _of_any_unit(self) -> Indices:
        """The parameters in the grids of all ranks. Its first use is collective."""
        own = np.concatenate([to_host(layer.grid).ravel() for layer in self._layers])
        return self.matrix.comm.join(own)
