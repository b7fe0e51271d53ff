"""Pooling, and the three convolutions as one cuBLAS product with the im2col matrix of many images."""

import math
from collections.abc import Iterator
from typing import Any

from gnopt.backend import Array, batches, namespace, panel_entries
from gnopt.kernels.cuda.launch import blocks_for, launch
from gnopt.kernels.windows import Window

_MACROS = "HEIGHT WIDTH R S STEP_H STEP_W PAD_H PAD_W P Q".split()


def im2col(x: Array, window: Window, cols: Array) -> None:
    """Fill ``cols``, of shape (images, C·R·S, P·Q), whose first two axes may have any strides."""
    _rearrange("images.im2col", window.output, x, window, cols)


def col2im(x: Array, window: Window, cols: Array) -> None:
    """Fill x from such a matrix."""
    _rearrange("images.col2im", window.image, x, window, cols)


def find_maxima(x: Array, window: Window, positions: Array, small: Array, dx: Array) -> None:
    arguments = x, math.prod(x.shape[:2]), positions, small, dx
    launch("images.find_maxima", blocks_for(small.size), *arguments, **_constants(x, window))


def forward(x: Array, w: Array, window: Window, out: Array) -> Array:
    for part, cols in _patch_matrices(x, window):
        _by_channel(out[part])[...] = (_flat(w) @ _flat(cols)).reshape(len(w), *cols.shape[1:])
    return out


def backward_filter(x: Array, dout: Array, window: Window, out: Array) -> Array:
    terms = (_flat(_by_channel(dout[part])) @ _flat(cols).T for part, cols in _patch_matrices(x, window))
    _flat(out)[...] = sum(terms)
    return out


def backward_data(w: Array, dout: Array, window: Window, out: Array) -> Array:
    for part in _parts(out, window):
        cols = _flat(w).T @ _flat(gradients := _by_channel(dout[part]))
        col2im(out[part], window, cols.reshape(-1, *gradients.shape[1:]).swapaxes(0, 1))
    return out


def _patch_matrices(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Runs of images, each with its patches shaped (C·R·S, images, P·Q)."""
    for part in _parts(x, window):
        shape = x.shape[1] * math.prod(window.size), part.stop - part.start, math.prod(window.output)
        im2col(x[part], window, (cols := namespace(x).empty(shape, x.dtype)).swapaxes(0, 1))
        yield part, cols


def _parts(x: Array, window: Window) -> list[slice]:
    return batches(
        len(x), panel_entries(namespace(x)) // math.prod((x.shape[1], *window.size, *window.output))
    )


def _by_channel(images: Array) -> Array:
    return images.reshape(*images.shape[:2], -1).swapaxes(0, 1)


def _flat(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _rearrange(kernel: str, plane: tuple[int, int], x: Array, window: Window, cols: Array) -> None:
    planes, steps = math.prod(x.shape[:2]), (stride // cols.itemsize for stride in cols.strides[:2])
    blocks = blocks_for(planes * math.prod(plane))
    launch(kernel, blocks, x, cols, planes, x.shape[1], *steps, **_constants(x, window))


def _constants(x: Array, window: Window) -> dict[str, Any]:
    return {"REAL": x.dtype, **dict(zip(_MACROS, (side for pair in window for side in pair), strict=True))}
