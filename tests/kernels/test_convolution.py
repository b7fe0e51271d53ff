"""systemds_reference.npz holds random inputs, and what Apache SystemDS 3.4.0 computes from them."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import gnopt
from gnopt import kernels
from gnopt.kernels import blas_convolution, convolution_plan
from tests.oracles import assert_close

REFERENCE = dict(np.load(Path(__file__).with_name("systemds_reference.npz")))


@pytest.mark.parametrize("key", [key for key in REFERENCE if re.match("(formula__)?(conv2d|max_pool)", key)])
def test_systemds(key):
    operation, kind, geometry = key.removeprefix("formula__").split("__")
    numbers = tuple(map(int, re.findall(r"\d+", geometry)))
    if "pool" in operation:
        x, dout = REFERENCE[f"in_pool_x_{kind}"], REFERENCE[f"in_pool_dout__{geometry}"]
        arguments = (x, (3, 2)) if operation == "max_pool" else (x, dout, (3, 2))
    else:
        x, w, dout = (
            REFERENCE[f"in_conv_{name}"]
            for name in (f"x_{kind}", f"filter_{kind}", f"dout_{kind}__{geometry}")
        )
        arguments = {"conv2d": (x, w), "conv2d_backward_filter": (x, dout, w.shape)}.get(
            operation, (w, dout, x.shape)
        )
    assert_close(
        getattr(kernels, operation)(*arguments, stride=numbers[:2], padding=numbers[2:]), REFERENCE[key]
    )


@st.composite
def axes(draw, pooling=False):
    """For each axis: the image's side, the window, the stride and the padding."""
    found = []
    for _ in range(2):
        size = draw(st.integers(1, 5))
        padding = draw(st.integers(0, size - 1 if pooling else 5))
        found.append(
            (draw(st.integers(max(1, size - 2 * padding), 19)), size, draw(st.integers(1, 4)), padding)
        )
    return tuple(zip(*found, strict=True))


def taps(image, size, stride, padding):
    """Each output with each tap of its window and the pixel under that; and the output's size."""
    output = tuple(
        (side + 2 * pad - k) // step + 1
        for side, k, step, pad in zip(image, size, stride, padding, strict=True)
    )
    every = (
        (p, q, r, s, p * stride[0] + r - padding[0], q * stride[1] + s - padding[1])
        for p, q, r, s in np.ndindex(*output, *size)
    )
    return [tap for tap in every if 0 <= tap[4] < image[0] and 0 <= tap[5] < image[1]], output


def rows(array):
    return scipy.sparse.csr_array(array.reshape(len(array), -1))


@settings(max_examples=120)
@given(
    geometry=axes(),
    counts=st.tuples(st.integers(1, 4), st.integers(1, 10), st.integers(1, 10)),
    dtype=st.sampled_from([np.float32, np.float64]),
    sparse_enough=st.sampled_from([0, 2]),
)
def test_convolutions_against_a_naive_loop(geometry, counts, dtype, sparse_enough):
    (image, size, *steps), (n, c, k), rng = geometry, counts, np.random.default_rng(0)
    (places, output), tolerance = taps(*geometry), 500 * np.finfo(dtype).eps
    x, w, dout = (
        rng.standard_normal(shape, dtype) for shape in [(n, c, *image), (k, c, *size), (n, k, *output)]
    )
    dx, dw, y = (np.zeros(array.shape) for array in (x, w, dout))
    for p, q, r, s, h, v in places:
        y[:, :, p, q] += x[:, :, h, v] @ w[:, :, r, s].T
        dw[:, :, r, s] += dout[:, :, p, q].T @ x[:, :, h, v]
        dx[:, :, h, v] += dout[:, :, p, q] @ w[:, :, r, s]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gnopt.kernels.convolution._SPARSE_ENOUGH", sparse_enough)
        for first, second in [(np.asarray, np.asarray), (rows, np.asarray), (np.asarray, rows), (rows, rows)]:
            outs = [np.full(array.shape, np.nan, dtype) for array in (y, dw, dx)]
            kernels.conv2d(first(x), second(w), *steps, x_shape=x.shape, w_shape=w.shape, out=outs[0])
            kernels.conv2d_backward_filter(
                first(x), second(dout), w.shape, *steps, x_shape=x.shape, out=outs[1]
            )
            kernels.conv2d_backward_data(
                first(w), second(dout), x.shape, *steps, w_shape=w.shape, out=outs[2]
            )
            for found, expected in zip(outs, (y, dw, dx), strict=True):
                assert_close(found, expected, tolerance)
    assert_close((w.reshape(k, -1) @ kernels.im2col(x, size, *steps)).reshape(y.shape), y, tolerance)
    assert_close(
        kernels.col2im(w.reshape(k, -1).T @ dout.reshape(n, k, -1), x.shape, size, *steps), dx, tolerance
    )


