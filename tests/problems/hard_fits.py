"""Problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), and curves that are easily started badly."""

import numpy as np
import scipy.optimize

GAUSSIAN = np.array([
    0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521, 0.3989, 0.3521, 0.2420, 0.1295, 0.0540, 0.0175,
    0.0044, 0.0009,
])  # fmt: skip
MEYER = np.array([
    34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872,
])  # fmt: skip
OSBORNE_1 = np.array([
    0.844, 0.908, 0.932, 0.936, 0.925, 0.908, 0.881, 0.850, 0.818, 0.784, 0.751, 0.718, 0.685, 0.658, 0.628,
    0.603, 0.580, 0.558, 0.538, 0.522, 0.506, 0.490, 0.478, 0.467, 0.457, 0.448, 0.438, 0.431, 0.424, 0.420,
    0.414, 0.411, 0.406,
])  # fmt: skip
OSBORNE_2 = np.array([
    1.366, 1.191, 1.112, 1.013, 0.991, 0.885, 0.831, 0.847, 0.786, 0.725, 0.746, 0.679, 0.608, 0.655, 0.616,
    0.606, 0.602, 0.626, 0.651, 0.724, 0.649, 0.649, 0.694, 0.644, 0.624, 0.661, 0.612, 0.558, 0.533, 0.495,
    0.500, 0.423, 0.395, 0.375, 0.372, 0.391, 0.396, 0.405, 0.428, 0.429, 0.523, 0.562, 0.607, 0.653, 0.672,
    0.708, 0.633, 0.668, 0.645, 0.632, 0.591, 0.559, 0.597, 0.625, 0.739, 0.710, 0.729, 0.720, 0.636, 0.581,
    0.428, 0.292, 0.162, 0.098, 0.054,
])  # fmt: skip


def helical_valley(x):
    turn = np.arctan(x[1] / x[0]) / (2 * np.pi) + (0.5 if x[0] < 0 else 0)
    return [10 * (x[2] - 10 * turn), 10 * (np.hypot(x[0], x[1]) - 1), x[2]]


def gulf(x):
    t = np.arange(1, 21) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return np.exp(-(abs(y - x[1]) ** x[2]) / x[0]) - t


def box(x):
    t = np.arange(1, 11) / 10
    return np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def bard(x):
    y = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.10, 4.39]
    u = np.arange(1, 16)
    return np.array(y) - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


def wood(x):
    return [
        10 * (x[1] - x[0] ** 2),
        1 - x[0],
        90**0.5 * (x[3] - x[2] ** 2),
        1 - x[2],
        10**0.5 * (x[1] + x[3] - 2),
        (x[1] - x[3]) / 10**0.5,
    ]


def powell_singular(x):
    return [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]


def powell_badly_scaled(x):
    return [1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001]


def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


def beale(x):
    return [1.5 - x[0] * (1 - x[1]), 2.25 - x[0] * (1 - x[1] ** 2), 2.625 - x[0] * (1 - x[1] ** 3)]


def jennrich_sampson(x):
    i = np.arange(1, 11)
    return 2 + 2 * i - np.exp(i * x[0]) - np.exp(i * x[1])


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def biggs(x):
    t = np.arange(1, 14) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4]) - y


def watson(x):
    powers = (np.arange(1, 30)[:, None] / 29) ** np.arange(len(x))
    slopes = powers[:, :-1] @ (np.arange(1, len(x)) * x[1:])
    return [slopes - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1]


def penalty(x):
    return [1e-5**0.5 * (x - 1), (x**2).sum() - 0.25]


def variably_dimensioned(x):
    total = np.arange(1, len(x) + 1) @ (x - 1)
    return [x - 1, total, total**2]


def trigonometric(x):
    return len(x) - np.cos(x).sum() + np.arange(1, len(x) + 1) * (1 - np.cos(x)) - np.sin(x)


def brown_almost_linear(x):
    return [x[:-1] + x.sum() - len(x) - 1, np.prod(x) - 1]


def broyden_tridiagonal(x):
    padded = np.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def boundary_value(x):
    t = np.linspace(0, 1, len(x) + 2)[1:-1]
    padded = np.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + t[0] ** 2 * (x + t + 1) ** 3 / 2


def linear_rank_one(x):
    return np.arange(1, 11) * (np.arange(1, len(x) + 1) @ x) - 1


