"""The upper triangle of Bᵀ·diag(signs)·B + diag(shifts), for many values of one sparse B."""

import math
from itertools import pairwise

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Sparse
from gnopt.kernels.simd import aligned_zeros
from gnopt.kernels.sparse_gram import LANES, PANEL_ROWS, Panels, find_panels, find_pattern, form_strips
from gnopt.optimize.sparse.patterns import compressed
from gnopt.threads import threaded_map

_WORK_OF_A_TASK = 1e6
"""A millisecond, which is enough to pay for handing it to a thread."""

_MOST_TASKS = 32
"""Later strips have more work, so each thread needs several tasks. Each task clears a strip of its own."""


class Gram:
    """``pattern`` is B's, in compressed rows with sorted indices. ``work`` is that of one whole triangle."""

    def __init__(self, pattern: Sparse, signs: Array) -> None:
        self._count = pattern.shape[1]
        self._strips = math.ceil(self._count / LANES)
        starts, columns = compressed(pattern)
        self._panels = Panels(starts, columns, signs, *find_panels(starts, columns, signs, self._strips))
        widths = np.diff(starts)[self._panels.heights > 0].astype(float)
        self.work = float((widths * (widths + 1)).sum() / 2)

    def triangle(self, most_entries: int) -> Sparse | None:
        """Return the triangle's pattern in compressed columns, or None if it has too many entries."""
        count = self._count
        # The kernel wants room for a full column. Pages that it does not reach take no memory.
        room = int(min(self.work, count**2, most_entries)) + 2 * count
        starts = np.zeros(count + 1, np.intp)
        rows = np.empty(room, np.uint32)
        if not find_pattern(self._panels, starts, rows):
            return None
        entries = starts[-1]
        triangle = scipy.sparse.csc_array((np.ones(entries, bool), rows[:entries], starts), (count, count))
        triangle.sort_indices()
        return triangle

    def values(self, B: Array, shifts: Array, triangle: Sparse) -> Array:
        """Return the values for B's, on the whole ``triangle`` or on one of blocks along the diagonal."""
        pattern = compressed(triangle)
        values = np.empty(triangle.nnz)

        def form(run: tuple[int, int]) -> None:
            space = aligned_zeros(((PANEL_ROWS + self._count) * LANES,), float)
            form_strips(self._panels, B, pattern, values, space, *run)

        tasks = min(1 + int(self.work / _WORK_OF_A_TASK), _MOST_TASKS)
        bounds = [self._strips * task // tasks for task in range(tasks + 1)]
        threaded_map(form, list(pairwise(bounds)))
        values[triangle.indptr[1:] - 1] += shifts
        return values
