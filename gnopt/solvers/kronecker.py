"""Forms that are diagonal in a basis of each layer's own. Other parameters keep K's diagonal.

``"kronecker"`` takes the Kronecker product of the eigenvectors of the second moments of a layer's
sensitivities and of its inputs, with the exact diagonal in that basis. ``"units"`` takes the eigenvectors of
each unit's exact block, which also follows how the inputs vary with that unit's sensitivity.
``"diagonal"`` is the form without any layers.
"""

from collections.abc import Iterable

import numpy as np

from gnopt.backend import Array, Indices, batches, eigh
from gnopt.checks import require_bytes
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.jacobian import Jacobian, KroneckerFactors
from gnopt.solvers.approximation import Approximation, Settings, checked_diagonal, gaussian
from gnopt.threads import threaded_map


def kronecker_numbers(K: Matrix, method: str = "kronecker") -> int:
    """How many numbers the bases take, or 0 if K has no Kronecker form."""
    shapes = [grid.shape for grid in _grids(K, method)]
    return sum(units * inputs**2 if method == "units" else units**2 + inputs**2 for units, inputs in shapes)


def kronecker(K: Matrix, damping: float, settings: Settings) -> "Kronecker":
    jacobian = _checked_jacobian(K, settings, "kronecker")
    moments = [K.comm.sum(moment) for pair in jacobian.kronecker_factors() for moment in pair]
    vectors = K.comm.map(lambda moment: eigh(moment)[1], moments, K.xp)
    bases, grids = list(map(KroneckerFactors, vectors[::2], vectors[1::2])), _grids(K, "kronecker")
    values = _values(K, grids, map(K.comm.sum, jacobian.kronecker_diagonals(bases)))
    return Kronecker(K, damping, "kronecker", list(zip(map(K.xp.asarray, grids), bases, strict=True)), values)


def unit_blocks(K: Matrix, damping: float, settings: Settings) -> "Kronecker":
    """Each rank keeps the bases of its share of each layer's units."""
    grids, layers, diagonals = _grids(K, "units"), [], []
    for grid, terms in zip(grids, _checked_jacobian(K, settings, "units").unit_blocks(), strict=True):
        blocks = K.comm.sum(terms, copy=False)[share := K.comm.share(len(grid))]
        parts = batches(len(blocks), 1 + len(blocks) // 16 if K.xp is np else len(blocks)) or [slice(0)]
        pieces = threaded_map(eigh, [blocks[part] for part in parts], K.xp)
        values, vectors = (K.xp.concatenate(side) for side in zip(*pieces, strict=True))
        layers.append((K.xp.asarray(grid[share]), KroneckerFactors(None, vectors)))
        diagonals.append(K.comm.join(values))
    return Kronecker(K, damping, "units", layers, _values(K, grids, diagonals))


def jacobi(K: Matrix, damping: float, settings: Settings) -> "Kronecker":
    return Kronecker(K, damping, "diagonal", [], K.xp.asarray(checked_diagonal(K)))


def _grids(K: Matrix, method: str) -> list[Indices]:
    if K.jacobian is None:
        return []
    return K.jacobian.unit_grids() if method == "units" else K.jacobian.kronecker_grids()


def _checked_jacobian(K: Matrix, settings: Settings, method: str) -> Jacobian:
    if K.jacobian is None or not (numbers := kronecker_numbers(K, method)):
        raise InputError(f"the {method} method needs a network with a dense or convolutional layer")
    require_bytes(
        8 * (numbers + K.shape[0]), settings.budget(K, replicated=True), f"the {method} method", "max_bytes"
    )
    return K.jacobian


def _values(K: Matrix, grids: list[Indices], diagonals: Iterable[Array]) -> Array:
    values = K.xp.empty(K.shape[0]) if sum(grid.size for grid in grids) == K.shape[0] else K.diagonal()
    for grid, diagonal in zip(grids, diagonals, strict=True):
        values[grid] = diagonal
    return values


class Kronecker(Approximation):
    """P = Q·diag(values + λ)·Qᵀ, with Q orthogonal and acting on each layer alone.

    A layer's basis is ``outputs ⊗ inputs``; or, if ``outputs`` is None, ``inputs[k]`` for its unit k.
    """

    def __init__(
        self,
        K: Matrix,
        damping: float,
        method: str,
        layers: list[tuple[Array, KroneckerFactors]],
        values: Array,
    ) -> None:
        super().__init__(K, damping, method)
        self._layers, self.values = layers, K.xp.maximum(values, 0)
        self._shift = damping or 1e-14 * float(values.max()) or 1.0

    def _product(self, vectors: Array) -> Array:
        return self._restored(self._rotated(vectors, into_basis=True) * self._eigenvalues())

    def _solve(self, vectors: Array) -> Array:
        return self._restored(self._rotated(vectors, into_basis=True) / self._eigenvalues())

    def _draw(self, rng: np.random.Generator, count: int) -> Array:
        return self._restored(gaussian(self.matrix, rng, self.shape[0], count) * self._eigenvalues() ** 0.5)

    def _redamped(self, damping: float) -> "Kronecker":
        return Kronecker(self.matrix, damping, self.method, self._layers, self.values)

    def logdet(self) -> float:
        return float(self.matrix.xp.log(self._eigenvalues()).sum())

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + sum(
            side.nbytes for _, basis in self._layers for side in basis if side is not None
        )

    def _eigenvalues(self) -> Array:
        return self.values[:, None] + self._shift

    def _restored(self, vectors: Array) -> Array:
        """Q·V. If the ranks divide the units, V need be right only in this rank's."""
        K, result = self.matrix, self._rotated(vectors)
        if self.method != "units" or K.comm.size == 1:
            return result
        mine, units = K.xp.zeros_like(result), np.concatenate([grid.ravel() for grid in _grids(K, "units")])
        for grid, _ in self._layers:
            mine[grid] = result[grid]
        result[units] = K.comm.sum(mine[units])
        return result

    def _rotated(self, vectors: Array, into_basis: bool = False) -> Array:
        result = vectors.T.copy()
        for grid, (outputs, inputs) in self._layers:
            grids = result.take(grid, axis=1)
            turn = inputs if into_basis else inputs.swapaxes(-1, -2)
            if outputs is None:
                result[:, grid] = (grids.swapaxes(0, 1) @ turn).swapaxes(0, 1)
            else:
                result[:, grid] = (outputs.T if into_basis else outputs) @ grids @ turn
        return result.T
