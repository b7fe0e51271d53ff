"""Matrices that the user gives directly: by a function for blocks, as an array, or as an operator."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gnopt.backend import Array, Indices, Sparse, batches, is_sparse, namespace, placed, scipy_module
from gnopt.checks import finite_array, finite_sparse, real_array, whole_number, working_dtype
from gnopt.errors import InputError
from gnopt.matrices.base import TILE, Costs, Matrix, Request, checked_budget
from gnopt.memory import default_memory_budget

Given = TypeVar("Given", bound=Matrix)

# Costs, in the multiply-adds of a matrix product that would take as long. They only have to rank methods.
_DENSE_ENTRY_COST = 8
_SPARSE_ENTRY_COST = 20
_GATHERED_ENTRY_COST = 30
_USER_ENTRY_COST = 200
"""The cost of a user's function is unknown. This is a guess for each entry of its block or product."""

_PROBED_ROWS = 32
"""A first block of this order shows the dtype and the device, and whether the function is symmetric."""

_DIAGONAL_SIDE = 16
"""The diagonal is read from blocks, whose other entries are wasted, so they are small."""

_PRODUCT_SIDE = 512
"""A tile of this side takes 2 MB, and so is still in the cache when its transpose is applied."""

_ROWS_AT_ONCE = 256
"""Work that makes a temporary copy of a dense matrix goes through it in strips of this many rows."""

_SYMMETRY_RTOL = 1e-5
"""Kᵢⱼ and Kⱼᵢ may differ by this share of √(KᵢᵢKⱼⱼ), which allows for a computation in float32."""

_LEAST_SCALE = 1e-4
"""This share of √max|K| is added to each √Kᵢᵢ, so that a zero on the diagonal leaves room for rounding."""

_OPERATOR_SYMMETRY_RTOL = 1e-4
"""uᵀKv and vᵀKu may differ by this share of the size of Ku and Kv, which also allows for float32."""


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


def as_matrix(K: Any, copy: bool = True) -> Matrix:
    """K as a ``Matrix``, if it is one already or is a symmetric array, sparse matrix or operator.

    An array need not be copied by a caller whose result does not hold the matrix.
    """
    if isinstance(K, Matrix):
        return K
    if hasattr(K, "matvec"):
        return OperatorMatrix(K)
    if is_sparse(K):
        return SparseMatrix(finite_sparse(K, "K", "csr"))
    return ArrayMatrix(finite_array(K, "K"), copy)


class EntryMatrix(Matrix):
    """A matrix given by a function for its blocks. Symmetry is checked wherever both halves are seen."""

    def __init__(
        self,
        block: Callable[[Indices, Indices], Array],
        order: int,
        product: Callable[[Array], Array] | None,
        memory_budget: int | None,
    ) -> None:
        self._block = block
        self._given_product = product
        probe = np.sort(np.random.default_rng(0).choice(order, min(order, _PROBED_ROWS), replace=False))
        first = real_array(block(probe.copy(), probe.copy()), "the block")
        xp = namespace(first)

        entries_fit = 8 * order**2 <= checked_budget(memory_budget, xp)
        self._keeps_entries = entries_fit and product is None
        if product is not None:
            costs = Costs(_USER_ENTRY_COST * order, _USER_ENTRY_COST)
        elif self._keeps_entries:
            costs = _dense_costs(order, _DENSE_ENTRY_COST, _USER_ENTRY_COST)
        else:
            costs = _dense_costs(order, _USER_ENTRY_COST / 2, _USER_ENTRY_COST)  # It reads one triangle.
        super().__init__(order, working_dtype(first.dtype), costs, xp)
        self._read(probe, probe)  # A function that is plainly wrong is refused at once.

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        return [self._read(rows, cols) for rows, cols in requests]

    def _diagonal(self) -> Array:
        return self._diagonal_from_tiles(_DIAGONAL_SIDE)

    def _product(self, vectors: Array) -> Array:
        if self._given_product is not None:
            return _checked_product(self._given_product, vectors)
        if self._keeps_entries:
            return self._entries @ vectors
        return self._product_by_tiles(vectors)

    def _product_by_tiles(self, vectors: Array) -> Array:
        """Read only the lower triangle: each tile serves for its mirror image too."""
        result = self.xp.zeros_like(vectors)
        indices = np.arange(self.shape[0])
        runs = batches(self.shape[0], _PRODUCT_SIDE)
        for number, down in enumerate(runs):
            rows = indices[down]
            result[down] += self._read(rows, rows) @ vectors[down]
            for across in runs[:number]:
                tile = self._read(rows, indices[across])
                result[down] += tile @ vectors[across]
                result[across] += tile.T @ vectors[down]
        return result

    def dense_entries(self) -> Array:
        if self._keeps_entries:  # A solve's products would otherwise read them all again.
            return self._entries.copy()
        return super().dense_entries()

    @cached_property
    def _entries(self) -> Array:
        if self.shape[0] > TILE:
            return super().dense_entries()
        everything = np.arange(self.shape[0])
        return self._read(everything, everything)  # One tile needs no copying into a block.

    def _in_float64(self) -> Matrix:
        twin = _with_float64_arithmetic(self)
        vars(twin).pop("_entries", None)
        return twin

    def _read(self, rows: Indices, cols: Indices) -> Array:
        """Return a checked copy of the user's block. The function gets copies, which it may change."""
        values = real_array(self._block(rows.copy(), cols.copy()), "the block")
        values = placed(values, self.xp, "the block")
        if values.shape != (len(rows), len(cols)):
            raise InputError(
                f"block returned shape {values.shape} for {len(rows)} rows and {len(cols)} columns"
            )
        is_finite = self.xp.isfinite(values)
        if not is_finite.all():
            i, j = divmod(int(is_finite.argmin()), len(cols))
            raise InputError(f"K[{rows[i]}, {cols[j]}] is {values[i, j]}; every value must be finite")
        values = values.astype(self.dtype)
        if rows is cols:
            _require_symmetric(values, rows)
        return values


