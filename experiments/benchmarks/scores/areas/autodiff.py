"""Derivatives of NumPy code, beside HIPS Autograd and PyTorch. Each function is written once for all."""

import itertools

import autograd
import autograd.numpy as anp
import numpy as np
import torch

import gnopt
from gnopt import autodiff
from scores.contest import Contest
from scores.rows import row


def network_loss(case):
    """A ReLU network's cross-entropy as a function of its flat parameters."""
    samples, *widths = case.draw(
        "network",
        small=[(50, 200), (8, 30), (10, 24), (8, 16), (2, 5)],
        large=[(3000, 6000), (300, 800), (64, 192), (32, 96), (5, 12)],
    )
    layers = list(itertools.pairwise(widths))
    labels = case.generator("labels").integers(widths[-1], size=samples)
    data = [case.normal("X", samples, widths[0]), np.eye(widths[-1], dtype=case.dtype)[labels]]

    def loss(xp, p, h, onehot):
        start = 0
        for inputs, outputs in layers:
            middle = start + inputs * outputs
            weight = p[start:middle].reshape(outputs, inputs)
            start = middle + outputs
            h = h @ weight.T + p[middle:start]
            if start < len(p):
                h = h * (h > 0)
        return xp.mean(xp.log(xp.sum(xp.exp(h), axis=1)) - xp.sum(h * onehot, axis=1))

    size = sum((inputs + 1) * outputs for inputs, outputs in layers)
    return loss, case.normal("p", size) / widths[0] ** 0.5, data


def rosenbrock(case):
    (size,) = case.draw("rosenbrock", small=[(10, 100)], large=[(200_000, 400_000)])
    return (
        lambda xp, x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
        case.normal("x", size),
        [],
    )


def recurrence(case):
    """Many operations on few numbers."""
    (steps,) = case.draw("recurrence", small=[(10, 30)], large=[(300, 600)])

    def last_state(xp, x):
        for _ in range(steps):
            x = x + 0.01 * xp.sin(x)
        return xp.sum(x * x)

    return last_state, case.normal("x", 8), []


def curve(case):
    """A decay, two peaks and a wave, as a function of ten parameters."""
    (points,) = case.draw("curve", small=[(50, 300)], large=[(30_000, 60_000)])

    def values(xp, b, t):
        peaks = sum(b[k] * xp.exp(-((t - b[k + 1]) ** 2) / b[k + 2] ** 2) for k in (2, 5))
        return b[0] * xp.exp(-b[1] * t) + peaks + b[8] * xp.sin(b[9] * t)

    b = case.generator("b").uniform(0.5, 1.5, 10).astype(case.dtype)
    return values, b, [np.linspace(0, 1, points, dtype=case.dtype)]


SCALAR_FUNCTIONS = {"network": network_loss, "Rosenbrock": rosenbrock, "recurrence": recurrence}


def in_each_library(function, x, data):
    """The point, and the function of it alone for NumPy, Autograd and PyTorch."""
    tensors = [torch.from_numpy(array) for array in data]
    return (
        x,
        lambda x: function(np, x, *data),
        lambda x: function(anp, x, *data),
        lambda x: function(torch, x, *tensors),
    )


def torch_gradient(function, x, **options):
    leaf = torch.from_numpy(x).requires_grad_()
    return leaf, torch.autograd.grad(function(leaf), leaf, **options)[0]


@row("grad", SCALAR_FUNCTIONS)
def gradient(case):
    x, for_numpy, for_autograd, for_torch = in_each_library(*SCALAR_FUNCTIONS[case.variant](case))
    peers = {
        "Autograd": lambda: autograd.grad(for_autograd)(x),
        "PyTorch": lambda: torch_gradient(for_torch, x)[1],
    }
    return Contest(lambda: autodiff.grad(for_numpy)(x), peers)


@row("hvp", SCALAR_FUNCTIONS)
def hessian_product(case):
    x, for_numpy, for_autograd, for_torch = in_each_library(*SCALAR_FUNCTIONS[case.variant](case))
    v = case.normal("v", len(x))

    def by_torch():
        leaf, gradient = torch_gradient(for_torch, x, create_graph=True)
        return torch.autograd.grad(gradient, leaf, torch.from_numpy(v))[0]

    peers = {"Autograd": lambda: autograd.hessian_vector_product(for_autograd)(x, v), "PyTorch": by_torch}
    return Contest(lambda: autodiff.hvp(for_numpy, x, v), peers)


@row("hessian(f, x), H·v", ["network", "Rosenbrock"])
def kept_hessian_product(case):
    x, for_numpy, _, for_torch = in_each_library(*SCALAR_FUNCTIONS[case.variant](case))
    v = case.normal("v", len(x))
    H = gnopt.hessian(for_numpy, x)
    leaf, gradient = torch_gradient(for_torch, x, create_graph=True)

    def by_torch():
        return torch.autograd.grad(gradient, leaf, torch.from_numpy(v), retain_graph=True)[0]

    return Contest(lambda: H @ v, {"PyTorch, kept graph": by_torch})


@row("jvp", ["curve"])
def tangent(case):
    x, for_numpy, for_autograd, for_torch = in_each_library(*curve(case))
    v = case.normal("v", len(x))
    peers = {
        "Autograd": lambda: autograd.make_jvp(for_autograd)(x)(v)[1],
        "torch.func": lambda: torch.func.jvp(for_torch, (torch.from_numpy(x),), (torch.from_numpy(v),))[1],
    }
    return Contest(lambda: autodiff.jvp(for_numpy, x, v)[1], peers)


@row("jacobian", ["curve"])
def jacobian(case):
    x, for_numpy, for_autograd, for_torch = in_each_library(*curve(case))

    def by_autograd():
        units = np.eye(len(x), dtype=x.dtype)
        return np.column_stack([autograd.make_jvp(for_autograd)(x)(unit)[1] for unit in units])

    peers = {"Autograd": by_autograd, "torch.func": lambda: torch.func.jacfwd(for_torch)(torch.from_numpy(x))}
    return Contest(lambda: autodiff.jacobian(for_numpy)(x), peers)
