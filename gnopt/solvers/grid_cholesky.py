"""The Cholesky factor R = Lᵀ of a matrix that ranks divide, and its inverse U, each in place on a grid.

A starts as the upper triangle of S = RᵀR, and becomes R. For each panel k, from the first to the last:

    R_kkᵀ·R_kk = A_kk,      R_kj = R_kk⁻ᵀ·A_kj,      A_ij ← A_ij − R_kiᵀ·R_kj      for i, j > k.

Back substitution in R·U = I then turns R into U. For each panel k, from the last to the first:

    A_kk ← I,      U_kj = R_kk⁻¹·A_kj,      A_ik ← 0,      A_ij ← A_ij − R_ik·U_kj      for i < k ≤ j.

Solving U·R = I instead would need no second sweep. But only this way round is R·U − I small, which is what
makes UUᵀb as accurate as two triangular solves.

Du Croz and Higham, "Stability of methods for matrix inversion", 1992.
"""

import math

import numpy as np

from gnopt.backend import Array, cholesky, namespace
from gnopt.parallel import Communicator
from gnopt.solvers.grid import GridTriangle, on_grid
from gnopt.solvers.strips import Triangle
from gnopt.solvers.triangular import solve_lower


def upper_factor(S: Triangle) -> Triangle | None:
    """Return R, or None unless the symmetric S is positive definite. It takes over S. Collective."""
    with on_grid(S) as A:
        for panel in A.panels():
            if not _factorize_panel(A, panel):
                return None
        return A.by_bands()


def inverse_of_upper(R: Triangle) -> Triangle:
    """Return U = R⁻¹. It takes over R. Collective."""
    with on_grid(R) as A:
        for panel in reversed(A.panels()):
            _invert_panel(A, panel)
        return A.by_bands()


def _factorize_panel(A: GridTriangle, panel: slice) -> bool:
    """Take the first sweep's step, and return whether the panel's corner is positive definite."""
    rows = A.panel_rows(panel)
    lower = _agreed_cholesky(A.corner(panel, rows).T, A.bands.comm)
    if lower is None:
        return False
    cols = A.cols_in(panel)
    rows[:, : len(cols)] = lower.T[:, cols]
    later = rows[:, len(cols) :]
    _solve_in_place(lower, later, A.down)
    A.set_panel_rows(panel, rows)
    A.subtract(slice(panel.stop, A.bands.count), A.mirrored(panel, later), later)
    return True


def _invert_panel(A: GridTriangle, panel: slice) -> None:
    """Take the second sweep's step."""
    rows = A.panel_rows(panel)
    lower = A.corner(panel, rows).T
    cols = A.cols_in(panel)
    rows[:, : len(cols)] = namespace(rows).eye(len(rows), dtype=rows.dtype)[:, cols]
    _solve_in_place(lower, rows, A.down, transposed=True)
    A.set_panel_rows(panel, rows)
    A.subtract(slice(0, panel.start), A.taken_columns(panel), rows)


def _agreed_cholesky(matrix: Array, comm: Communicator) -> Array | None:
    """Return rank 0's lower factor, or None if it has none. Processors may differ even in that."""
    lower = cholesky(matrix)
    if lower is None:
        lower = namespace(matrix).full_like(matrix, np.nan)
    lower = comm.broadcast(lower, copy=False)
    if math.isnan(float(lower[0, 0])):
        return None
    return lower


def _solve_in_place(lower: Array, b: Array, comm: Communicator, transposed: bool = False) -> None:
    """Replace b by L⁻¹·b or L⁻ᵀ·b, on ranks that have the same L and b. Each takes a share of the columns."""
    share = comm.share(b.shape[1])
    b[:, : share.start] = 0
    b[:, share] = solve_lower(lower, b[:, share], transposed)
    b[:, share.stop :] = 0
    b[...] = comm.sum(b, copy=False)
