"""Conjugate gradients with their vectors and their scalars on the device, by the kernels of cg.cu."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace, to_host
from gnopt.kernels.cuda.launch import THREADS, blocks_for, launch, steps

_ENTRIES_PER_THREAD = 8
"""A thread adds up at least so many entries by itself, since a sum over a block costs about as much."""

_INNER_PRODUCTS = 4
_SCALARS = 5
"""A step's record has four inner products and the step's length. The shares of rᵀr follow them."""


class Record(NamedTuple):
    """For each column, on the host: rᵀz, dᵀMd, dᵀd, ‖Md‖², α, and ‖r‖ after the step."""

    energies: Array
    curvatures: Array
    squares: Array
    image_squares: Array
    lengths: Array
    norms: Array


class Recurrence:
    """The iteration for (K + λI)x = b on the ``active`` columns of x, which it updates in place.

    x and its ``residual`` are float64, of shape (p, k). Directions are kept in ``dtype``, and given to
    ``product``, which returns K·d. A step is taken only if dᵀMd/dᵀd is above ``least_share`` of ‖M‖.
    """

    def __init__(
        self,
        product: Callable[[Array], Array],
        precondition: Callable[[Array], Array],
        damping: float,
        dtype: Any,
        least_share: float,
        x: Array,
        residual: Array,
        active: Indices,
    ) -> None:
        self._xp = xp = namespace(x)
        self._product = product
        self._precondition = precondition
        self._damping = float(damping)
        self._least_share = least_share
        self._x = x
        self._columns = xp.asarray(active, np.int64)
        # The kernels take each column as a contiguous row.
        self._r = xp.ascontiguousarray(residual.T[self._columns], np.float64)
        self._d = xp.empty(self._r.shape, dtype)
        self._previous: Array | None = None
        self._shares = min(THREADS, blocks_for(len(x) // _ENTRIES_PER_THREAD + 1)[0])

    @property
    def residuals(self) -> Array:
        """r, of shape (p, active columns). It may be overwritten."""
        return self._r.T

    def keep(self, positions: Indices) -> None:
        """Go on with only these of the active columns."""
        assert self._previous is not None
        kept = self._xp.asarray(positions)
        self._columns = self._columns[kept]
        self._r = self._r[kept]
        self._d = self._d[kept]
        self._previous = self._previous[kept]

    def advance(self, count: int, target: float, norm_estimate: float) -> list[Record]:
        """Take ``count`` steps, and wait for the device only after the last.

        A column that ends sooner, with ‖r‖ within ``target`` or for want of curvature, stays as it is then.
        """
        records = self._xp.empty((count, len(self._r), _SCALARS + self._shares))
        self._step(records[0], -1.0, norm_estimate)  # The caller has just seen that every column goes on.
        for number in range(1, count):
            self._step(records[number], target, norm_estimate)

        found = []
        for record in to_host(records):
            norms = np.sqrt(record[:, _SCALARS:].sum(axis=1))
            found.append(Record._make([*record[:, :_SCALARS].T, norms]))
        return found

    def _step(self, record: Array, target: float, norm_estimate: float) -> None:
        xp = self._xp
        r = self._r
        d = self._d
        columns, order = r.shape
        terms = xp.empty((columns, _INNER_PRODUCTS, self._shares))
        z = xp.ascontiguousarray(self._precondition(r.T).T)
        macros = {"REAL": d.dtype, "PRECONDITIONED": z.dtype}

        def run(kernel: str, *arguments: Any) -> None:
            launch(f"cg.{kernel}", (self._shares, columns), *arguments, **macros)

        run("measure_energy", r, z, order, terms)
        run("choose_direction", z, d, order, terms, self._previous, float(target))
        del z  # For a large model, each vector that is alive during a product is most of a gigabyte.

        image = xp.ascontiguousarray(self._product(d.T).T, d.dtype)
        run("measure_curvature", d, image, self._damping, order, terms)
        limits = (self._least_share, float(norm_estimate))
        solution = (self._x, *steps(self._x), self._columns)
        run("take_step", d, image, self._damping, order, terms, *limits, r, *solution, record)
        self._previous = record
