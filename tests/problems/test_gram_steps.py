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


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 1e-170])
def test_steps_are_accurate_at_every_damping(shape, size):
    values = np.logspace(0, -13, min(shape))
    A, left, right = known_matrix(shape, values)
    rng = np.random.default_rng(1)
    scales = 10 ** rng.uniform(-5, 5, shape[1])
    system = GramSystem(A * scales, scales)
    # Rising again at the end, as after a rejected step.
    for damping in [*np.logspace(1, -22, 24), 1e-18, 1e-3]:
        b = rng.normal(size=shape[0])
        expected = -right @ (values / (values**2 + damping) * (b @ left))
        step = system.against(size * b, damping) / size
        assert np.linalg.norm(step - expected) <= 2e-4 * np.linalg.norm(expected)
        assert np.linalg.norm(A @ (step - expected)) <= 2e-4 * np.linalg.norm(A @ expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_undamped_step_leaves_out_columns_of_zeros(shape):
    A = np.random.default_rng(0).normal(size=shape)
    A[:, 20:] = 0
    b = np.ones(shape[0])
    step = GramSystem(A, np.ones(shape[1])).against(b, 1e-45)
    np.testing.assert_allclose(step, -np.linalg.pinv(A) @ b, atol=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_clear_rank(shape):
    A, _, _ = known_matrix(shape, np.r_[np.logspace(0, -4, 17), 1e-8, 1e-10])
    assert GramSystem(A, np.ones(shape[1])).clear_rank(1e-6) == 17
