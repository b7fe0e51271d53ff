"""The rows of A, with each sample's turned to the eigenvectors of its loss Hessian.

Turning a sample's rows among themselves leaves K = AᵀA as it is, but changes how many of them matter. If a
classifier hesitates between two classes, their two rows are nearly parallel, and become one.
"""

import itertools
from functools import partial

import numpy as np

from gnopt.backend import Array, Indices, eigh, to_host
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.panel import Panel
from gnopt.matrices.base import without_overflow
from gnopt.matrices.rows import Rows
from gnopt.threads import threaded_map

_MOST_ROWS = 32
"""With more rows a sample, the eigenvectors take longer than the passes that score the rows."""


class RotatedRows:
    """This rank's rows of a float64 K. They are scored on ``rough``, which is K or its twin in float32."""

    def __init__(self, K: GaussNewton, rough: GaussNewton) -> None:
        self._K = K
        self._rough = rough
        with K.comm.together():
            self._rotations = [_rotations(panel) for panel in K.jacobian.panels]
        ends = [0, *itertools.accumulate(panel.shape[0] for panel in K.jacobian.panels)]
        self._spans = [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def mean_squared_images(self, probes: Array) -> Array:
        """Return the mean of (aᵀz)² over the columns z of ``probes``, for each row a, on the host."""
        K = self._K
        scores = np.zeros(K.jacobian.shape[0])
        with K.comm.together(), np.errstate(all="ignore"):
            images = self._rough.jacobian.apply(probes.astype(self._rough.dtype)).astype(np.float64)
            for span, rotations in zip(self._spans, self._rotations, strict=True):
                turned = images[span]
                if rotations is not None:
                    turned = rotations @ turned.reshape(*rotations.shape[:2], -1)
                scores[span] = to_host((turned**2).mean(axis=-1)).ravel()
            return without_overflow(scores)

    def rows(self, indices: Indices) -> Rows:
        """Return the rows at these increasing indices, in float64."""
        jobs = []
        for panel, span, rotations in zip(self._K.jacobian.panels, self._spans, self._rotations, strict=True):
            in_panel = indices[(span.start <= indices) & (indices < span.stop)]
            if len(in_panel):
                jobs.append(partial(panel.rows, in_panel - span.start, rotations))
        return Rows.stack(threaded_map(lambda job: job(), jobs, self._K.xp))


def _rotations(panel: Panel) -> Array | None:
    """Return for each sample the orthogonal matrix whose rows are the eigenvectors of LLᵀ, or None for I."""
    if not 1 < panel.model.rows_per_sample <= _MOST_ROWS or panel.model.loss.spreads_curvature:
        return None
    roots = panel.linearized().rows_of_the_root(slice(None)).transpose(2, 0, 1)
    _, vectors = eigh(roots @ roots.mT)
    return vectors.mT
