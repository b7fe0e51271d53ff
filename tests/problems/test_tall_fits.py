"""The kernels behind a curve fit agree with dense algebra, and a fit takes few steps and little memory."""

import math
import tracemalloc

import numpy as np
import pytest
import scipy.optimize

from gnopt import least_squares
from gnopt.kernels.agreement import agrees
from gnopt.kernels.secant import secant_step, updated_secant
from gnopt.kernels.tall import conditioning, damped_step, predicted_decrease, sum_of_squares
from gnopt.problems.least_squares.tall_model import TallJacobian
from tests.oracles import assert_close

LONG = 40_000


def decay_problem(points, outliers=0.0):
    t = np.linspace(0, 4, points)
    rng = np.random.default_rng(0)
    y = 3 * np.exp(-1.3 * t) + 0.5 + rng.normal(0, 0.05, points)
    y[::9] += rng.normal(0, outliers, len(y[::9]))
    return lambda p: p[0] * np.exp(-p[1] * t) + p[2] - y


@pytest.mark.parametrize("rows", [5, 256, 257, LONG])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_triangle_stands_for_the_whole_jacobian(rows, is_weighted, rng):
    scales = 10.0 ** rng.integers(-20, 20, 5)
    J = np.asfortranarray(rng.standard_normal((rows, 5)) * scales)
    weights = rng.uniform(0.1, 1, rows) if is_weighted else 1.0
    r, nearby = rng.standard_normal((2, rows))
    x = rng.standard_normal(5) / scales
    A = (weights * J.T).T
    b = weights * r
    tall = TallJacobian(J, weights, r, x, 1e-16)

    errors = 1e-16 * (abs(A) @ abs(x) + abs(b))
    assert_close(tall.column_norms() / scales, np.linalg.norm(A / scales, axis=0))
    assert_close(tall.measures.gradient / scales, b @ A / scales)
    np.testing.assert_allclose(tall.measures[1:], np.linalg.norm([b, errors, errors * b], axis=1))
    least = np.linalg.svd(A / scales, compute_uv=False)[-1]
    assert least / 5**0.5 <= conditioning(tall.reduced, scales)[0] <= least * (1 + 1e-9)

    excess = weights * (nearby - r) - A @ x
    reduced_excess, excess_norm = tall.reduced_excess(r, nearby, x)
    assert excess_norm == pytest.approx(np.linalg.norm(excess))
    left, values, right = np.linalg.svd(A / scales, full_matrices=False)
    for damping in (1e-45, 1e-3, 1e60):
        for reduced, target in ((tall.reduced, b), (reduced_excess, excess), (tall.reduced_with(r), r)):
            expected = -(values / (values**2 + damping) * (target @ left)) @ right
            np.testing.assert_allclose(damped_step(reduced, scales, damping) * scales, expected, rtol=1e-7)
    assert predicted_decrease(tall.reduced, x) == pytest.approx((b @ b - ((b + A @ x) ** 2).sum()) / 2)


def test_secants_find_the_hessian_of_a_quadratic(rng):
    J = np.asfortranarray(rng.standard_normal((30, 4)))
    missing = rng.standard_normal((4, 4))
    missing += missing.T
    hessian = J.T @ J + missing
    points = rng.standard_normal((5, 4))
    # Each residual has the gradient of ½xᵀHx.
    residuals = [np.linalg.pinv(J.T) @ hessian @ x for x in points]
    reduced = [TallJacobian(J, 1.0, r, x, 0.0).reduced for r, x in zip(residuals, points, strict=True)]
    S = np.zeros((4, 4))
    for k in range(4):
        S = updated_secant(S, reduced[k], reduced[k + 1], points[k], points[k + 1])
    assert_close(S, missing, 1e-9)

    step, predicted = secant_step(reduced[-1], S, np.ones(4), 0.0)
    assert_close(step, -points[-1], 1e-9)
    assert predicted == pytest.approx(points[-1] @ hessian @ points[-1] / 2)
    assert secant_step(reduced[-1], -J.T @ J, np.ones(4), 0.0)[1] == 0