def assert_agree_with_im2col(counts, geometry, dtype):
    images, channels, filters = counts
    image, size, *steps = geometry
    rng = np.random.default_rng(0)
    # Sums of small integers are exact in any order.
    x = rng.integers(-3, 4, (images, channels, *image)).astype(dtype)
    w = rng.integers(-3, 4, (filters, channels, *size)).astype(dtype)
    cols = kernels.im2col(x, size, *steps)
    by_filter = w.reshape(filters, -1)

    y = kernels.conv2d(x, w, *steps)
    np.testing.assert_array_equal(y.reshape(images, filters, -1), by_filter @ cols)

    dout = rng.integers(-3, 4, y.shape).astype(dtype)
    flat_dout = dout.reshape(images, filters, -1)
    dw = kernels.conv2d_backward_filter(x, dout, w.shape, *steps, out=np.full_like(w, 99))
    np.testing.assert_array_equal(dw.reshape(filters, -1), np.tensordot(flat_dout, cols, ((0, 2), (0, 2))))
    dx = kernels.conv2d_backward_data(w, dout, x.shape, *steps, out=np.full_like(x, 99))
    np.testing.assert_array_equal(dx, kernels.col2im(by_filter.T @ flat_dout, x.shape, size, *steps))


@settings(max_examples=150)
@given(
    geometry=axes(),
    counts=st.tuples(st.integers(1, 7), st.integers(1, 12), st.integers(1, 20)),
    dtype=st.sampled_from([np.float32, np.float64]),
    threads=st.integers(1, 5),
    line_bytes=st.sampled_from([1, 100, 400, 4096]),
    block_bytes=st.sampled_from([1, 10_000, 10**6]),
)
def test_any_way_of_cutting_the_work(geometry, counts, dtype, threads, line_bytes, block_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution_plan, "useful_threads", lambda *job, **copies: threads)
        patch.setattr(convolution_plan, "_LINE_BYTES", line_bytes)
        patch.setattr(convolution_plan, "_BLOCK_BYTES", block_bytes)
        patch.setattr("gnopt.kernels.direct_convolution.plan_share", convolution_plan.plan_share.__wrapped__)
        assert_agree_with_im2col(counts, geometry, dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("counts", "geometry"),
    [
        pytest.param((2, 5, 7), ((12, 13), (1, 1), 1, 0), id="pointwise, few images"),
        pytest.param((13, 5, 7), ((12, 13), (1, 1), 1, 0), id="pointwise, many images"),
        pytest.param((40, 5, 7), ((12, 13), (1, 1), 1, 0), id="pointwise, too many images to keep terms"),
        pytest.param((2, 5, 1), ((12, 13), (1, 1), 1, 0), id="pointwise, one filter"),
        pytest.param((5, 3, 4), ((4, 6), (4, 6), 2, 0), id="whole image"),
        pytest.param((2, 7, 30), ((5, 4), (3, 2), (2, 3), (1, 0)), id="few outputs"),
        pytest.param((9, 6, 5), ((20, 19), (3, 4), 1, (0, 3)), id="flipped"),
        pytest.param((3, 2, 141), ((13, 14), (2, 2), 2, 1), id="many filters"),
        pytest.param((2, 2, 5), ((30, 33), (13, 12), 1, 2), id="many taps"),
        pytest.param((3, 2, 5), ((20, 130), (3, 9), (5, 7), 2), id="long strides"),
        pytest.param((1, 2, 3), ((1, 3000), (1, 5), 1, (0, 2)), id="one long row"),
    ],
)
def test_each_route(counts, geometry, dtype, threads, monkeypatch):
    for module in (convolution_plan, blas_convolution):
        monkeypatch.setattr(module, "useful_threads", lambda *job, **copies: threads)
    assert_agree_with_im2col(counts, geometry, dtype)


