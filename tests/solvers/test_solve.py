import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator
from scipy.spatial.distance import cdist

import gnopt
from gnopt import nn
from gnopt.solvers import auto
from tests.oracles import assert_close, dense_gauss_newton, mlp

APPROXIMATE = ["hierarchical", "low_rank", "sampled", "kronecker", "units"]
NET, X = mlp(30, 16, 4), np.random.default_rng(0).standard_normal((400, 30)).cumsum(axis=1) / 3
K = gnopt.gauss_newton(NET, X, "cross_entropy")
DENSE, ORDER = dense_gauss_newton(NET, X, "cross_entropy"), K.shape[0]
B = np.random.default_rng(1).standard_normal(ORDER)


def kernel(order, width=0.1, dtype=float):
    """A Gaussian kernel on the unit square: the matrix, its entries, and the sizes of the blocks read."""
    points, read = np.random.default_rng(0).random((order, 2)), []

    def block(rows, cols):
        read.append(len(rows) * len(cols))
        return np.exp(-cdist(points[rows], points[cols], "sqeuclidean") / (2 * width**2)).astype(dtype)

    return gnopt.from_entries(block, order), block, read


def residual(dense, x, b, damping):
    return np.linalg.norm(b - dense @ x - damping * x) / np.linalg.norm(b)


@pytest.mark.parametrize("method", APPROXIMATE[:3])
def test_a_preconditioner_saves_iterations(method):
    plain = gnopt.solve(K, B, damping=1e-4, method="cg")
    solution = gnopt.solve(K, B, damping=1e-4, method=method, rank={"hierarchical": 120}.get(method, 400))
    assert solution.iterations < plain.iterations / 3
    assert len(solution.history) == solution.iterations + 1


@pytest.mark.parametrize("outputs", [4, 20])
@pytest.mark.parametrize("loss", ["squared", "cross_entropy"])
def test_the_kronecker_form_is_exact_on_each_layer_of_one_sample(outputs, loss):
    net = mlp(30, 3, outputs, activation=nn.Tanh, last=nn.Tanh)
    P = gnopt.approximate(gnopt.gauss_newton(net, X[:1], loss), damping=1e-3, method="kronecker")
    expected = dense_gauss_newton(net, X[:1], loss) + 1e-3 * np.eye(P.shape[0])
    expected[:93, 93:] = expected[93:, :93] = 0
    assert_close(P @ np.eye(P.shape[0]), expected)


@pytest.mark.parametrize("method", [*APPROXIMATE, "rows", "direct", "cg"])
def test_a_new_damping_does_not_read_the_matrix(method, monkeypatch):
    P = gnopt.approximate(K, damping=1e-4, method=method, rank=100)
    before = P.solve(B)
    with monkeypatch.context() as patch:
        for name in ("_product", "_tiles", "jacobian"):
            patch.setattr(K, name, None)
        other = P.with_damping(0.3)
    assert_close(other @ B, P @ B + (0.3 - 1e-4) * B, 1e-9)
    assert (P.solve(B) == before).all()
    assert residual(DENSE, gnopt.solve(K, B, damping=0.3, preconditioner=P).x, B, 0.3) <= 1e-6


@pytest.mark.parametrize("method", [*APPROXIMATE, "rows", "direct", "cg"])
def test_samples_have_the_right_covariance(method):
    small = gnopt.gauss_newton(mlp(3, 4, 2), X[:20, :3])
    P = gnopt.approximate(small, damping=0.01, method=method, rank=4)
    whiten = np.linalg.inv(np.linalg.cholesky(P @ np.eye(26)))
    assert_close(np.cov(whiten @ P.sample(20_000)), np.eye(26), 0.05)
    assert_close(np.cov(np.linalg.solve(whiten.T, P.sample(20_000, inverse=True))), np.eye(26), 0.05)