class ArrayMatrix(Matrix):
    """A dense array, which is copied unless the matrix is for one call only."""

    is_stored = True

    def __init__(self, values: Array, copy: bool = True) -> None:
        order = _order_of(values.shape)
        costs = _dense_costs(order, _DENSE_ENTRY_COST, _GATHERED_ENTRY_COST)
        super().__init__(order, working_dtype(values.dtype), costs, namespace(values))
        is_contiguous = values.flags.c_contiguous or values.flags.f_contiguous  # As BLAS needs it.
        self._values = values.astype(self.dtype, copy=copy or not is_contiguous)
        _require_symmetric(self._values, np.arange(order))

    def dense_entries(self) -> Array:
        self._require_room(self._values.size)
        return self._values.astype(self.dtype, order="C")

    def _product(self, vectors: Array) -> Array:
        if self._values.dtype == vectors.dtype:
            return self._values @ vectors
        # NumPy would convert the whole matrix to float64 first.
        runs = batches(self.shape[0], _ROWS_AT_ONCE)
        return self.xp.concatenate([self._values[run] @ vectors for run in runs])

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        return [self._tile(rows, cols) for rows, cols in requests]

    def _tile(self, rows: Indices, cols: Indices) -> Array:
        if (np.diff(cols) == 1).all():  # Runs are copied ten times as fast as single entries are gathered.
            return self._values[:, cols[0] : cols[-1] + 1][rows]
        return self._values[np.ix_(rows, cols)]

    def _diagonal(self) -> Array:
        return self._values.diagonal().astype(self.dtype)

    def _in_float64(self) -> Matrix:
        twin = _with_float64_arithmetic(self)
        if 8 * self._values.size <= default_memory_budget(self.xp):  # Then no product has to convert them.
            twin._values = self._values.astype(np.float64)
        return twin


class SparseMatrix(Matrix):
    """A copy of a sparse matrix."""

    is_stored = True

    def __init__(self, values: Sparse) -> None:
        order = _order_of(values.shape)
        costs = Costs(_SPARSE_ENTRY_COST * values.nnz, _GATHERED_ENTRY_COST)
        super().__init__(order, working_dtype(values.dtype), costs, namespace(values))
        self._values = scipy_module("sparse", values).csr_array(values, dtype=self.dtype)
        self._values.sum_duplicates()
        self.sparse_terms = self._values.nnz
        _require_symmetric(self._values, np.arange(order))

    def sparse_entries(self) -> Sparse:
        return self._values

    def _product(self, vectors: Array) -> Array:
        return self._values @ vectors

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        return [self._values[rows][:, cols].toarray() for rows, cols in requests]

    def _diagonal(self) -> Array:
        return self._values.diagonal().astype(self.dtype)

    def _in_float64(self) -> Matrix:
        twin = _with_float64_arithmetic(self)
        twin._values = self._values.astype(np.float64)  # SciPy would convert them for each product.
        return twin


