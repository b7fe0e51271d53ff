"""PyTorch's ATen operations in traceable NumPy, under their names and with their arguments in order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt import kernels
from gnopt.autodiff import logsumexp
from gnopt.autodiff.interface.images import conv2d
from gnopt.autodiff.primitives import elementwise, products
from gnopt.autodiff.primitives.elementwise import select, sigmoid
from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.kernels.windows import window_over
from gnopt.nn.layers import GELU
from gnopt.nn.normalization import standardized

RESHAPES = "view reshape _unsafe_view flatten unflatten squeeze unsqueeze".split()
"""These, and ``expand``, are given only their operand and the shape of their result."""


def _refuse_unless(condition: Any, setting: str) -> None:
    if not condition:
        raise InputError(f"{setting} is not supported")


def _pair(values: Any) -> tuple[int, int]:
    return values[0], values[-1]


def _convolution(
    x: Array,
    w: Array,
    bias: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Array:
    _refuse_unless(not transposed, "a transposed convolution")
    _refuse_unless(x.ndim == w.ndim <= 4, "a convolution in three dimensions, or without a batch,")
    if w.ndim == 3:
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
        return _convolution(x[:, :, None], w[:, :, None], bias, stride, padding, dilation, False, _, groups)[
            :, :, 0
        ]
    for axis, step in zip((2, 3), _pair(dilation), strict=True):
        if step > 1:
            spread = np.eye(step * (w.shape[axis] - 1) + 1, dtype=w.dtype)[::step]
            w = np.moveaxis(_matmul(np.moveaxis(w, axis, -1), spread), -1, axis)
    if groups == 1:
        return conv2d(x, w, _pair(stride), _pair(padding), bias)
    parts = zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    y = np.concatenate([conv2d(*part, _pair(stride), _pair(padding)) for part in parts], 1)
    return y if bias is None else y + bias[:, None, None]


def _max_pool(x: Array, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Array:
    _refuse_unless(max(dilation) == 1, "pooling with dilation")
    x = _reaching_the_edge(x, size, stride or size, padding, -np.inf) if ceil_mode else x
    return kernels.max_pool(x, _pair(size), _pair(stride or size), _pair(padding))


def _reaching_the_edge(x: Array, size: Any, stride: Any, padding: Any, fill: float) -> Array:
    """The images with the further pixels that ``ceil_mode``'s last windows need."""
    widths = [(0, 0), (0, 0)]
    for side, window, step, pad, count in zip(
        x.shape[2:], *window_over(x.shape[2:], *map(_pair, (size, stride, padding)))[1:], strict=True
    ):
        has_more = (side + 2 * pad - window) % step and count * step < side + pad
        widths.append((0, count * step + window - side - 2 * pad if has_more else 0))
    return _padded(x, widths, fill)


def _avg_pool(
    x: Array, size: Any, stride: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: Any
) -> Array:
    _refuse_unless(not ceil_mode and divisor is None, "average pooling with ceil_mode or divisor_override")
    window = _pair(size), _pair(stride or size), _pair(padding)
    y = kernels.avg_pool(x, *window)
    return (
        y
        if counts_padding
        else elementwise.divide(y, kernels.avg_pool(np.ones((1, 1, *x.shape[2:]), x.dtype), *window))
    )


def _adaptive_avg_pool(x: Array, size: Any) -> Array:
    def means(side: int, count: int) -> Array:
        ends, pixels = np.arange(count + 1) * side / count, np.arange(side)[:, None]
        inside = (np.floor(ends[:-1]) <= pixels) & (pixels < np.ceil(ends[1:]))
        return (inside / inside.sum(axis=0)).astype(x.dtype)

    narrowed = _matmul(x, means(x.shape[-1], size[-1])).swapaxes(-1, -2)
    return _matmul(narrowed, means(x.shape[-2], size[0])).swapaxes(-1, -2)


def _adaptive_max_pool(x: Array, size: Any) -> tuple[Array]:
    windows, left = np.divmod(x.shape[2:], size)
    _refuse_unless(not left.any(), "adaptive max pooling to a size that does not divide the image's")
    return (kernels.max_pool(x, tuple(windows.tolist())),)


def _affine(x: Array, weight: Array, bias: Array, after: int) -> Array:
    if weight is None:
        return x
    return products.scale_shift(
        x, weight, np.zeros(weight.shape, x.dtype) if bias is None else bias, after=after
    )


