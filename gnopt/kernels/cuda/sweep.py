"""``gnopt.kernels.sparse_sweep.sweep`` on the device."""

from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.kernels.cuda.launch import blocks_for, launch

_SPAN = 32


def sweep(
    result: int,
    out: Array,
    pattern: Any,
    U: Array,
    V: Array,
    weights: Array,
    targets: Array,
    shift: float | None,
) -> tuple[float, bool]:
    """Fill ``out``. Gives the sum of squares if ``out`` is None, and whether all columns were in range."""
    xp, rank, teams = namespace(U), U.shape[1], -(-pattern.nnz // _SPAN)
    lanes = min(32, max(4, 1 << (max(rank - 1, 0) // 4).bit_length()))
    totals, unsound = xp.empty(teams if out is None else 0), xp.zeros((), np.int32)
    launch(
        "sweep.sweep",
        blocks_for(teams * lanes),
        *map(xp.ascontiguousarray, (pattern.indptr, pattern.indices)),
        *(len(U), len(V), pattern.nnz, U, V, weights, targets, int(shift is not None), shift or 0.0),
        *(out, totals, unsound),
        REAL=U.dtype,
        INDEX=pattern.indices.dtype,
        RESULT=result,
        RANK=rank,
        LANES=lanes,
        SPAN=_SPAN,
    )
    return float(totals.sum()) if out is None else 0.0, not unsound