def chebyquad(x):
    u = 2 * x - 1
    polynomials = [1, u]
    for _ in range(len(x) - 1):
        polynomials.append(2 * u * polynomials[-1] - polynomials[-2])
    return [polynomials[k].mean() + (0 if k % 2 else 1 / (k * k - 1)) for k in range(1, len(x) + 1)]


def gaussian(x):
    t = (8 - np.arange(1, 16)) / 2
    return x[0] * np.exp(-x[1] * (t - x[2]) ** 2 / 2) - GAUSSIAN


def meyer(x):
    return x[0] * np.exp(x[1] / (45 + 5 * np.arange(1, 17) + x[2])) - MEYER


def kowalik_osborne(x):
    y = np.array([0.1957, 0.1947, 0.1735, 0.16, 0.0844, 0.0627, 0.0456, 0.0342, 0.0323, 0.0235, 0.0246])
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def osborne_1(x):
    t = 10 * np.arange(33)
    return OSBORNE_1 - x[0] - x[1] * np.exp(-t * x[3]) - x[2] * np.exp(-t * x[4])


def osborne_2(x):
    t = np.arange(65) / 10
    peaks = np.exp(-((t[:, None] - x[8:]) ** 2) * x[5:8])
    return OSBORNE_2 - x[0] * np.exp(-t * x[4]) - peaks @ x[1:4]


def extended_rosenbrock(x):
    return [10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]]


def extended_powell(x):
    return powell_singular(x.reshape(-1, 4).T)


def penalty_2(x):
    i = np.arange(2, len(x) + 1)
    growth = np.exp(x / 10)
    pairs = growth[1:] + growth[:-1] - np.exp(i / 10) - np.exp((i - 1) / 10)
    total = np.arange(len(x), 0, -1) @ x**2 - 1
    return [x[0] - 0.2, 1e-5**0.5 * pairs, 1e-5**0.5 * (growth[1:] - np.exp(-0.1)), total]


def integral_equation(x):
    t = np.linspace(0, 1, len(x) + 2)[1:-1]
    green = np.minimum.outer(t, t) * (1 - np.maximum.outer(t, t))
    return x + t[0] / 2 * green @ (x + t + 1) ** 3


def broyden_banded(x):
    offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
    band = (offsets >= -5) & (offsets <= 1) & (offsets != 0)
    return x * (2 + 5 * x**2) + 1 - band.astype(float) @ (x * (1 + x))


def linear_full_rank(x):
    return np.pad(x, (0, 10 - len(x))) - 2 * x.sum() / 10 - 1


def linear_rank_one_with_zeros(x):
    return np.r_[0:9, 0] * (np.arange(2, len(x)) @ x[1:-1]) - 1


# Each with its usual start, and with ‖r‖² at its known local minima.
STANDARD = {
    "Rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [0]),
    "Freudenstein-Roth": (freudenstein_roth, [0.5, -2], [0, 48.9842]),
    "Powell badly scaled": (powell_badly_scaled, [0, 1], [0]),
    "Brown badly scaled": (lambda x: [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2], [1, 1], [0]),
    "Beale": (beale, [1, 1], [0]),
    "Jennrich-Sampson": (jennrich_sampson, [0.3, 0.4], [124.362]),
    "helical valley": (helical_valley, [-1, 0, 0], [0]),
    "Bard": (bard, [1, 1, 1], [8.21487e-3]),
    "Gulf": (gulf, [5, 2.5, 0.15], [0]),
    "Box": (box, [0, 10, 20], [0]),
    "Powell singular": (powell_singular, [3, -1, 0, 1], [0]),
    "Wood": (wood, [-3, -1, -3, -1], [0]),
    "Brown-Dennis": (brown_dennis, [25, 5, -5, -1], [85822.2]),
    "Biggs": (biggs, [1, 2, 1, 1, 1, 1], [0, 5.65565e-3]),
    "Watson": (watson, [0.1] * 6, [2.28767e-3]),
    "penalty": (penalty, [1, 2, 3, 4], [2.24997e-5]),
    "variably dimensioned": (variably_dimensioned, 1 - np.arange(1, 9) / 8, [0]),
    "trigonometric": (trigonometric, [0.1] * 10, [0, 2.79506e-5, 4.21863e-5]),
    "Brown almost linear": (brown_almost_linear, [0.5] * 10, [0, 1]),
    "Broyden tridiagonal": (broyden_tridiagonal, [-1] * 10, [0]),
    "boundary value": (boundary_value, [-0.2] * 10, [0]),
    "linear, rank one": (linear_rank_one, [1] * 5, [90 / 42]),
    "Chebyquad": (chebyquad, np.arange(1, 9) / 9, [3.51687e-3]),
}

