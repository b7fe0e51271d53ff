"""A replayed Jacobian, dense or sparse, is the one that the chain rule gives at the same point."""

import re

import numpy as np
import pytest

from gnopt.autodiff import jacobian
from gnopt.autodiff.replay import JacobianPlan
from gnopt.autodiff.tracer import trace
from gnopt.errors import TracingError
from tests.autodiff.programs import FOLLOWED, compiled, generate


def planned(function, x, dense):
    graph, values = trace(lambda x: np.ravel(function(x)), x)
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


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.slow)])
def test_random_programs_replay_their_jacobians(seeds):
    refused = 0
    for seed in seeds:
        residual, x = random_residual(seed)
        try:
            assert_replays(residual, x, x + 0.01 * np.cos(seed + np.arange(len(x))))
        except TracingError:  # Such as for the maximum of complex numbers.
            refused += 1
    assert refused < len(seeds) / 5
