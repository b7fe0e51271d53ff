"""Iterations with a float32 K on a GPU's tensor cores, kept on course by residuals in float64.

Such a *rough* product is several times as fast as one in float64, and right to three or four digits. Its
errors make the recurrence's residual drift from b − Mx. So the true residual replaces it at intervals, while
the drift is still small. The direction is kept, so convergence is hardly slower than with exact products.
If the drift has grown large, M is too ill-conditioned for rough products, and the solve goes on without them.
Sizes are taken in the norm of P⁻¹, since most of the drift is along K's top eigenvectors, where P undoes it.

Van der Vorst and Ye, "Residual replacement strategies for Krylov subspace iterative methods for the
convergence of true residuals", 2000.
Clark, Babich, Barros, Brower and Rebbi, "Solving lattice QCD systems of equations using mixed precision
solvers on GPUs", 2010.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gnopt.backend import Array, is_device, tensor_cores
from gnopt.errors import InputError
from gnopt.matrices.base import without_overflow
from gnopt.matrices.gram import GramMatrix
from gnopt.solvers import cg
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.rows import SAMPLED

_LEAST_WORK = 5e10
"""An H100 does so many multiply-adds in float64 in about 3 ms. Launching a product takes over 1 ms in any
precision, so a smaller one gains too little to pay for the further iterations."""

_REDUCTION = 0.03
_LONGEST_INTERVAL = 25
"""The residual is replaced once it has fallen by this factor, or else after this many iterations."""

_LARGEST_DRIFT = 0.5
"""A recurrence that is wrong by more than this share of its residual has lost its way."""


class RoughMatrix(cg.DampedMatrix):
    """M with rough products by ``single``, which is K in float32. ``residual`` is still exact."""

    def __init__(self, exact: cg.DampedMatrix, single: GramMatrix) -> None:
        super().__init__(exact.K, exact.damping)
        self._single = single
        # K keeps the activations of its first product for all later ones, so those must not be rough.
        self._has_activations = False
        self.product_dtype = np.float32

    def undamped(self, vectors: Array) -> Array:
        with tensor_cores(self.K.xp, enabled=self._has_activations):
            images = self._single.unchecked_times(vectors)
        self._has_activations = True
        return images

    def times(self, vectors: Array) -> Array:
        return without_overflow(self.undamped(vectors.astype(np.float32))) + self.damping * vectors


def rough_matrix(K: Any, exact: cg.DampedMatrix, columns: int) -> RoughMatrix | None:
    """Return the rough form of M, if K as the user gave it is a large float32 matrix AᵀA on a device."""
    if not (isinstance(K, GramMatrix) and is_device(K.xp) and K.dtype == np.float32):
        return None
    if K.costs.product * columns < _LEAST_WORK:
        return None
    return RoughMatrix(exact, K)


def suits(P: Approximation) -> bool:
    """Return whether P is a sample of rows, which leaves P⁻¹M without outlying eigenvalues.

    Rounding keeps bringing back the outliers that an iteration has dealt with. On small classifiers, rough
    products cost a sample up to 1.25 times the iterations, and the other preconditioners up to 3 times.
    """
    return P.method == SAMPLED.name


def iterate(
    M: RoughMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    b: Array,
    residual: Array,
    targets: Array,
) -> Iterator[cg.Step]:
    """Do as ``cg.iterate`` does for M·x = b, but end early if rough products turn out not to be enough."""
    reference_energies = np.zeros(len(targets))  # The largest rᵀP⁻¹r since r was replaced.
    interval = 0
    # Float32 may overflow, or look indefinite. If that is K's own fault, exact products will say so.
    with suppress(InputError):
        for step in cg.iterate(M, precondition, x, residual, targets):
            active = step.active
            interval += 1
            reference_energies[active] = np.maximum(reference_energies[active], step.energies)
            has_fallen = (step.energies < _REDUCTION**2 * reference_energies[active]).any()
            is_last = (step.norms <= targets[active]).all()
            if (has_fallen or interval == _LONGEST_INTERVAL) and not is_last:
                true_residuals = M.residual(b[:, active], M.agreed(x[:, active]))
                drift = true_residuals - step.residuals
                if (M.dot(drift, precondition(drift)) > _LARGEST_DRIFT**2 * step.energies).any():
                    return
                step.residuals[...] = true_residuals
                step.norms[...] = M.norms(true_residuals)
                reference_energies[:] = 0
                interval = 0
            yield step