class OperatorMatrix(Matrix):
    """A symmetric operator known only by its products."""

    has_entries = False

    def __init__(self, operator: Any) -> None:
        self._operator = scipy_module("sparse.linalg", operator).aslinearoperator(operator)
        order = _order_of(self._operator.shape)
        costs = Costs(_USER_ENTRY_COST * order, _USER_ENTRY_COST)
        super().__init__(order, np.float64, costs, namespace(operator))

        probes = self.xp.asarray(np.random.default_rng(0).standard_normal((order, 2)))
        images = self._product(probes)
        mismatch = abs(probes[:, 0] @ images[:, 1] - probes[:, 1] @ images[:, 0])
        if mismatch > _OPERATOR_SYMMETRY_RTOL * np.linalg.norm(images):
            raise InputError("K is not symmetric: uᵀKv differs from vᵀKu")

    def _product(self, vectors: Array) -> Array:
        return _checked_product(self._operator.matmat, vectors)


def _dense_costs(order: int, each_in_product: float, entry: float) -> Costs:
    """Return the costs of a matrix for which a further vector adds one multiply-add for each entry."""
    return Costs(each_in_product * order**2, entry, shared=(each_in_product - 1) * order**2)


def _checked_product(product: Callable[[Array], Array], vectors: Array) -> Array:
    result = finite_array(product(vectors.copy()), "(K @ V)")
    if result.shape != vectors.shape:
        raise InputError(f"the product returned shape {result.shape} for V of shape {vectors.shape}")
    return result.astype(vectors.dtype)


def _with_float64_arithmetic(matrix: Given) -> Given:
    twin = matrix._copy_with_dtype(np.float64)
    # The entries were rounded before gnopt saw them, and no arithmetic can undo that.
    twin.rounding = float(np.finfo(matrix.dtype).eps)
    return twin


def _order_of(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise InputError(f"K must be a square matrix of order 1 or more, but has shape {shape}")
    return shape[0]


def _require_symmetric(values: Array | Sparse, indices: Indices) -> None:
    """Refuse a diagonal block, at these indices of K, that is not symmetric to within rounding."""
    place = _sparse_asymmetry(values) if is_sparse(values) else _dense_asymmetry(values)
    if place is not None:
        i, j = place
        raise InputError(
            f"K is not symmetric: K[{indices[i]}, {indices[j]}] is {values[i, j]}, "
            f"but K[{indices[j]}, {indices[i]}] is {values[j, i]}"
        )


def _dense_asymmetry(values: Array) -> tuple[int, int] | None:
    """Return the first (i, j) at which the matrix differs from its transpose, or None."""
    scales = None
    # Square tiles and their mirror images stay in the cache, where whole columns would not.
    for down, across in itertools.combinations_with_replacement(batches(len(values), _ROWS_AT_ONCE), 2):
        tile = values[down, across]
        mirrored = values[across, down].T
        if (tile == mirrored).all():  # The usual case, at a fifth of the cost.
            continue
        if scales is None:
            scales = _row_scales(values.diagonal(), values)
        is_large = abs(tile - mirrored) / scales[down, None] > _SYMMETRY_RTOL * scales[across]
        if is_large.any():
            i, j = divmod(int(is_large.argmax()), tile.shape[1])
            return down.start + i, across.start + j
    return None


def _sparse_asymmetry(values: Sparse) -> tuple[int, int] | None:
    """Return the same for a sparse matrix."""
    mirrored = values.T.tocsr()
    parts = [
        (values.indptr, mirrored.indptr),
        (values.indices, mirrored.indices),
        (values.data, mirrored.data),
    ]
    if all((own == other).all() for own, other in parts):  # The usual case, at a third of the cost.
        return None
    scales = _row_scales(values.diagonal(), values.data)
    gaps = (values - mirrored).tocoo()
    is_large = abs(gaps.data) > _SYMMETRY_RTOL * scales[gaps.row] * scales[gaps.col]
    if not is_large.any():
        return None
    return int(gaps.row[is_large][0]), int(gaps.col[is_large][0])


def _row_scales(diagonal: Array, entries: Array) -> Array:
    """Return a positive scale for each row, which is about √|Kᵢᵢ|."""
    largest = 0.0
    if entries.size:  # Unlike abs(entries).max(), this makes no copy.
        largest = max(float(entries.max()), -float(entries.min()))
    if largest == 0:
        largest = 1.0
    return abs(diagonal.astype(float)) ** 0.5 + _LEAST_SCALE * largest**0.5
