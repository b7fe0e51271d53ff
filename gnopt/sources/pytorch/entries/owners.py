"""Which sample each row of a layer belongs to.

A module may put the samples on any axis, merge that with others, or sort and pack them. So nothing is
assumed. A random cotangent is carried back twice, the second time with each sample's part multiplied by its
own number. A row of one sample is then multiplied by that number, and a row that several share fits none.

One sample might outweigh the others in a shared row, and so seem to own it. Therefore the samples with odd
numbers are made far louder in the first pass, and those with even numbers in the second.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gnopt.backend import Array, Indices

_MISFIT = 1e-3
"""Rounding in float32 stays well below this share of a row's norm, unless the row is all cancellation."""

_STRICT_MISFIT = 1e-5
"""A row that fails this for its rounding only sends its parameter by the slower route."""

_LOUDNESS = 2.0**24
"""A power of two changes no rounding. This one exceeds any batch's size, and is far from overflow."""

_FEWEST_ENTRIES = 4
"""A shared row of so many entries fits a sample by chance about once in 10⁹."""


@dataclass(frozen=True, eq=False)
class Owners:
    """The rows of so many ``samples`` come sample by sample, or go round the samples if ``take_turns``.

    Otherwise ``table[n]`` lists the rows of sample n, padded with the number of rows.
    """

    samples: int
    take_turns: bool = False
    table: Any = None

    def sorted(self, values: Any) -> Any:
        """Return values of shape (k, rows, …) as (k, samples, rows of a sample, …), padded with zeros."""
        if self.table is not None:
            return torch.cat([values, torch.zeros_like(values[:, :1])], dim=1)[:, self.table]
        if self.take_turns:
            return values.unflatten(1, (-1, self.samples)).transpose(1, 2)
        return values.unflatten(1, (self.samples, -1))


def scales_for(marks: Indices) -> tuple[Array, Array]:
    """Return the factors of each sample's cotangent in the two passes. ``marks`` permutes 1, …, n."""
    is_odd = marks % 2 == 1
    return np.where(is_odd, _LOUDNESS, 1), marks * np.where(is_odd, 1, _LOUDNESS)


@np.errstate(all="ignore")
def owners_of(plain: Array, marked: Array, marks: Indices, device: Any) -> Owners | None:
    """Return the owners, for tensors on this device, or None if samples share a row.

    ``plain`` and ``marked`` are the two sensitivities under the ``scales_for`` these marks, on the host, and
    shaped (entries, rows).
    """
    count = len(marks)
    entries, row_count = plain.shape
    misfit = _MISFIT
    if row_count < count:  # So few rows are mostly shared ones, and a narrow one might fit by chance.
        misfit = _STRICT_MISFIT
        if entries < _FEWEST_ENTRIES:
            return None
    if not (np.isfinite(plain).all() and np.isfinite(marked).all()):  # A step in half precision may overflow.
        return None
    is_odd = _peaks(plain) > _peaks(marked)
    plain = np.where(is_odd, plain / _LOUDNESS, plain)
    marked = np.where(is_odd, marked, marked / _LOUDNESS)
    peaks = np.maximum(_peaks(plain), _peaks(marked))
    scales = np.maximum(peaks, np.finfo(plain.dtype).tiny)
    plain = plain / scales  # The squares of a faint row would underflow.
    marked = marked / scales
    squares = np.square(plain).sum(0)
    ratios = np.where(squares > 0, (plain * marked).sum(0) / squares, 1).round().clip(1, count)
    misfits = np.linalg.norm(marked - ratios * plain, axis=0)
    is_known = (misfits <= misfit * np.linalg.norm(marked, axis=0)) & (squares > 0)
    # A row that is only rounding fits no sample either, but then it does not matter whose it is.
    if peaks[~is_known].sum() > _MISFIT**2 * peaks.sum():
        return None

    owners = marks.argsort()[ratios.astype(int) - 1]
    rows = np.arange(row_count)
    if row_count % count == 0:
        if (owners == rows // (row_count // count))[is_known].all():
            return Owners(count)
        if (owners == rows % count)[is_known].all():
            return Owners(count, take_turns=True)
    table = _table(owners[is_known], rows[is_known], count, row_count)
    return Owners(count, table=torch.from_numpy(table).to(device))


def _peaks(columns: Array) -> Array:
    return abs(columns).max(0)


def _table(owners: Indices, rows: Indices, count: int, padding: int) -> Indices:
    lengths = np.bincount(owners, minlength=count)
    width = max(lengths.max(), 1)  # The table has a column even if no row is known.
    table = np.full((count, width), padding)
    table[np.arange(width) < lengths[:, None]] = rows[owners.argsort(kind="stable")]
    return table
