"""Iterations with K in float32, kept on course by residuals in float64.

Such a *rough* product takes under half the time of an exact one on a CPU. On a GPU it is taken in TF32, which
is several times as fast, and right to three or four digits. Its errors make the recurrence's residual drift
from b − Mx. So the true residual replaces it at intervals, while the drift is still small. The direction is
kept, so convergence is hardly slower than with exact products.

The drift is about a fixed share of the largest residual since the last replacement. Each replacement measures
that share, which says how far the residual may fall before the next. If it is large, M is too ill-conditioned
for rough products, and the solve goes on without them. Sizes are taken in the norm of P⁻¹, since most of the
drift is along K's top eigenvectors, where P undoes it.

Van der Vorst and Ye, "Residual replacement strategies for Krylov subspace iterative methods for the
convergence of true residuals", 2000.
Clark, Babich, Barros, Brower and Rebbi, "Solving lattice QCD systems of equations using mixed precision
solvers on GPUs", 2010.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, is_device, tensor_cores, tuned
from gnopt.errors import InputError
from gnopt.matrices.base import without_overflow
from gnopt.matrices.gram import GramMatrix
from gnopt.solvers import cg
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.kronecker import KRONECKER, UNITS
from gnopt.solvers.rows import SAMPLED
from gnopt.solvers.woodbury import Woodbury

_LEAST_HOST_WORK = 5e7
"""A product of fewer multiply-adds takes a millisecond or two, mostly in Python, whatever the precision."""

_LEAST_DEVICE_WORK = 5e10
"""An H100 does so many multiply-adds in float64 in about 3 ms. Launching a product takes over 1 ms in any
precision, so a smaller one gains too little to pay for the further iterations."""

_DAMPINGS = (1e-15, 1e15)
"""With λ between these, all that matters of K and of P⁻¹r is well within the range of float32."""

_FLOAT32_DRIFT = 1e-4
_TF32_DRIFT = 3e-3
"""The share that is assumed until one has been measured. In float32, trained networks had 4e-7 to about
this."""

_HARMLESS_DRIFT = 0.15
"""The residual is replaced once the drift is expected to be this share of it."""

_LARGEST_DRIFT = 0.5
"""A recurrence that is wrong by more than this share of its residual has lost its way, and starts anew."""

_HOPELESS_DRIFT = 0.03
"""With a larger share, the residual would have to be replaced each time that it has fallen to a third."""

_LARGEST_SHIFT = 1e4
"""In K's null space, a sample with the shift μ leaves P⁻¹M the eigenvalue λ/μ, which is an outlier too.
Float32 took a fifth more iterations with μ = 4,000 λ, and three times as many with 10⁶ λ."""

_LONGEST_INTERVAL = 25
"""A recurrence that stalls never falls far enough, so it is checked after so many iterations anyway."""

_MEASURED_COLUMNS = 16
"""All columns drift by about the same share, and measuring one costs half an iteration."""


class RoughMatrix(cg.DampedMatrix):
    """M with rough products by ``single``, which is K in float32. ``residual`` is still exact.

    ``drift`` is the error that they leave in a recurrence's residual, as a share of its largest value.
    """

    def __init__(self, exact: cg.DampedMatrix, single: GramMatrix) -> None:
        super().__init__(exact.K, exact.damping)
        self.single = single
        self.drift = tuned(single.xp, host=_FLOAT32_DRIFT, device=_TF32_DRIFT)
        self._has_activations = False
        self.product_dtype = np.float32

    def undamped(self, vectors: Array) -> Array:
        with self._precision(), np.errstate(all="ignore"):
            images = self.single.unchecked_times(vectors)
        self._has_activations = True
        return images

    def times(self, vectors: Array) -> Array:
        return without_overflow(self.undamped(vectors.astype(np.float32))) + self.damping * vectors

    def suits(self, P: Approximation, is_trial: bool) -> bool:
        """Return whether rough products are likely to save time with P, which may be only on trial.

        Rounding keeps bringing back the outlying eigenvalues of P⁻¹M that an iteration has dealt with. On a
        classifier, float32 doubles the plain iterations, and TF32 can triple those of most preconditioners.
        So P must leave no outliers, as a sample of rows does, or a layer's blocks where all rows are alike.
        """
        if not self.drift <= _HOPELESS_DRIFT:
            return False
        if P.built_by.is_identity:  # A trial goes on only if it converges quickly.
            return is_trial
        if P.method in (UNITS.name, KRONECKER.name):
            return self.single.jacobian.has_even_rows and not is_device(self.K.xp)
        if not isinstance(P, Woodbury) or P.method != SAMPLED.name:
            return False
        return P.shift <= _LARGEST_SHIFT * self.damping

    def _precision(self) -> AbstractContextManager[None]:
        # K keeps the activations of its first product for all later ones, so those must not be in TF32.
        if is_device(self.K.xp) and self._has_activations:
            return tensor_cores(self.K.xp, enabled=True)
        return nullcontext()


def rough_matrix(K: Any, exact: cg.DampedMatrix, columns: int) -> RoughMatrix | None:
    """Return the rough form of M, if K as the user gave it is a large matrix AᵀA that can work in float32."""
    if not isinstance(K, GramMatrix) or not _DAMPINGS[0] <= exact.damping <= _DAMPINGS[1]:
        return None
    if K.costs.product * columns < tuned(K.xp, host=_LEAST_HOST_WORK, device=_LEAST_DEVICE_WORK):
        return None
    single = K.rough_twin()
    if single is None:
        return None
    return RoughMatrix(exact, single)


def iterate(
    recurrence: Callable[..., Iterator[cg.Step]],
    M: RoughMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    b: Array,
    residual: Array,
    targets: Array,
    most_steps: int = 0,
) -> Iterator[cg.Step]:
    """Run a ``recurrence`` such as ``cg.iterate`` for M·x = b, but end early if it loses its way."""
    largest_energies = np.zeros(len(targets))  # Of rᵀP⁻¹r, since r was replaced.
    interval = 0
    try:
        for step in recurrence(M, precondition, x, residual, targets, most_steps):
            active = step.active
            energies = np.array([*(record.energies for record in step.earlier), step.energies])
            interval += len(energies)
            largest_energies[active] = np.maximum(largest_energies[active], energies.max(axis=0))
            expected_drifts = M.drift**2 * largest_energies[active]
            lowest_energies = step.energies
            if step.earlier:  # The next chance comes only after another such run.
                lowest_energies = step.energies * (step.energies / energies.max())
            is_unfinished = step.norms > targets[active]  # A block goes on with columns that are finished.
            is_due = (expected_drifts > _HARMLESS_DRIFT**2 * lowest_energies)[is_unfinished].any()
            if (is_due or interval >= _LONGEST_INTERVAL) and is_unfinished.any():
                measured = np.flatnonzero(is_unfinished)[:_MEASURED_COLUMNS]
                drifts = _replace_residuals(M, precondition, step, x, b, measured)
                M.drift = float(np.sqrt(abs(drifts / largest_energies[active[measured]]).max()))
                if not (drifts <= _LARGEST_DRIFT**2 * step.energies[measured]).all():
                    yield step
                    return
                largest_energies[:] = 0
                interval = 0
            yield step
    except InputError:
        # Float32 may overflow, or look indefinite. If that is K's own fault, exact products will say so.
        M.drift = np.inf


def _replace_residuals(
    M: RoughMatrix,
    precondition: Callable[[Array], Array],
    step: cg.Step,
    x: Array,
    b: Array,
    measured: Indices,
) -> Array:
    """Write the true residuals into the step. Return eᵀP⁻¹e for each ``measured`` column's error e."""
    active_x = x[:, step.active]
    if not step.is_entrywise:
        active_x = M.agreed(active_x)
    true_residuals = M.residual(b[:, step.active], active_x)
    errors = true_residuals[:, measured] - step.residuals[:, measured]
    step.residuals[...] = true_residuals
    step.norms[...] = np.sqrt(M.dot_of_agreed(true_residuals, true_residuals))
    return M.dot(errors, precondition(errors))
