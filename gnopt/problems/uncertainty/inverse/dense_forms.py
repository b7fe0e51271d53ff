"""The quadratic forms of rows that have to be formed in full, since a solve needs them so."""

from collections.abc import Callable

from gnopt.backend import Array, batches
from gnopt.checks import require_memory
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.problems.uncertainty.inverse.base import ENTRIES_AT_ONCE
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.direct import Direct
from gnopt.solvers.singular import Singular


def by_dense_columns(K: Matrix, rows: Rows, size: int, forms: Callable[[Array], Array]) -> Array:
    """Return ``forms`` of the rows' transpose, which it is given in runs of whole groups of ``size``."""
    order = K.shape[0]
    # They are held as a dense array, and twice more in a solve.
    require_memory(3 * 8 * order * size, f"the gradients of {size:,} outputs", K.xp)
    pieces = []
    for groups in batches(len(rows) // size, ENTRIES_AT_ONCE // (order * size)):
        columns = rows[groups.start * size : groups.stop * size].to_dense().T
        pieces.append(forms(columns))
    return K.xp.concatenate(pieces)


def factor_forms(P: Approximation, B: Array, size: int) -> Array:
    """Return CᵀP⁻¹C for each ``size`` adjacent columns C of B, of shape (groups, size, size)."""
    if isinstance(P, Direct | Singular):
        whitened = P.whiten(B)
        return column_products(whitened, whitened, size)
    return column_products(B, P.solve(B), size)


def column_products(left: Array, right: Array, size: int) -> Array:
    """Return the inner products within each ``size`` adjacent columns, of shape (groups, size, size)."""
    grouped_left = left.T.reshape(-1, size, len(left))
    grouped_right = right.T.reshape(-1, size, len(right))
    return grouped_left @ grouped_right.mT
