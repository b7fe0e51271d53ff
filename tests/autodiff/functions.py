"""Functions that between them use every primitive, in tables by the arguments that they take."""

from functools import partial

import numpy as np
import scipy.special

from gnopt import autodiff, kernels
from gnopt.autodiff.primitives import elementwise, products

UNARY = {
    name: getattr(np, name)
    for name in """absolute negative sin cos tan exp exp2 expm1 square tanh sinh cosh arctan arcsinh
    arcsin arccos arctanh cbrt sign rint floor ceil trunc round reciprocal positive deg2rad rad2deg sum prod
    nan_to_num cumsum ravel transpose flip copy squeeze""".split()
}
UNARY |= {
    name: lambda x, name=name: getattr(np, name)(abs(x)) for name in "sqrt log log2 log10 log1p".split()
}
UNARY |= {name: getattr(autodiff, name) for name in "cube relu sigmoid sigmoid_derivative".split()}
UNARY |= {name: getattr(scipy.special, name) for name in "erf erfc expit log_expit ndtr".split()}
UNARY |= {
    "gamma": lambda x: (
        scipy.special.gamma(2 + x) + scipy.special.gammaln(2 + x) * scipy.special.digamma(2 + x)
    ),
    "impedance": lambda x: abs(x + 1 / (2 + 1j * x)) * np.angle(np.conj(2 + 1j * x)),
    "voigt": lambda x: scipy.special.wofz(x + 1j).real,
    "xlogy": lambda x: scipy.special.xlogy(x, 2 + x),
    "sinc": lambda x: np.sinc(x) + np.sinc(x / 10),
    "select from many": lambda x: np.select([x > 0.5, x > 0], [x, x * x], 2 * x),
    "arccosh": lambda x: np.arccosh(2 + x),
    "leaky_relu": lambda x: elementwise.leaky_relu(x, slope=0.2),
    "clip": lambda x: np.clip(x, -0.5, 0.5),
    "broadcast": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "mask": lambda x: x[(x > 0) & ~(x >= 0.5) | (x <= -0.5) ^ np.isnan(x)],
    "logic": lambda x: x * np.logical_or(np.logical_and(np.isfinite(x), x < 0), np.logical_not(np.isinf(x))),
    "cast": lambda x: x.astype(x.dtype),
    "stack": lambda x: np.stack([x, x * x, np.ones(x.shape, x.dtype)], axis=-1),
}
BINARY = {
    name: getattr(np, name)
    for name in """add subtract multiply divide maximum minimum hypot arctan2 logaddexp remainder
    floor_divide""".split()
}
BINARY |= {
    "power": lambda a, b: abs(a) ** b,
    "scale": elementwise.scale,
    "select": lambda a, b: np.where(a < b, a * b, b),
    "compare": lambda a, b: a * (a == b) + b * (a != b) * (a > b),
    "uniform": lambda a, b: autodiff.uniform(a, b, seed=3),
}
ON_AXES = {
    name: lambda x, axis, function=function: function(x, axis=axis)
    for name, function in [("logsumexp", autodiff.logsumexp)]
    + [
        (name, getattr(np, name))
        for name in "sum prod max min mean var cumsum sort diff flip expand_dims".split()
    ]
    + [("norm", np.linalg.norm)]
}
ON_AXES |= {
    **{
        name: partial(lambda f, x, axis: f(x, axis=axis), getattr(np, name))
        for name in ("cumprod", "median", "average", "trapezoid")
    },
    "det": lambda x, axis: np.linalg.det(x @ x.swapaxes(-1, -2) / 3 + np.eye(x.shape[-2], dtype=x.dtype)),
    "convolve": lambda x, axis: np.convolve(x.ravel(), x[0].ravel(), ["full", "same", "valid"][axis]),
    "interp": lambda x, axis: np.interp(
        x, np.linspace(x.min() / 2 - 0.5, 1, 4), np.tile(x.ravel(), 4)[:4]
    ).astype(x.dtype),
    "spectrum": lambda x, axis: (
        np.fft.irfft(np.fft.rfft(x, 4, axis) ** 2, 5, axis) + np.fft.fft(x, 5, axis).imag
    ),
    "keepdims": lambda x, axis: np.max(x, (0, -1), keepdims=True) * np.prod(x, (0, -1), keepdims=True),
    "concatenate": lambda x, axis: np.concatenate([x, np.ones(x.shape, x.dtype), x], axis),
    "pad": lambda x, axis: np.pad(x, (1, 2), constant_values=axis),
    "reflect": lambda x, axis: np.pad(x, 2, mode="reflect"),
    "moveaxis": lambda x, axis: np.moveaxis(x, axis, 0),
    "take": lambda x, axis: np.take(x, [0, -1, 0], axis),
    "roll and tile": lambda x, axis: np.tile(np.roll(x, 1, axis), 2),
    "split": lambda x, axis: np.array_split(x, 2, axis)[0],
    "integer arrays": lambda x, axis: x[[0, 0, -1], ..., [[0], [-1]]],
}
PRODUCTS = {
    "matmul": (np.matmul, lambda m, k, n: [(m, k), (k, n)]),
    "stacked matmul": (np.matmul, lambda m, k, n: [(2, 1, m, k), (3, k, n)]),
    "matrix and vector": (np.matmul, lambda m, k, n: [(n, m, k), (k,)]),
    "vector and stack": (np.matmul, lambda m, k, n: [(k,), (m, k, n)]),
    "dot": (np.dot, lambda m, k, n: [(m, k), (2, k, n)]),
    "inner": (np.dot, lambda m, k, n: [(k,), (k,)]),
    "einsum": (lambda *a: np.einsum("bij,jk,bk->ib", *a), lambda m, k, n: [(2, m, k), (k, n), (2, n)]),
    "implicit einsum": (lambda *a: np.einsum("...jj,ki", *a), lambda m, k, n: [(2, k, k), (m, n)]),
    "sampled product": (
        lambda U, V: kernels.sampled_product(np.tri(len(U), len(V)) * 2, U, V).data,
        lambda m, k, n: [(m, k), (n, k)],
    ),
    "cross": (np.cross, lambda m, k, n: [(m, 1, 3), (n, 3)]),
    "cross of columns": (partial(np.cross, axis=0), lambda m, k, n: [(3, m), (3, 1)]),
    "outer": (np.outer, lambda m, k, n: [(m,), (n,)]),
    "tensordot": (np.tensordot, lambda m, k, n: [(m, k, 2), (k, 2, n)]),
    "solve": (
        lambda a, b: np.linalg.solve(a + 4 * np.eye(len(a), dtype=a.dtype), b),
        lambda m, k, n: [(k, k), (k, n)],
    ),
    "scale and shift": (
        lambda *a: products.scale_shift(*a, after=1),
        lambda m, k, n: [(m, k, n), (k,), (k,)],
    ),
    "conv2d": (lambda x, w: kernels.conv2d(x, w, (2, 1), 1), lambda m, k, n: [(m, k, 3, 2), (n, k, 2, 3)]),
    "filter gradient": (
        lambda x, g: kernels.conv2d_backward_filter(x, g, (g.shape[1], x.shape[1], 2, 3), (2, 1), 1),
        lambda m, k, n: [(m, k, 3, 2), (m, n, 2, 2)],
    ),
    "data gradient": (
        lambda w, g: kernels.conv2d_backward_data(w, g, (len(g), w.shape[1], 3, 2), (2, 1), 1),
        lambda m, k, n: [(n, k, 2, 3), (m, n, 2, 2)],
    ),
    "max pooling": (
        lambda x, g: kernels.max_pool_backward(x, g * kernels.max_pool(x, 2, 1), 2, 1),
        lambda m, k, n: [(m, k, 3, 2), (m, k, 2, 1)],
    ),
    "average pooling": (
        lambda x: kernels.avg_pool_backward(kernels.avg_pool(x, 2, 2, 1), x.shape, 2, 2, 1),
        lambda m, k, n: [(m, k, 3, 2)],
    ),
    "dense": (products.dense, lambda m, k, n: [(m, k), (n, k), (n,)]),
    "dense on sequences": (products.dense, lambda m, k, n: [(m, 2, k), (n, k)]),
}


def joined(function, shapes):
    """The function of one vector that holds all its arguments, and a point away from every kink."""
    sizes, rng = [int(np.prod(shape)) for shape in shapes], np.random.default_rng(len(str(shapes)))
    x = rng.choice([-1, 1], sum(sizes)) * rng.uniform(0.2, 0.9, sum(sizes))
    pieces = lambda x: zip(np.split(x, np.cumsum(sizes)[:-1]), shapes, strict=True)  # noqa: E731
    return lambda x: function(*(piece.reshape(shape) for piece, shape in pieces(x))), x
