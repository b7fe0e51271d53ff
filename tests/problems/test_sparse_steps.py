"""Sparse steps, against dense algebra."""

from functools import cache

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.linalg import norm

from gnopt.optimize.sparse import cholesky, normal, square, system
from gnopt.optimize.sparse.system import UNDAMPED, SparseSolver, SparseSystem, canonical
from tests.problems import sparse_patterns as patterns
from tests.problems.sparse_patterns import PATTERNS


@cache
def example(name):
    """Return A with columns in very different units, their norms, and a right side."""
    rng = np.random.default_rng(0)
    A = PATTERNS[name](rng)
    A = canonical(A @ scipy.sparse.diags_array(10 ** rng.uniform(-3, 3, A.shape[1])))
    return A, scipy.sparse.linalg.norm(A, axis=0), rng.standard_normal(A.shape[0])


def step(A, b, damping, solver=None, free=None):
    A = canonical(A)
    norms = scipy.sparse.linalg.norm(A, axis=0)
    free = np.ones(A.shape[1], bool) if free is None else free
    return SparseSystem(solver or SparseSolver(A), A, norms, free).solve(b, damping * norms**2, 1e-14)


def dense_change(A, b, damping):
    """Return Av for the best step, which unlike v is unique."""
    norms = scipy.sparse.linalg.norm(A, axis=0)
    scaled = A.toarray() / np.where(norms > 0, norms, 1)
    if damping > UNDAMPED:
        return scaled @ np.linalg.solve(scaled.T @ scaled + damping * np.eye(len(norms)), -scaled.T @ b)
    return scaled @ scipy.linalg.lstsq(scaled, -b, cond=1e-11, lapack_driver="gelsy")[0]


@pytest.mark.parametrize("damping", [UNDAMPED, 1e-3])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_step_is_that_of_dense_algebra(name, damping):
    A, norms, b = example(name)
    v = step(A, b, damping)
    assert norm(A @ v - dense_change(A, b, damping)) < 1e-6 * norm(b)
    assert norm(norms * v) < 1e4 * norm(b)


@pytest.mark.parametrize("name", ["chain of cameras", "random graph", "dense row", "square mesh"])
def test_a_factor_that_does_not_fit_gives_way_to_iterations(name, monkeypatch):
    monkeypatch.setattr(normal, "memory_share", lambda: 1000)
    monkeypatch.setattr(square, "memory_share", lambda: 1000)
    A, _, b = example(name)
    solver = SparseSolver(A)
    assert norm(A @ step(A, b, 1e-3, solver) - dense_change(A, b, 1e-3)) < 1e-6 * norm(b)
    assert not solver.normal.is_whole


def test_an_old_factor_serves_a_new_system_with_other_free_columns(monkeypatch):
    A, _, b = example("mesh in space")
    solver = SparseSolver(A)
    step(A, b, 1e-3, solver)
    monkeypatch.setattr(solver.normal, "works", lambda: [1e12])
    monkeypatch.setattr(solver.normal, "factorize", None)
    free = np.arange(A.shape[1]) % 50 > 0
    v = step(A, b, 2e-3, solver, free)
    assert not v[~free].any()
    assert norm(A @ v - dense_change(A[:, free], b, 2e-3)) < 1e-6 * norm(b)


@pytest.mark.parametrize("name", ["scene", "plane mesh", "square mesh"])
def test_a_changing_free_set_keeps_the_analysis(name, monkeypatch):
    analysed = []
    analyse = system.NormalEquations
    monkeypatch.setattr(system, "NormalEquations", lambda *args: analysed.append(args) or analyse(*args))
    A, _, b = example(name)
    solver = SparseSolver(A)
    for period in (3, 7):
        free = np.arange(A.shape[1]) % period > 0
        v = step(A, b, UNDAMPED, solver, free)
        assert not v[~free].any()
        assert norm(A @ v - dense_change(A[:, free], b, UNDAMPED)) < 1e-6 * norm(b)
    assert len(analysed) == 1


@pytest.mark.parametrize(
    ("name", "reduced_order"),
    [("scene", 36), ("shuffled scene", 36), ("shared focal length", 37), ("crossed effects", 21)],
)
def test_blocks_are_found_wherever_their_columns_lie(name, reduced_order):
    A, _, b = example(name)
    solver = SparseSolver(A)
    step(A, b, 1e-3, solver)
    assert isinstance(solver.normal.whole, cholesky.DenseCholesky)
    assert solver.normal.whole.entries == reduced_order**2


@pytest.mark.parametrize(
    ("A", "kind"),
    [
        (patterns.differences(5000), cholesky.BandedCholesky),
        (patterns.differences(70, 70), cholesky.SparseCholesky),
        (patterns.with_dense_row(patterns.differences(70, 70)), cholesky.SparseCholesky),
    ],
)
def test_the_factor_stays_sparse(A, kind):
    solver = SparseSolver(canonical(A))
    step(A, np.ones(A.shape[0]), 1e-3, solver)
    assert isinstance(solver.normal.whole, kind)
    assert solver.normal.whole.entries < 30 * A.shape[1]


@pytest.mark.parametrize("extra_rows", [0, 1])
def test_digits_that_the_normal_equations_lose_are_restored(extra_rows):
    count = 50_000  # The condition number is 10⁹.
    A = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(count, count), format="csr")
    A = scipy.sparse.vstack([A, A[:extra_rows]], "csr")
    solution = np.sin(np.pi * np.arange(1, count + 1) / (count + 1))
    assert abs(step(A, -A @ solution, UNDAMPED) - solution).max() < 1e-5


@pytest.mark.parametrize("kind", ["dense", "banded", "sparse"])
def test_a_matrix_that_is_not_definite_is_reported(kind):
    triangle = scipy.sparse.csc_array(np.triu(np.ones((2, 2))))
    factor = {
        "dense": cholesky.DenseCholesky(triangle),
        "banded": cholesky.BandedCholesky(triangle, np.arange(2)),
        "sparse": cholesky.SparseCholesky(triangle, np.ones(2)),
    }[kind]
    assert factor.factorize(np.array([1.0, 1.0, 1.0])) is None
    assert factor.factorize(np.array([2.0, 1.0, 2.0])).prod() == pytest.approx(3)
    assert factor.factorize(np.array([1.0, 1.0, 1.0])) is None
    assert factor.factorize(np.array([1.0, 2.0, 1.0])) is None
