"""(K + λI)⁻¹ for many right-hand sides, with one preconditioner that is built at the first need."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import root_scalar

from gnopt.backend import Array, batches, dots, to_host
from gnopt.errors import ConvergenceError, InputError
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, gaussian
from gnopt.solvers.logdet import SMALL, LogDeterminant, logdet
from gnopt.solvers.solve import approximate, solve

ENTRIES_AT_ONCE = 1 << 24
_PROBES = 16


@dataclass
class Inverse:
    """Unless ``form`` is ``"full"``, that approximation stands in for K + λI."""

    K: Matrix
    damping: float
    form: str
    max_bytes: float | None
    seed: int
    P: Approximation | None = None

    def solved(self, B: Array, rtol: float) -> Array:
        if (P := self.trusted()) is not None:
            return P.solve(B)
        pieces = []
        for part in batches(B.shape[1], ENTRIES_AT_ONCE // len(B)):
            options: dict[str, Any] = {
                "preconditioner": self.P,
                "max_bytes": self.max_bytes,
                "seed": self.seed,
            }
            solution = solve(self.K, B[:, part], damping=self.damping, rtol=rtol, **options)
            self.P = None if solution.method == "cg" else solution.preconditioner
            pieces.append(solution.x)
        return self.K.xp.hstack(pieces)

    def forms(self, B: Array, size: int, rtol: float) -> Array:
        """Cᵀ(K + λI)⁻¹C for each ``size`` adjacent columns C of B, stacked, with diagonals right to ``rtol``.

        For any x with residual r, bᵀx + xᵀr falls short of bᵀ(K + λI)⁻¹b by at most ‖r‖²/λ. So the solves
        need only half of the digits, and the result is certain.
        """
        x, residual = self.solved(B, rtol**0.5 / 10), self.K.xp.zeros_like(B)
        unsure = np.arange(B.shape[1] if self.trusted() is None else 0)
        for _ in range(4):
            if len(unsure):
                residual[:, unsure] = B[:, unsure] - self.K @ x[:, unsure] - self.damping * x[:, unsure]
            allowed, found = (to_host(dots(a, b, -2)) for a, b in [(x, B + residual), (residual, residual)])
            ratios = self.K.comm.decide(
                rtol * self.damping * abs(allowed) / np.where(found > 0, found, np.nan)
            )
            if not len(unsure := np.flatnonzero(ratios < 1)):
                b, x, r = (side.T.reshape(-1, size, len(B)) for side in (B, x, residual))
                both = b @ x.mT + x @ r.mT
                return (both + both.mT) / 2
            x[:, unsure] += self.solved(residual[:, unsure], max(ratios[unsure].min() ** 0.5 / 2, 1e-6))
        raise ConvergenceError(
            f"rounding keeps the variances from rtol={rtol:g}; raise that, or the prior precision"
        )

    def logdet(self, probes: int) -> LogDeterminant:
        if (P := self.trusted()) is not None:
            return LogDeterminant(P.logdet(), 0.0, P.method)
        return logdet(
            self.K,
            damping=self.damping,
            preconditioner=self.P,
            probes=probes,
            max_bytes=self.max_bytes,
            seed=self.seed,
        )

    def balanced_damping(self, size: float) -> float:
        """The λ at which the effective dimension, tr K(K + λI)⁻¹, is λ·``size``. There is only one."""
        K, order = self.K, self.K.shape[0]
        if self.form != "full":
            spectrum = self.trusted().values
        else:
            spectrum = K.xp.linalg.eigh(K[:, :])[0] if order <= SMALL else None
        images: Array = (
            curvature_draws(K, np.random.default_rng(self.seed), _PROBES) if spectrum is None else None
        )

        def dimension(damping: float) -> float:
            if spectrum is not None:
                return float((abs(spectrum) / (abs(spectrum) + damping)).sum())
            # The mean of bᵀ(K + λI)⁻¹b for b from N(0, K), in a form in which x's error enters squared.
            x = Inverse(K, damping, "full", self.max_bytes, self.seed).solved(images, 1e-4)
            return float((x * (2 * images - K @ x - damping * x)).sum()) / _PROBES

        def imbalance(logarithm: float) -> float:
            found = self.K.comm.decide(dimension(float(np.exp(logarithm))))
            if not (found > 0 and size > 0):
                raise InputError(
                    "the evidence has no maximum, since the parameters or their effects are all zero"
                )
            return logarithm + np.log(size / found)

        start = np.log(self.damping)
        root = root_scalar(
            imbalance, x0=start, x1=start + 1, method="secant", xtol=0.02 if spectrum is None else 1e-9
        )
        if not root.converged:
            raise ConvergenceError("the search for the prior precision did not converge")
        return float(np.exp(root.root))

    def trusted(self) -> Any:
        """The approximation that was asked for, or a whole Cholesky factor. Neither needs iterations."""
        if self.P is None and (self.form != "full" or self.K.shape[0] <= SMALL):
            method = "direct" if self.form == "full" else self.form
            self.P = approximate(
                self.K, damping=self.damping, method=method, max_bytes=self.max_bytes, seed=self.seed
            )
        self.P = self.P and self.P.with_damping(self.damping)
        return (
            self.P
            if self.P and (self.form != "full" or (self.P.method == "direct" and self.P.is_exact))
            else None
        )


def curvature_draws(K: Matrix, rng: np.random.Generator, count: int) -> Array:
    """Columns from N(0, K), as Aᵀ times standard normal ones. Each rank draws for its own rows."""
    assert K.jacobian is not None
    draws = gaussian(K, rng.spawn(K.comm.size)[K.comm.rank], K.jacobian.shape[0], count)
    return K.comm.broadcast(K.comm.sum(K.jacobian.apply_transpose(draws)))
