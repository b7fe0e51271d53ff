"""Solves with a lower triangle, and its inverse."""

from gnopt.backend import Array, namespace, scipy_module

_LARGEST_DIRECT_INVERSE = 4096
"""Up to this order, the work on the zeros takes a GPU about a millisecond, and is not worth more launches."""


def solve_lower(lower: Array, b: Array, transposed: bool = False) -> Array:
    """Return L⁻¹·b or L⁻ᵀ·b, reading only the lower triangle. On a device, L and b may be stacks."""
    if b.size == 0:
        return b.copy()
    solve = scipy_module("linalg", lower).solve_triangular
    if lower.ndim == 2 and lower.flags.c_contiguous:  # Lᵀ is column-major, so LAPACK needs no copy of it.
        return solve(lower.T, b, int(not transposed), lower=False, check_finite=False)
    return solve(lower, b, int(transposed), lower=True, check_finite=False)


def inverse_of_lower(lower: Array) -> Array:
    """Return L⁻¹, reading only the lower triangle of L.

    Of L = [[A, 0], [C, D]] it is [[A⁻¹, 0], [−D⁻¹·C·A⁻¹, D⁻¹]]. That saves most of the work on the zeros.
    """
    xp = namespace(lower)
    inverse = xp.zeros_like(lower)

    def fill(start: int, stop: int) -> None:
        whole = slice(start, stop)
        if stop - start <= _LARGEST_DIRECT_INVERSE:
            inverse[whole, whole] = solve_lower(lower[whole, whole], xp.eye(stop - start, dtype=lower.dtype))
            return
        middle = (start + stop) // 2
        fill(start, middle)
        fill(middle, stop)
        first = slice(start, middle)
        second = slice(middle, stop)
        inverse[second, first] = -(inverse[second, second] @ (lower[second, first] @ inverse[first, first]))

    fill(0, len(lower))
    return inverse
