"""Matrices that the user gives directly: by a function for blocks, as an array, or as an operator."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, is_sparse, namespace, placed, scipy_module
from gnopt.checks import finite_array, finite_sparse, real_array, whole_number, working_dtype
from gnopt.errors import InputError
from gnopt.matrices.base import Costs, Matrix, Request, checked_budget


def from_entries(
    block: Callable[[Indices, Indices], Array],
    n: int,
    *,
    product: Callable[[Array], Array] | None = None,
    memory_budget: int | None = None,
) -> Matrix:
    """The semidefinite matrix of order ``n`` whose ``K[np.ix_(rows, cols)]`` is ``block(rows, cols)``.

    ``product(V)``, if given, returns K·V for V of shape (n, k). Otherwise a product reads every entry;
    they are then kept if they fit in ``memory_budget`` bytes. ``block`` is called from one thread.
    """
    if not callable(block):
        raise InputError(f"block must be a function of (rows, cols), not {type(block).__name__}")
    return EntryMatrix(block, whole_number(n, "n"), product, memory_budget)


def as_matrix(K: Any) -> Matrix:
    """K as a ``Matrix``, if it is one already or is a symmetric array, sparse matrix or operator."""
    if isinstance(K, Matrix):
        return K
    if hasattr(K, "matvec"):
        return OperatorMatrix(K)
    return ArrayMatrix(finite_sparse(K, "K") if is_sparse(K) else finite_array(K, "K"))


class EntryMatrix(Matrix):
    """A matrix given by a function for its blocks. Symmetry is checked wherever both halves are seen."""

    def __init__(
        self,
        block: Callable[[Indices, Indices], Array],
        order: int,
        product: Callable[[Array], Array] | None,
        memory_budget: int | None,
    ) -> None:
        self._block, self._given_product = block, product
        probe = np.sort(np.random.default_rng(0).choice(order, min(order, 32), replace=False))
        first = real_array(block(probe.copy(), probe.copy()), "the block")
        self._keeps_entries = 8 * order**2 <= checked_budget(memory_budget, namespace(first)) and not product
        costs = Costs((8 if self._keeps_entries else 200) * order**2 if product is None else 200 * order, 200)
        super().__init__(order, working_dtype(first.dtype), costs, namespace(first))
        self._tiles([(probe, probe)])

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        return [self._read(rows, cols) for rows, cols in requests]

    def _diagonal(self) -> Array:
        runs = [np.arange(part.start, part.stop) for part in batches(self.shape[0], 16)]
        return self.xp.concatenate([self._read(run, run).diagonal() for run in runs])

    def _product(self, vectors: Array) -> Array:
        if self._given_product is not None:
            return _checked_product(self._given_product, vectors)
        if self._keeps_entries:
            return self._entries @ vectors
        result = self.xp.zeros_like(vectors)
        every, parts = np.arange(self.shape[0]), batches(self.shape[0], 512)
        for count, down in enumerate(parts):
            side = every[down]
            result[down] += self._read(side, side) @ vectors[down]
            for across in parts[:count]:
                tile = self._read(side, every[across])
                result[down] += tile @ vectors[across]
                result[across] += tile.T @ vectors[down]
        return result

    @cached_property
    def _entries(self) -> Array:
        return self.block(slice(None), slice(None))

    def _in_float64(self) -> Matrix:
        return _with_float64_arithmetic(self)

    def _read(self, rows: Indices, cols: Indices) -> Array:
        values = placed(real_array(self._block(rows.copy(), cols.copy()), "the block"), self.xp, "the block")
        if values.shape != (len(rows), len(cols)):
            raise InputError(
                f"block returned shape {values.shape} for {len(rows)} rows and {len(cols)} columns"
            )
        if not (finite := self.xp.isfinite(values)).all():
            i, j = divmod(int(finite.argmin()), len(cols))
            raise InputError(f"K[{rows[i]}, {cols[j]}] is {values[i, j]}; every value must be finite")
        values = values.astype(self.dtype)
        if rows is cols:
            _require_symmetric(values, rows)
        return values


class ArrayMatrix(Matrix):
    """A copy of a dense array or of a sparse matrix."""

    def __init__(self, values: Any) -> None:
        _require_square(values.shape)
        order, dtype, xp = values.shape[0], working_dtype(values.dtype), namespace(values)
        self._sparse = is_sparse(values)
        self._values = (
            scipy_module("sparse", values).csr_array(values, dtype=dtype)
            if self._sparse
            else xp.array(values, dtype)
        )
        super().__init__(order, dtype, Costs(20 * values.nnz if self._sparse else 8 * order**2, 30), xp)
        _require_symmetric(self._values, np.arange(order))

    def _product(self, vectors: Array) -> Array:
        if self._sparse or self._values.dtype == vectors.dtype:
            return self._values @ vectors
        return self.xp.concatenate([self._values[part] @ vectors for part in batches(self.shape[0], 256)])

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        if self._sparse:
            return [self._values[rows][:, cols].toarray() for rows, cols in requests]
        return [self._values[np.ix_(rows, cols)] for rows, cols in requests]

    def _diagonal(self) -> Array:
        return self._values.diagonal().astype(self.dtype)

    def _in_float64(self) -> Matrix:
        return _with_float64_arithmetic(self)


class OperatorMatrix(Matrix):
    """A symmetric operator known only by its products."""

    has_entries = False

    def __init__(self, operator: Any) -> None:
        self._operator = scipy_module("sparse.linalg", operator).aslinearoperator(operator)
        _require_square(self._operator.shape)
        order = self._operator.shape[0]
        super().__init__(order, np.float64, Costs(200 * order, 200), namespace(operator))
        probes = self.xp.asarray(np.random.default_rng(0).standard_normal((order, 2)))
        images = self._product(probes)
        if abs(probes[:, 0] @ images[:, 1] - probes[:, 1] @ images[:, 0]) > 1e-4 * np.linalg.norm(images):
            raise InputError("K is not symmetric: uᵀKv differs from vᵀKu")

    def _product(self, vectors: Array) -> Array:
        return _checked_product(self._operator.matmat, vectors)


def _checked_product(product: Callable[[Array], Array], vectors: Array) -> Array:
    result = finite_array(product(vectors.copy()), "(K @ V)")
    if result.shape != vectors.shape:
        raise InputError(f"the product returned shape {result.shape} for V of shape {vectors.shape}")
    return result.astype(vectors.dtype)


def _with_float64_arithmetic(matrix: Matrix) -> Matrix:
    twin = copy.copy(matrix)
    twin.dtype, twin.rounding = np.dtype(np.float64), float(np.finfo(matrix.dtype).eps)
    for cached in ("_known_diagonal", "_entries"):
        vars(twin).pop(cached, None)
    return twin


def _require_square(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise InputError(f"K must be a square matrix of order 1 or more, but has shape {shape}")


def _require_symmetric(values: Any, names: Indices) -> None:
    """Allow differences up to the rounding of a float32 computation, relative to √(KᵢᵢKⱼⱼ)."""
    scales = abs(values.diagonal().astype(float)) ** 0.5
    entries = values.data if is_sparse(values) else values
    scales = scales + 1e-4 * ((entries.size and max(float(entries.max()), -float(entries.min()))) ** 0.5 or 1)
    for part in batches(len(names), len(names) if is_sparse(values) else 256):
        if is_sparse(values):
            gaps = (values - values.T).tocoo()
            rows, cols = (
                side[abs(gaps.data) > 1e-5 * scales[gaps.row] * scales[gaps.col]] for side in gaps.coords
            )
        else:
            rows, cols = (
                abs(values[part] - values[:, part].T) / scales[part, None] / scales > 1e-5
            ).nonzero()
        if len(rows):
            i, j = part.start + int(rows[0]), int(cols[0])
            raise InputError(
                f"K is not symmetric: K[{names[i]}, {names[j]}] is {values[i, j]}, "
                f"but K[{names[j]}, {names[i]}] is {values[j, i]}"
            )
