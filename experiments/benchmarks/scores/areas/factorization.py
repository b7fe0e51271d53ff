"""The time for a low-rank fit to come near its lowest objective, beside alternating least squares."""

import numpy as np

import gnopt
from scores.contest import Contest, require_at_most
from scores.matrices import ratings
from scores.rows import row

PENALTY = 1.0
NOISE = 0.3
MOST_SWEEPS = 30

NEAR = 1.001
"""The target is this multiple of the objective after that many sweeps."""


def objective(X, U, V):
    cells = X.tocoo()
    residuals = np.einsum("ij,ij->i", U[cells.row], V[cells.col]) - cells.data
    return (residuals @ residuals + PENALTY * (np.sum(U**2) + np.sum(V**2))) / 2


def best_rows(X, pattern, fixed):
    """Solve each row's normal equations, with the other side's factor ``fixed``."""
    rank = fixed.shape[1]
    outer_products = (fixed[:, :, None] * fixed[:, None]).reshape(len(fixed), -1)
    grams = (pattern @ outer_products).reshape(-1, rank, rank) + PENALTY * np.eye(rank)
    return np.linalg.solve(grams, (X @ fixed)[:, :, None])[:, :, 0]


def alternating_fits(X, rank, sweeps):
    """U and V after each sweep."""
    pattern = (X != 0).astype(float)
    V = np.random.default_rng(0).normal(0, 0.1, (X.shape[1], rank))
    fits = []
    for _ in range(sweeps):
        U = best_rows(X, pattern, V)
        V = best_rows(X.T, pattern.T, U)
        # Both factors have the same norm at a minimum, which sweeps alone approach slowly.
        balance = np.sqrt(np.linalg.norm(U) / np.linalg.norm(V))
        V *= balance
        fits.append((U / balance, V))
    return fits


@row("factorize", dtypes=("float64",))
def factorize(case):
    rows, cols, rank = case.draw(
        "factors", small=[(150, 300), (100, 200), (2, 4)], large=[(2000, 4000), (800, 1500), (5, 8)]
    )
    X = ratings(case, (rows, cols), 5 * rank * (rows + cols))
    cells = X.tocoo()
    truth = case.normal("U", rows, rank)[cells.row] * case.normal("V", cols, rank)[cells.col]
    X.data = truth.sum(1) + NOISE * case.normal("noise", X.nnz)

    values = np.array([objective(X, *fit) for fit in alternating_fits(X, rank, MOST_SWEEPS)])
    target = NEAR * values[-1]
    sweeps = 1 + np.argmax(values <= target)

    def own():
        fit = gnopt.factorize(X, rank, regularization=PENALTY, callback=lambda step: step.value <= target)
        return fit.U, fit.V

    def check(*fits):
        require_at_most(max(objective(X, *fit) for fit in fits), target, "the objective")

    peers = {"alternating least squares": lambda: alternating_fits(X, rank, sweeps)[-1]}
    return Contest(own, peers, check, f"{rows:,} × {cols:,}, {X.nnz:,} cells, rank {rank}")
