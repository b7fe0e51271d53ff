"""The leading eigenvectors Q of one Kronecker factor C = mean GᵀG, and coordinates along them.

C is never formed. A step computes GQ anyway, so one more product adds Gᵀ(GQ) to a running *sketch* of CQ,
and the sketch's QR factorisation is a step of subspace iteration.

A short side keeps all its eigenvectors, and G has the coordinates GQ. A long side keeps k, and G has the
coordinates [GQ, G − GQQᵀ]. That is a tight frame: it keeps lengths, and its transpose undoes it.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.optimize.eigenbasis.arrays import Arrays, host_copy

KEPT_VECTORS = 32
"""So many trained an MLP and a transformer as well as all of them did. 16 saved a quarter of the method's
time, but the transformer ended at 2.07 and not 2.03."""

LONGEST_WHOLE = 65
"""A side up to this long keeps all its vectors, whose products then cost less than the calls for a frame."""

SKETCH_DECAY = 0.6
"""What a refresh leaves of the sketch: a memory of about 25 steps. 50 steps did worse on a regression."""

_FIRST_ITERATIONS = 2
"""Subspace iterations on the first gradient. The early refreshes carry on from there."""

_ANCHOR = 1e-6
"""A sketch of low rank leaves some vectors open. So much of the old ones, just above rounding, keeps them."""

_FLOOR = 1e-12
"""Added to Q and to its anchor, whose entries for a dead unit would otherwise decay to denormal numbers."""


def frame_length(length: int) -> int:
    """Return how many coordinates a side has."""
    if length <= LONGEST_WHOLE:
        return length
    return KEPT_VECTORS + length


class Basis:
    """Maps the rows of ``plain`` to those of ``rotated`` and back, both of them the layer's working memory.

    If the side is long, ``plain`` must be the last columns of ``rotated``, so that nothing is copied.
    """

    def __init__(self, arrays: Arrays, plain: Array, rotated: Array) -> None:
        length = plain.shape[1]
        self._arrays = arrays
        self._is_partial = rotated.shape[1] > length
        count = KEPT_VECTORS if self._is_partial else length
        self._plain = plain
        self._leading = rotated[:, :count]
        self.vectors = arrays.zeros(length, count)
        self.sketch = arrays.zeros(length, count)

    def start(self) -> None:
        """Take the vectors from the gradient in ``plain`` alone, by the Rayleigh-Ritz method."""
        arrays = self._arrays
        guess = np.random.default_rng(0).standard_normal(self.vectors.shape)
        self.vectors[...] = arrays.xp.linalg.qr(arrays.copy(arrays.adopt(guess)))[0]
        for _ in range(_FIRST_ITERATIONS):
            self.sketch[...] = self._plain.T @ (self._plain @ self.vectors)
            self.refresh()
        self.sketch[...] = 0

        leading = self._plain @ self.vectors
        gram = host_copy(leading.T @ leading).astype(float)
        # Rounding would choose among the vectors of a repeated eigenvalue, as in the null space.
        gram += _ANCHOR * gram.max() * np.diag(np.linspace(1, 0, len(gram)))
        _, ascending = np.linalg.eigh(gram)
        rotation = arrays.copy(arrays.adopt(ascending[:, ::-1].copy()))
        self.vectors[...] = self.vectors @ rotation

    def rotate(self, learn: bool = False) -> None:
        """Fill ``rotated`` from ``plain``. With ``learn``, that is a gradient, and joins the sketch."""
        self._arrays.set_product(self._leading, self._plain, self.vectors)
        if learn:
            self._arrays.add_product(self.sketch, self._plain.T, self._leading, 1)
        if self._is_partial:
            self._arrays.add_product(self._plain, self._leading, self.vectors.T, -1)

    def rotate_back(self) -> None:
        """Fill ``plain`` from ``rotated``: [A, B] gives AQᵀ + B(I − QQᵀ) = B + (A − BQ)Qᵀ."""
        if self._is_partial:
            self._arrays.add_product(self._leading, self._plain, self.vectors, -1)
            self._arrays.add_product(self._plain, self._leading, self.vectors.T, 1)
        else:
            self._arrays.set_product(self._plain, self._leading, self.vectors.T)

    def refresh(self) -> None:
        """Take a step of subspace iteration, and express the sketch in the new vectors."""
        anchor = _ANCHOR * abs(self.sketch).max() + _FLOOR**2
        anchored = self.sketch + anchor * self.vectors
        vectors = self._arrays.xp.linalg.qr(anchored)[0]
        overlap = self.vectors.T @ vectors
        self._arrays.set_product(self.sketch, anchored, SKETCH_DECAY * overlap)
        self.vectors[...] = vectors + _FLOOR
