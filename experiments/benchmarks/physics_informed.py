"""The time of an iteration of ``least_squares`` on physics-informed networks, beside that of J·Jᵀ.

python experiments/benchmarks/physics_informed.py [--iterations 20] [PROBLEM ...]

The time is that of the whole call, with its tracing, checks and rejected steps, over its iterations.
With more residuals than parameters the product is JᵀJ, which is the smaller one.
"""

import argparse
import itertools
import time
import timeit

import numpy as np

import gnopt
from gnopt import nn

rng = np.random.default_rng(0)


def network(*widths, seed=0):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Dense(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1], seed=seed)


def square(inside, on_edges):
    """Return random points within the unit square, and on its edges."""
    edges = rng.uniform(size=(on_edges, 2))
    edges[np.arange(on_edges), rng.integers(2, size=on_edges)] = rng.integers(2, size=on_edges)
    return rng.uniform(size=(inside, 2)), edges


def bump(X):
    return np.sin(np.pi * X).prod(axis=1, keepdims=True)


def laplacian(u, X):
    return u.derivative(X, 0, 0) + u.derivative(X, 1, 1)


def poisson(width=32, rows=1000):
    net = network(2, width, width, width, 1)
    X, edges = square(rows * 4 // 5, rows // 5)

    def residual(p):
        u = net.with_parameters(p)
        return [laplacian(u, X) + 2 * np.pi**2 * bump(X), 10 * u(edges)]

    return residual, net.parameters


def burgers():
    """Periodic in x, with a viscosity that is found too."""
    net = network(2, 20, 20, 20, 20, 20, 20, 1)
    X = rng.uniform(size=(800, 2))
    s = np.linspace(0, 1, 100)
    start, left, right = np.c_[s, 0 * s], np.c_[0 * s, s], np.c_[1 + 0 * s, s]

    def residual(p):
        u = net.with_parameters(p[1:])
        equation = u.derivative(X, 1) + u(X) * u.derivative(X, 0) - np.exp(p[0]) * u.derivative(X, 0, 0)
        return [equation, u(start) - np.sin(2 * np.pi * start[:, :1]), u(left) - u(right)]

    return residual, np.r_[-3, net.parameters]


def stokes():
    """Three equations at each point, for a velocity and a pressure."""
    net = network(2, 32, 32, 32, 3)
    X, edges = square(270, 95)
    lid = np.c_[np.sin(np.pi * edges[:, 0]) ** 2 * (edges[:, 1] == 1), np.zeros(len(edges))]

    def residual(p):
        u = net.with_parameters(p)
        dx = u.derivative(X, 0)
        dy = u.derivative(X, 1)
        viscous = laplacian(u, X)
        divergence = dx[:, 0] + dy[:, 1]
        return [viscous[:, 0] - dx[:, 2], viscous[:, 1] - dy[:, 2], divergence, u(edges)[:, :2] - lid]

    return residual, net.parameters


def beam():
    """A fourth derivative."""
    net = network(1, 32, 32, 32, 1)
    x = np.linspace(0, 1, 996)[:, None]
    ends = x[[0, -1]]

    def residual(p):
        u = net.with_parameters(p)
        return [u.derivative(x, 0, 0, 0, 0) - np.pi**4 * bump(x), u(ends), u.derivative(ends, 0, 0)]

    return residual, net.parameters


def diffusion():
    """Two networks: the solution, and a coefficient that is found from observations of it."""
    solution = network(2, 28, 28, 28, 1)
    coefficient = network(2, 24, 24, 1, seed=1)
    X, seen = rng.uniform(size=(700, 2)), rng.uniform(size=(300, 2))
    count = solution.parameter_count()

    def residual(p):
        u = solution.with_parameters(p[:count])
        k = coefficient.with_parameters(p[count:])
        flux = k.derivative(X, 0) * u.derivative(X, 0) + k.derivative(X, 1) * u.derivative(X, 1)
        return [(1 + k(X)) * laplacian(u, X) + flux + 30 * bump(X), 10 * (u(seen) - bump(seen))]

    return residual, np.r_[solution.parameters, coefficient.parameters]


def eigenfunction():
    """Boundary values that hold by construction, and a quadrature over all points in every residual."""
    net = network(1, 32, 32, 32, 1)
    x = np.linspace(0, 1, 999)[:, None]

    def residual(p):
        v = net.with_parameters(p)
        height = 5 + v(x)  # This starts it away from u = 0.
        u = x * (1 - x) * height
        curvature = x * (1 - x) * v.derivative(x, 0, 0) + 2 * (1 - 2 * x) * v.derivative(x, 0) - 2 * height
        energy = -np.mean(u * curvature)
        return [curvature + energy * u, 100 * (np.mean(u**2) - 1)]

    return residual, net.parameters


def by_hand():
    """Poisson's equation in plain NumPy, with the derivatives carried through the layers."""
    widths = [2, 32, 32, 32, 1]
    X, edges = square(800, 200)

    def value_and_laplacian(p, h):
        slopes = [np.broadcast_to(unit, h.shape) for unit in np.eye(2)]
        curvature = np.zeros_like(h)
        for inputs, outputs in itertools.pairwise(widths):
            W = p[: inputs * outputs].reshape(inputs, outputs)
            h = h @ W + p[W.size : W.size + outputs]
            p = p[W.size + outputs :]
            slopes = [slope @ W for slope in slopes]
            curvature = curvature @ W
            if outputs > 1:
                h = np.tanh(h)
                gain = 1 - h**2
                curvature = gain * (curvature - 2 * h * (slopes[0] ** 2 + slopes[1] ** 2))
                slopes = [gain * slope for slope in slopes]
        return h, curvature

    def residual(p):
        return [value_and_laplacian(p, X)[1] + 2 * np.pi**2 * bump(X), 10 * value_and_laplacian(p, edges)[0]]

    return residual, 0.2 * rng.standard_normal(network(*widths).parameter_count())


PROBLEMS = {
    "poisson": poisson,
    "burgers": burgers,
    "stokes": stokes,
    "beam": beam,
    "diffusion": diffusion,
    "eigenfunction": eigenfunction,
    "by_hand": by_hand,
    "tall": lambda: poisson(width=20, rows=5000),
    "wide": lambda: poisson(width=70),
}


def seconds_of_product(rows, count):
    J = rng.standard_normal(sorted([rows, count]))
    return min(timeit.repeat(lambda: J @ J.T, number=1, repeat=5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--iterations", type=int, default=20)
    arguments = parser.parse_args()
    gnopt.least_squares(*poisson(width=8), max_iterations=3)  # This loads gnopt's kernels.
    print("| Problem | Residuals | Parameters | Iteration, ms | Product, ms | Ratio | Cost |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.problems:
        residual, start = PROBLEMS[name]()
        rows = sum(np.size(term) for term in residual(start))
        product = seconds_of_product(rows, len(start))
        started = time.perf_counter()
        fit = gnopt.least_squares(residual, start, max_iterations=arguments.iterations)
        iteration = (time.perf_counter() - started) / (len(fit.history) - 1)
        times = f"{1000 * iteration:.0f} | {1000 * product:.0f} | {iteration / product:.1f}"
        print(f"| {name} | {rows:,} | {len(start):,} | {times} | {fit.cost:.0e} |", flush=True)


if __name__ == "__main__":
    main()
