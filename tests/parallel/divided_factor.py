"""Run by test_calls.py under mpiexec: the divided factor beside dense algebra, on several grids."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from mpi4py import MPI

import gnopt
from gnopt.parallel import communicator
from gnopt.solvers.bands import Bands
from gnopt.solvers.divided_cholesky import factorized, pivots_of
from gnopt.solvers.strips import Triangle
from tests.oracles import assert_close

comm = communicator(MPI.COMM_WORLD)
rng = np.random.default_rng(0)
gnopt.solvers.bands._PANEL_HEIGHT = 30


def divided(S, height=None):
    """Below the diagonal it holds NaN, which nothing may read."""
    bands = Bands(len(S), comm, height)
    upper = np.where(np.tri(len(S), k=-1, dtype=bool), np.nan, S).astype(S.dtype)
    return Triangle.of_rows(bands, upper[bands.mine])


def saved_rows(factor):
    return np.concatenate([comm.sum(chunk) for chunk in factor.to_arrays()["cholesky/factor"].chunks])


def check_against_dense_algebra(order, height):
    root = rng.standard_normal((order, order // 2 + 1))
    S = root @ root.T
    M = S + 0.1 * np.eye(order)
    L = np.linalg.cholesky(M)
    b = rng.standard_normal((order, 2))

    factor = factorized(divided(S, height), 3.0).refactored(0.1)
    assert_close(factor.solve(b), np.linalg.solve(M, b), 1e-10)
    assert_close(factor.whiten(b), np.linalg.solve(L, b), 1e-10)
    assert_close(factor.color(b), L @ b, 1e-10)
    assert_close(factor.product(b), M @ b, 1e-13)
    assert_close(factor.pivots(), L.diagonal() ** 2, 1e-10)
    assert_close(pivots_of(divided(S, height), 0.1), L.diagonal() ** 2, 1e-10)
    assert_close(saved_rows(factor), L + np.triu(S, 1), 1e-10)

    scales = 1 + rng.random(order)
    scaled = scales[:, None] * S * scales + np.eye(order)
    assert_close(factor.rescaled(scales, 1.0).solve(b), np.linalg.solve(scaled, b), 1e-10)
    indices = rng.permutation(order)[: order // 2 + 1]
    principal = factorized(divided(S, height).principal(indices), 0.1)
    assert principal.logdet() == pytest.approx(np.linalg.slogdet(M[np.ix_(indices, indices)])[1])


def check_ill_conditioning():
    """With a condition number of 10¹², the Woodbury identity loses no more digits than it does to LAPACK.

    Neighbouring rows that are nearly alike are the worst case for an inverse factor.
    """
    B = np.exp(-20 * (np.sort(rng.random(90))[:, None] - rng.random(120)) ** 2)
    S = B @ B.T
    shift = 1e-12 * np.trace(S)
    _, singular_values, Vt = np.linalg.svd(B)
    root = Vt.T * np.sqrt(np.pad(singular_values**2, (0, 30)) + shift)  # Of P = BᵀB + shift·I.
    images = B @ root

    def error(forms):
        """Return that of rootᵀ·P⁻¹·root, which is I."""
        return np.linalg.norm((root.T @ root - forms) / shift - np.eye(120), 2)

    def error_of(solve):
        return np.linalg.norm(root.T @ (root - B.T @ solve(images)) / shift - np.eye(120), 2)

    factor = factorized(divided(S), shift)
    bands = Bands(90, comm)
    lapack = scipy.linalg.cho_factor(S + shift * np.eye(90))
    allowed = 30 * error_of(lambda b: scipy.linalg.cho_solve(lapack, b))
    assert allowed < 0.03
    assert factor.jitter == 0
    assert error_of(factor.solve) < allowed
    assert error(factor.group_forms(images, 120)[0]) < allowed
    for harmless in np.logspace(-3, 4, 29):
        quick = factor.quick_solver(harmless * shift)
        assert error_of(lambda b, quick=quick: bands.joined(quick(b[bands.mine]))) < allowed + 2 * harmless
    assert factor.quick_solver(1e-3 * shift) != factor.quick_solver(1e4 * shift)

    assert factorized(divided(S.astype(np.float32)), 1e-10).jitter > 0
    with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
        factorized(divided(S - 0.01 * np.eye(90)), 1e-10)


def check_memory(order=1000, panel_height=200):
    """Besides its rows of the factor, a rank holds two copies of a panel, and some of its corner."""
    factor = factorized(divided(np.eye(order), height=25), 1.0)
    with mock.patch("gnopt.solvers.bands._PANEL_HEIGHT", panel_height):
        tracemalloc.start()
        factor.refactored(2.0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < factor.nbytes / 2 + 2.5 * 8 * panel_height * order


widths = [width for width in range(1, comm.size + 1) if comm.size % width == 0]
for width, (order, height) in itertools.product(widths, [(1, None), (19, None), (101, 7)]):
    with mock.patch("gnopt.solvers.grid.grid_width", return_value=width):
        check_against_dense_algebra(order, height)
check_ill_conditioning()
check_memory()
print("finished")