def test_agreement_is_held_to_the_median_entry(rng):
    for _ in range(200):
        claimed = rng.standard_normal(9) * (rng.random(9) < 0.7)
        slope = claimed + rng.normal(0, 0.01, 9)
        errors = rng.uniform(0, 0.001, 9)
        sizes = np.sort(abs(claimed[claimed != 0]))
        tolerable = 0.02 * (abs(claimed) + sizes[len(sizes) // 2] + 0.1 * sizes[-1]) + errors / 0.5
        assert agrees(slope, claimed, 0.02, 0.1, errors, 0.5) == (abs(slope - claimed) <= tolerable).all()
    assert not agrees(np.array([np.nan, 1]), np.ones(2), 0.02, 0.1, np.ones(2), 0.5)


def test_a_long_cost_is_summed_to_a_few_roundings():
    values = np.full(1_000_000, 0.1)
    assert sum_of_squares(values) == pytest.approx(math.fsum(values**2), rel=1e-15)
    assert sum_of_squares(np.full(600, 1e200)) == np.inf


@pytest.mark.parametrize("loss", ["linear", "huber"])
def test_a_long_fit_holds_one_jacobian(loss, rng):
    design = rng.standard_normal((LONG, 20))
    y = np.sinh(design @ rng.normal(0, 0.2, 20)) + rng.normal(0, 0.05, LONG)
    design.flags.writeable = False  # Or a copy would be kept, in case it is a warm start.

    def fit():
        residual = lambda p: np.sinh(design @ p) - y  # noqa: E731
        jac = lambda p: (design.T * np.cosh(design @ p)).T  # noqa: E731
        return least_squares(residual, np.zeros(20), jac, loss=loss, f_scale=0.05)

    assert fit().njev > 4
    tracemalloc.start()
    fit()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One is the array that jac returns, and one the copy that keeps it from being overwritten.
    assert peak < 2.9 * design.nbytes


def test_a_long_fit_goes_on_after_a_point_is_refused():
    residual = decay_problem(LONG)
    t = np.linspace(0, 4, LONG)
    points = []

    def jac(p):
        points.append(p)
        J = np.c_[np.exp(-p[1] * t), -p[0] * t * np.exp(-p[1] * t), np.ones(LONG)]
        return J * np.nan if len(points) == 3 else J

    fit = least_squares(residual, [2, 1, 1], jac)
    assert fit.success
    np.testing.assert_array_equal(points[3], points[1])
    assert_close(fit.x, least_squares(residual, [2, 1, 1]).x, 1e-9)


def test_parameters_that_cannot_be_told_apart_on_long_data():
    residual = decay_problem(5 * LONG)
    fit = least_squares(lambda p: residual([p[0] + 3 * p[1], p[2], p[3]]), [1, 0.5, 1, 1])
    assert fit.success
    assert abs(fit.x).max() < 5
    assert_close([fit.x[0] + 3 * fit.x[1], *fit.x[2:]], least_squares(residual, [2.5, 1, 1]).x, 1e-9)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_fit_ends_in_few_steps(loss):
    options = {"fun": decay_problem(60, outliers=1.0), "x0": [2.8, 1.2, 0.45], "loss": loss, "f_scale": 0.1}
    fit = least_squares(**options)
    expected = scipy.optimize.least_squares(**options, jac="cs", ftol=1e-15, xtol=1e-15, gtol=1e-15)
    assert_close(fit.x, expected.x, 1e-7)
    assert fit.njev <= 13


def test_a_polynomial_is_not_held_back_by_damping():
    t = np.linspace(0, 4, 50)
    fit = least_squares(lambda p: np.vander(t, 7) @ p - np.cos(3 * t), np.ones(7))
    assert_close(fit.x, np.polyfit(t, np.cos(3 * t), 6), 1e-8)
    assert fit.njev <= 5


def test_offsets_near_zero_cost_the_verdict_little():
    t = np.linspace(-1, 1, 41)
    fit = least_squares(lambda p: np.vander(t, 6) @ p - np.cos(3 * t), np.ones(6))
    assert (fit.success, abs(fit.x[::2]).max() < 1e-9) == (True, True)
    assert fit.nfev < 25


@pytest.mark.parametrize("jac", [None, "3-point"])
@pytest.mark.parametrize(("rows", "count"), [(20, 3), (50, 8)])
def test_rounding_does_not_draw_a_fit_along_repeated_columns(rows, count, jac, rng):
    for factor in [1, 3.3] * 4:
        distinct = rng.standard_normal((rows, count))
        design = np.c_[distinct, factor * distinct[:, :2]]
        y = rng.standard_normal(rows)
        fit = least_squares(lambda p, A, y: A @ p - y, np.ones(count + 2), jac, args=(design, y))
        assert (fit.success, abs(fit.x).max() < 100) == (True, True)
        assert fit.cost == pytest.approx(np.linalg.lstsq(distinct, y)[1][0] / 2, rel=1e-12)


def test_a_long_fit_searches_again_without_bends():
    """On a saturated sigmoid, bends cut every step down to noise. The second search needs the long arrays."""
    t = np.linspace(0, 4, LONG)
    y = 3 * np.exp(-t) + np.random.default_rng(0).normal(0, 0.1, LONG)
    fit = least_squares(lambda p: p[0] / (1 + np.exp(p[1] * (t - p[2]))) - y, [1, 100, -1])
    assert fit.success
    assert 2 * fit.cost / LONG == pytest.approx(0.1**2, rel=0.02)


def test_a_bent_step_lands_on_its_bound():
    t = np.linspace(0, 4, 400)
    y = 3 * np.exp(-t) + np.random.default_rng(0).normal(0, 0.1, 400)
    heights = []
    fit = least_squares(
        lambda p: p[0] * np.exp(-p[1] * t) + p[2] - y,
        [1, 2, 0],
        bounds=(0, 2.5),
        callback=lambda x, _: heights.append(x[0]),
    )
    assert fit.success
    assert set(heights[8:]) == {2.5}


@pytest.mark.parametrize("unit", [1, 1e100, 1e140])
def test_michaelis_menten_from_ones_stays_clear_of_its_poles(unit):
    """Treloar's Puromycin data, with the estimates of Bates and Watts."""
    concentration = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rate = np.array([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])
    fit = least_squares(lambda p: unit * (p[0] * concentration / (p[1] + concentration) - rate), [1, 1])
    assert fit.success
    np.testing.assert_allclose(fit.x, [212.7, 0.0641], rtol=1e-3)