@pytest.mark.parametrize("method", [*APPROXIMATE, "auto", "cg"])
def test_scale_changes_neither_ranks_nor_iterations(method):
    found = []
    for scale in (1, 1e-6, 1e6):
        net = mlp(30, 16, 4, bias=False)
        matrix = gnopt.gauss_newton(net, X * scale)
        solution = gnopt.solve(matrix, B[:544], damping=0.1 * scale**2, method=method, rank=100)
        P = solution.preconditioner
        found.append((getattr(P, "ranks", getattr(P, "rank", None)), solution.iterations))
    for ranks, iterations in found[1:]:
        assert ranks == found[0][0]
        assert abs(iterations - found[0][1]) <= max(2, 0.05 * found[0][1])


@pytest.mark.parametrize("method", [*APPROXIMATE[:3], "auto"])
@pytest.mark.parametrize("limit", [200_000, 1_000_000])
def test_the_memory_budget_holds(method, limit):
    assert 0 < gnopt.approximate(K, damping=1e-6, method=method, max_bytes=limit).nbytes <= limit


@pytest.mark.parametrize("method", [*APPROXIMATE, "rows", "direct"])
def test_a_job_that_cannot_fit_is_refused(method):
    with pytest.raises(gnopt.BudgetError, match="needs .*B, but max_bytes is 100 B"):
        gnopt.approximate(K, damping=1, method=method, max_bytes=100)


@pytest.mark.parametrize("method", ["hierarchical", "low_rank"])
@pytest.mark.parametrize(
    ("tol", "damping", "dtype"),
    [(1e-2, 1e-4, float), (1e-5, 1e-10, float), (1e-5, 1, float), (1e-3, 1e-2, np.float32)],
)
def test_the_tolerance_is_met(method, tol, damping, dtype):
    matrix, block, _ = kernel(1500, dtype=dtype)
    P, damped = (
        gnopt.approximate(matrix, damping=damping, method=method, tol=tol),
        block(*[np.arange(1500)] * 2) + damping * np.eye(1500),
    )
    error = np.linalg.norm(P @ np.eye(1500) - damped) / np.linalg.norm(damped)
    assert error <= 2 * tol
    assert error / 3 < P.error < 3 * error
    assert P.nbytes < damped.nbytes / 2


def test_the_hierarchy_grows_linearly_on_a_kernel():
    costs = []
    for order in (4096, 16384):
        matrix, _, read = kernel(order)
        costs.append((gnopt.approximate(matrix, damping=1e-4, tol=1e-4).nbytes, sum(read)))
    assert (np.divide(*costs[::-1]) < 5).all()


def test_units_are_exact_on_a_layer_whose_units_are_not_coupled():
    net = mlp(3, 20, last=nn.Sigmoid)
    P = gnopt.approximate(gnopt.gauss_newton(net, X[:, :3]), damping=1e-3, method="units")
    assert_close(P @ np.eye(80), dense_gauss_newton(net, X[:, :3]) + 1e-3 * np.eye(80))


def test_the_hierarchy_prints_its_levels():
    lines = str(gnopt.approximate(K, damping=1e-4, rank=50)).splitlines()
    assert "error" in lines[0]
    assert lines[-2].split()[1:4] == ["1", "100", "0"]


def test_direct_works_in_blocks(monkeypatch):
    monkeypatch.setattr("gnopt.solvers.packed_cholesky._HOST_HEIGHT", 100)
    P = gnopt.approximate(K, damping=1, method="direct").with_damping(1e-3)
    assert_close(P @ B, DENSE @ B + 1e-3 * B)
    assert residual(DENSE, P.solve(B), B, 1e-3) < 1e-10


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_direct_survives_order_17000(rng):
    J = rng.standard_normal((50, 17_000))
    solution = gnopt.solve(
        gnopt.from_jacobian(J), b := rng.standard_normal(17_000), damping=1, method="direct"
    )
    assert np.linalg.norm(b - J.T @ (J @ solution.x) - solution.x) < 1e-6 * np.linalg.norm(b)