@settings(max_examples=60)
@given(axes(), st.sampled_from([1, 10**6]))
def test_patches_against_a_naive_loop(geometry, pixels_per_task):
    image, size, *steps = geometry
    places, output = taps(*geometry)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 3, *image))
    given_cols = rng.standard_normal((2, 3, *size, *output))
    cols = np.zeros_like(given_cols)
    folded = np.zeros_like(x)
    for p, q, r, s, h, v in places:
        cols[:, :, r, s, p, q] = x[:, :, h, v]
        folded[:, :, h, v] += given_cols[:, :, r, s, p, q]
    shape = (2, -1, np.prod(output))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gnopt.kernels.windows._PIXELS_PER_TASK", pixels_per_task)
        found = kernels.im2col(x, size, *steps, out=np.full_like(cols.reshape(shape), np.nan))
        np.testing.assert_array_equal(found, cols.reshape(shape))
        found = kernels.col2im(given_cols.reshape(shape), x.shape, size, *steps, out=np.full_like(x, np.nan))
        assert_close(found, folded)


@settings(max_examples=60)
@given(axes(pooling=True))
def test_pooling_against_a_naive_loop(geometry):
    (image, *window), (places, output), rng = geometry, taps(*geometry), np.random.default_rng(0)
    x, dout = rng.integers(-4, 0, (2, 3, *image)).astype(float), rng.standard_normal((2, 3, *output))
    largest, mean, to_largest, to_all = np.full(dout.shape, -np.inf), 0 * dout, 0 * x, 0 * x
    for p, q, _, _, h, v in places:
        largest[..., p, q] = np.maximum(largest[..., p, q], x[..., h, v])
        mean[..., p, q] += x[..., h, v] / np.prod(window[0])
        to_all[..., h, v] += dout[..., p, q] / np.prod(window[0])
    waiting = np.ones(dout.shape, bool)
    for p, q, _, _, h, v in places:
        wins = waiting[..., p, q] & (x[..., h, v] == largest[..., p, q])
        to_largest[..., h, v] += wins * dout[..., p, q]
        waiting[..., p, q] &= ~wins
    assert_close(kernels.max_pool(x, *window), largest)
    assert_close(kernels.max_pool_backward(x, dout, *window), to_largest)
    assert_close(kernels.avg_pool(x, *window, out=np.full_like(dout, np.nan)), mean)
    assert_close(kernels.avg_pool_backward(dout, x.shape, *window, out=np.full_like(x, np.nan)), to_all)


@settings(max_examples=60)
@given(axes(), st.integers(0, 2), st.sampled_from([np.nan, np.inf]), st.integers(0, 1000))
def test_an_entry_that_is_not_finite_reaches_only_its_own_sums(geometry, spoiled, value, seed):
    image, size, *steps = geometry
    places, output = taps(*geometry)
    rng = np.random.default_rng(seed)
    operands = [rng.random(shape) for shape in [(2, 2, *image), (3, 2, *size), (2, 3, *output)]]
    operands[spoiled].flat[rng.integers(operands[spoiled].size)] = value
    x, w, dout = operands
    dx, dw, y = (np.zeros(array.shape) for array in operands)
    for p, q, r, s, h, v in places:
        y[:, :, p, q] += np.einsum("nc,kc->nk", x[:, :, h, v], w[:, :, r, s])
        dw[:, :, r, s] += np.einsum("nk,nc->kc", dout[:, :, p, q], x[:, :, h, v])
        dx[:, :, h, v] += np.einsum("nk,kc->nc", dout[:, :, p, q], w[:, :, r, s])
    np.testing.assert_allclose(kernels.conv2d(x, w, *steps), y)
    np.testing.assert_allclose(kernels.conv2d_backward_filter(x, dout, w.shape, *steps), dw)
    np.testing.assert_allclose(kernels.conv2d_backward_data(w, dout, x.shape, *steps), dx)


def test_a_sparse_operand_skips_the_nan_under_its_empty_cells():
    x = np.ones((2, 1, 4, 4))
    x[1] = np.nan
    dout = np.ones((2, 1, 2, 2))
    dout[1] = 0
    np.testing.assert_array_equal(kernels.conv2d_backward_filter(x, rows(dout), (1, 1, 3, 3)), 4)


def test_the_gradient_of_a_mean_keeps_nan_in_its_window():
    dout = np.ones((1, 1, 2, 2))
    dout[0, 0, 0, 1] = np.nan
    expected = np.zeros((5, 5), bool)
    expected[:3, 2:] = True
    found = kernels.avg_pool_backward(dout, (1, 1, 5, 5), 3, 2)
    np.testing.assert_array_equal(np.isnan(found[0, 0]), expected)


