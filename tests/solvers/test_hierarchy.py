"""The hierarchy on matrices that are known only by their entries, held against the dense matrices."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import gnopt
from gnopt import nn
from gnopt.solvers.hierarchical.distances import Distances
from gnopt.solvers.hierarchical.neighbours import Neighbours
from gnopt.solvers.pivoting import informative_cholesky
from tests.oracles import assert_close, mlp

DAMPING = 1e-2
KERNELS = {
    "exponential": lambda s: np.exp(-s),
    "matern": lambda s: (1 + s + s**2 / 3) * np.exp(-s),
    "gaussian": lambda s: np.exp(-(s**2)),
}


def points(shape, order, rng):
    if shape == "ring":
        angles = rng.uniform(0, 2 * np.pi, order)
        return 20 * np.c_[np.cos(angles), np.sin(angles)]
    if shape == "clusters":
        return rng.uniform(0, 10, (7, 2))[rng.integers(7, size=order)] + rng.normal(0, 0.1, (order, 2))
    return rng.uniform(0, 5, (order, {"line": 1, "square": 2, "cube": 3}[shape]))


def by_entries(dense):
    return gnopt.from_entries(lambda rows, cols: dense[np.ix_(rows, cols)], len(dense), memory_budget=0)


def kernel_matrix(kernel, shape, order, rng):
    x = points(shape, order, rng)
    return KERNELS[kernel](cdist(x, x))


def true_error(P, dense):
    V = np.random.default_rng(1).standard_normal((len(dense), 20))
    scale = dense.max()
    exact = (dense @ V + P.damping * V) / scale
    return np.linalg.norm(P @ V / scale - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("tol", [1e-3, 1e-8])
@pytest.mark.parametrize("shape", ["line", "ring", "square", "cube", "clusters"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_tolerance_is_met(kernel, shape, tol, rng):
    dense = kernel_matrix(kernel, shape, 1100, rng)
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=tol)
    assert P.met_tol
    assert true_error(P, dense) <= 3 * tol
    assert_close(P @ P.solve(dense[0]), dense[0], 1e-8)


@pytest.mark.parametrize(("kernel", "shape"), [("exponential", "line"), ("matern", "ring")])
def test_a_rough_kernel_on_a_curve_costs_a_fixed_amount_a_row(kernel, shape, rng):
    order = 20_000
    x = points(shape, order, rng)
    K = gnopt.from_entries(lambda rows, cols: KERNELS[kernel](cdist(x[rows], x[cols])), order)
    P = gnopt.approximate(K, damping=DAMPING, tol=1e-5)
    assert P.nbytes / 8 / order < 150
    assert P.entries / order < 600


def test_a_smooth_kernel_near_rounding_does_not_blow_up(rng):
    x = rng.uniform(0, 12, (5000, 2))
    dense = KERNELS["gaussian"](cdist(x, x))
    assert true_error(gnopt.approximate(by_entries(dense), damping=DAMPING, tol=2e-8), dense) < 6e-8


def test_the_default_solves_to_a_few_percent(rng):
    dense = kernel_matrix("matern", "square", 2000, rng)
    b = rng.standard_normal(len(dense))
    x = gnopt.approximate(by_entries(dense), damping=DAMPING).solve(b)
    assert np.linalg.norm(dense @ x + DAMPING * x - b) < 0.03 * np.linalg.norm(b)


def test_the_determinant_of_a_gaussian_process(rng):
    dense = kernel_matrix("matern", "ring", 2500, rng)
    expected = np.linalg.slogdet(dense + DAMPING * np.eye(len(dense)))[1]
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-7)
    assert P.logdet() == pytest.approx(expected, abs=1e-2)
    assert gnopt.logdet(dense, damping=DAMPING, preconditioner=P).value == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_the_scale_of_the_entries_does_not_matter(scale, rng):
    dense = scale * kernel_matrix("matern", "ring", 1000, rng)
    P = gnopt.approximate(by_entries(dense), damping=DAMPING * scale, tol=1e-6)
    assert true_error(P, dense) <= 3e-6
    assert P.nbytes < dense.nbytes / 4


@pytest.mark.parametrize("background", [0, 1e-3])
def test_couplings_that_samples_miss_are_found(background, rng):
    """Each index is coupled strongly to one other, anywhere."""
    pairs = rng.permutation(1500).reshape(2, -1)
    half = scipy.sparse.coo_array((np.full(750, 0.4), pairs), shape=(1500, 1500))
    dense = np.eye(1500) + (half + half.T).toarray() + background
    assert true_error(gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-6), dense) <= 3e-6


SHORT_RANGED = {
    "compact": lambda s: np.maximum(1 - s / 3, 0) ** 4 * (4 * s / 3 + 1),
    "underflowing": lambda s: np.exp(-np.minimum(s**2, 700)) * (s < 26),
    "levelling off": lambda s: np.exp(-np.minimum(s**2, 50)) + 0.5,
}


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("kernel", SHORT_RANGED)
def test_a_long_series_whose_entries_vanish_or_level_off(kernel, is_sorted, rng):
    times = rng.uniform(0, 600, 2500)
    if is_sorted:
        times.sort()
    dense = SHORT_RANGED[kernel](abs(times[:, None] - times))
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-5)
    assert true_error(P, dense) <= 3e-5
    assert P.nbytes < dense.nbytes / 6


@pytest.mark.parametrize(("kernel", "shape"), [("matern", "ring"), ("gaussian", "square")])
def test_noise_on_the_diagonal_is_no_coupling(kernel, shape, rng, tmp_path):
    order = 2200
    dense = kernel_matrix(kernel, shape, order, rng) + np.diag(rng.uniform(0.01, 0.1, order))
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-6)
    assert true_error(P, dense) <= 3e-6
    assert P.nbytes / 8 / order < 300

    P.save(tmp_path / "P.npz")
    undamped = gnopt.load_approximation(tmp_path / "P.npz").with_damping(0)
    assert undamped.logdet() == pytest.approx(np.linalg.slogdet(dense)[1], abs=0.02)
    assert_close(undamped @ undamped.solve(dense[0]), dense[0], 1e-8)


def test_an_interpolation_stays_definite_at_a_damping_below_its_error(rng):
    dense = kernel_matrix("gaussian", "square", 2200, rng)
    dense[np.diag_indices(2200)] += 0.1 * (rng.random(2200) < 0.9)
    P = gnopt.approximate(by_entries(dense), damping=1, tol=2e-3).with_damping(1e-6)
    V = rng.standard_normal((len(dense), 3))
    assert_close(P @ P.solve(V), V, 1e-5)
    assert ((V * P.solve(V)).sum(axis=0) > 0).all()


def test_a_smooth_kernel_in_float32_meets_a_tolerance_below_the_root_of_its_rounding(rng):
    dense = kernel_matrix("gaussian", "line", 1500, rng).astype(np.float32)
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=2e-6)
    assert P.met_tol
    assert true_error(P, dense) <= 6e-6


def test_a_damping_below_the_error_of_interpolations_is_not_hidden_by_a_jitter(rng, tmp_path):
    dense = kernel_matrix("gaussian", "line", 600, rng).astype(np.float32)
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=2e-6)
    undamped = P.with_damping(0)
    assert undamped.met_tol == (true_error(undamped, dense) <= 6e-6)
    P.save(tmp_path / "P.npz")
    with pytest.raises(gnopt.InputError, match="stay definite at damping 0"):
        gnopt.load_approximation(tmp_path / "P.npz").with_damping(0)


def test_points_with_heavy_tails_are_ordered_despite_their_outliers(rng):
    x = np.append(rng.standard_cauchy(4500), [-1e4, 1e4])
    K = gnopt.from_entries(lambda i, j: KERNELS["matern"](abs(x[i, None] - x[j])), len(x), memory_budget=0)
    P = gnopt.approximate(K, damping=DAMPING, tol=1e-6)
    assert P.met_tol
    assert P.entries / len(x) < 500


@pytest.mark.slow
def test_growing_samples_stay_near_the_memory_that_was_allowed(rng):
    K = by_entries(kernel_matrix("exponential", "square", 3000, rng))
    gnopt.approximate(K.block(slice(300), slice(300)), damping=DAMPING)  # The compiler takes memory too.
    tracemalloc.start()
    with pytest.warns(RuntimeWarning, match="misses tol"):
        gnopt.approximate(K, damping=DAMPING, tol=1e-6, max_bytes=8e6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 8e6


def test_interpolations_meet_the_tolerance_where_regressions_do_not_fit(rng):
    dense = kernel_matrix("exponential", "square", 1500, rng)
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-4, max_bytes=6e6)
    assert P.met_tol
    assert P.nbytes <= 6e6
    assert true_error(P, dense) <= 3e-4


@pytest.mark.parametrize("given_as", [np.asarray, by_entries])
def test_one_isolated_entry_is_not_overlooked(given_as, rng):
    """Two far points share an effect, which neither a node's sample nor a random column is likely to hit."""
    x = rng.uniform(0, 10, 2000)
    dense = KERNELS["matern"](abs(x[:, None] - x))
    pair = [abs(x - 2).argmin(), abs(x - 8).argmin()]
    dense[np.ix_(pair, pair)] += 0.3
    P = gnopt.approximate(given_as(dense), damping=DAMPING, tol=1e-6)
    assert true_error(P, dense) <= 3e-6


