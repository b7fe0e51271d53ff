"""How much each sample matters to K = Σₙ Kₙ, from one pass over the data.

Two things make a sample matter. A large term Kₙ matters to the norm of K, and the mean of zᵀKₙz over
Gaussian probes z estimates its trace. A sample with unusual inputs, such as a rare pixel, may be all that K
knows about some weights, and so matters to its small eigenvalues. For a dense layer whose inputs have the
second moment M, that shows in the leverage score aᵀM⁻¹a of the sample's inputs a.

Cohen, Lee, Musco, Musco, Peng and Sidford, "Uniform sampling for matrix approximation", 2015.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from gnopt.backend import Array, Indices, dots, to_host
from gnopt.curvature.model import LinearizedBatch
from gnopt.curvature.objective import Objective
from gnopt.curvature.snapshot import snapshot
from gnopt.curvature.structure import Structure
from gnopt.kernels.products import product
from gnopt.matrices.base import without_overflow
from gnopt.threads import threaded_accumulate

_PILOTS = 2
"""M is estimated from pilot samples. None can find its own members unusual, so there are two."""

_PILOT_PER_INPUT = 3
"""With fewer samples for each input, a pilot's M is nearly singular, and every other sample looks unusual."""

_SKETCH_COLUMNS = 12
"""For each pilot. Together they give a leverage score to within about 30%."""

_RIDGE = 1e-4
"""This share of M's mean diagonal entry is added to it. Inputs that are much fainter count for little."""

_WIDEST_MOMENT = 4096
"""Of a wider layer's M, which would take over 134 MB, only the diagonal is used."""

_WHITENED_SHARE = 0.4
_LEVERAGE_SHARE = 0.35
_TRACE_SHARE = 0.15
_EVEN_SHARE = 0.1
"""The parts of the scores. The probes are few, so the parts without them bound the weight of a sample that
they underrate. On the autoencoder, this mixture came nearest to the exact leverage scores of the units."""


class Importance(NamedTuple):
    """A score for each sample of all ranks, on the host, and K's ``images`` of the probes.

    A score is zero only if the sample adds nothing to K.
    """

    scores: Array
    images: Array


def dense_layers(structure: Structure) -> dict[int, int]:
    """Return the number of inputs of each plain layer that has weights, by the layer's number."""
    layers = enumerate(structure.layers)
    return {number: layer.features for number, layer in layers if layer.is_plain and layer.features}


def importance(
    objective: Objective, probes: Array, shuffled: Indices, rng: np.random.Generator
) -> Importance:
    """Return the scores, for probes of shape (p, k) and all samples in a ``shuffled`` order. Collective."""
    model = objective.model
    xp = model.xp
    jacobian = objective.jacobian
    sketches = _sketches(objective, shuffled, rng)
    spans = jacobian.data.spans
    traces = np.zeros(jacobian.data.sample_count)
    leverages = np.zeros_like(traces)
    squared_inputs = np.zeros_like(traces)

    def add_panel(sums: list[Array], number: int) -> None:
        linearized = jacobian.panels[number].linearized()
        for probe, image in zip(probes.T, sums[0], strict=True):
            tangents = linearized.push_forward(probe[None])
            curved = linearized.root.hessian_product(tangents)
            traces[spans[number]] += to_host(dots(tangents, curved, -2))[0]
            image += linearized.pull_back(curved)[0]
        for layer, sketch in sketches.items():
            inputs = _inputs(linearized, layer)
            whitened = product(sketch, inputs)
            squared_inputs[spans[number]] += to_host(dots(inputs, inputs, -2))
            leverages[spans[number]] += to_host(dots(whitened, whitened, -2))

    def own_images() -> Array:
        def zeros() -> list[Array]:
            return [xp.zeros(probes.T.shape, model.dtype)]

        return threaded_accumulate(add_panel, range(len(spans)), zeros, xp)[0]

    comm = objective.comm
    images = without_overflow(comm.sum_of(own_images).T)
    scores = _mixed(without_overflow(comm.join(traces)), comm.join(leverages), comm.join(squared_inputs))
    return Importance(comm.broadcast(scores), images)


