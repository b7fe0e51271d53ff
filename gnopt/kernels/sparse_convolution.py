"""The three convolutions as one loop over the stored entries of a very sparse operand.

Each is a derivative of Σ x[n, c, h, v]·w[k, c, r, s]·dout[n, k, p, q]. A stored entry fixes four of the
indices, and the loop runs over those that are still free:

    sparse x       fixes n, c, h, v     leaves k, and the taps (r, s)
    sparse w       fixes k, c, r, s     leaves n, and the outputs (p, q)
    sparse dout    fixes n, k, p, q     leaves c, and the taps (r, s)

The last two follow from h = p·stride + r − padding and v = q·stride + s − padding.
"""

from typing import NamedTuple

from numba import njit

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel
from gnopt.kernels.statistics import timed
from gnopt.kernels.windows import Window

# The roles of the three arrays.
X = 0
W = 1
DOUT = 2


class SparseOperand(NamedTuple):
    """An array with four axes. ``indices`` has a row for each axis, and a column for each stored value."""

    role: int
    shape: tuple[int, ...]
    indices: Indices
    values: Array


def convolve(sparse: SparseOperand, dense: Array, target: int, window: Window, out: Array) -> None:
    """Fill ``out``, which has the role ``target``. ``dense`` has the one role that is left."""
    out[...] = 0
    arrays = [dense, dense, dense]
    arrays[target] = out
    shapes = [array.shape for array in arrays]
    shapes[sparse.role] = sparse.shape
    # This only stands in for the sparse operand, so that one compilation serves all three roles.
    arrays[sparse.role] = out
    stored = (sparse.indices, sparse.values)
    timed("product", _accumulate, *arrays, tuple(shapes), sparse.role, target, *stored, window)


@kernel()
def _accumulate(
    x: Array,
    w: Array,
    dout: Array,
    shapes: tuple[tuple[int, ...], ...],
    sparse: int,
    target: int,
    indices: Array,
    values: Array,
    window: Window,
) -> None:
    """Add to the array in the role ``target`` the products of the other two."""
    height, width = window.image
    output_height, output_width = window.output
    stride = window.stride
    padding = window.padding
    free_rows, free_cols = window.output if sparse == W else window.size
    for entry, value in enumerate(values):
        first, second, row, col = indices[:, entry]
        images = (0, shapes[X][0])
        filters = (0, shapes[W][0])
        channels = (0, shapes[W][1])
        if sparse == X:
            images = (first, first + 1)
            channels = (second, second + 1)
        elif sparse == W:
            filters = (first, first + 1)
            channels = (second, second + 1)
        else:
            images = (first, first + 1)
            filters = (second, second + 1)

        for n in range(*images):
            for free_row in range(free_rows):
                h, r, p = _indices_along_axis(sparse, row, free_row, stride[0], padding[0])
                if not (0 <= h < height and 0 <= p < output_height):
                    continue
                for free_col in range(free_cols):
                    v, s, q = _indices_along_axis(sparse, col, free_col, stride[1], padding[1])
                    if not (0 <= v < width and 0 <= q < output_width):
                        continue
                    for k in range(*filters):
                        for c in range(*channels):
                            if target == DOUT:
                                dout[n, k, p, q] += value * (w[k, c, r, s] if sparse == X else x[n, c, h, v])
                            elif target == W:
                                w[k, c, r, s] += value * (dout[n, k, p, q] if sparse == X else x[n, c, h, v])
                            else:
                                x[n, c, h, v] += value * (dout[n, k, p, q] if sparse == W else w[k, c, r, s])


@njit(inline="always")
def _indices_along_axis(
    sparse: int, stored: int, free: int, stride: int, padding: int
) -> tuple[int, int, int]:
    """Return the pixel, the tap and the output. The output is −1 if the stride skips that pixel and tap."""
    if sparse == W:
        return free * stride + stored - padding, stored, free
    if sparse == DOUT:
        return stored * stride + free - padding, free, stored
    window_start = stored + padding - free
    if window_start % stride:
        return stored, free, -1
    return stored, free, window_start // stride
