"""``np.einsum``, from left to right, with each pair of operands as one stack of matrix products.

In a pair, each index is of one of four kinds: in both operands and needed later (it numbers the *stack*), in
both and not needed (it is *summed*), or needed and in one alone (the *rows* of the left, the *columns* of the
right). The operands are arranged as (stack, rows, summed) and (stack, summed, columns), and multiplied.
"""

import math
import string
from typing import Any

import numpy as np

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.registry import implements
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives.structure import positions
from gnopt.backend import Array


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Array, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise refusal("numpy.einsum has a derivative rule only for subscripts in a string")
    arrays = [operand(value) for value in operands]
    terms, output = _parsed(subscripts, arrays)
    arrays = _broadcast_by_index(arrays, terms)

    indices = _distinct(terms[0])
    result = _arranged(arrays[0], terms[0], indices)
    for k in range(1, len(arrays)):
        needed_later = output + "".join(terms[k + 1 :])
        result, indices = _contracted(result, indices, arrays[k], terms[k], needed_later)
    return _arranged(result, indices, output)


def _parsed(subscripts: str, arrays: list[Array]) -> tuple[list[str], str]:
    """Return the indices of each operand and of the output, with unused letters in place of ``...``."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        used_once = sorted(letter for letter in set(inputs) - set(".,") if inputs.count(letter) == 1)
        output = "..." + "".join(used_once)
    unused = "".join(sorted(set(string.ascii_letters) - set(subscripts)))

    def spelled_out(term: str, count: int) -> str:
        # Broadcasting aligns axes from the right, so the last one always gets the same letter.
        return term.replace("...", unused[:count][::-1])

    terms = []
    most_unnamed = 0
    for array, term in zip(arrays, inputs.split(","), strict=True):
        unnamed = np.ndim(array) - len(term.replace("...", "")) if "..." in term else 0
        terms.append(spelled_out(term, unnamed))
        most_unnamed = max(most_unnamed, unnamed)
    return terms, spelled_out(output, most_unnamed)


def _broadcast_by_index(arrays: list[Array], terms: list[str]) -> list[Array]:
    """Stretch each axis of length 1 to the length that its index has in another operand."""
    lengths = {}
    for array, term in zip(arrays, terms, strict=True):
        for index, length in zip(term, np.shape(array), strict=True):
            if length != 1:
                lengths[index] = length
    stretched = []
    for array, term in zip(arrays, terms, strict=True):
        shape = tuple(lengths.get(index, 1) for index in term)
        stretched.append(array if np.shape(array) == shape else np.broadcast_to(array, shape))
    return stretched


def _contracted(a: Array, in_a: str, b: Array, in_b: str, needed: str) -> tuple[Array, str]:
    """Return the product of two operands, summed over all but the ``needed`` indices, and its indices."""
    stack = "".join(index for index in in_a if index in in_b and index in needed)
    summed = "".join(index for index in in_a if index in in_b and index not in needed)
    rows = "".join(index for index in in_a if index not in in_b and index in needed)
    columns = "".join(index for index in _distinct(in_b) if index not in in_a and index in needed)
    a = _arranged(a, in_a, stack + rows + summed)
    b = _arranged(b, in_b, stack + summed + columns)

    depth = len(stack)
    row_shape = a.shape[depth : depth + len(rows)]
    column_shape = b.shape[depth + len(summed) :]
    inner = math.prod(a.shape[depth + len(rows) :])
    left = a.reshape(*a.shape[:depth], math.prod(row_shape), inner)
    right = b.reshape(*b.shape[:depth], inner, math.prod(column_shape))
    product = left @ right
    return product.reshape(product.shape[:depth] + row_shape + column_shape), stack + rows + columns


def _arranged(array: Array, indices: str, wanted: str) -> Array:
    """Return the einsum of one operand: diagonals for repeated indices, and sums over unwanted ones."""
    unwanted = "".join(index for index in _distinct(indices) if index not in wanted)
    order = wanted + unwanted
    if _distinct(indices) != indices:
        diagonal = np.einsum(f"{indices}->{order}", positions(array.shape))
        array = np.ravel(array)[diagonal]
    else:
        array = np.transpose(array, [indices.index(index) for index in order])
    if unwanted:
        return np.sum(array, tuple(range(len(wanted), array.ndim)))
    return array


def _distinct(indices: str) -> str:
    return "".join(dict.fromkeys(indices))
