"""A replayed Jacobian, dense or sparse, is the one that the chain rule gives at the same point."""

import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gnopt.autodiff import jacobian, linear_primitive, primitive
from gnopt.autodiff.replay import JacobianPlan, TooDense, structure_of
from gnopt.autodiff.replay.forgetting import LONG_VECTOR, forgetful
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import as_float
from gnopt.errors import TracingError
from tests.autodiff.programs import FOLLOWED, compiled, generate
from tests.autodiff.scientific import SCIENTIFIC


def planned(function, x, dense):
    graph, values = trace(lambda x: np.ravel(as_float(function(x), "y")), x)
    return JacobianPlan(graph, values, lambda entries: dense).on_data_of(graph)


def assert_replays(function, x, elsewhere):
    """Return whether the trace's branches still hold at the second point."""
    for dense in (True, False):
        plan = planned(function, x, dense)
        for point in (x, elsewhere):
            with np.errstate(all="ignore"):
                value, J, branches_hold = plan(point)
            if not branches_hold:
                assert point is elsewhere
                return False
            expected = jacobian(function)(point).reshape(-1, len(x))
            np.testing.assert_allclose(value, np.ravel(function(point.copy())), rtol=1e-10, atol=1e-11)
            np.testing.assert_allclose(J if dense else J.toarray(), expected, rtol=1e-9, atol=1e-10)
    return True


def random_residual(seed):
    """Return a random program that gives all its variables, and a point."""
    source, x = generate(seed, FOLLOWED)
    body, weighed_terms = source.split("return ")
    names = re.findall(r"weighed\((\w+)", weighed_terms)
    program = compiled(f"{body}return [{', '.join(names)}]")

    def residual(flat):
        terms = program(flat.reshape(x.shape) * 1)
        return np.concatenate([np.ravel(np.real(term * (1 + 0.5j))) for term in terms])

    return residual, x.ravel()


# Settings under which small arrays take the paths of large ones.
AS_IF_LARGE = {
    "as they are": {},
    "patches": {"tangents.MOST_LANES": 1, "tangents.DENSE_SHARE": 1e9}
    | {"sums.DENSE_SHARE": 2, "tangents._WIDEST_STENCIL": 0},
    "stacks": {"sums._SHORT_SUM": 1, "tape._LEAST_FOR_LAYOUT": 4, "tape._SHORT_AXIS": 3},
    "one stack": {"forward._LONG_GRAPH": 0},
}


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize("paths", AS_IF_LARGE)
def test_random_programs_replay_their_jacobians(paths, seeds, monkeypatch):
    for name, setting in AS_IF_LARGE[paths].items():
        monkeypatch.setattr(f"gnopt.autodiff.replay.{name}", setting)
    refused = 0
    for seed in seeds:
        residual, x = random_residual(seed)
        try:
            assert_replays(residual, x, x + 0.01 * np.cos(seed + np.arange(len(x))))
        except TracingError:  # Such as for the maximum of complex numbers.
            refused += 1
    assert refused < len(seeds) / 4


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", SCIENTIFIC)
def test_scientific_functions_replay_their_jacobians(name):
    x = np.linspace(0.3, 1.2, 6)
    assert_replays(SCIENTIFIC[name], x, x + 0.01 * np.cos(np.arange(6)))