def _mixed(traces: Array, leverages: Array, squared_inputs: Array) -> Array:
    """Return the scores, from each sample's trace and its sums over dense layers of aᵀM⁻¹a and ‖a‖²."""

    def shares(values: Array) -> Array:
        total = values.sum()
        return values / total if total > 0 else values

    by_trace = shares(abs(traces))  # Rounding can make a trace negative.
    has_curvature = traces != 0
    # No true score is above the number of samples, however unusual a pilot finds the inputs.
    leverages = has_curvature * np.minimum(leverages, len(leverages))
    # A layer's trace is ‖a‖² times its sensitivities. This is what it would be for whitened inputs.
    whitened = by_trace * leverages / np.where(squared_inputs > 0, squared_inputs, 1)
    return (
        _WHITENED_SHARE * shares(whitened)
        + _LEVERAGE_SHARE * shares(leverages)
        + _TRACE_SHARE * by_trace
        + _EVEN_SHARE * shares(1.0 * has_curvature)
    )


def _sketches(objective: Objective, shuffled: Indices, rng: np.random.Generator) -> dict[int, Array]:
    """Return for each dense layer a short matrix S such that ‖S·a‖² estimates the leverage score of a."""
    model = objective.model
    widths = dense_layers(model.structure)
    if not widths:
        return {}
    pilot_size = _PILOT_PER_INPUT * min(max(widths.values()), _WIDEST_MOMENT)

    pieces: dict[int, list[Array]] = {layer: [] for layer in widths}
    for pilot in np.array_split(shuffled[: _PILOTS * pilot_size], _PILOTS):
        for layer, moment in _moments(objective, np.sort(pilot)).items():
            gaussians = rng.standard_normal((widths[layer], _SKETCH_COLUMNS))
            pieces[layer].append(_inverse_root_times(moment, gaussians).T)
    scale = (_PILOTS * _SKETCH_COLUMNS) ** -0.5
    return {layer: model.xp.asarray(scale * np.vstack(rows), model.dtype) for layer, rows in pieces.items()}


def _moments(objective: Objective, pilot: Indices) -> dict[int, Array]:
    """Return each dense layer's M, or its diagonal, on the host, from these samples. Collective."""
    model = objective.model
    widths = dense_layers(model.structure)
    data = snapshot(objective.jacobian.data.chosen(objective.own_indices(pilot)), model)

    def zeros() -> list[Array]:
        shapes = [(width, width) if width <= _WIDEST_MOMENT else (width,) for width in widths.values()]
        return [model.xp.zeros(shape) for shape in shapes]

    def add_batch(sums: list[Array], number: int) -> None:
        linearized = LinearizedBatch(model, data[number])
        for layer, moment in zip(widths, sums, strict=True):
            inputs = _inputs(linearized, layer).astype(np.float64, copy=False)
            moment += inputs @ inputs.T if moment.ndim == 2 else dots(inputs, inputs, -1)

    with objective.comm.together():
        sums = threaded_accumulate(add_batch, range(len(data)), zeros, model.xp)
    totals = [to_host(objective.comm.sum(term)) for term in sums]
    return {layer: total / len(pilot) for layer, total in zip(widths, totals, strict=True)}


def _inverse_root_times(moment: Array, vectors: Array) -> Array:
    """Return L⁻ᵀ·V, where LLᵀ is M with its ridge."""
    diagonal = moment if moment.ndim == 1 else moment.diagonal()
    ridge = _RIDGE * diagonal.mean()
    if not 0 < ridge < np.inf:  # The pilot's inputs are all zero, or overflow. Plain norms must do.
        return vectors
    if moment.ndim == 1:
        return vectors / np.sqrt(diagonal + ridge)[:, None]
    upper = scipy.linalg.cholesky(moment + ridge * np.eye(len(moment)))
    return scipy.linalg.solve_triangular(upper, vectors)


def _inputs(linearized: LinearizedBatch, layer: int) -> Array:
    """Return a plain layer's inputs, shaped (features, samples)."""
    return linearized.linearization.layer_inputs(layer)[:, 0].T
