"""The rows of A, with each sample's turned to the eigenvectors of its loss Hessian.

Turning a sample's rows among themselves leaves K = AᵀA as it is, but changes how many of them matter. If a
classifier hesitates between two classes, their two rows are nearly parallel, and become one.
"""

import itertools
from functools import partial

import numpy as np

from gnopt.backend import Array, Indices, to_host
from gnopt.matrices.base import without_overflow
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.rows import Rows
from gnopt.threads import threaded_map


class RotatedRows:
    """This rank's rows of a float64 K. They are scored on ``rough``, which is K or its twin in float32."""

    def __init__(self, K: GramMatrix, rough: GramMatrix) -> None:
        self._K = K
        self._rough = rough
        with K.comm.together():
            self._rotations = [panel.rotations() for panel in K.jacobian.panels]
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
            rows_at = panel.rows
            if rotations is not None:
                rows_at = partial(panel.rows, rotations=rotations)
            if len(in_panel):
                jobs.append(partial(rows_at, in_panel - span.start))
        return Rows.stack(threaded_map(lambda job: job(), jobs, self._K.xp))
