"""The compiled kernels check no bounds, so every edge of their tiles is tried."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnopt.kernels import gram, skipping, thin
from gnopt.kernels.products import product
from gnopt.threads import serial_blas
from tests.oracles import assert_close

DTYPES = st.sampled_from([np.float32, np.float64])


@settings(max_examples=150)
@given(
    shape=st.permutations([(1, 23), (64, 200), (64, 2300)]).flatmap(
        lambda r: st.tuples(*(st.integers(*x) for x in r))
    ),
    order=st.sampled_from("CF"),
    dtype=DTYPES,
)
def test_thin_products(shape, order, dtype):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal(shape[:2], dtype),
        np.asarray(rng.standard_normal(shape[1:], dtype), order=order),
    )
    with serial_blas():
        assert_close(product(a, b), a @ b, 1000 * np.finfo(dtype).eps)
    direct = (
        thin._combine_rows(a, b, np.full(shape[::2], np.nan, dtype))
        if order == "C" and shape[2] >= 64
        else None
    )
    if order == "F" and shape[1] >= 64:
        direct = thin._dot_rows(a, b.T, np.zeros(shape[::2], dtype))
    if direct is not None:
        assert_close(direct, a @ b, 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_infinity_stays_infinite_in_a_thin_product(operand, dtype):
    """The terms do not fill whole vectors, and each of the last ones is infinite in one row or column."""
    a = np.ones((20, 1001), dtype)
    b = np.ones((60, 1001), dtype)
    np.fill_diagonal((a, b)[operand][:18, -18:], np.inf)
    with serial_blas():
        found = product(a, b.T)
    np.testing.assert_array_equal(found, np.einsum("ik,jk->ij", a, b))


def half_zeros(rng, shape, dtype, order):
    return np.asarray(np.maximum(rng.standard_normal(shape, dtype), 0), order=order)


@settings(max_examples=100)
@given(
    shape=st.permutations([(1, 20), (1, 140), (1, 2200)]).flatmap(
        lambda r: st.tuples(*(st.integers(*x) for x in r))
    ),
    orders=st.text("CF", min_size=3, max_size=3),
    dtype=DTYPES,
)
def test_a_product_that_skips_zeros(shape, orders, dtype):
    rng = np.random.default_rng(0)
    S = half_zeros(rng, shape[:2], dtype, orders[0])
    D = np.asarray(rng.standard_normal(shape[1:], dtype), order=orders[1])
    out = np.full(shape[::2], np.nan, dtype, order=orders[2])
    assert skipping.write_product(out, S, D)
    np.testing.assert_allclose(out, S.astype(float) @ D, atol=10 * shape[1] * np.finfo(dtype).eps)


@pytest.mark.parametrize("value", [1.5, np.inf, np.nan])
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_skipping_zeros_changes_no_infinity_or_nan(value, operand, is_transposed, monkeypatch):
    rng = np.random.default_rng(0)
    a = half_zeros(rng, (300, 300), np.float32, "C") * (rng.random((300, 300)) < 0.2)
    b = rng.standard_normal((300, 256), np.float32)
    (a, b)[operand][-1, -1] = value
    if is_transposed:
        a, b = b.T, a.T
    calls = []
    write_product = skipping.write_product
    monkeypatch.setattr(skipping, "write_product", lambda *x: calls.append(x) or write_product(*x))
    with serial_blas(), np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(a, b), np.einsum("ik,kj->ij", a, b), atol=1e-4)
    assert len(calls) == 1


GRAM_METHODS = [
    gram.add_inner_products,
    gram._add_explicitly,
    gram._add_by_left_unit,
    gram._add_by_right_unit,
    gram._add_fused,
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factor", range(4))
def test_an_infinity_stays_infinite_in_a_block(factor, dtype):
    G, a, H, b = factors = [np.ones(shape, dtype) for shape in [(20, 3, 33), (20, 33)] * 2]
    for k in range(18):
        factors[factor][k, ..., -1 - k] = np.inf
    starts = np.arange(21)
    found = np.zeros((20, 20), dtype)
    gram._add_fused(found, gram.Columns(G, a, starts), gram.Columns(H, b, starts), False)
    np.testing.assert_array_equal(found, np.einsum("pcn,pn,qcn,qn->pq", G, a, H, b))


GROUPS = st.lists(st.integers(1, 6), min_size=1, max_size=21)


@settings(max_examples=100)
@given(
    left=GROUPS,
    right=st.none() | GROUPS,
    depth=st.integers(1, 5),
    samples=st.integers(1, 50) | st.integers(500, 540),
    dtype=DTYPES,
)
def test_every_way_to_multiply_factored_columns(left, right, depth, samples, dtype):
    rng = np.random.default_rng(0)

    def columns(sizes):
        G, a = (
            rng.standard_normal((len(sizes), depth, samples), dtype),
            rng.standard_normal((sum(sizes), samples), dtype),
        )
        return gram.Columns(G, a, np.cumsum([0, *sizes])), np.repeat(G, sizes, axis=0) * a[:, None]

    down, A = columns(left)
    across, B = columns(right) if right else (down, A)
    expected, reliable = np.einsum("pcn,qcn->pq", A, B, dtype=float), np.asarray if right else np.triu
    for method in GRAM_METHODS:
        found = np.zeros(expected.shape, dtype)
        method(found, down, across, not right)
        np.testing.assert_allclose(
            reliable(found), reliable(expected), atol=20 * samples * np.finfo(dtype).eps
        )


@settings(max_examples=40)
@given(
    left=st.lists(GROUPS, min_size=1, max_size=3),
    right=st.none() | st.lists(GROUPS, min_size=1, max_size=3),
    fused_cost=st.sampled_from([-1, np.inf]),
)
def test_a_block_of_several_groups_with_dead_units(left, right, fused_cost):
    rng = np.random.default_rng(0)

    def side(groups):
        found = []
        for sizes in groups:
            is_live = rng.random((len(sizes), 1, 1)) < 0.6
            G = half_zeros(rng, (len(sizes), 2, 140), np.float64, "C") * is_live
            found.append(gram.Columns(G, rng.standard_normal((sum(sizes), 140)), np.cumsum([0, *sizes])))
        return found, np.concatenate([group.explicit() for group in found])

    down, A = side(left)
    across, B = side(right) if right else (down, A)
    found = np.ones((len(A), len(B)))
    with mock.patch.object(gram, "_fused_cost", return_value=fused_cost):
        gram.add_block(found, down, across)
    reliable = np.asarray if right else np.triu
    np.testing.assert_allclose(reliable(found), reliable(1 + np.einsum("pcn,qcn->pq", A, B)), atol=1e-11)