class TestAuto:
    def test_few_rows(self, rng):
        solution = gnopt.solve(
            gnopt.from_jacobian(rng.standard_normal((20, 5000))), np.ones(5000), damping=1e-3
        )
        assert (solution.method, solution.reason) == ("rows", "the Jacobian has only 20 rows")

    def test_a_well_conditioned_matrix_needs_nothing(self, rng):
        matrix = gnopt.gauss_newton(mlp(100, 50, 4), rng.standard_normal((2000, 100)))
        assert gnopt.solve(matrix, rng.standard_normal(matrix.shape[0]), damping=100).method == "cg"

    def test_a_sparse_matrix_is_scaled_first(self, rng):
        scales = np.logspace(-6, 6, 20_000)
        # These couplings are weak, but would fill a factor in.
        couplings = 1e-8 * scipy.sparse.random_array((20_000, 20_000), density=2e-4, rng=rng)
        matrix = scipy.sparse.diags_array(scales) + couplings + couplings.T
        solution = gnopt.solve(matrix, np.ones(20_000), damping=1e-6)
        assert (solution.method, solution.iterations < 10) == ("diagonal", True)
        found = gnopt.logdet(scipy.sparse.diags_array(scales), damping=1e-6)
        assert found.value == pytest.approx(np.log(scales + 1e-6).sum())

    def test_it_climbs_when_convergence_disappoints(self, rng, monkeypatch):
        monkeypatch.setattr(auto, "_exact_candidates", lambda *_: [])
        monkeypatch.setattr(auto, "DEFAULT_RANK", 16)
        matrix, block, _ = kernel(1500, 0.03)
        solution = gnopt.solve(matrix, b := rng.standard_normal(1500), damping=1e-6)
        assert solution.method == "hierarchical"
        assert "low_rank was too slow" in solution.reason
        assert residual(block(*[np.arange(1500)] * 2), solution.x, b, 1e-6) <= 1.01e-6

    @pytest.mark.parametrize("make", [lambda: K, lambda: aslinearoperator(DENSE)])
    def test_without_room_for_an_exact_method(self, make):
        solution = gnopt.solve(make(), B, damping=1e-5, max_bytes=2e6)
        assert solution.method not in ("cg", "direct", "rows")
        assert residual(DENSE, solution.x, B, 1e-5) <= 1e-6


class TestFailure:
    def test_a_miss_raises_with_the_best_solution(self):
        with pytest.raises(gnopt.ConvergenceError, match="raise max_iterations") as caught:
            gnopt.solve(K, DENSE @ B, damping=1e-4, method="cg", max_iterations=9)
        solution = caught.value.solution
        assert solution.iterations == 9
        assert 1e-6 < solution.residual == pytest.approx(residual(DENSE, solution.x, DENSE @ B, 1e-4))

    @pytest.mark.parametrize("method", ["auto", "hierarchical", "low_rank", "rows"])
    @pytest.mark.parametrize(("damping", "rtol"), [(1e-4, 1e-18), (0, 1e-6), (1e-25, 1e-6)])
    def test_what_rounding_forbids_is_never_reported_as_solved(self, method, damping, rtol):
        small = gnopt.gauss_newton(mlp(3, 4, 2), X[:5, :3])
        with pytest.raises(gnopt.ConvergenceError) as caught:
            gnopt.solve(small, B[:26], damping=damping, rtol=rtol, method=method)
        assert caught.value.solution.iterations < 3000
        assert np.isfinite(caught.value.solution.x).all()

    @pytest.mark.parametrize("method", ["auto", "hierarchical", "low_rank", "cg"])
    def test_no_damping_is_needed_if_the_system_has_a_solution(self, method):
        J = X[:10]
        assert residual(J.T @ J, gnopt.solve(J.T @ J, J[0], damping=0, method=method).x, J[0], 0) <= 1e-6

    @pytest.mark.filterwarnings("error")
    def test_a_step_length_whose_square_would_overflow(self):
        tiny = 1e-156 * np.diag([1.0, 2.0, 3.0])
        assert_close(tiny @ gnopt.solve(tiny, np.ones(3), damping=0, method="cg").x, np.ones(3), 1e-6)

    @pytest.mark.parametrize("method", ["auto", "hierarchical", "low_rank", "direct", "cg"])
    @pytest.mark.parametrize("wrap", [np.asarray, aslinearoperator])
    def test_an_indefinite_matrix(self, method, wrap):
        with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
            gnopt.solve(wrap(np.array([[1.0, 2.0], [2.0, 1.0]])), [1, 0], damping=1e-3, method=method)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"damping": -1}, "damping must be"),
            ({"damping": np.nan}, "damping must be"),
            ({"rtol": 0}, "rtol must be"),
            ({"rank": 0}, "rank must be"),
            ({"method": "lowrank"}, "did you mean 'low_rank'"),
            ({"b": np.ones(3)}, r"b has shape \(3,\)"),
            ({"b": B * np.inf}, r"b\[0\] is inf"),
            ({"preconditioner": np.eye(ORDER)}, "must come from gnopt.approximate"),
            ({"preconditioner": gnopt.approximate(np.eye(2), damping=1)}, r"has shape \(2, 2\)"),
        ],
    )
    def test_bad_arguments(self, change, message):
        with pytest.raises(gnopt.InputError, match=message):
            gnopt.solve(K, **{"b": B, "damping": 1} | change)


