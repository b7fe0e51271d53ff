"""Every solver with every kind of matrix on the device, against dense answers."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import gnopt
from gnopt import nn
from gnopt.solvers import mixed_precision
from gnopt.solvers.methods import METHODS
from gnopt.solvers.mixed_precision import RoughMatrix
from tests.contract.checks import assert_close, device_operator, device_sparse, fetched
from tests.oracles import dense_gauss_newton, dense_jacobian, mlp
from tests.solvers.cases import GIVEN, jacobian

NETWORKS = {
    "network": mlp(12, 10, 3),
    "autoencoder": mlp(12, 4, 20, last=nn.Sigmoid),
    "float32": mlp(12, 10, 3, dtype=np.float32),
}


def problem(kind, case, xp):
    if kind in NETWORKS:
        X = np.random.default_rng(0).standard_normal((16, 12)) * (np.arange(12) > 1) * (case != "zero")
        return gnopt.gauss_newton(NETWORKS[kind], xp.asarray(X)), dense_gauss_newton(NETWORKS[kind], X)
    J = jacobian(case)
    dense = J.T @ J
    makers = {
        "array": lambda: xp.asarray(dense),
        "sparse": lambda: device_sparse(scipy.sparse.csr_array(dense)),
        "operator": lambda: device_operator(xp.asarray(dense)),
        "entries": lambda: gnopt.from_entries(lambda i, j: xp.asarray(dense)[np.ix_(i, j)], len(dense)),
        "jacobian": lambda: gnopt.from_jacobian(xp.asarray(J)),
        "sparse jacobian": lambda: gnopt.from_jacobian(device_sparse(scipy.sparse.csr_array(J))),
        "operator jacobian": lambda: gnopt.from_jacobian(device_operator(xp.asarray(J))),
    }
    return makers[kind](), dense


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        (kind, "zero columns")
        for kind in [*NETWORKS, *GIVEN, "jacobian", "sparse jacobian", "operator jacobian"]
    ]
    + [("jacobian", case) for case in ("tall", "zero", "order 1")],
)
def test_solves_and_approximations(kind, case, xp, rng, monkeypatch):
    monkeypatch.setattr("gnopt.solvers.packed_cholesky._DEVICE_HEIGHT", 40)
    K, dense = problem(kind, case, xp)
    damped, b = dense + 0.05 * np.eye(len(dense)), rng.standard_normal((len(dense), 2))
    unfit = (["kronecker", "units"] if kind not in NETWORKS else []) + (
        ["rows", "sampled"] if kind in GIVEN else []
    )
    for method in ["auto", *(name for name in METHODS if name not in unfit)]:
        P = gnopt.approximate(K, damping=0.5, method=method, rank=24).with_damping(0.05)
        explicit = fetched(P @ xp.eye(len(dense)))
        assert_close(P.solve(explicit), np.eye(len(dense)), 1e-7)
        assert P.logdet() == pytest.approx(np.linalg.slogdet(explicit)[1], rel=1e-8)
        error = np.linalg.norm(explicit - damped) / np.linalg.norm(damped)
        assert error / 2 - 1e-9 <= P.error <= 2 * error + 1e-9
        draws = fetched(P.sample(40))
        assert np.mean(draws * np.linalg.solve(explicit, draws)) == pytest.approx(
            1, abs=1 / len(dense) ** 0.5
        )
        x = fetched(gnopt.solve(K, xp.asarray(b), damping=0.05, preconditioner=P).x)
        assert (np.linalg.norm(b - damped @ x, axis=0) <= 1e-6 * np.linalg.norm(b, axis=0)).all(), method
    estimate = gnopt.logdet(K, damping=0.05, method="low_rank", max_bytes=8e4)
    assert estimate.value == pytest.approx(np.linalg.slogdet(damped)[1], abs=5 * estimate.error + 1e-8)
    values, vectors = map(fetched, gnopt.eigenpairs(K, 1))
    np.testing.assert_allclose(
        dense @ vectors, vectors * np.linalg.eigvalsh(dense)[-1], atol=1e-9 * values[0]
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_approximation_moves_between_host_and_device(method, xp, rng, tmp_path):
    net, X = mlp(12, 20, 3), rng.standard_normal((20, 12))
    on_host, on_device = gnopt.gauss_newton(net, X), gnopt.gauss_newton(net, xp.asarray(X))
    b = rng.standard_normal(on_host.shape[0])
    P = gnopt.approximate(on_host, damping=0.5, method=method, rank=24)
    P.save(tmp_path / "from host")

    moved = gnopt.load_approximation(tmp_path / "from host", expect=on_device)
    assert_close(moved.solve(xp.asarray(b)), P.solve(b))
    assert moved.logdet() == pytest.approx(P.logdet())
    moved.with_damping(0.05).save(tmp_path / "from device")
    back = gnopt.load_approximation(tmp_path / "from device", expect=on_host)
    np.testing.assert_allclose(back.with_damping(0.5) @ b, P @ b, atol=1e-9)
    alone = gnopt.load_approximation(tmp_path / "from device", device="cuda")
    assert_close(alone.solve(xp.asarray(b)), P.with_damping(0.05).solve(b))
    with pytest.raises(gnopt.InputError, match="on the GPU"):
        gnopt.solve(on_host, b, damping=0.05, preconditioner=alone)


@pytest.fixture
def rough_products(monkeypatch):
    """Lets a small K have rough products, and counts them."""
    monkeypatch.setattr(mixed_precision, "_LEAST_DEVICE_WORK", 0)
    counted = mock.create_autospec(RoughMatrix.undamped, side_effect=RoughMatrix.undamped)
    monkeypatch.setattr(RoughMatrix, "undamped", counted)
    return counted


def checked_solve(K, dense, b, damping, rank):
    solution = gnopt.solve(K, b, damping=damping, method="sampled", rank=rank)
    residuals = b - dense @ fetched(solution.x) - damping * fetched(solution.x)
    assert (np.linalg.norm(residuals, axis=0) <= 1e-6 * np.linalg.norm(b, axis=0)).all()
    return solution


def test_rough_products_cost_few_iterations_and_leave_k_as_it_was(xp, rng, rough_products):
    net, X = mlp(16, 16, 4, dtype=np.float32), rng.random((256, 16), np.float32)
    K = gnopt.gauss_newton(net, xp.asarray(X))
    dense = np.asarray(gnopt.gauss_newton(net, X).in_float64())
    b = np.c_[rng.standard_normal(len(dense)), np.zeros(len(dense)), dense[0]]
    exact = gnopt.solve(gnopt.gauss_newton(net, X), b, damping=1e-3, method="sampled", rank=300)
    assert rough_products.call_count == 0
    rough = checked_solve(K, dense, b, 1e-3, rank=300)
    assert 0.8 * exact.iterations <= rough_products.call_count <= rough.iterations <= 1.25 * exact.iterations
    assert_close(K @ b.astype(np.float32), dense @ b, 1e-5)


@pytest.mark.parametrize(("scale", "damping"), [(1, 1e-5), (1e22, 1e42), (1e-25, 1e-52)])
def test_a_solve_goes_on_without_rough_products_that_fail(scale, damping, xp, rng, rough_products):
    """K is too ill-conditioned for them, or outside float32's range. One vector would not use TF32."""
    J = (scale * rng.standard_normal((24, 48))).astype(np.float32)
    K, dense = gnopt.from_jacobian(xp.asarray(J)), J.T.astype(float) @ J
    checked_solve(K, dense, rng.standard_normal((48, 16)), damping, rank=24)
    assert rough_products.call_count <= 25
    assert rough_products.called == (scale == 1)