def test_nan_spreads_no_further_than_its_windows():
    x = np.ones((2, 1, 6, 6))
    x[0, 0, 0, 5] = np.nan
    assert np.argwhere(np.isnan(kernels.conv2d(x, np.ones((1, 1, 3, 3))))).tolist() == [[0, 0, 0, 3]]
    assert np.argwhere(np.isnan(kernels.max_pool(x, 2))).tolist() == [[0, 0, 0, 2]]


def test_the_first_nan_of_a_window_gets_its_gradient():
    x = np.array([[[[np.inf, 1, 2], [3, np.nan, np.nan]]]])
    dx = kernels.max_pool_backward(x, np.ones((1, 1, 1, 1)), (2, 3))
    assert dx.ravel().tolist() == [0, 0, 0, 0, 1, 0]


def test_scratch_memory_does_not_grow_with_the_batch(rng):
    x, w = rng.standard_normal((2000, 4, 20, 20)), rng.standard_normal((8, 4, 3, 3))
    out = kernels.conv2d(x, w)
    kernels.conv2d_backward_filter(x[:1], out[:1], w.shape)
    tracemalloc.start()
    kernels.conv2d(x, w, out=out)
    dw = kernels.conv2d_backward_filter(x, out, w.shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 * gnopt.threads.thread_count()
    assert np.vdot(dw, w) == pytest.approx(np.vdot(out, out))


def test_threads_do_not_share_their_scratch_memory(rng):
    w = rng.standard_normal((8, 4, 3, 3))
    batches = list(rng.standard_normal((40, 16, 4, 20, 20)))
    expected = [kernels.conv2d(x, w) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda x: kernels.conv2d(x, w), batches)), expected)


def test_read_only_operands():
    x, w = (
        np.broadcast_to(np.ones((1, 1, 4, 4)), (1, 1, 4, 4)),
        np.broadcast_to(np.ones((1, 1, 2, 2)), (1, 1, 2, 2)),
    )
    assert (
        kernels.conv2d(x, w).sum() == kernels.conv2d_backward_filter(x, x[..., 1:, 1:], w.shape).sum() == 36
    )


def test_statistics_count_only_when_asked():
    x, w = np.zeros((2, 1, 40, 40)), np.ones((2, 1, 3, 3))
    x[1, 0, 5, 5] = 1
    with kernels.convolution_statistics() as statistics:
        assert_close(kernels.conv2d(rows(x), w, x_shape=x.shape), kernels.conv2d(x, w))
        kernels.conv2d(rows(x + 1), w, x_shape=x.shape)
    kernels.conv2d(x, w)
    assert (statistics.dense_calls, statistics.sparse_calls) == (2, 1)
    assert min(statistics.im2col_seconds, statistics.product_seconds) > 0


X, W = np.ones((1, 2, 4, 4)), np.ones((3, 2, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.conv2d(X[..., :2], W), r"window of \(3, 3\) is larger than the image of \(4, 2\)"),
        (lambda: kernels.max_pool(X, 7, padding=1), "larger than the image"),
        (lambda: kernels.conv2d(X, W, stride=(1, 0)), "stride must be an integer of at least 1, not 0"),
        (lambda: kernels.avg_pool(X, 2, 0), "stride must be"),
        (lambda: kernels.conv2d(X, W, padding=-1), "padding must be"),
        (lambda: kernels.conv2d(X[:, :1], W), "the images have 1 channels, but the filters have 2"),
        (lambda: kernels.conv2d(X[0], W), "four axes"),
        (lambda: kernels.conv2d(rows(X), W), "x_shape"),
        (
            lambda: kernels.conv2d_backward_data(W, X, X.shape),
            r"dout has shape .* must have shape \(1, 3, 2, 2\)",
        ),
        (lambda: kernels.max_pool_backward(X, X, 2), "dout has shape"),
        (lambda: kernels.max_pool(X, 2, padding=2), "would hold no pixel"),
        (lambda: kernels.conv2d(X, W, out=np.empty((1, 3, 2, 2), np.float32)), "out must be"),
        (lambda: kernels.conv2d(X, W[:2], padding=1, out=X), "overlaps"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gnopt.InputError, match=message):
        call()
