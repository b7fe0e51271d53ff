"""Modules that PyTorch runs itself, held against dense algebra on PyTorch's own Jacobian."""

import functools

import numpy as np
import pytest

import gnopt
from gnopt.matrices.jacobian import KroneckerFactors
from tests.oracles import assert_close, assert_small_blocks_match

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("peft")

from tests.nn import module_zoo as zoo  # noqa: E402

every_model = pytest.mark.parametrize("make", zoo.CLASSIFIERS)


@functools.cache
def case(make):
    model, data = zoo.built(make)
    return model, data, zoo.dense_matrix(model, data)


@every_model
@pytest.mark.parametrize("memory_budget", [None, 0])
def test_products_entries_and_solves(make, memory_budget, rng):
    model, data, dense = case(make)
    single = gnopt.gauss_newton(model, data, "cross_entropy", memory_budget=memory_budget)
    order = len(dense)
    assert single.dtype == np.float32
    for K, rtol in ((single, 1e-4), (single.in_float64(), 1e-10)):
        V = rng.standard_normal((order, 3)).astype(K.dtype)
        assert_close(K @ V[:, 0], dense @ V[:, 0], rtol)
        assert_close(K @ V, dense @ V, rtol)
        assert_close(K.diagonal(), dense.diagonal(), rtol)
        assert_close(K[:, :], dense, rtol)
        for count in (1, 6):
            rows, cols = rng.integers(order, size=(2, count))
            assert abs(K.block(rows, cols) - dense[np.ix_(rows, cols)]).max() <= rtol * dense.max()

    b = rng.standard_normal(order)
    x = gnopt.solve(single, b, damping=1e-3, rtol=1e-8).x
    assert np.linalg.norm(dense @ x + 1e-3 * x - b) <= 2e-8 * np.linalg.norm(b)


@every_model
def test_single_entries_of_every_parameter(make, rng, monkeypatch):
    """In a large layer each entry is gathered on its own, which a tiny layer would not choose to do."""
    monkeypatch.setattr("gnopt.sources.pytorch.entries.layers._GATHERING_COST", 0)
    model, data, dense = case(make)
    assert_close(gnopt.gauss_newton(model, data, "cross_entropy").in_float64()[:, :], dense)


@every_model
def test_small_blocks_through_every_link(make, rng, monkeypatch):
    """A tiny layer would keep its sensitivities, even if it has a link."""
    monkeypatch.setattr("gnopt.curvature.kept.plan._LINK_BYTES", -(1 << 30))
    model, data, dense = case(make)
    assert_small_blocks_match(gnopt.gauss_newton(model, data, "cross_entropy").in_float64(), dense, rng)


@every_model
def test_rows_and_the_forms_of_each_layer(make):
    model, data, dense = case(make)
    jacobian = gnopt.gauss_newton(model, data, "cross_entropy").in_float64().jacobian
    A = jacobian.columns(np.arange(len(dense)))
    assert_close(A.T @ A, dense)
    some = np.array([1, 2, 7, len(A) - 1])
    assert_close(jacobian.rows(some).to_dense(), A[some])

    grids = jacobian.kronecker_grids()
    moments = jacobian.kronecker_factors()
    bases = [KroneckerFactors(*(np.linalg.eigh(moment)[1] for moment in pair)) for pair in moments]
    forms = zip(grids, bases, jacobian.kronecker_diagonals(bases), jacobian.unit_blocks(), strict=True)
    assert grids
    for grid, basis, diagonal, blocks in forms:
        rows_as_grids = A[:, grid]
        expected = ((basis.outputs.T @ rows_as_grids @ basis.inputs) ** 2).sum(axis=0)
        np.testing.assert_allclose(diagonal, expected, atol=1e-10 * dense.max())
        expected = np.einsum("rij,rik->ijk", rows_as_grids, rows_as_grids)
        np.testing.assert_allclose(blocks, expected, atol=1e-10 * dense.max())


@every_model
def test_only_unusual_parameters_lack_a_formula(make):
    model, data, _ = case(make)
    K = gnopt.gauss_newton(model, data, "cross_entropy")
    gradients = K.jacobian.panels[0]._with_gradients()[1]
    free = {name for number, name in enumerate(K.layout) if gradients.is_free(number)}
    expected = {
        zoo.volumes: {"space.2.weight"},
        zoo.two_inputs: {name for name in K.layout if name.startswith(("bilinear.w", "normed.par", "log_"))},
    }
    assert free == expected.get(make, set())
