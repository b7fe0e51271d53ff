"""Convolution, pooling and patches, beside PyTorch's."""

from functools import partial

import torch
from torch.nn import functional

from gnopt import kernels
from scores.contest import Contest
from scores.rows import row

KINDS = {"3 × 3": (3, 1), "5 × 5": (5, 1), "3 × 3 with stride 2": (3, 2), "1 × 1": (1, 1)}
"""The window and the stride."""


def convolution_contests(case, shape, filters, window, stride):
    """The convolution of images of this shape, its filter's gradient and its data's gradient."""
    x = case.normal("x", *shape)
    w = case.normal("w", filters, shape[1], window, window)
    geometry = {"stride": stride, "padding": window // 2}
    dout = case.normal("dout", *kernels.conv2d(x, w, **geometry).shape)
    torch_x, torch_w, torch_dout = map(torch.from_numpy, (x, w, dout))
    note = f"{shape}, {filters} filters of side {window}, stride {stride}"

    def contest(own, peer):
        return Contest(partial(own, **geometry), {"PyTorch": partial(peer, **geometry)}, note=note)

    return [
        contest(partial(kernels.conv2d, x, w), partial(functional.conv2d, torch_x, torch_w)),
        contest(
            partial(kernels.conv2d_backward_filter, x, dout, w.shape),
            partial(torch.nn.grad.conv2d_weight, torch_x, w.shape, torch_dout),
        ),
        contest(
            partial(kernels.conv2d_backward_data, w, dout, x.shape),
            partial(torch.nn.grad.conv2d_input, x.shape, torch_w, torch_dout),
        ),
    ]


def drawn_shape(case):
    """The shape of the images, and a number of filters."""
    images, channels, side, filters = case.draw(
        case.variant, small=[(4, 16), (1, 8), (8, 16), (4, 16)], large=[(24, 64), (8, 48), (14, 32), (16, 64)]
    )
    return (images, channels, side, side), filters


def drawn_contests(case):
    return convolution_contests(case, *drawn_shape(case), *KINDS[case.variant])


@row("conv2d", KINDS)
def forward(case):
    return drawn_contests(case)[0]


@row("conv2d_backward_filter", KINDS)
def filter_gradient(case):
    return drawn_contests(case)[1]


@row("conv2d_backward_data", KINDS)
def data_gradient(case):
    return drawn_contests(case)[2]


POOLS = {"max": (kernels.max_pool, functional.max_pool2d), "avg": (kernels.avg_pool, functional.avg_pool2d)}


def images_and_geometry(case):
    """Images, and a window, a stride and a padding."""
    shape, _ = drawn_shape(case)
    geometry = [(2, 2, 0), (3, 2, 1)][case.generator("geometry").integers(2)]
    return case.normal("x", *shape), geometry


@row("pooling", POOLS)
def pooling(case):
    x, geometry = images_and_geometry(case)
    own, peer = POOLS[case.variant]
    peers = {"PyTorch": partial(peer, torch.from_numpy(x), *geometry)}
    return Contest(partial(own, x, *geometry), peers, note=f"{x.shape}, {geometry}")


@row("pooling's gradient", POOLS)
def pooling_gradient(case):
    """gnopt's call finds the maxima again, so PyTorch's time includes its forward pass for them."""
    x, geometry = images_and_geometry(case)
    leaf = torch.from_numpy(x).requires_grad_()
    pool = partial(POOLS[case.variant][1], leaf, *geometry)
    pooled = pool()
    dout = case.normal("dout", *pooled.shape)

    def backward():
        outputs = pool() if case.variant == "max" else pooled
        return torch.autograd.grad(outputs, leaf, torch.from_numpy(dout), retain_graph=True)[0]

    own = partial(kernels.avg_pool_backward, dout, x.shape, *geometry)
    if case.variant == "max":
        own = partial(kernels.max_pool_backward, x, dout, *geometry)
    return Contest(own, {"PyTorch": backward}, note=f"{x.shape}, {geometry}")


@row("patches", ["im2col", "col2im"])
def patches(case):
    x, (window, stride, padding) = images_and_geometry(case)
    geometry = {"stride": stride, "padding": padding}
    own = partial(kernels.im2col, x, window, **geometry)
    peer = partial(functional.unfold, torch.from_numpy(x), window, **geometry)
    if case.variant == "col2im":
        cols = own()
        own = partial(kernels.col2im, cols, x.shape, window, **geometry)
        peer = partial(functional.fold, torch.from_numpy(cols), x.shape[2:], window, **geometry)
    return Contest(own, {"PyTorch": peer}, note=f"{x.shape}, {(window, stride, padding)}")