def _batch_norm(
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    training: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Array:
    _refuse_unless(not training, "normalising by the batch's statistics couples the samples, so it")
    gain = (variance + eps) ** -0.5
    return _affine(_affine(x, gain, -mean * gain, x.ndim - 2), weight, bias, x.ndim - 2)


def _group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float, *_: Any) -> Array:
    standard = standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), 1, eps)
    return _affine(standard.reshape(x.shape), weight, bias, x.ndim - 2)


def _instance_norm(
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    is_own: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Array:
    return (
        _group_norm(x, x.shape[1], weight, bias, eps)
        if is_own
        else _batch_norm(x, weight, bias, mean, variance, False, _, eps)
    )


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    return products.dense(x, weight, *([] if bias is None else [bias]))


def _lstm_cell(x: Array, state: Any, w_x: Array, w_h: Array, b_x: Array, b_h: Array) -> tuple[Array, Array]:
    admit, keep, new, show = np.split(_linear(x, w_x, b_x) + _linear(state[0], w_h, b_h), 4, -1)
    cell = sigmoid(keep) * state[1] + sigmoid(admit) * np.tanh(new)
    return sigmoid(show) * np.tanh(cell), cell


def _gru_cell(x: Array, h: Array, w_x: Array, w_h: Array, b_x: Array, b_h: Array) -> Array:
    fed, held = np.split(_linear(x, w_x, b_x), 3, -1), np.split(_linear(h, w_h, b_h), 3, -1)
    new = np.tanh(fed[2] + sigmoid(fed[0] + held[0]) * held[2])
    return new + sigmoid(fed[1] + held[1]) * (h - new)


def _dropout(x: Array, probability: float, training: bool) -> Array:
    _refuse_unless(not (training and probability), "dropout in training mode is random, so it")
    return x


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * select(x > 0, x, alpha * np.expm1(input_scale * select(x > 0, 0, x)))


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "none":
        return GELU().apply(x, {})
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return select(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else select(x < low, low, x)
    return x if high is None else select(x > high, high, x)


def _hardtanh(x: Array, low: float, high: float) -> Array:
    return select(x <= low, low, select(x >= high, high, x))


def _softmax(x: Array, axis: int, *_: Any) -> Array:
    return np.exp(x - logsumexp(x, axis, keepdims=True))


def _attention(
    q: Array, k: Array, v: Array, mask: Array, dropout: float, causal: bool, scale: Any, *_: Any
) -> Array:
    scores = _dropout(q @ k.swapaxes(-1, -2), dropout, True) * (scale or q.shape[-1] ** -0.5)
    mask = np.tri(*scores.shape[-2:], dtype=bool) if causal else mask
    if mask is not None:
        scores = select(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return _softmax(scores, -1) @ v


def _matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b) if min(a.ndim, b.ndim) < 2 else products.matmul(a, b)


def _padded(x: Array, widths: list[Any], fill: float) -> Array:
    padded = np.pad(x, widths)
    return select(np.pad(np.ones(x.shape[1:], bool), widths[1:]), padded, fill) if fill else padded


def _pad(x: Array, ends: Any, mode: str, fill: float | None) -> Array:
    _refuse_unless(min(ends) >= 0, "negative padding")
    widths = [(0, 0)] * (x.ndim - len(ends) // 2) + list(zip(ends[-2::-2], ends[::-2], strict=True))
    if mode == "constant":
        return _padded(x, widths, fill or 0)
    kind: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return np.pad(x, widths, kind)


def _along(x: Array, axis: int, index: Any) -> Array:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes=None, keep=False, *_: function(
        x, None if axes in (None, ()) else axes, keepdims=keep
    )


def _spread(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, ddof, keep: function(x, axes, ddof=1 if ddof is None else ddof, keepdims=keep)


def _norm(x: Array, order: float, axes: Any, keep: bool, *_: Any) -> Array:
    _refuse_unless(order > 0, f"a norm of order {order}")
    if order == math.inf:
        return np.max(abs(x), axes, keepdims=keep)
    return np.sum(abs(x) ** order, axes, keepdims=keep) ** (1 / order)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda x, shape: x.reshape(shape)),
    **dict.fromkeys("alias clone contiguous to _to_copy".split(), lambda x, *_: x),
    **dict.fromkeys("dropout feature_dropout alpha_dropout feature_alpha_dropout".split(), _dropout),
    **dict.fromkeys("matmul mm bmm mv dot".split(), _matmul),
    **dict.fromkeys(
        ["split.Tensor", "unsafe_split.Tensor"],
        lambda x, size, axis: np.split(x, list(range(size, x.shape[axis], size)), axis),
    ),
    **{
        name: getattr(np, name)
        for name in "abs cos cosh exp expm1 log log1p sin sinh sqrt square tan tanh".split()
    },
    **{name: getattr(elementwise, name) for name in "erf maximum minimum relu sigmoid".split()},
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "amax", "amin")},
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    **dict.fromkeys(["bitwise_and", "logical_and"], np.logical_and),
    **dict.fromkeys(["bitwise_or", "logical_or"], np.logical_or),
    **dict.fromkeys(["bitwise_not", "logical_not"], np.logical_not),
    "neg": np.negative,
    "atan": np.arctan,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x**-0.5,
    "add": lambda a, b, alpha: elementwise.add(a, b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha: elementwise.subtract(a, b if alpha == 1 else alpha * b),
    "rsub": lambda a, b, alpha: elementwise.subtract(b, alpha * a),
    "mul": elementwise.multiply,
    **dict.fromkeys(["div.Tensor", "div.Scalar"], elementwise.divide),
    "pow": elementwise.power,
    "where.self": select,
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "linear": _linear,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "instance_norm": _instance_norm,
    "adaptive_max_pool1d": lambda x, size: (_adaptive_max_pool(x[:, :, None], (1, *size))[0][:, :, 0],),
    "_weight_norm": lambda v, g, axis: (
        v * (g / _norm(v, 2, tuple(k for k in range(v.ndim) if k != axis), True))
    ),
    "addmm": lambda bias, a, b, beta, alpha: beta * bias + alpha * _matmul(a, b),
    "convolution": _convolution,
    "max_pool2d": _max_pool,
    "max_pool1d": lambda x, size, stride, padding, *more: _max_pool(
        x[:, :, None], (1, *size), (1, *(stride or size)), (0, *padding), *more
    )[:, :, 0],
    "avg_pool2d": _avg_pool,
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "batch_norm": _batch_norm,
    "layer_norm": lambda x, shape, weight, bias, eps, *_: _affine(
        standardized(x, len(shape), eps), weight, bias, 0
    ),
    "group_norm": _group_norm,
    "leaky_relu": lambda x, slope: elementwise.leaky_relu(x, slope=float(slope)),
    "prelu": lambda x, slopes: select(x > 0, x, slopes.reshape(-1, *[1] * (x.ndim - 2)) * x),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "hardtanh": _hardtanh,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "glu": lambda x, axis: (halves := np.split(x, 2, axis))[0] * sigmoid(halves[1]),
    "softmax": _softmax,
    "log_softmax": lambda x, axis, *_: x - logsumexp(x, axis, keepdims=True),
    "scaled_dot_product_attention": _attention,
    "logsumexp": _reduction(logsumexp),
    "max.dim": lambda x, axis, keep: (np.max(x, axis, keepdims=keep),),
    "min.dim": lambda x, axis, keep: (np.min(x, axis, keepdims=keep),),
    "max.default": np.max,
    "min.default": np.min,
    "var.correction": _spread(np.var),
    "std.correction": _spread(np.std),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, axis, *_: np.cumsum(x, axis),
    "expand": np.broadcast_to,
    "t": lambda x: x.T,
    "transpose": np.swapaxes,
    "permute": np.transpose,
    "flip": np.flip,
    "repeat": np.tile,
    "cat": np.concatenate,
    "stack": np.stack,
    "split_with_sizes": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1].tolist(), axis),
    "unbind": lambda x, axis: [_along(x, axis, k) for k in range(x.shape[axis])],
    "tril": np.tril,
    "triu": np.triu,
    "select": _along,
    "index_select": _along,
    "slice": lambda x, axis, *ends: _along(x, axis, slice(*ends)),
    "index.Tensor": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "pad": _pad,
    "constant_pad_nd": lambda x, ends, fill: _pad(x, ends, "constant", fill),
}
