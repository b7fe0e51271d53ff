"""The mean of each window, and its transpose, by plain loops.

Both go through one *line*: a row of the padded image, which stands for all the rows under a row of windows.
Moving between the line and those rows is vectorised at any stride, and only the line is read in windows.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel
from gnopt.kernels.windows import Pairs


@kernel()
def take_means(first: int, stop: int, window: Pairs, x: Array, out: Array) -> None:
    """Fill a range of planes of ``out``. The arrays are flat."""
    (height, width), (tall, wide), (down, across), (above, left), (rows, cols) = window
    weight = x.dtype.type(1 / (tall * wide))
    line = np.zeros(width + 2 * left, x.dtype)
    for plane in range(first, stop):
        for p in range(rows):
            top = p * down - above
            for v in range(width):
                line[np.uint64(left + v)] = 0
            for h in range(max(top, 0), min(top + tall, height)):
                row = (plane * height + h) * width
                for v in range(width):
                    line[np.uint64(left + v)] += weight * x[np.uint64(row + v)]
            for q in range(cols):
                mean = line[np.uint64(q * across)]
                for s in range(1, wide):
                    mean += line[np.uint64(q * across + s)]
                out[np.uint64((plane * rows + p) * cols + q)] = mean


@kernel()
def share_out(first: int, stop: int, window: Pairs, dout: Array, dx: Array) -> None:
    """Fill a range of planes of dx. The arrays are flat."""
    (height, width), (tall, wide), (down, across), (above, left), (rows, cols) = window
    weight = dout.dtype.type(1 / (tall * wide))
    line = np.empty(width + 2 * left, dout.dtype)
    for plane in range(first, stop):
        dx[plane * height * width : (plane + 1) * height * width] = 0
        for p in range(rows):
            line[:] = 0
            for q in range(cols):
                share = weight * dout[np.uint64((plane * rows + p) * cols + q)]
                for s in range(wide):
                    line[np.uint64(q * across + s)] += share
            top = p * down - above
            for h in range(max(top, 0), min(top + tall, height)):
                row = (plane * height + h) * width
                for v in range(width):
                    dx[np.uint64(row + v)] += line[np.uint64(left + v)]