GRID = np.arange(1, 11) / 11

# All 35, from the paper's starts. Minima that lie at infinity are left out, since a fit cannot reach them.
MORE_GARBOW_HILLSTROM = STANDARD | {
    "Watson": (watson, [0] * 9, [1.39976e-6]),
    "boundary value": (boundary_value, GRID * (GRID - 1), [0]),
    "Gaussian": (gaussian, [0.4, 1, 0], [1.12793e-8]),
    "Meyer": (meyer, [0.02, 4000, 250], [87.9458]),
    "Kowalik-Osborne": (kowalik_osborne, [0.25, 0.39, 0.415, 0.39], [3.07505e-4]),
    "Osborne 1": (osborne_1, [0.5, 1.5, -1, 0.01, 0.02], [5.46489e-5]),
    "Osborne 2": (osborne_2, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], [4.01377e-2]),
    "extended Rosenbrock": (extended_rosenbrock, [-1.2, 1] * 5, [0]),
    "extended Powell": (extended_powell, [3, -1, 0, 1] * 3, [0]),
    "penalty 2": (penalty_2, [0.5] * 10, [2.93660e-4]),
    "integral equation": (integral_equation, GRID * (GRID - 1), [0]),
    "Broyden banded": (broyden_banded, [-1] * 10, [0]),
    "linear, full rank": (linear_full_rank, [1] * 5, [5]),
    "linear, rank one with zeros": (linear_rank_one_with_zeros, [1] * 5, [124 / 34]),
}


def far_start(start, factor):
    """The paper's rule: a multiple of the start, or of ones if the start is zero."""
    start = np.array(start, float)
    if factor == 1 or start.any():
        return factor * start
    return np.full(len(start), float(factor))


@np.errstate(all="ignore")
def why_no_minimum(residual, x, minima, rtol=1e-5):
    """Return why x is no minimum, or None if it is one. Nothing here uses gnopt.

    A point whose ‖r‖² is not among the known ``minima`` must be an isolated minimum by SciPy's descents.
    """

    def flat(point):
        return np.hstack(residual(point))

    value = flat(x) @ flat(x)
    if np.isclose(value, minima, rtol=rtol, atol=1e-18).any():
        return None

    def least_cost(function, start):
        tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": None, "x_scale": "jac", "max_nfev": 300}
        return 2 * scipy.optimize.least_squares(function, start, "3-point", **tight).cost

    # A descent stays at a saddle, but leaves it from a point nearby.
    sizes = np.where(x == 0, 1, abs(x))
    nudges = 1e-4 * sizes * np.random.default_rng(0).normal(size=(3, len(x)))
    for start in [x, *(x + nudges)]:
        reached = least_cost(flat, start)
        if reached < (1 - rtol) * value:
            return f"SciPy goes on from {value:.6g} to {reached:.6g}"

    # At an isolated minimum the cost rises when one parameter is moved, however the others follow it.
    for j in range(len(x)):
        for moved in (x[j] - sizes[j] / 20, x[j] + sizes[j] / 20):
            others = np.delete(sizes, j)

            def with_one_held(shares, j=j, moved=moved, others=others):
                return flat(np.insert(shares * others, j, moved))

            if least_cost(with_one_held, np.delete(x, j) / others) <= (1 + 1e-9) * value:
                return f"parameter {j} is on a plateau, or in a valley to infinity"
    return None


TIMES = np.linspace(0, 2000, 20)

# Each with its true parameters.
CURVES = {
    "logistic": (lambda p: p[0] / (1 + np.exp(-p[1] * (TIMES - p[2]))), [4, 0.02, 900]),
    "tanh": (lambda p: p[0] * np.tanh(p[1] * (TIMES - p[2])) + p[3], [2, 0.005, 900, 1]),
    "peak": (lambda p: p[0] * np.exp(-(((TIMES - p[1]) / p[2]) ** 2)) + p[3], [5, 800, 200, 1]),
    "decay": (lambda p: p[0] * np.exp(-p[1] * TIMES) + p[2], [3, 0.002, 0.5]),
    "saturation": (lambda p: p[0] * (1 - np.exp(-p[1] * TIMES)), [3, 0.002]),
    "Hill": (lambda p: p[0] / (1 + (p[1] / (TIMES + 50)) ** p[2]), [3, 700, 3]),
}
