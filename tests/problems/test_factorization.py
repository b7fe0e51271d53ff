import numpy as np
import pytest
import scipy.sparse

import gnopt
from gnopt.problems.factorization import alternating
from tests.oracles import assert_close, assert_matches, complex_step


def observe(matrix, share, rng):
    places = np.nonzero(rng.random(matrix.shape) < share)
    return scipy.sparse.coo_array((matrix[places], places), matrix.shape)


def test_an_ill_conditioned_matrix_is_recovered_from_5_percent(rng):
    left, right = (np.linalg.qr(rng.standard_normal((side, 5)))[0] for side in (2000, 1500))
    truth = left * np.logspace(0, -3, 5) @ right.T
    low = gnopt.factorize(observe(truth, 0.05, rng), 5, regularization=0)
    assert low.success
    assert np.linalg.norm(low.U @ low.V.T - truth) < 1e-8 * np.linalg.norm(truth)


def test_a_whole_matrix_gets_its_singular_values_shrunk(rng):
    A = rng.standard_normal((20, 15))
    left, values, right = np.linalg.svd(A)
    low = gnopt.factorize(A, 3, regularization=2, tol=1e-9)
    assert_close(low.predict(*np.indices(A.shape)), left[:, :3] * (values[:3] - 2) @ right[:3], 1e-7)


@pytest.mark.parametrize(
    ("loss", "biases"),
    [("squared", False), ("squared", True), ("logistic", False), ("logistic", True), ("poisson", False)],
)
def test_a_stationary_point_of_the_stated_objective(loss, biases, rng):
    signal = np.outer(rng.random(12), rng.random(9))
    values = (
        (rng.random((12, 9)) < signal + 0.3) * 1.0 if loss == "logistic" else rng.poisson(10 * signal) * 1.0
    )
    weights = rng.uniform(0.5, 2, (12, 9)) * (rng.random((12, 9)) < 0.8) * (np.arange(9) > 0)
    low = gnopt.factorize(
        np.where(weights, values, np.nan),
        2,
        loss,
        regularization=0.3,
        biases=biases,
        weights=weights,
        max_iterations=500,
    )
    grid = np.c_[np.r_[low.U, low.V], np.r_[low.row_offsets, low.column_offsets]]

    def objective(x):
        G = x.reshape(21, 3)
        P = G[:12, :2] @ G[12:, :2].T + biases * (G[:12, 2:] + G[12:, 2]) + low.offset
        each = {
            "squared": lambda: (P - values) ** 2 / 2,
            "logistic": lambda: np.log(1 + np.exp(P)) - values * P,
            "poisson": lambda: P - values * np.log(P),
        }
        return np.sum(weights * each[loss]()) + 0.15 * x @ x

    gradient = complex_step(objective, grid.ravel())
    assert low.success
    assert abs(gradient * (grid.ravel() if loss == "poisson" else 1)).max() < 2e-3
    assert loss != "poisson" or min(low.U.min(), low.V.min()) >= 0


@pytest.mark.parametrize("rows", [8, 5])
def test_the_matrix_is_like_any_other(rows, rng, monkeypatch):
    monkeypatch.setattr("gnopt.problems.factorization.share._FEW_COLUMNS", 0)  # The wide one is transposed.
    cells = observe(rng.standard_normal((rows, 14 - rows)), 0.6, rng)
    low = gnopt.factorize(cells, 2, regularization=0.5, biases=True, max_iterations=1)

    def scores(x):
        G = x.reshape(14, 3)
        return (G[:rows, :2] @ G[rows:, :2].T + G[:rows, 2:] + G[rows:, 2])[cells.coords]

    J = complex_step(scores, np.c_[np.r_[low.U, low.V], np.r_[low.row_offsets, low.column_offsets]].ravel())
    assert_matches(low.matrix, dense := J.T @ J + 0.5 * np.eye(42), rng)
    P = gnopt.approximate(low.matrix, damping=1, method="units")
    assert_close(P @ np.eye(42), dense * np.kron(np.eye(14), np.ones((3, 3))) + np.eye(42))


