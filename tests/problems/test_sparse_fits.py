"""Whole fits with large sparse Jacobians, from plain NumPy, against SciPy and known solutions."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import gnopt
from gnopt.optimize.sparse import system
from tests.problems import sparse_patterns as patterns


def photographs(rng, far_points=0):
    """Five cameras in a row, which share a focal length, see 120 points. Only two cameras are held."""
    cameras = np.c_[np.linspace(-1, 1, 5), 0.2 * rng.standard_normal((5, 2))]
    points = rng.uniform(-1, 1, (120, 3)) + np.array([0, 0, 5])

    def pixels(x):
        centres = np.concatenate([cameras[:2], x[360:369].reshape(3, 3)])
        rays = x[:360].reshape(-1, 1, 3) - centres
        return x[369] * rays[..., :2] / np.linalg.norm(rays, axis=2, keepdims=True)

    truth = np.r_[points.ravel(), cameras[2:].ravel(), 500]
    seen = pixels(truth) + 0.1 * rng.standard_normal((120, 5, 2))
    seen[:far_points] = 2 * cameras[:, :2] + 10  # Their rays diverge.
    return lambda x: (pixels(x) - seen).ravel(), truth + 0.02 * rng.standard_normal(len(truth))


def test_a_scene_ends_at_a_minimum(rng):
    residual, start = photographs(rng)
    fit = gnopt.least_squares(residual, start)
    assert fit.success
    assert scipy.sparse.issparse(fit.jac)
    assert fit.njev < 20
    assert scipy.optimize.least_squares(residual, fit.x, max_nfev=3).cost > fit.cost * (1 - 1e-10)


def test_a_few_points_at_infinity_do_not_keep_a_scene_from_ending(rng):
    residual, start = photographs(rng, far_points=2)
    fit = gnopt.least_squares(residual, start)
    assert fit.success
    assert fit.njev < 40
    assert gnopt.least_squares(residual, fit.x, tol=1e-14, max_iterations=30).cost > fit.cost * (1 - 1e-5)


@pytest.mark.parametrize(
    ("count", "noise", "status"), [(3, 1.0, "converged"), (100, 1.0, "stalled"), (3, 0.01, "stalled")]
)
def test_only_a_few_parameters_may_run_off_and_only_within_the_noise(count, noise, status):
    def residual(x):
        return [1 + 1 / x[:count], x[count:] ** 3 - 8 + noise, x[count:] ** 3 - 8 - noise]

    fit = gnopt.least_squares(residual, np.ones(300))
    assert fit.status == status
    assert f"{count} parameters run off to infinity" in fit.message
    assert fit.cost == pytest.approx(count / 2 + (300 - count) * noise**2, rel=1e-5)


TIMES = np.linspace(0.1, 5, 20)
CURVES = {
    "saturation": (lambda p: p[0] * TIMES / (p[1] + TIMES), [2, 2], [1, 1]),
    "logistic": (lambda p: p[0] / (1 + np.exp((p[1] - TIMES) * p[2])), [2, 2, 2], [1, 1, 1]),
    "peak": (lambda p: p[0] * np.exp(-(((TIMES - p[1]) / p[2]) ** 2)), [2, 2, 0.7], [1, 2.5, 1]),
}


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", CURVES)
def test_each_of_many_stacked_curves_finds_its_valley(name, order):
    rng = np.random.default_rng(0)
    curve, typical, start = CURVES[name]
    shape = (len(start), 300, 1)
    clean = curve(np.reshape(typical, (-1, 1, 1)) * np.exp(0.4 * rng.standard_normal(shape)))
    noise = 0.01 * clean.mean() * rng.standard_normal(clean.shape)

    def residual(x):
        return curve(x.reshape(shape, order=order)) - clean - noise

    fit = gnopt.least_squares(residual, np.repeat(start, 300).reshape(shape).ravel(order))
    assert fit.success
    assert ((residual(fit.x) ** 2).sum(axis=1) < (noise**2).sum(axis=1)).all()


def test_a_parameter_that_has_lost_its_effect_is_no_answer(rng):
    noise = 0.01 * rng.standard_normal((300, 4))
    levels = np.r_[-1, np.ones(299)][:, None]  # The first is out of reach.
    fit = gnopt.least_squares(lambda x: np.maximum(x[:, None], 0) - levels - noise, np.full(300, 2.0))
    assert fit.status == "stalled"


def test_a_minimum_where_the_jacobian_is_singular():
    def residual(u):
        padded = np.pad(u, 1)
        return 2 * u - padded[:-2] - padded[2:] - 5 * np.exp(u) / 251**2  # It has no root.

    fit = gnopt.least_squares(residual, np.zeros(250))
    assert fit.success
    assert scipy.optimize.least_squares(residual, fit.x, max_nfev=5).cost > fit.cost * (1 - 1e-8)


def test_a_loop_of_poses_closes_in_a_few_steps(rng):
    count = 400
    first = np.r_[np.arange(count), np.arange(0, count, 20)]
    second = np.r_[np.arange(1, count + 1), np.arange(0, count, 20) + 15] % count
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    truth = np.r_[30 * np.sin(angles), 30 - 30 * np.cos(angles), angles]

    def moves(poses):
        x, y, angle = poses.reshape(3, -1)
        ahead = (x[second] - x[first]) * np.cos(angle[first]) + (y[second] - y[first]) * np.sin(angle[first])
        left = (y[second] - y[first]) * np.cos(angle[first]) - (x[second] - x[first]) * np.sin(angle[first])
        return np.concatenate([ahead, left, 10 * np.sin(angle[second] - angle[first]), poses[::count]])

    measured = moves(truth)
    headings = angles + np.cumsum(0.02 * rng.standard_normal(count))
    start = np.r_[np.cumsum(0.47 * np.cos(headings)), np.cumsum(0.47 * np.sin(headings)), headings]
    fit = gnopt.least_squares(lambda poses: moves(poses) - measured, start)
    assert fit.success
    assert fit.njev < 12
    assert_allclose(fit.x, truth, atol=1e-8)


def test_a_boundary_value_problem_on_a_fine_mesh():
    t = np.linspace(0, 1, 100_002)[1:-1]
    solution = np.sin(np.pi * t)

    def residual(u):
        padded = np.pad(u, 1)
        curvature = (padded[:-2] - 2 * u + padded[2:]) / t[0] ** 2
        return curvature - u**3 + np.pi**2 * solution + solution**3

    fit = gnopt.least_squares(residual, np.zeros(len(t)))
    assert fit.success
    assert fit.njev < 10
    assert_allclose(fit.x, solution, atol=1e-5)


def test_bounds_on_a_mesh_need_one_analysis(rng, monkeypatch):
    analysed = []
    analyse = system.NormalEquations
    monkeypatch.setattr(system, "NormalEquations", lambda *args: analysed.append(args) or analyse(*args))
    J = scipy.sparse.vstack([patterns.differences(15, 16), 0.1 * scipy.sparse.eye_array(240)], "csr")
    b = rng.standard_normal(J.shape[0])
    fit = gnopt.least_squares(lambda x: J @ x - b, np.ones(240), lambda x: J, bounds=(0, np.inf))
    assert fit.success
    assert_allclose(fit.x, scipy.optimize.nnls(J.toarray(), b)[0], atol=1e-8)
    assert len(analysed) == 1


@pytest.mark.parametrize("loss", ["soft_l1", "huber"])
def test_a_robust_fit_has_no_gradient(loss, rng):
    J = patterns.random_graph(rng, count=250)
    b = rng.standard_t(2, J.shape[0])
    fit = gnopt.least_squares(lambda x: J @ x - b, np.zeros(250), lambda x: J, loss=loss)
    assert fit.success
    r = J @ fit.x - b
    influences = {"soft_l1": r / np.hypot(1, r), "huber": np.clip(r, -1, 1)}[loss]
    assert abs(J.T @ influences).max() < 1e-5


def test_a_supplied_pattern_may_change():
    def jac(x):
        return scipy.sparse.csr_array(np.diag(2 * x + 1) + np.diag(x[1:], 1))  # This drops the zeros.

    def residual(x):
        return x**2 + x + np.append(x[1:] ** 2 / 2, 0) - 2

    fit = gnopt.least_squares(residual, np.append(np.zeros(299), 1), jac)
    assert fit.success
    assert abs(residual(fit.x)).max() < 1e-12


def test_the_noise_of_differences_moves_nothing_along_a_gauge(rng):
    J = patterns.differences(20, 20)
    b = 0.1 * rng.standard_normal(J.shape[0])
    fit = gnopt.least_squares(lambda x: np.sinh(J @ x) - b, np.zeros(400), "3-point", jac_sparsity=J)
    assert fit.success
    assert scipy.sparse.issparse(fit.jac)
    assert abs(fit.x.mean()) < 0.1
