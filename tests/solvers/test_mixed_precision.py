"""Solves that iterate in float32 on the host, against dense algebra in float64."""

from unittest import mock

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.solvers import mixed_precision, rows, triangular
from gnopt.solvers.mixed_precision import RoughMatrix
from tests.oracles import assert_close, dense_gauss_newton, mlp

X = np.random.default_rng(0).random((300, 12))
NET = mlp(12, 10, 4)
B = np.random.default_rng(1).standard_normal((NET.parameters.size, 2))


@pytest.fixture(autouse=True)
def rough_products(monkeypatch):
    """Lets a small K have rough products, and counts them."""
    monkeypatch.setattr(mixed_precision, "_LEAST_HOST_WORK", 0)
    counted = mock.create_autospec(RoughMatrix.undamped, side_effect=RoughMatrix.undamped)
    monkeypatch.setattr(RoughMatrix, "undamped", counted)
    return counted


def checked_solve(net, inputs, damping, rtol=1e-6, **options):
    K = gnopt.gauss_newton(net, inputs, "cross_entropy")
    wide_net = net.with_parameters(net.parameters.astype(float))
    dense = dense_gauss_newton(wide_net, inputs.astype(float), "cross_entropy")
    solution = gnopt.solve(K, B, damping=damping, rtol=rtol, **{"method": "sampled", "rank": 100} | options)
    residuals = np.linalg.norm(B - dense @ solution.x - damping * solution.x, axis=0)
    assert (residuals <= 1.01 * rtol * np.linalg.norm(B, axis=0)).all()
    return solution


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rtol", [1e-6, 1e-11])
def test_float32_reaches_what_float64_does_in_as_many_iterations(dtype, rtol, rough_products, monkeypatch):
    net = NET.with_parameters(NET.parameters.astype(dtype))
    rough = checked_solve(net, X.astype(dtype), 1e-3, rtol)
    assert rough_products.call_count == rough.iterations

    monkeypatch.setattr(mixed_precision, "_LEAST_HOST_WORK", np.inf)
    exact = checked_solve(net, X.astype(dtype), 1e-3, rtol)
    assert rough.iterations <= 1.3 * exact.iterations
    assert rough.preconditioner.nbytes <= 0.6 * exact.preconditioner.nbytes


@pytest.mark.parametrize("damping", [1e-3, 1e-2, 1e-12])
def test_a_float32_preconditioner_keeps_its_promises_in_float64(damping, tmp_path):
    P = checked_solve(NET, X, 1e-3).preconditioner.with_damping(damping)
    P.save(tmp_path / "P")
    for form in (P, gnopt.load_approximation(tmp_path / "P")):
        explicit = form @ np.eye(len(B))
        assert_close(explicit @ form.solve(B), B, 1e-9)
        assert form.logdet() == pytest.approx(np.linalg.slogdet(explicit)[1], rel=1e-10)


def test_a_second_solve_takes_the_preconditioner_as_it_is():
    P = checked_solve(NET, X, 1e-3).preconditioner
    single_bytes = P.nbytes
    assert checked_solve(NET, X, 1e-2, preconditioner=P).preconditioner.nbytes == P.nbytes == single_bytes


def test_a_shift_below_the_rounding_of_float32_gets_a_float64_preconditioner():
    assert checked_solve(NET, X[:20], 1e-8, rtol=1e-5).iterations <= 10


def small_problem(scales, loss):
    rng = np.random.default_rng(0)
    net = nn.Sequential(nn.Dense(6, 12), nn.Tanh(), nn.Dense(12, 3))
    K = gnopt.gauss_newton(net, scales * rng.standard_normal((300, 6)), loss)
    return K, rng.standard_normal(K.shape[0])


def test_a_damping_far_below_the_shift_gets_exact_products(rough_products):
    gnopt.solve(*small_problem(1, "cross_entropy"), damping=1e-10, method="sampled", rank=150)
    assert not rough_products.called


def test_the_rounding_of_float32_does_not_raise_the_floor():
    K, _ = small_problem(10.0 ** np.arange(-3, 3), "squared")
    exact, rough = (
        rows._sample(K, source, 1e-6, np.ones(900), 100, np.random.default_rng(0))
        for source in (K, K.rough_twin())
    )
    assert rough.nbytes < exact.nbytes
    assert rough.floor == pytest.approx(exact.floor, rel=0.2)


def test_inputs_that_float32_would_round_away_stay_in_float64():
    offset = 1e7
    weights = NET.named_parameters()
    centred = NET.with_parameters(
        weights | {"0.bias": weights["0.bias"] - offset * weights["0.weight"].sum(1)}
    )
    assert gnopt.gauss_newton(centred, X + offset).rough_twin() is None
    assert gnopt.gauss_newton(NET.with_parameters(1e40 * NET.parameters), X).rough_twin() is None


class Gains(nn.Layer):
    """Its results are float64, so only a float32 network has to cast them."""

    def apply(self, x, parameters):
        return np.tanh(x * np.linspace(0.5, 2, x.shape[1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outputs", [3, 20])
def test_a_layer_with_float64_constants_works_in_both_dtypes(dtype, outputs, rough_products, rng):
    net = nn.Sequential(nn.Dense(12, 4), Gains(), nn.Dense(4, outputs), Gains())
    net = net.with_parameters(net.parameters.astype(np.float32))
    inputs = X[:40].astype(np.float32)
    dense = gnopt.gauss_newton(net.with_parameters(net.parameters.astype(float)), inputs)[:, :]
    K = gnopt.gauss_newton(net.with_parameters(net.parameters.astype(dtype)), inputs)
    assert_close(K.in_float64()[:, :], dense)
    assert_close(K.rough_twin()[:, :], dense, 1e-5)

    b = rng.standard_normal(len(dense))
    x = gnopt.solve(K, b, damping=1e-2, method="sampled", rank=50).x
    assert_close(dense @ x + 1e-2 * x, b, 1e-5)
    assert rough_products.called


def test_plain_iterations_that_were_asked_for_stay_in_float64(rough_products):
    checked_solve(NET, X, 1e-3, method="cg")
    assert not rough_products.called


@pytest.mark.parametrize("order", [1, 5, 23])
def test_the_inverse_factor_reads_only_the_lower_triangle(order, monkeypatch):
    monkeypatch.setattr(triangular, "_LARGEST_DIRECT_INVERSE", 4)
    packed = np.random.default_rng(order).random((order, order)) + order * np.eye(order)
    assert_close(triangular.inverse_of_lower(packed), np.linalg.inv(np.tril(packed)))
