import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from scipy.sparse.linalg import LinearOperator, cg

import gnopt
from gnopt.matrices.explicit import as_matrix
from tests.oracles import assert_close

J = np.random.default_rng(0).standard_normal((9, 40))
DENSE = J.T @ J
K = gnopt.from_jacobian(J)


@settings(max_examples=150)
@given(
    arrays.basic_indices(DENSE.shape, allow_newaxis=True)
    | arrays.integer_array_indices(DENSE.shape, result_shape=arrays.array_shapes(min_side=0, max_side=7))
)
def test_indexing_has_numpys_meaning(key):
    assert_close(K[key], DENSE[key])


@pytest.mark.parametrize(
    "key",
    [
        np.ix_([3, 3, -1], [5, 0]),
        np.ix_([], [1]),
        [2, 1],
        (DENSE[0] > 0, slice(3)),
        DENSE > 5,
        (np.arange(40), np.arange(40)[::-1]),
        (slice(2), [[1, 2], [3, 4]]),
    ],
)
def test_mixed_indices(key):
    assert_close(K[key], DENSE[key])


@pytest.mark.parametrize(
    ("rows", "cols"), [([3, 3, 1], [-1, 0]), ([], [1]), (range(4), []), (DENSE[0] > 0, np.uint8([2]))]
)
def test_blocks(rows, cols):
    assert_close(K.block(rows, cols), DENSE[np.ix_(rows, cols)])


@pytest.mark.parametrize("rows", [[40], [-41], [1.0], [[1]], [True, False]])
def test_bad_indices(rows):
    with pytest.raises(IndexError):
        K.block(rows, [0])


def test_large_blocks_are_tiled(monkeypatch):
    monkeypatch.setattr("gnopt.matrices.base.TILE", 7)
    whole, part = K.blocks([(slice(None), slice(None)), (range(30), range(39, 9, -1))])
    assert_close(whole, DENSE)
    assert_close(part, DENSE[:30, 39:9:-1])


def test_a_block_that_cannot_fit_is_refused():
    with pytest.raises(gnopt.BudgetError, match="needs 8 TB"):
        gnopt.from_jacobian(scipy.sparse.eye_array(10**6))[:, :]


def test_products_and_conversions(rng):
    v = rng.standard_normal(40)
    assert_close(v @ K, v @ DENSE)
    assert_close(np.asarray(K), DENSE)
    assert (K @ np.ones((40, 0))).shape == (40, 0)
    assert_close(DENSE @ cg(K.to_scipy(), DENSE @ v, rtol=1e-12)[0], DENSE @ v)
    for bad, message in [(np.ones(39), r"V has shape \(39,\)"), (v * np.nan, r"V\[0\] is nan")]:
        with pytest.raises(gnopt.InputError, match=message):
            K @ bad


@pytest.mark.parametrize("budget", [0, 10**9])
def test_products_from_entries(budget, rng):
    x, V = np.linspace(0, 1, 1100), rng.standard_normal((1100, 2))
    matrix = gnopt.from_entries(lambda i, j: np.minimum.outer(x[i], x[j]), 1100, memory_budget=budget)
    assert_close(matrix @ V, np.minimum.outer(x, x) @ V)


@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csc_array, scipy.sparse.coo_matrix])
def test_given_arrays_are_copied(kind):
    given = kind(J)
    matrix = gnopt.from_jacobian(given)
    given *= 0
    assert_close(matrix[:, :], DENSE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_matrix([[1, 2], [0, 1]]), r"not symmetric: K\[0, 1\] is 2"),
        (lambda: as_matrix(scipy.sparse.csr_array([[1, 2], [0, 1]])), "not symmetric"),
        (lambda: as_matrix(LinearOperator((9, 9), lambda v: J[:, :9] @ v)), "not symmetric"),
        (lambda: as_matrix([[1e6, 0, 0], [0, 1, 0.9], [0, -0.9, 1]]), "not symmetric"),
        (lambda: as_matrix(J), "square"),
        (lambda: gnopt.from_entries(lambda i, j: np.subtract.outer(i, j), 100), "not symmetric"),
        (lambda: gnopt.from_entries(lambda i, j: DENSE[i, j], 40), "block returned shape"),
        (lambda: gnopt.from_entries(lambda i, j: np.full((len(i), len(j)), np.nan), 3), r"K\[0, 0\] is nan"),
        (lambda: gnopt.from_jacobian(scipy.sparse.csr_array([[0, np.inf]])), r"J\[0, 1\] is inf"),
        (lambda: gnopt.from_jacobian(LinearOperator(J.shape, lambda v: J @ v)), "rmatvec"),
        (
            lambda: gnopt.from_jacobian(LinearOperator(J.shape, lambda v: J @ v, lambda u: 2 * J.T @ u)),
            "not the transpose",
        ),
        (lambda: gnopt.from_jacobian(np.ones(3)), "must be a matrix"),
    ],
)
def test_bad_matrices_are_named(make, message):
    with pytest.raises(gnopt.InputError, match=message):
        make()


def test_the_hessian_of_a_function():
    H = gnopt.hessian(lambda x: x[0] ** 2 * x[1] - 3 * x[2] ** 2, [1.0, 2.0, 3.0])
    assert_close(H[:, :], [[4, 2, 0], [2, 0, 0], [0, 0, -6]])
    assert_close(H.diagonal(), [4, 0, -6])
    with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
        gnopt.solve(H, np.ones(3), damping=1)


@pytest.mark.parametrize(("i", "j"), [(3, 590), (300, 599), (597, 598)])
def test_asymmetry_is_found_in_any_tile(i, j, rng):
    values = np.eye(600) + 1e-9 * rng.standard_normal((600, 600))
    as_matrix(values)
    values[j, i] = 0.5
    with pytest.raises(gnopt.InputError, match=rf"but K\[{j}, {i}\] is 0.5"):
        as_matrix(values)
