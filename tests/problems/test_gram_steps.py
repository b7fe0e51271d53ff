"""Steps from the Gram matrix, against those of a matrix whose SVD is known."""

import numpy as np
import pytest

from gnopt.optimize.gram import GramSystem

SHAPES = [(40, 90), (90, 40), (50, 50)]


def known_matrix(shape, values):
    rng = np.random.default_rng(0)
    left = np.linalg.qr(rng.normal(size=(shape[0], len(values))))[0]
    right = np.linalg.qr(rng.normal(size=(shape[1], len(values))))[0]
    return left * values @ right.T, left, right


def unscaled_system(A):
    return GramSystem(A, np.ones(A.shape[1]), np.linalg.norm(A, axis=0))


@pytest.mark.parametrize("shape", [*SHAPES, (400, 450), (450, 400)])
@pytest.mark.parametrize("size", [1, 1e-170])
def test_steps_are_accurate_at_every_damping(shape, size):
    values = np.logspace(0, -13, min(*shape, 200))
    A, left, right = known_matrix(shape, values)
    rng = np.random.default_rng(1)
    scales = 10 ** rng.uniform(-5, 5, shape[1])
    system = GramSystem(A * scales, scales, np.linalg.norm(A * scales, axis=0))
    # Rising again at the end, as after a rejected step.
    for damping in [*np.logspace(5, -22, 28), 1e-18, 1e-3]:
        b = rng.normal(size=shape[0])
        expected = -right @ (values / (values**2 + damping) * (b @ left))
        step = system.against(size * b, damping) / size
        assert np.linalg.norm(step - expected) <= 3e-3 * np.linalg.norm(expected)
        assert np.linalg.norm(A @ (step - expected)) <= 3e-3 * np.linalg.norm(A @ expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_undamped_step_leaves_out_columns_of_zeros(shape):
    A = np.random.default_rng(0).normal(size=shape)
    A[:, 20:] = 0
    b = np.ones(shape[0])
    step = unscaled_system(A).against(b, 1e-45)
    np.testing.assert_allclose(step, -np.linalg.pinv(A) @ b, atol=1e-12)


@pytest.mark.parametrize("shape", [(400, 450), (450, 400)])
@pytest.mark.parametrize(("decades", "has_low_rank"), [(1, False), (40, True)])
def test_a_partial_factor_serves_where_the_spectrum_falls(shape, decades, has_low_rank):
    values = np.logspace(0, -decades, 400)
    A, left, right = known_matrix(shape, values)
    # Nearly all of it is beyond the step's reach, as near a minimum.
    b = left @ np.r_[np.full(200, 1e-6), np.ones(200)]
    system = unscaled_system(A)
    expected = -right @ (values / (values**2 + 1e-6) * (b @ left))
    assert np.linalg.norm(A @ (system.against(b, 1e-6) - expected)) <= 3e-3 * np.linalg.norm(A @ expected)
    assert system.has_low_rank == has_low_rank


@pytest.mark.parametrize("shape", [*SHAPES, (400, 450)])
def test_clear_rank(shape):
    A, _, _ = known_matrix(shape, np.r_[np.logspace(0, -4, 17), 1e-8, 1e-10])
    assert unscaled_system(A).clear_rank(1e-6) == 17