COUNT = 120
RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.integers(0, COUNT // 3, (2, 400))
TRIANGLES = RNG.integers(0, COUNT // 2, (90, 3))
TIMES = np.linspace(0, 1, 300)
SMALL = np.arange(200, dtype=np.uint8)
BAND = scipy.sparse.diags_array([1.0, -2, 3], offsets=[-7, 0, 1], shape=(COUNT, COUNT)).tocsr()
CUBE_ROOT = primitive(np.cbrt, lambda y, x: 1 / (3 * y * y), name="replayed cube root")
REVERSED = linear_primitive(lambda x: x[::-1], lambda g: g[::-1], name="replayed reversal")


def rotations(x):
    points = x.reshape(-1, 3)
    axis = points[FIRST] / np.linalg.norm(points[FIRST], axis=1, keepdims=True)
    return np.cross(axis, points[SECOND]) + np.sum(axis * points[SECOND], axis=1)[:, None] * axis


def edges(x):
    corners = x.reshape(-1, 2)[TRIANGLES]
    return corners[:, 1:] - corners[:, :1]


def written(x):
    r = (3 - x) * x
    r[1:] -= x[:-1]
    r[::5] = x[::-5] ** 2
    return r


def diffused(x):
    for _ in range(18):
        x = x + 0.1 * (np.roll(x, 1) + np.roll(x, -1) - 2 * x) * np.exp(-x)
    return x


# Each has the most entries that a row of its pattern may have, on average.
SPARSE_FUNCTIONS = {
    "gathers and short sums": (rotations, 6),
    "a stencil": (lambda x: np.diff(np.pad(x.reshape(10, 12), 1), 2, axis=0)[:, 1:] * x[0], 4),
    "writes": (written, 2),
    "many steps": (diffused, 37),
    "a dense row": (lambda x: np.append(x**2, np.linalg.norm(x)), 2),
    "a dense row, then more": (lambda x: np.sin(np.append(x**2, x.sum()))[::-2] * x[3], 4),
    "a dense column": (lambda x: x[:40, None] * np.exp(x[40:80, None] * TIMES[:9]) + x[-1], 3),
    "separate curves": (lambda x: np.concatenate([x[0] * np.exp(x[k] * TIMES[:5]) for k in range(40)]), 2),
    "scalars": (lambda x: np.array([x[k] * np.sin(x[k - 1]) for k in range(COUNT)]), 2),
    "a sparse product": (lambda x: np.tanh(BAND @ np.tanh(BAND @ x)), 6),
    "interpolation": (lambda x: np.interp(TIMES, np.linspace(0, 1, COUNT), x), 2),
    "convolution": (lambda x: np.convolve(x**2, TIMES[1:12]), 11),
    "long sums": (lambda x: np.sum(x.reshape(12, 10) ** 3, axis=1) * np.max(x.reshape(10, 12).T, axis=1), 20),
    "running sums": (lambda x: np.cumsum(x.reshape(10, 4, 3) ** 2, axis=1), 4),
    "transforms": (lambda x: abs(np.fft.fft(x.reshape(-1, 6))), 6),
    "complex values": (lambda x: np.angle((x[::2] + 1j * x[1::2]).conj()[FIRST] ** 2), 2),
    "determinants": (lambda x: np.linalg.det(edges(x)), 6),
    "solves": (lambda x: np.linalg.solve(edges(x) + 3 * np.eye(2), edges(x) ** 2), 6),
    "einsum": (lambda x: np.einsum("eij,ekj->eik", edges(x), np.sin(edges(x))), 6),
    "low rank": (lambda x: x[:60].reshape(30, 2) @ x[60:].reshape(2, 30), 4),
    "branches": (lambda x: np.where(x > 1, np.roll(x, 1), np.clip(np.roll(x, 2), 0.8, 1.2) ** 2), 2),
    "a user's primitive": (lambda x: CUBE_ROOT(x[1:] + x[:-1]), 2),
    "a user's linear map": (lambda x: np.append(x, REVERSED(x[:4] ** 2)), 2),
    "masks": (lambda x: x * (TIMES[:COUNT] > 0.1) + x * (TIMES[:COUNT] > 0.2) - x * (x > 1), 1),
    "small integers": (lambda x: x[0] * SMALL + x[0] * SMALL - x[1] * SMALL * SMALL, 2),
    "a linear function": (lambda x: 2 * x[1:], 1),
    "a constant": (lambda x: np.zeros_like(x) + 1, 0),
}


@pytest.mark.parametrize("name", SPARSE_FUNCTIONS)
def test_a_sparse_jacobian_is_right_far_from_its_trace(name, rng):
    function, entries_per_row = SPARSE_FUNCTIONS[name]
    x, elsewhere = rng.uniform(0.5, 1.5, (2, COUNT))
    assert assert_replays(function, x, elsewhere)
    replay = planned(function, x, dense=False)
    J = replay(x).jacobian
    J.data[:] = np.nan  # It is the caller's own.
    other = replay(elsewhere).jacobian
    assert J.nnz <= entries_per_row * J.shape[0]
    assert J.indices is other.indices
    assert J.indptr is other.indptr
    assert np.isfinite(other.data).all()
    assert scipy.sparse.csr_array((other.data, other.indices, other.indptr), J.shape).has_canonical_format


def test_a_factor_that_is_zero_at_the_trace_keeps_its_entries(rng):
    assert assert_replays(lambda x: x[1:] * x[:-1], np.zeros(COUNT), rng.standard_normal(COUNT))


def test_a_branch_that_changes_is_noticed():
    assert not assert_replays(lambda x: x**2 if x[0] > 0 else x, np.ones(2), -np.ones(2))


def test_one_plan_serves_other_data(rng):
    x = rng.standard_normal(3)
    times = rng.standard_normal((2, 30))
    first, second = [trace(lambda p, t=t: p[0] * np.exp(p[1] * t**2) + p[2] * np.sin(t), x) for t in times]
    assert structure_of(first[0]) == structure_of(second[0])
    J = JacobianPlan(*first, lambda entries: True).on_data_of(second[0])(x).jacobian
    growth = np.exp(x[1] * times[1] ** 2)
    np.testing.assert_allclose(J.T, [growth, x[0] * times[1] ** 2 * growth, np.sin(times[1])])


@pytest.mark.parametrize(
    "other", [lambda x: x[[1, 1]] ** 2, lambda x: x[[0, 1]] ** 3, lambda x: x[[0, 1]] * 2]
)
def test_other_indices_or_numbers_are_another_structure(other):
    structures = [
        structure_of(trace(function, np.ones(2))[0]) for function in (lambda x: x[[0, 1]] ** 2, other)
    ]
    assert structures[0] != structures[1]


def test_long_vectors_are_forgotten_and_worked_on_in_blocks():
    t = np.linspace(0, 1, LONG_VECTOR + 5)

    def function(p):
        early = np.exp(p[0] * t)
        peak = np.sin(np.cos(np.tanh(p[1] * t) + 1) ** 2) * p[2]
        return np.concatenate([p[:2] ** 2, peak + early / early.mean() + early * p[1], p[0] * t])

    x = np.array([0.3, 1.1, 2.0])
    graph, values = trace(forgetful(function), x)
    assert sum(np.shape(value) == t.shape and value.strides != (0,) for value in values) <= 6
    value, J, _ = JacobianPlan(graph, values, lambda entries: True).on_data_of(graph)(x)
    np.testing.assert_allclose(value, function(x))
    np.testing.assert_allclose(J, jacobian(function)(x), atol=1e-14)
    for slot, expected in enumerate(trace(function, x)[1]):
        np.testing.assert_array_equal(values[slot], expected)


@pytest.mark.parametrize("function", [np.cumsum, lambda x: x - x.mean(), lambda x: abs(np.fft.fft(x))])
def test_a_dense_jacobian_is_given_up_in_linear_memory(function):
    x = np.ones(20_000)
    tracemalloc.start()
    with pytest.raises(TooDense):
        planned(function, x, dense=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50 * x.nbytes
