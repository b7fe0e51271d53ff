"""The sparse factorisation, and eigenpairs of sparse matrices, against dense algebra."""

import pickle
import zipfile

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator
from scipy.spatial import Delaunay

import gnopt
from gnopt.solvers import arpack
from gnopt.solvers.sparse import analysis
from tests.oracles import assert_close


def differences(*sides):
    """J for which JᵀJ is the Laplacian of a grid."""
    parts = []
    for axis, side in enumerate(sides):
        step = sp.eye_array(side - 1, side, k=1) - sp.eye_array(side - 1, side)
        before, after = (sp.eye_array(int(np.prod(part))) for part in (sides[:axis], sides[axis + 1 :]))
        parts.append(sp.kron(sp.kron(before, step), after))
    return sp.csr_array(sp.vstack(parts))


def edges(first, second, order):
    identity = sp.eye_array(order, format="csr")
    return identity[first] - identity[second]


def gram(J):
    return sp.csr_array(J.T @ J)


def with_intercept(J):
    return sp.csr_array(sp.hstack([np.ones((J.shape[0], 1)), J]))


def tree(order):
    return edges(np.arange(1, order), np.arange(order - 1) // 2, order)


def triangulation(order):
    corners = Delaunay(np.random.default_rng(0).random((order, 2))).simplices
    return edges(corners.ravel(), np.roll(corners, 1, axis=1).ravel(), order)


def random_graph(order):
    return edges(*np.random.default_rng(0).integers(order, size=(2, 4 * order)), order)


JACOBIANS = {
    "grid": lambda: differences(9, 13),
    "cube": lambda: differences(4, 5, 6),
    "tree": lambda: tree(100),
    "random": lambda: random_graph(90),
    "hub": lambda: with_intercept(differences(10, 12)),
    "pieces": lambda: sp.block_diag([differences(5, 5), sp.csr_array((1, 3)), tree(30)], format="csr"),
    "full": lambda: sp.csr_array(np.random.default_rng(0).standard_normal((50, 40))),
    "one": lambda: sp.csr_array([[2.0]]),
    "zero": lambda: sp.csr_array((2, 5)),
}


@pytest.mark.parametrize("given", [gram, gnopt.from_jacobian, lambda J: gram(J).astype(np.float32).tocoo()])
@pytest.mark.parametrize("name", JACOBIANS)
def test_the_factor_is_exact(name, given, rng, tmp_path):
    J = JACOBIANS[name]()
    K = given(J)
    dense = K.toarray().astype(float) if sp.issparse(K) else gram(J).toarray()
    identity = np.eye(len(dense))
    built = gnopt.approximate(K, damping=0.3, method="sparse")
    built.save(tmp_path / "P")
    loaded = gnopt.load_approximation(tmp_path / "P", expect=K)
    for P in (built, loaded, loaded.with_damping(0.01), pickle.loads(pickle.dumps(built))):
        damped = dense + P.damping * identity
        assert P.is_exact
        assert P.error < 1e-14
        assert_close(P @ identity, damped)
        assert_close(P.solve(damped), identity, 1e-9)
        assert P.logdet() == pytest.approx(np.linalg.slogdet(damped)[1], rel=1e-10)
    draws = built.sample(2000)
    energy = np.mean(draws * np.linalg.solve(dense + 0.3 * identity, draws))
    assert energy == pytest.approx(1, abs=6 / draws.size**0.5)


@pytest.mark.parametrize("given", [gram, gnopt.from_jacobian])
@pytest.mark.parametrize(
    "J", [differences(60, 70), with_intercept(differences(60, 70)), tree(20_000), triangulation(10_000)]
)
def test_little_fill_is_factorised(J, given, rng):
    b = rng.standard_normal(J.shape[1])
    solution = gnopt.solve(given(J), b, damping=1e-4)
    assert solution.method == "sparse"
    assert_close(J.T @ (J @ solution.x) + 1e-4 * solution.x, b, 1e-6)


@pytest.mark.parametrize("sides", [(30, 40), (60, 70)])
def test_a_grids_logdet_is_exact(sides):
    down, across = (2 - 2 * np.cos(np.pi * np.arange(side) / side) for side in sides)
    found = gnopt.logdet(gram(differences(*sides)), damping=1e-3)
    assert (found.method, found.error) == ("sparse", 0)
    assert found.value == pytest.approx(np.log(down[:, None] + across + 1e-3).sum(), rel=1e-11)


@pytest.mark.parametrize("J", [differences(40, 40, 40), random_graph(10_000)])
def test_huge_fill_is_not_even_ordered(J, rng, monkeypatch):
    monkeypatch.delattr(analysis, "spilu")
    assert gnopt.solve(gram(J), rng.standard_normal(J.shape[1]), damping=1e-3).method in ("cg", "diagonal")


def test_what_cannot_fit_is_refused():
    with pytest.raises(gnopt.BudgetError, match="fills in to about"):
        gnopt.approximate(gram(random_graph(10_000)), damping=1, method="sparse", max_bytes=5e6)
    with pytest.raises(gnopt.BudgetError, match="fills in to at least"):
        gnopt.approximate(gram(differences(14, 14, 14)), damping=1, method="sparse", max_bytes=1e6)
    dense_row = gnopt.from_jacobian(sp.csr_array(np.ones((1, 10**6))))
    with pytest.raises(gnopt.BudgetError, match="forming K"):
        gnopt.approximate(dense_row, damping=1, method="sparse")


def test_matrices_that_have_no_factor(rng):
    K = gram(differences(30, 30))
    with pytest.raises(gnopt.InputError, match="needs a sparse matrix"):
        gnopt.approximate(np.eye(3), damping=1, method="sparse")
    with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
        gnopt.approximate(K - sp.eye_array(900), damping=0.1, method="sparse")
    with pytest.raises(gnopt.InputError, match="singular"):
        gnopt.logdet(K, damping=0)
    consistent = K @ rng.standard_normal(900)
    assert_close(K @ gnopt.solve(K, consistent, damping=0, method="sparse").x, consistent, 1e-5)


@pytest.mark.parametrize("name", ["ordering", "matrix/indices", "factor/counts", "factor/indices"])
def test_a_file_with_impossible_indices_is_refused(name, tmp_path):
    gnopt.approximate(gram(differences(4, 4)), damping=1, method="sparse").save(tmp_path / "P")
    with zipfile.ZipFile(tmp_path / "P") as old, zipfile.ZipFile(tmp_path / "Q", "w") as new:
        for member in old.namelist():
            content = old.read(member)
            if member == f"sparse/{name}.npy":
                wrong = 16 if name.startswith("factor") else 15
                content = content[:-120] + np.full(15, wrong, "<i8").tobytes()
            new.writestr(member, content)
    with pytest.raises(gnopt.FormatError, match="damaged"):
        gnopt.load_approximation(tmp_path / "Q")


@pytest.mark.parametrize("given", [sp.csr_array, aslinearoperator])
@pytest.mark.parametrize("scale", [1, -1, 1e-150, 1e150])
@pytest.mark.parametrize("copies", [1, 2, 5])
def test_repeated_eigenvalues_are_all_found(copies, scale, given):
    spectrum = np.concatenate([np.repeat([3.0, 2.5], copies), [2.2, 2.1, 2, 1.9], np.linspace(0, 1, 400)])
    spectrum = spectrum - 4 if scale == -1 else spectrum * scale
    values, vectors = gnopt.eigenpairs(given(sp.diags_array(spectrum)), 6)
    np.testing.assert_allclose(values, spectrum[:6], rtol=1e-10)
    assert_close(vectors.T @ vectors, np.eye(6))
    assert_close(spectrum[:, None] * vectors / values, vectors, 1e-7)


@pytest.mark.parametrize(("shift", "is_below"), [(1.5, True), (1.999, False), (0.99, False)])
def test_the_search_for_a_missed_copy(shift, is_below, rng):
    spectrum = np.append([3, 2 if shift > 1.9 else 1], np.linspace(0, 1, 300))
    found = np.eye(302, 1)
    assert arpack._is_all_below(shift, lambda v: spectrum * v, found, 1000, rng) == is_below
