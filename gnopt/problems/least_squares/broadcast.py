"""Recognise a residual in which NumPy has broadcast an (n, 1) term against an (n,) term.

The slip gives r[i, j] = a[i] − b[j], perhaps with weights along either axis. The rows of such a matrix, or
else its columns, are points on one straight line that misses the origin. An image or a table of several
outputs has no such structure once it holds any noise or detail. If it has none, the fit is exact.

So a term is refused before the fit if its line stays put when the parameters change, since no parameters can
then make it zero. If its line moves, it is refused after a fit that did not make it zero.

A function applied afterwards, such as abs or a square, bends the line. The slip then shows in the trace,
where the term comes from a column and a vector, entry by entry, and from no square array of data. Without a
trace, |a[i] − b[j]| and its square are recognised by their values. All are refused unless the fit is exact.
"""

from typing import NoReturn

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.tracing import trace
from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.problems.least_squares.residual import Residual

# This many rows and columns show the structure as well as all of them would.
_SAMPLED_SIDE = 200
# The relative change of the parameters between the points that are compared.
_NUDGE = 0.01


def suspected_broadcasts(residual: Residual, x0: Array) -> dict[int, float]:
    """Refuse a certain broadcast. Return the position of each doubtful term, with its size near x0."""
    positions = [position for position, shape in enumerate(residual.term_shapes) if _is_square(shape)]
    if not positions:
        return {}
    rng = np.random.default_rng(0)
    points = [x0, _nudged(residual, x0, rng), _nudged(residual, x0, rng)]
    evaluations = [residual.as_terms(residual.probed(x)) for x in points]
    tolerance = residual.rounding ** (2 / 3)

    suspects = {}
    for position in positions:
        samples = [_sample(terms[position]) for terms in evaluations]
        shape = samples[0].shape
        if min(shape) < 2 or any(
            sample.shape != shape or not np.isfinite(sample).all() for sample in samples
        ):
            continue
        for matrices in (samples, [sample.T for sample in samples]):
            if _lie_on_a_line(np.vstack(matrices), tolerance):
                _refuse(residual, position)
            # Any two points lie on a line.
            if min(shape) > 2 and _lie_on_a_line(matrices[-1], tolerance):
                suspects[position] = float(abs(matrices[-1]).max())
        if min(shape) > 2 and _is_a_bent_broadcast(residual, points[-1], position, samples[-1], tolerance):
            suspects[position] = float(abs(samples[-1]).max())
    return suspects


def refuse_unless_exact(residual: Residual, r: Array, suspects: dict[int, float]) -> None:
    """Refuse a doubtful term that the fit, which ended at the residual ``r``, has not made zero."""
    if not suspects:
        return
    terms = residual.as_terms(r)
    for position, first_size in suspects.items():
        if np.nanmax(abs(terms[position])) > residual.rounding ** (1 / 3) * first_size:
            _refuse(residual, position)


def _is_square(shape: tuple[int, ...]) -> bool:
    lengths = [length for length in shape if length != 1]
    return len(lengths) == 2 and lengths[0] == lengths[1] > 1


def _nudged(residual: Residual, x0: Array, rng: np.random.Generator) -> Array:
    shares = rng.uniform(_NUDGE / 5, _NUDGE, len(x0))
    step = shares * np.where(x0 == 0, 1, abs(x0))
    return np.where(x0 + step <= residual.upper, x0 + step, x0 - step)


def _sample(term: Array) -> Array:
    """Return some rows and columns of a square term, leaving out those that are wholly masked."""
    square = np.squeeze(term)
    stride = -(-len(square) // _SAMPLED_SIDE)
    sample = square[::stride, ::stride]
    is_present = ~np.isnan(sample)
    return sample[is_present.any(axis=1)][:, is_present.any(axis=0)]


def _lie_on_a_line(points: Array, tolerance: float) -> bool:
    """Return whether the rows are distinct points on a straight line that misses the origin."""
    error = tolerance * abs(points).max()
    offsets = points - points[0]
    lengths = np.linalg.norm(offsets, axis=1)
    if lengths.max() <= error:
        return False
    along = offsets[lengths.argmax()] / lengths.max()
    off_the_line = offsets - np.outer(offsets @ along, along)
    nearest_to_origin = points[0] - (points[0] @ along) * along
    return bool(abs(off_the_line).max() <= error < 1e-3 * abs(nearest_to_origin).max())


def _is_a_bent_broadcast(
    residual: Residual, x: Array, position: int, sample: Array, tolerance: float
) -> bool:
    """Return whether the term is a function of a broadcast, entry by entry."""
    if (sample >= 0).all():
        for distances in (sample, sample.T, np.sqrt(sample), np.sqrt(sample.T)):
            if _are_distances(distances, tolerance):
                return True
    try:
        with residual.without_leaks():
            graph, _ = trace(lambda point: residual.traceable_terms(point)[position], x)
    except MemoryError:
        raise
    except Exception:  # It ran on plain arrays, so tracing is what it cannot take.
        return False
    return _pairs_a_model_with_data(graph, max(residual.term_shapes[position]))


def _are_distances(distances: Array, tolerance: float) -> bool:
    """Return whether these are |a[i] − b[j]|, for numbers of which some b[j] is the least or the greatest."""
    # That b[j] is in the column of the longest distance, and serves as the origin.
    a = distances[:, distances.max(axis=0).argmax()]
    near = a.argmin()
    far = a.argmax()
    span = a[far] - a[near]
    error = tolerance**0.5 * a[far]
    if span <= error:
        return False
    b = (a[near] + a[far]) / 2 + (distances[near] ** 2 - distances[far] ** 2) / (2 * span)
    return bool(
        np.ptp(b) > error and abs(abs(a[:, None] - b) - distances).max() <= error * span / a[far] / 100
    )


def _pairs_a_model_with_data(graph: Graph, n: int) -> bool:
    """Return whether the n × n output comes entry by entry from vectors, and sets a model against data."""
    varying = graph.dependents(graph.inputs)
    squares = set(graph.outputs)
    has_pairing = False
    for slot in range(max(squares), -1, -1):
        if slot not in squares:
            continue
        primitive, operands, _, _ = graph.operations[slot]
        if primitive is None or not primitive.elementwise:
            return False
        shapes = [graph.operations[operand].shape for operand in operands]
        squares.update(operand for operand, shape in zip(operands, shapes, strict=True) if _is_square(shape))
        if sorted(shapes) == [(n,), (n, 1)] and len(varying.intersection(operands)) == 1:
            has_pairing = True
    return has_pairing


def _refuse(residual: Residual, position: int) -> NoReturn:
    shape = residual.term_shapes[position]
    n = max(shape)
    name = "the residual" if len(residual.term_shapes) == 1 else f"term {position} of the residual"
    raise InputError(
        f"{name} has shape {shape}, and is the broadcast of a ({n}, 1) array against a ({n},) array, which "
        "pairs each entry with every other; give both the same shape, or return r.ravel() to fit all pairs"
    )
