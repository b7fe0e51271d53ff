"""The kernels that run a tape. They compute values and apply the chain rule, but know no derivative.

A tape works on numbered *registers*. The first are its inputs and constants, and each instruction then fills
the next: with the function that ``codes`` names, of the registers ``left`` and ``right``. A function of one
operand has it on both sides. Truth values are 0 and 1.
"""

import math
from enum import IntEnum, auto

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel, subroutine


class Code(IntEnum):
    """The instructions, each with the name of its primitive.

    Those from ``sign`` on are piecewise constant, and those from ``equal`` on give truth values.
    """

    add = auto()
    subtract = auto()
    multiply = auto()
    divide = auto()
    negative = auto()
    scale = auto()
    power = auto()
    square = auto()
    sqrt = auto()
    absolute = auto()
    maximum = auto()
    minimum = auto()
    remainder = auto()
    hypot = auto()
    exp = auto()
    expm1 = auto()
    log = auto()
    log10 = auto()
    log1p = auto()
    sin = auto()
    cos = auto()
    tan = auto()
    arcsin = auto()
    arccos = auto()
    arctan = auto()
    arctan2 = auto()
    sinh = auto()
    cosh = auto()
    tanh = auto()
    sigmoid = auto()
    erf = auto()
    erfc = auto()
    gammaln = auto()
    sign = auto()
    floor = auto()
    equal = auto()
    not_equal = auto()
    less = auto()
    less_equal = auto()
    greater = auto()
    greater_equal = auto()
    isfinite = auto()
    isnan = auto()
    logical_and = auto()
    logical_or = auto()
    logical_not = auto()


@kernel(error_model="numpy")
def evaluate(codes: Array, left: Indices, right: Indices, values: Array) -> None:
    """Fill the instructions' registers, which are the last of ``values``."""
    first = len(values) - len(codes)
    for i in range(len(codes)):
        values[first + i] = _value(codes[i], values[left[i]], values[right[i]])


@kernel()
def mark_moving(codes: Array, left: Indices, right: Indices, values: Array, moves: Array) -> None:
    """Set ``moves`` for each instruction that can have a tangent, given that it is set for the inputs."""
    first = len(moves) - len(codes)
    for i in range(len(codes)):
        a = left[i]
        b = right[i]
        # A product with a constant zero is zero at every point, as p·t is at t = 0.
        left_is_zero = a < first and not moves[a] and values[a] == 0
        right_is_zero = b < first and not moves[b] and values[b] == 0
        if codes[i] == Code.multiply and (left_is_zero or right_is_zero):
            continue
        if codes[i] == Code.divide and left_is_zero:
            continue
        moves[first + i] = codes[i] < Code.sign and (moves[a] or moves[b])


@kernel(error_model="numpy")
def push_forward(codes: Array, left: Indices, right: Indices, slopes: Array, tangents: Array) -> None:
    """Fill the instructions' rows of ``tangents``, (registers, directions). ``slopes`` has a row a side."""
    first = len(tangents) - len(codes)
    for i in range(len(codes)):
        a = left[i]
        b = right[i]
        by_left = slopes[0, i]
        by_right = slopes[1, i]
        if codes[i] == Code.scale and by_right == 0:  # A dropped branch may have any tangent, even NaN.
            b = a
        for k in range(tangents.shape[1]):
            tangents[first + i, k] = by_left * tangents[a, k] + by_right * tangents[b, k]


@subroutine()
def _value(code: int, a: float, b: float) -> float:
    """The compiler makes a table of jumps from these tests."""
    if code == Code.add:
        return a + b
    if code == Code.subtract:
        return a - b
    if code == Code.multiply:
        return a * b
    if code == Code.divide:
        return a / b
    if code == Code.negative:
        return -a
    if code == Code.scale:
        return 0.0 if a == 0 or b == 0 else a * b
    if code == Code.power:
        return a * a if b == 2 else a**b
    if code == Code.square:
        return a * a
    if code == Code.sqrt:
        return np.sqrt(a)
    if code == Code.absolute:
        return abs(a)
    if code == Code.maximum:
        return np.maximum(a, b)
    if code == Code.minimum:
        return np.minimum(a, b)
    if code == Code.remainder:
        return np.remainder(a, b)
    if code == Code.hypot:
        return np.hypot(a, b)
    if code == Code.exp:
        return np.exp(a)
    if code == Code.expm1:
        return np.expm1(a)
    if code == Code.log:
        return np.log(a)
    if code == Code.log10:
        return np.log10(a)
    if code == Code.log1p:
        return np.log1p(a)
    if code == Code.sin:
        return np.sin(a)
    if code == Code.cos:
        return np.cos(a)
    if code == Code.tan:
        return np.tan(a)
    if code == Code.arcsin:
        return np.arcsin(a)
    if code == Code.arccos:
        return np.arccos(a)
    if code == Code.arctan:
        return np.arctan(a)
    if code == Code.arctan2:
        return np.arctan2(a, b)
    if code == Code.sinh:
        return np.sinh(a)
    if code == Code.cosh:
        return np.cosh(a)
    if code == Code.tanh:
        return np.tanh(a)
    if code == Code.sigmoid:
        return 1 / (1 + np.exp(-a))
    if code == Code.erf:
        return math.erf(a)
    if code == Code.erfc:
        return math.erfc(a)
    if code == Code.gammaln:
        return math.lgamma(a)
    if code == Code.sign:
        return np.sign(a)
    if code == Code.floor:
        return np.floor(a)
    if code == Code.equal:
        return a == b
    if code == Code.not_equal:
        return a != b
    if code == Code.less:
        return a < b
    if code == Code.less_equal:
        return a <= b
    if code == Code.greater:
        return a > b
    if code == Code.greater_equal:
        return a >= b
    if code == Code.isfinite:
        return np.isfinite(a)
    if code == Code.isnan:
        return np.isnan(a)
    if code == Code.logical_and:
        return a != 0 and b != 0
    if code == Code.logical_or:
        return a != 0 or b != 0
    if code == Code.logical_not:
        return a == 0
    return np.nan
