"""``Matrix``: the interface that users and solvers see, whatever stands behind it.

A subclass gives ``_product``, and ``_tiles`` and ``_diagonal`` if it has a cheaper way to its entries.
``Matrix`` checks the arguments and results, and bounds the work that is done at once. ``K[i, j]`` goes:

1. ``__getitem__`` finds the row and column of each wanted entry, and asks for a block that has them.
2. ``blocks`` cuts each block into tiles, and hands ``_tiles`` as many as suit one pass over the data.
3. For K = AᵀA, ``GramMatrix._tiles`` (gram.py) adds up the ranks' ``jacobian.gram_entries``.
4. ``StackedJacobian.gram_entries`` (jacobian.py) adds up those of a rank's panels of rows, on threads.
5. A panel's ``gram_entries`` is ``A[:, rows].T @ A[:, cols]``. A model's Jacobian (curvature/jacobian.py)
   replaces steps 4 and 5: it gets that from its layers' inputs and sensitivities, without forming A.
"""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, cast, overload

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gnopt.backend import Array, Indices, Sparse, batches, namespace, placed, to_host
from gnopt.checks import finite_array, require_memory, whole_number, working_dtype
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.estimates import Estimate
from gnopt.matrices.indexing import NamedPositions, distinct, entry_positions, is_by_name, positions
from gnopt.matrices.probes import estimated_trace
from gnopt.matrices.tiles import Tile, in_passes, tiles_of_block
from gnopt.memory import default_memory_budget
from gnopt.parallel import Communicator
from gnopt.pickling import PickledByValue
from gnopt.tensors import as_array, like

if TYPE_CHECKING:
    from gnopt.matrices.jacobian import Jacobian

Request: TypeAlias = tuple[Indices, Indices]
"""The rows and the columns of one block. They are the same object if the block is on the diagonal."""

TILE = 2048
"""The longest side of a tile. Each thread has its own sum for a pass of TILE² entries: 32 MB in float64."""

_READ_PER_WANTED = 16
"""Entries are cheapest within a block, so up to this many are computed for each one that is wanted."""

_COLUMNS_AT_ONCE = 64
"""Columns that come from products have all p rows, so only this many are held at once."""


def checked_budget(memory_budget: int | None, xp: Any) -> int:
    """Return the bytes that a matrix may keep in order to save work. The default is the memory policy's."""
    if memory_budget is None:
        return default_memory_budget(xp)
    return whole_number(memory_budget, "memory_budget", 0)


class Costs(NamedTuple):
    """Rough numbers of multiply-adds for K·v and for one entry in a large block, by which solvers plan.

    ``shared`` is the part of a product that several vectors pay only once, such as reading K's entries.
    """

    product: float
    entry: float
    shared: float = 0.0

    def products(self, count: int) -> float:
        """Return the cost of K·V for this many columns."""
        return self.shared + count * (self.product - self.shared)