class TestSpectrum:
    @pytest.mark.parametrize("method", [*APPROXIMATE, "cg"])
    def test_a_stochastic_logdet_is_within_its_error(self, method):
        P = gnopt.approximate(K, damping=1e-2, method=method, rank=30)
        found = [gnopt.logdet(K, damping=1e-2, preconditioner=P, seed=seed) for seed in range(6)]
        scores = [(d.value - np.linalg.slogdet(DENSE + 1e-2 * np.eye(ORDER))[1]) / d.error for d in found]
        assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 2

    def test_float32_values_get_a_float64_determinant(self):
        J = np.float32([[1, 1], [1e-4, 0], [0, 1e-4]])
        assert gnopt.logdet(gnopt.from_jacobian(J), damping=1e-8).value == pytest.approx(-17.0344, abs=1e-4)

    @pytest.mark.parametrize("seed", range(6))
    def test_a_singular_determinant_is_refused(self, seed):
        with pytest.raises(gnopt.InputError, match="singular"):
            gnopt.logdet(gnopt.from_jacobian(np.random.default_rng(seed).standard_normal((9, 10))), damping=0)

    def test_clustered_eigenvalues(self):
        values = gnopt.eigenpairs(
            scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(900, 900)), 2
        )[0]
        assert_close(values, 2 + 2 * np.cos(np.pi * np.array([1, 2]) / 901))

    @pytest.mark.parametrize("seed", range(3))
    def test_an_error_is_measured_on_fresh_probes(self, seed):
        assert (
            gnopt.approximate(
                aslinearoperator(np.eye(500)), damping=1e-3, method="low_rank", rank=64, seed=seed
            ).error
            > 0.8
        )

    @pytest.mark.parametrize("padding", [0, 1000])
    def test_repeated_eigenvalues(self, padding):
        values, vectors = gnopt.eigenpairs(gnopt.from_jacobian(np.diag([3, 3, 1] + [0] * padding)), 3)
        assert_close(values, [9, 9, 1])
        assert_close(vectors.T @ vectors, np.eye(3))

    @pytest.mark.parametrize("spectrum", [np.repeat(0.9 ** np.arange(1750), 4), 0.1 ** np.arange(7000.0)])
    def test_lanczos_on_repeated_and_on_steep_spectra(self, spectrum):
        """The order is beyond the dense route's. A steep spectrum makes the residuals nearly dependent."""
        values, vectors = gnopt.eigenpairs(scipy.sparse.diags_array(spectrum), 6)
        assert_close(values, spectrum[:6])
        assert_close(vectors.T @ vectors, np.eye(6), 1e-12)

    @pytest.mark.parametrize("shift", [0, 1])
    def test_lanczos(self, shift):
        dense = DENSE - shift * np.eye(ORDER)
        values, vectors = gnopt.eigenpairs(dense if shift else K, 12)
        assert_close(values, np.linalg.eigvalsh(dense)[:-13:-1])
        assert_close(dense @ vectors, vectors * values, 1e-7)

    def test_eigenpairs_that_miss_or_cannot_exist(self):
        with pytest.raises(gnopt.ConvergenceError):
            gnopt.eigenpairs(K, 3, max_iterations=2)
        with pytest.raises(gnopt.InputError, match="only 2 eigenpairs"):
            gnopt.eigenpairs(np.eye(2), 3)