def test_lanczos_and_units_with_many_inputs(xp, rng):
    net, X = mlp(140, 2, 3), rng.standard_normal((30, 140))
    K, dense = gnopt.gauss_newton(net, xp.asarray(X)), dense_gauss_newton(net, X)
    assert_close(gnopt.eigenpairs(K, 3)[0], np.linalg.eigvalsh(dense)[:-4:-1])
    host = gnopt.approximate(gnopt.gauss_newton(net, X), damping=0.1, method="units")
    assert_close(
        gnopt.approximate(K, damping=0.1, method="units").solve(dense[0]), host.solve(dense[0]), 1e-8
    )


def test_an_indefinite_or_asymmetric_matrix_is_refused(xp):
    with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
        gnopt.solve(xp.asarray([[1.0, 2], [2, 1]]), xp.ones(2), damping=0.1, method="direct")
    lopsided = np.array([[1.0, 2], [0, 1]])
    for K in (xp.asarray(lopsided), device_sparse(scipy.sparse.csr_array(lopsided))):
        with pytest.raises(gnopt.InputError, match=r"not symmetric: K\[0, 1\] is 2"):
            gnopt.solve(K, xp.ones(2), damping=0.1)


def test_a_hierarchy_keeps_to_its_budget(xp):
    x = xp.asarray(np.linspace(0, 30, 700) ** 1.5)
    K = gnopt.from_entries(lambda i, j: xp.exp(-(abs(x[i, None] - x[j]) ** 2)), 700)
    assert gnopt.approximate(K, damping=1e-3, max_bytes=4e5).nbytes <= 4e5


def test_a_hierarchy_of_interpolations(xp, tmp_path):
    times = np.random.default_rng(0).random(400)
    dense = np.exp(-abs(times[:, None] - times)) + 0.1 * np.eye(400)
    K = xp.asarray(dense)
    gnopt.approximate(K, damping=1e-2, tol=1e-6, rank=12).save(tmp_path / "P.npz")
    P = gnopt.load_approximation(tmp_path / "P.npz", expect=K).with_damping(1e-3)
    assert P.met_tol
    assert P.logdet() == pytest.approx(np.linalg.slogdet(dense + 1e-3 * np.eye(400))[1])


def test_names_traces_densities_and_the_tangent_kernel(xp, rng):
    net, X = NETWORKS["network"], rng.standard_normal((8, 12))
    K, dense = gnopt.gauss_newton(net, xp.asarray(X)), dense_gauss_newton(net, X)
    assert_close(K.block("2", "0.bias"), dense[130:, 120:130])
    assert K.trace() == pytest.approx(dense.trace())
    assert K.trace(probes=3) == pytest.approx(gnopt.gauss_newton(net, X).trace(probes=3))
    found, expected = (gnopt.spectral_density(matrix, steps=6) for matrix in (K, dense))
    np.testing.assert_allclose(found.density, expected.density, rtol=1e-6)

    J = dense_jacobian(net, X).reshape(24, -1)
    kernel = gnopt.tangent_kernel(net, xp.asarray(X))
    assert_close(kernel @ xp.ones(24), J @ J.sum(axis=0))
    assert_close(kernel.diagonal(), (J**2).sum(axis=1))
    assert_close(kernel.block([5, 2], slice(None)), J[[5, 2]] @ J.T)