class Matrix(PickledByValue, ABC):
    """A real symmetric matrix K of order p. With ranks, every method is collective.

    Products, entries and the diagonal are sums over the ranks, and so are the same on all.

    ``jacobian`` is this rank's rows of A if K is known to be AᵀA, and otherwise None.
    ``has_entries`` is False if a block costs a whole product for each of its columns.
    ``is_stored`` says that the user holds every entry, so that reading them all is never too dear.
    ``has_own_threads`` says that its products run on another library's threads, as a PyTorch module's do.
    ``sparse_terms`` bounds the entries of ``sparse_entries()``, and is None unless K is known to be sparse.
    ``rounding`` is the relative error of the entries of ``in_float64()``.
    ``layout`` gives the shape of each named parameter, in order, if K's rows have names.
    ``aliases`` maps each further name of a tied parameter to its name in ``layout``.
    """

    __array_ufunc__ = None  # NumPy then leaves ``V @ K`` to ``__rmatmul__``, and does not form K.
    ndim = 2
    has_entries = True
    is_stored = False
    has_own_threads = False
    sparse_terms: int | None = None
    rounding = float(np.finfo(np.float64).eps)
    jacobian: "Jacobian | None" = None
    layout: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    aliases: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, order: int, dtype: Any, costs: Costs, xp: Any = np, comm: Communicator | None = None
    ) -> None:
        self.shape = (order, order)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.costs = costs
        self.xp = xp
        self.comm = comm or Communicator()

    # What a subclass gives

    @abstractmethod
    def _product(self, vectors: Array) -> Array:
        """Return K @ vectors, for one or more columns of K's dtype."""

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        """Return blocks with sides from 1 to ``TILE``. Without a better way, each column costs a product."""
        tiles = []
        for rows, cols in requests:
            runs = batches(len(cols), _COLUMNS_AT_ONCE)
            strips = [self._columns(cols[run])[rows] for run in runs]
            tiles.append(self.xp.hstack(strips))
        return tiles

    def _diagonal(self) -> Array:
        """Return the diagonal. Without a better way, it is read from tiles."""
        return self._diagonal_from_tiles(_COLUMNS_AT_ONCE)

    def _in_float64(self) -> "Matrix":
        """Return the same stored values under float64 arithmetic. Only float32 matrices are asked."""
        raise NotImplementedError

    def dense_entries(self) -> Array:
        """All of K, in a new row-major array."""
        return self.block(slice(None), slice(None))

    def sparse_entries(self) -> Sparse:
        """K in compressed rows, which must not be changed. Only a matrix with ``sparse_terms`` is asked."""
        raise NotImplementedError

    def ordering(self) -> list[Indices] | None:
        """All indices, as groups that belong together, with coupled groups adjacent; None if unknown."""
        return None

    # Products

    def __matmul__(self, V: Any) -> Array:
        """K·V for V of shape (p,) or (p, k), in float64 unless both are float32. A tensor gives a tensor."""
        with self.comm.validating() as same:
            vectors = as_columns(V, self.shape[0], "V", self.xp)
            same["vectors"] = vectors
        return like(self.times(vectors).reshape(np.shape(V)), V)

    def __rmatmul__(self, V: Any) -> Array:
        array = as_array(V, "V")
        transposed = namespace(array).asarray(array).T
        return like((self @ transposed).T, V)

    def times(self, vectors: Array) -> Array:
        """K·V for float columns that need no checks, as a solver's own do not."""
        return without_overflow(self.unchecked_times(vectors))

    @limited_by("memory_budget")
    def unchecked_times(self, vectors: Array) -> Array:
        """The same with no look at the result either, for which the host would have to wait for a GPU."""
        matrix = self.in_float64() if vectors.dtype == np.float64 else self
        vectors = vectors.astype(matrix.dtype, copy=False)
        if not vectors.size:
            return vectors.copy()
        return matrix._product(vectors)

    # Entries

    def __getitem__(self, key: Any) -> Array:
        """Entries, with NumPy's meaning for every kind of index."""
        rows, cols = entry_positions(key, self.shape[0])
        self._require_room(rows.size)
        block_rows, row_in_block = distinct(rows)
        block_cols, col_in_block = distinct(cols)
        if len(block_rows) * len(block_cols) > _READ_PER_WANTED * rows.size:
            return self._scattered_entries(rows.ravel(), cols.ravel()).reshape(rows.shape)
        block = self.block(block_rows, block_cols)
        return block[row_in_block, col_in_block]

    def block(self, rows: Any, cols: Any) -> Array:
        """``K[np.ix_(rows, cols)]``. A side is integers, a mask, a slice or names: see ``indices_of``."""
        return self.blocks([(rows, cols)])[0]

    def indices_of(self, index: Any) -> Indices:
        """The rows of K for integers, a mask, a slice, or the name of a parameter or of a submodule.

        A submodule's parameters come in K's order, and each is flattened row by row. Several names, in a
        list, come in the order given.
        """
        if not is_by_name(index):
            return positions(index, self.shape[0])
        return self._named_positions.of(index)

    @overload
    def blocks(self, requests: Sequence[tuple[Any, Any]]) -> list[Array]: ...

    @overload
    def blocks(self, requests: Sequence[tuple[Any, Any]], owners: Sequence[int]) -> list[Array | None]: ...

    @limited_by("memory_budget")
    def blocks(
        self, requests: Sequence[tuple[Any, Any]], owners: Sequence[int] | None = None
    ) -> Sequence[Array | None]:
        """``[K.block(rows, cols) for rows, cols in requests]``, in as few passes over the data as fit.

        With ``owners``, a rank for each block, only that rank keeps it, and the others get None.
        """
        with self.comm.validating() as same:
            checked = [(self.indices_of(rows), self.indices_of(cols)) for rows, cols in requests]
            same["indices"] = list(itertools.chain(*checked))
        results = self._empty_blocks(checked, owners)

        tiles: list[Tile] = []
        for (rows, cols), result in zip(checked, results, strict=True):
            tiles += tiles_of_block(rows, cols, result, TILE)
        for tiles_of_pass in in_passes(tiles, TILE**2):
            self._fill(tiles_of_pass)
        return results

    @limited_by("memory_budget")
    def diagonal(self) -> Array:
        """The exact diagonal, of shape (p,)."""
        return self._known_diagonal.copy()

    @limited_by("memory_budget")
    def trace(self, *, probes: int | None = None, seed: int = 0) -> Estimate:
        """The sum of the diagonal, as a float. With ``probes``, an estimate from that many products.

        The float's ``error`` is one standard error of the estimate, and 0 for the exact trace.
        """
        if probes is not None:
            return estimated_trace(self, probes, seed)
        return Estimate(self.comm.decide(float(self._known_diagonal.sum(dtype=np.float64))))

    # Other forms

    def in_float64(self) -> Self:
        """The same matrix, with its entries and products computed in float64 from the same stored values."""
        if self.dtype == np.float64:
            return self
        return cast(Self, self._float64_twin)

    def sampled(self, rtol: float = 0.1, *, seed: int = 0, min_samples: int | None = None) -> "Matrix":
        """An estimate of K from some of its samples. Only a matrix from ``gauss_newton`` has any."""
        raise InputError(
            f"{self!r} has no samples to draw from; sampled() needs a matrix from gnopt.gauss_newton"
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(to_host(self.block(slice(None), slice(None))), dtype)

    def to_scipy(self) -> LinearOperator:
        """A ``scipy.sparse.linalg.LinearOperator`` that takes and returns NumPy arrays."""

        def product(V: Array) -> Array:
            return to_host(self @ self.xp.asarray(V))

        return LinearOperator(
            self.shape, matvec=product, rmatvec=product, matmat=product, rmatmat=product, dtype=self.dtype
        )

    def __getstate__(self) -> dict[str, Any]:
        if self.comm.size > 1:
            raise InputError(
                f"K is divided between {self.comm.size} ranks, so it and what holds it do not pickle; "
                "pickle the arrays that you need, such as solution.x, or save a posterior"
            )
        state = dict(vars(self))
        state.pop("_float64_twin", None)  # It is rebuilt when it is needed.
        return state

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of order {self.shape[0]:,}, {self.dtype}>"

    # What is kept

    @cached_property
    def _named_positions(self) -> NamedPositions:
        return NamedPositions(self.layout, self.aliases)

    @cached_property
    def _known_diagonal(self) -> Array:
        return without_overflow(self._diagonal())

    @cached_property
    def _float64_twin(self) -> "Matrix":
        return self._in_float64()

    def _copy_with_dtype(self, dtype: Any) -> Self:
        """Return a shallow copy that computes in this dtype, and so has forgotten the diagonal."""
        twin = copy.copy(self)
        twin.dtype = np.dtype(dtype)
        vars(twin).pop("_known_diagonal", None)
        return twin

    # Steps of the methods above

    def _scattered_entries(self, rows: Indices, cols: Indices) -> Array:
        """Return each K[rows[k], cols[k]], from the diagonals of small blocks."""
        runs = batches(len(rows), _READ_PER_WANTED)
        blocks = self.blocks([(rows[run], cols[run]) for run in runs])
        return self.xp.concatenate([block.diagonal() for block in blocks])

    def _empty_blocks(self, requests: list[Request], owners: Sequence[int] | None) -> list[Array | None]:
        """Return an array for each block that this rank keeps, and None for the others."""
        entries = sum(len(rows) * len(cols) for rows, cols in requests)
        if owners is None:
            owners = [self.comm.rank] * len(requests)
        else:
            entries //= self.comm.size
        self._require_room(entries)

        blocks = []
        for (rows, cols), owner in zip(requests, owners, strict=True):
            is_kept = owner == self.comm.rank
            blocks.append(self.xp.empty((len(rows), len(cols)), self.dtype) if is_kept else None)
        return blocks

    def _fill(self, tiles: list[Tile]) -> None:
        """Compute the tiles in one pass over the data, and write each to its destinations."""
        computed = self._tiles([(tile.rows, tile.cols) for tile in tiles])
        if len(computed) == 1:
            without_overflow(computed[0])
        else:  # One test for all of them, since each test waits for the device.
            without_overflow(self.xp.concatenate([values.ravel() for values in computed]))
        for tile, values in zip(tiles, computed, strict=True):
            for destination in tile.destinations:
                destination[...] = values

    def _diagonal_from_tiles(self, longest_side: int) -> Array:
        pieces = []
        for run in batches(self.shape[0], longest_side):
            indices = np.arange(run.start, run.stop)
            (tile,) = self._tiles([(indices, indices)])
            pieces.append(tile.diagonal())
        return self.xp.concatenate(pieces)

    def _columns(self, cols: Indices) -> Array:
        return self._product(unit_columns(self.shape[0], cols, self.dtype, self.xp))

    def _require_room(self, entries: int) -> None:
        require_memory(entries * self.dtype.itemsize, f"a block of {entries:,} entries", self.xp)


def as_columns(value: Any, length: int, name: str, xp: Any) -> Array:
    """Return a finite vector or matrix of ``length`` rows as a matrix of floats in the namespace ``xp``."""
    array = finite_array(value, name)
    if array.ndim not in (1, 2) or len(array) != length:
        raise InputError(f"{name} has shape {array.shape}, but must have shape ({length},) or ({length}, k)")
    array = placed(array, xp, name).astype(working_dtype(array.dtype), copy=False)
    if array.ndim == 1:
        return array[:, None]
    return array


def unit_columns(order: int, indices: Indices, dtype: Any, xp: Any) -> Array:
    """Return these columns of the identity matrix."""
    columns = xp.zeros((order, len(indices)), dtype)
    columns[indices, np.arange(len(indices))] = 1
    return columns


def without_overflow(values: Array) -> Array:
    """Return the values if they are finite. The inputs were, so anything else is an overflow."""
    if not namespace(values).isfinite(values).all():
        raise InputError(f"K's entries or products overflow {values.dtype}; scale the data down")
    return values
