"""The rules for special functions, transforms, matrix functions and sparse matrices."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import scipy.special as sp

import gnopt
from gnopt import autodiff
from tests.autodiff.scientific import GRID, SCIENTIFIC, SPARSE, flat

X = np.array([0.31, -0.47, 0.83, 0.58, -0.72, 0.24])


def slopes(function, x):
    x = np.array(x, float)
    return autodiff.jvp(function, x, np.ones_like(x))[1]


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCIENTIFIC)
def test_values_and_derivatives(name, order):
    function = SCIENTIFIC[name]
    np.testing.assert_allclose(autodiff.vjp(function, X)[0], function(X), rtol=1e-11, atol=1e-13, strict=True)
    autodiff.check_derivatives(function, X, order=order)


TRANSFORMS = [name for name in scipy.fft.__all__ if name.rstrip("2n").endswith(("fft", "dct", "dst"))]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_its_own_derivative(name, rng):
    x, v = rng.standard_normal((2, 3, 4, 5))
    sizes = {"s": (4, 3), "axes": (2, 0)} if name[-1] in "2n" else {"n": 5, "axis": 1}
    cases = [{}, {"norm": "ortho", **sizes}, {"norm": "forward"}]
    if "fft" not in name:
        cases = [{"type": type, **case} for type in (1, 2, 3, 4) for case in cases]
    takes_complex = not name.startswith(("rfft", "ihfft"))
    for module in [module for module in (scipy.fft, np.fft) if hasattr(module, name)]:
        for case in cases:

            def transform(x, module=module, case=case):
                return flat(getattr(module, name)(x + 1j * x[::-1] if takes_complex else x, **case))

            expected = transform(x), transform(v)
            np.testing.assert_allclose(autodiff.jvp(transform, x, v), expected, atol=1e-12)


def test_bessel_functions_at_zero():
    """Against the first terms of their power series."""
    for function, first, second in [
        (sp.j0, 0, -1 / 2),
        (sp.j1, 1 / 2, 0),
        (sp.i1, 1 / 2, 0),
        (lambda x: sp.jv(2, x), 0, 1 / 4),
        (lambda x: autodiff.spherical_jn(0, x), 0, -1 / 3),
        (lambda x: autodiff.spherical_jn(1, x), 1 / 3, 0),
    ]:
        slope = autodiff.grad(function)
        assert (slope(0.0), autodiff.grad(slope)(0.0)) == pytest.approx((first, second), abs=1e-15)


@pytest.mark.parametrize(
    "function",
    [
        sp.erfcx,
        sp.dawsn,
        sp.i0e,
        sp.k0e,
        sp.k1e,
        lambda x: sp.i1e(-x),
        lambda x: sp.ive(2.5, x),
        lambda x: sp.log_ndtr(-x),
        lambda x: sp.exprel(-x),
        lambda x: sp.voigt_profile(x, 1, 0.5),
    ],
)
def test_slopes_are_accurate_in_the_tails(function):
    x = np.array([25, 50, 900, 1100, 3e3, 1e4, 1e8])
    near = function(x * 1.001) - function(x * 0.999)
    far = function(x * 1.002) - function(x * 0.998)
    np.testing.assert_allclose(slopes(function, x), (8 * near - far) / (0.012 * x), rtol=2e-9)


def test_voigt_profile_in_the_limits_of_lorentz_and_gauss():
    def lorentz(x):
        return 0.5 / np.pi / (x * x + 0.25)

    def gauss(x):
        return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)

    np.testing.assert_allclose(slopes(lambda x: sp.voigt_profile(x, 0, 0.5), X), slopes(lorentz, X))
    np.testing.assert_allclose(slopes(lambda x: sp.voigt_profile(x, 1, 0), 20 * X), slopes(gauss, 20 * X))
    by_width = slopes(lambda sigma: sp.voigt_profile(X, sigma, 0.5), 1e-9)
    np.testing.assert_allclose(by_width, 1e-9 * slopes(lambda x: slopes_of(lorentz, x), X))


def slopes_of(function, x):
    return autodiff.grad(lambda x: function(x).sum())(x)


@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4])
def test_expm_of_stiff_rates_against_scipy(size, rng):
    rates = rng.uniform(size=(4, 4)) * [1, 1e-2, 1e-4, 1]
    A = size * (rates - np.diag(rates.sum(0)))
    direction = rng.standard_normal(A.shape)
    found = autodiff.jvp(autodiff.expm, A, direction)
    np.testing.assert_allclose(found, scipy.linalg.expm_frechet(A, direction), atol=1e-10)


def test_a_zero_over_zero_that_nan_to_num_hides_has_no_slope():
    def rotated(vector):
        angle = np.linalg.norm(vector)
        return np.sin(angle) * np.cross(np.nan_to_num(vector / angle), X[:3])

    with np.errstate(invalid="ignore"):
        assert np.isnan(autodiff.jacobian(rotated)(np.zeros(3))).any()
    assert slopes(lambda p: np.nan_to_num(p * np.array([2, np.nan, np.inf])), 1).tolist() == [2, 0, 0]


def test_a_traced_order_is_refused():
    with pytest.raises(gnopt.TracingError, match="jv has a derivative rule only in its last argument"):
        slopes(lambda v: sp.jv(v, 1.0), X)


FACTORS = scipy.sparse.linalg.splu(SPARSE.tocsc())
WITHOUT_HOOKS = {
    "expm": lambda p: scipy.linalg.expm(np.array([[-p[0], 0], [p[0], -p[1]]])).ravel(),
    "spherical_jn": lambda p: sp.spherical_jn(1, p[0] * GRID + p[1]),
    "spsolve": lambda p: scipy.sparse.linalg.spsolve(SPARSE + p[0] * SPARSE.T, GRID + p[1]),
    "splu": lambda p: FACTORS.solve(p[0] * GRID + p[1]),
    "diags": lambda p: scipy.sparse.diags(p[0] * GRID + p[1]) @ GRID,
    "csr_array": lambda p: scipy.sparse.csr_array((p, ([0, 1], [1, 0]))) @ X[:2],
    "logsumexp": lambda p: sp.logsumexp(np.outer(GRID, p), axis=1),
}


@pytest.mark.parametrize("name", WITHOUT_HOOKS)
def test_a_refusal_names_the_twin_and_differences_still_fit(name):
    model = WITHOUT_HOOKS[name]
    truth = np.array([0.3, 0.8])
    with pytest.raises(gnopt.TracingError, match=f"gnopt.autodiff.{name}"):
        autodiff.jacobian(model)(truth)
    data = model(truth)
    fit = gnopt.least_squares(lambda p: model(p) - data, [0.2, 1.0])
    np.testing.assert_allclose(fit.x, truth, rtol=1e-6)


def test_a_traced_sparse_matrix_does_not_follow_later_writes_to_its_source():
    def f(x):
        source = SPARSE.tocoo()
        scaled = x[0] * source
        source.row[:] = 0
        return scaled @ x

    np.testing.assert_allclose(autodiff.vjp(f, X)[0], X[0] * (SPARSE @ X))


def test_a_compiled_filter_is_refused():
    with pytest.raises(gnopt.errors.TracingError, match="object array"):
        autodiff.jacobian(lambda x: scipy.ndimage.gaussian_filter1d(x, 1.0))(X)


@pytest.mark.filterwarnings("error")
def test_zero_times_its_logarithm_gives_no_warning():
    np.testing.assert_allclose(autodiff.grad(lambda p: sp.xlogy(GRID, p * GRID).sum())(2.0), GRID.sum() / 2)


def test_scipy_s_own_error_on_plain_arrays_is_not_taken_for_a_refusal():
    with pytest.raises(np.linalg.LinAlgError):
        autodiff.jacobian(lambda x: x[:2] * scipy.linalg.solve(np.zeros((2, 2)), np.ones(2)))(X)
