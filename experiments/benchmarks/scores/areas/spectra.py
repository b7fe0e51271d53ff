"""Eigenpairs, log-determinants and spectral densities, for models and for given matrices."""

import numpy as np
import scipy.linalg
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from threadpoolctl import threadpool_limits

import gnopt
from scores.contest import Contest, require_at_most, require_close
from scores.matrices import kernel_entries, sparse_jacobian, whole
from scores.models import MAIN_MODELS, classifier
from scores.plain import lanczos_rules
from scores.rows import row

PAIRS = 6
RTOL = 1e-8
DAMPING = 1e-2
PROBES = 4
STEPS = 32

STANDARD_ERRORS = 10
"""Two estimates may differ by this many of their standard errors, which few probes give only roughly."""


def given_matrix(case):
    if case.variant == "array":
        return whole(*kernel_entries(case))
    J = sparse_jacobian(case)
    return (J.T @ J).tocsr()


def by_arpack(operator):
    return eigsh(operator, PAIRS, which="LA", tol=RTOL, rng=0)[0][::-1]


def same_eigenvalues(own, peer):
    require_close(own, peer, 10 * RTOL)


@row(f"{PAIRS} eigenpairs of a model", MAIN_MODELS[:3])
def model_eigenpairs(case):
    model = classifier(case, is_iterated=True)

    def peer():
        graphs = model.in_float64.graphs()
        shape = (model.size, model.size)
        operator = LinearOperator(shape, lambda v: graphs.product(torch.from_numpy(v)).numpy(), dtype=float)
        with threadpool_limits({"libscipy_openblas": 1}):  # Its idle threads would spin against PyTorch's.
            return by_arpack(operator)

    peers = {"ARPACK on PyTorch's kept graphs": peer}
    return Contest(lambda: gnopt.eigenpairs(model.matrix(), PAIRS)[0], peers, same_eigenvalues, model.note)


@row(f"{PAIRS} eigenpairs", ["array", "sparse array"])
def eigenpairs(case):
    K = given_matrix(case)
    peers = {"ARPACK": lambda: by_arpack(K.astype(float, copy=False))}
    return Contest(lambda: gnopt.eigenpairs(K, PAIRS)[0], peers, same_eigenvalues, f"order {K.shape[0]:,}")


def signs(case, order):
    return np.sign(case.normal("probes", PROBES, order))


def require_consistent(value, error, rules, function):
    """Compare an estimate of the mean of ``function`` over the eigenvalues with that of the peer's rules."""
    nodes, weights = rules
    estimates = (weights * function(nodes)).sum(1)
    spread = error + estimates.std(ddof=1) / np.sqrt(len(estimates))
    require_at_most(abs(value - estimates.mean()), STANDARD_ERRORS * spread, "the difference")


def lanczos_peers(case, model):
    starts = torch.from_numpy(signs(case, model.size))

    def singly():
        product = model.graphs().product
        return lanczos_rules(lambda rows: torch.stack([product(v) for v in rows]), starts, STEPS)

    return {
        "Lanczos on PyTorch's kept graphs": singly,
        "Lanczos on PyTorch's kept graphs, batched": lambda: lanczos_rules(
            model.graphs().product, starts, STEPS
        ),
    }


@row("logdet of a model", MAIN_MODELS[:2])
def model_logdet(case):
    model = classifier(case, is_iterated=True)

    def check(own, rules):
        require_consistent(
            own.value / model.size, own.error / model.size, rules, lambda x: np.log(x + DAMPING)
        )

    def own():
        return gnopt.logdet(model.matrix(), damping=DAMPING, probes=PROBES)

    return Contest(own, lanczos_peers(case, model), check, model.note)


@row("logdet", ["array"])
def logdet(case):
    K = given_matrix(case)

    def by_cholesky():
        factor, _ = scipy.linalg.cho_factor((K + DAMPING * np.eye(len(K))).T, overwrite_a=True)
        return 2 * np.log(factor.diagonal()).sum()

    return Contest(
        lambda: gnopt.logdet(K, damping=DAMPING).value, {"LAPACK": by_cholesky}, note=f"order {len(K):,}"
    )


def same_mean_eigenvalue(density, rules):
    mean = density.mean(np.positive)
    require_consistent(mean, mean.error, rules, np.positive)


@row("spectral_density of a model", MAIN_MODELS[:3])
def model_density(case):
    model = classifier(case, is_iterated=True)

    def own():
        return gnopt.spectral_density(model.matrix(), probes=PROBES, steps=STEPS)

    return Contest(own, lanczos_peers(case, model), same_mean_eigenvalue, model.note)


@row("spectral_density", ["array", "sparse array"])
def density(case):
    K = given_matrix(case)
    starts = signs(case, K.shape[0])
    peers = {"Lanczos in NumPy": lambda: lanczos_rules(lambda rows: rows @ K, starts, STEPS)}

    def own():
        return gnopt.spectral_density(K, probes=PROBES, steps=STEPS)

    return Contest(own, peers, same_mean_eigenvalue, f"order {K.shape[0]:,}")