@pytest.mark.parametrize(("noise", "reached"), [(0, 0.01), (1, 0.75)])
def test_the_default_regularisation_suits_the_noise(noise, reached, rng):
    truth = rng.standard_normal((120, 2)) @ rng.standard_normal((2, 100))
    low = gnopt.factorize(observe(truth + noise * rng.standard_normal(truth.shape), 0.2, rng), 4)
    assert np.sqrt(np.mean((low.U @ low.V.T - truth) ** 2)) < reached


@pytest.mark.parametrize("seed", range(5))
def test_a_tiny_matrix_still_holds_cells_out(seed):
    low = gnopt.factorize(truth := np.outer([1, 2, 3], [1, 2, 3, 4]), 1, seed=seed)
    assert_close(low.U @ low.V.T, truth, 0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratings": [[1, -2]], "loss": "poisson"}, r"ratings\[0, 1\] is -2; .* counts cannot be negative"),
        ({"ratings": [[1, 2]], "loss": "logistic"}, "from 0 to 1"),
        ({"ratings": [[1, np.inf]]}, r"ratings\[0, 1\] is inf"),
        ({"ratings": [[np.nan]]}, "no observed cell"),
        (
            {"ratings": scipy.sparse.coo_array(([1, 2, 3], ([0, 1, 1], [0, 2, 2])))},
            r"ratings\[1, 2\] is given more than once",
        ),
        ({"weights": np.ones((2, 3))}, r"weights has shape \(2, 3\)"),
        ({"weights": -np.ones((2, 2))}, "not negative"),
        ({"ratings": np.full((2, 2), 1e308)}, "overflows"),
        ({"rank": 3}, "rank is 3"),
        ({"regularization": -1}, "regularization must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.factorize(**{"ratings": np.ones((2, 2)), "rank": 1} | change)


@pytest.mark.parametrize(
    "padded", [scipy.sparse.dia_array, lambda cells: scipy.sparse.bsr_array(cells, blocksize=(2, 2))]
)
def test_a_format_that_pads_with_zeros_is_refused(padded):
    cells = padded(scipy.sparse.coo_array(([1.0, 0, 2], ([0, 1, 0], [0, 1, 1]))))
    ones = np.ones((2, 1))
    for use in (
        lambda: gnopt.factorize(cells, 1),
        lambda: gnopt.kernels.weighted_squared_loss(cells, ones, ones),
        lambda: gnopt.kernels.residual_matmul(cells, ones, ones, "left"),
        lambda: gnopt.ShardedProducts(None).weighted_squared_loss(cells, ones, ones),
        lambda: gnopt.ShardedProducts(None).residual_matmul(cells, ones, ones, "left"),
    ):
        with pytest.raises(gnopt.InputError, match="observed zero from padding"):
            use()


def test_a_huge_shape_is_refused():
    with pytest.raises(gnopt.BudgetError, match="needs"):
        gnopt.factorize(scipy.sparse.coo_array(([1.0], ([0], [0])), (10**13, 2)), 1)


@pytest.mark.parametrize("biases", [False, True])
def test_the_first_sweeps_approach_the_minimum(biases, rng, monkeypatch):
    # Offsets and factors can stand in for each other, and sweeps sort that out only slowly.
    monkeypatch.setattr(alternating, "_SLOW_RATE", np.inf)
    monkeypatch.setattr(alternating, "_LEAST_GAIN", 1e-8)
    monkeypatch.setattr(alternating, "_MOST_SWEEPS", 1000)
    values = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 50)) + rng.normal(0, 0.3, (60, 50))
    values += biases * (3 + rng.standard_normal((60, 1)) + rng.standard_normal(50))
    values[rng.random(values.shape) < 0.6] = np.nan
    values[0] = np.nan
    weights = rng.uniform(0.5, 2, values.shape)
    fit = gnopt.factorize(values, 2, regularization=1, biases=biases, weights=weights)
    assert fit.success
    assert fit.history[0].value == pytest.approx(fit.loss, rel=1e-5)
    assert not fit.U[0].any()