def test_the_error_always_looks_at_the_suspects(rng):
    x = rng.uniform(0, 10, 3000)
    dense = KERNELS["matern"](abs(x[:, None] - x))
    dense[[5, 6], [5, 6]] += 0.3
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-6)
    dense[[5, 6], [6, 5]] += 0.3  # An entry that P never saw.
    redamped = P.with_damping(2 * DAMPING)
    assert redamped.error == pytest.approx(true_error(redamped, dense), rel=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_the_error_follows_the_few_columns_that_hold_it(seed):
    """Five of 3,000 columns are wrong, above all where they meet, which a random sample would miss."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 3000)
    dense = KERNELS["matern"](abs(x[:, None] - x))
    P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-6)
    wrong = rng.choice(np.setdiff1d(np.arange(3000), P.suspects), 5, replace=False)
    change = np.zeros_like(dense)
    change[wrong] = 1e-3 * rng.standard_normal((5, 3000))
    change[np.ix_(wrong, wrong)] = 0.3
    dense += change + change.T
    redamped = P.with_damping(2 * DAMPING)
    assert redamped.error == pytest.approx(np.linalg.norm(change + change.T) / np.linalg.norm(dense), rel=0.1)


@pytest.mark.parametrize(("memory_budget", "columns"), [(0, 1), (None, 64)])
def test_dear_iterations_make_the_automatic_choice_take_it(memory_budget, columns, rng):
    x = rng.uniform(0, 300, 8000)
    K = gnopt.from_entries(lambda i, j: np.exp(-abs(x[i, None] - x[j])), len(x), memory_budget=memory_budget)
    solution = gnopt.solve(K, rng.standard_normal((len(x), columns)), damping=DAMPING)
    assert solution.method == "hierarchical"
    assert solution.iterations <= 6


@pytest.mark.parametrize("limit", [{"rank": 8}, {"max_bytes": 600_000}])
def test_a_missed_tolerance_is_reported_and_the_solve_carries_on(limit, rng):
    dense = kernel_matrix("exponential", "square", 1000, rng)
    with pytest.warns(RuntimeWarning, match="misses tol=1e-06") as caught:
        P = gnopt.approximate(by_entries(dense), damping=DAMPING, tol=1e-6, **limit)
    assert caught[0].filename == __file__
    assert not P.met_tol
    assert not P.with_damping(1).met_tol

    b = rng.standard_normal(len(dense))
    solution = gnopt.solve(dense, b, damping=DAMPING, method="hierarchical", tol=1e-6, **limit)
    assert not solution.preconditioner.met_tol
    assert np.linalg.norm(dense @ solution.x + DAMPING * solution.x - b) <= 1e-6 * np.linalg.norm(b)


@pytest.mark.parametrize("leaf_count", [2, 77, 128])
def test_cells_cover_the_outside_once_and_samples_are_unbiased(leaf_count, rng):
    indices = np.arange(10 * leaf_count)
    K = by_entries(np.exp(-abs(indices[:, None] - indices) / 50))
    neighbours = Neighbours(Distances(K, K.diagonal()), np.split(indices, leaf_count))
    for height in range(neighbours.height_of_root):
        bounds = np.append(indices[:: 10 << height], len(indices))
        number = len(bounds) // 2 - 1
        expected = np.delete(indices, slice(bounds[number], bounds[number + 1]))
        outside = neighbours.outside(height, number, indices, bounds)
        assert sorted(outside.sample(len(indices), rng).indices) == list(expected)
        samples = [outside.sample(64, rng) for _ in range(300)]
        estimates = [sample.weights @ sample.indices for sample in samples]
        assert np.mean(estimates) == pytest.approx(expected.sum(), rel=0.1)


@pytest.mark.parametrize("order", [40, 500])
def test_informative_pivots_explain_about_as_much_as_greedy_ones(order, rng):
    vectors = (
        rng.standard_normal((order + 30, 200)) * 0.97 ** np.arange(200) * rng.lognormal(size=(order + 30, 1))
    )
    block = vectors[:order] @ vectors[:order].T
    outside = vectors[order:] @ vectors[:order].T
    rank = order // 5
    indices, factor = informative_cholesky(block, np.full(order, 1e-12), outside, DAMPING, rank)
    pivots = indices[:rank]
    assert_close(factor @ factor[:rank].T, block[np.ix_(indices, pivots)])

    def explained(pivots):
        return np.trace(
            outside[:, pivots] @ np.linalg.solve(block[np.ix_(pivots, pivots)], outside[:, pivots].T)
        )

    greedy = []
    schur_complement = block.copy()
    left = outside.copy()
    for _ in range(rank):
        i = ((left**2).sum(axis=0) / (schur_complement.diagonal() + DAMPING)).argmax()
        multipliers = schur_complement[i] / schur_complement[i, i]
        left -= np.outer(left[:, i], multipliers)
        schur_complement -= np.outer(schur_complement[i], multipliers)
        greedy.append(i)
    assert explained(pivots) > 0.99 * explained(greedy)


def test_an_autoencoders_units_are_subtrees_whose_blocks_are_exact(rng):
    net = mlp(300, 3, 20, activation=nn.Tanh)
    K = gnopt.gauss_newton(net, rng.standard_normal((400, 300)))
    P = gnopt.approximate(K, damping=DAMPING, rank=151)
    for unit in K.jacobian.kronecker_grids()[0]:
        columns = P @ np.eye(K.shape[0])[:, unit]
        assert_close(columns[unit], K.block(unit, unit) + DAMPING * np.eye(301), 1e-6)


def test_couplings_to_the_outside_sample_are_handed_up_the_tree(rng):
    K = gnopt.gauss_newton(mlp(100, 10, 3), rng.standard_normal((300, 100)), "cross_entropy")
    P = gnopt.approximate(K, damping=1e-6, rank=16)
    leaves = len(P.ranks[0])
    in_leaves = 32 * K.shape[0]
    between_siblings = 16**2 * leaves
    # The indices halve at each of five levels, and are sampled at every other: 1 + 1/4 + 1/16, not nearly 2.
    to_the_sample = 32 * K.shape[0] * 4 / 3 + 3 * 32**2
    assert P.entries <= in_leaves + between_siblings + to_the_sample
