"""K·v for the dense layers that end a network, with nothing but cuBLAS's products and a few fused kernels.

The formulas are those of ``kernels.chain``.
A last layer with few outputs is too thin for cuBLAS, so one kernel takes each sample through it and back.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.kernels.chain import Layer
from gnopt.kernels.cuda.launch import blocks_for, launch, steps

_MOST_OUTPUTS = 16
_MOST_FEATURES = 1024
"""In ``turn_around``, one thread keeps a sample's outputs in registers, and goes through all its inputs."""


class Hessian(NamedTuple):
    """``product`` acts on (1, outputs, samples). If H is LᵀL for L = diag(w)(I − 1pᵀ), these are w and p."""

    product: Callable[[Array], Array]
    weights: Array | None = None
    probabilities: Array | None = None


class _Terms(NamedTuple):
    """A tangent (first + second + bias) ∘ slope, which is not yet added up. A kernel takes these four."""

    first: Array
    second: Array | None
    bias: Array | None
    slope: Array | None


class Chain:
    """Layers of one dtype on one batch, each of which takes the results of the one before."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self._xp = namespace(layers[0].weight)
        self._dtype = layers[0].weight.dtype
        self._samples = layers[0].inputs.shape[1]

        # A product holds each layer's tangent, and later its cotangent, in these rows of one array.
        ends = [0, *itertools.accumulate(len(layer.weight) for layer in layers)]
        self._rows = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        bias_places = np.full(ends[-1], -1, np.int64)
        for layer, rows in zip(layers, self._rows, strict=True):
            if layer.bias_span is not None:
                bias_places[rows] = np.arange(layer.bias_span.start, layer.bias_span.stop)
        self._bias_places = self._xp.asarray(bias_places)

    def product(self, v: Array, incoming: Array | None, hessian: Hessian, result: Array) -> Array:
        """Write the layers' entries of K·v into ``result``, and return the first layer's cotangent.

        v and the result are contiguous. ``incoming`` is the tangent of the first layer's inputs, if any.
        """
        xp = self._xp
        work = xp.empty((len(self._bias_places), self._samples), self._dtype)
        by_layer = [work[rows] for rows in self._rows]
        is_fused = self._can_turn_around(hessian)
        # The last layer that cuBLAS takes the tangent through.
        last = len(self.layers) - 1 - is_fused

        terms = self._terms(self.layers[0], v, incoming, by_layer[0])
        for number in range(1, last + 1):
            terms = self._terms(self.layers[number], v, self._finished(terms), by_layer[number])

        if is_fused:
            self._turn_around(terms, v, hessian, by_layer[-1])
        else:
            curved = hessian.product(self._finished(terms)[None])[0]
            xp.multiply(curved, 1 if terms.slope is None else terms.slope, out=by_layer[-1])

        # A slope is applied when its cotangent is next read. For the first layer, that is to sum it.
        slope = None
        for number in range(last, 0, -1):
            if slope is not None:
                by_layer[number] *= slope
            xp.matmul(self.layers[number].weight.T, by_layer[number], out=by_layer[number - 1])
            slope = self.layers[number - 1].slope
        for_biases = (self._bias_places, self._samples, result)
        self._launch("sum_for_biases", (len(work),), work, slope, len(by_layer[0]), *for_biases)

        for layer, cotangent in zip(self.layers, by_layer, strict=True):
            xp.matmul(cotangent, layer.inputs.T, out=_weight_in(result, layer))
        return by_layer[0]

    def _terms(self, layer: Layer, v: Array, incoming: Array | None, out: Array) -> _Terms:
        self._xp.matmul(_weight_in(v, layer), layer.inputs, out=out)
        from_inputs = None
        if incoming is not None:
            from_inputs = layer.weight @ incoming
        return _Terms(out, from_inputs, _bias_in(v, layer), layer.slope)

    def _finished(self, terms: _Terms) -> Array:
        self._launch("finish_tangent", blocks_for(terms.first.size), *terms, *terms.first.shape)
        return terms.first

    def _can_turn_around(self, hessian: Hessian) -> bool:
        head = self.layers[-1]
        if hessian.weights is None or len(self.layers) < 2 or head.slope is not None:
            return False
        outputs, features = head.weight.shape
        roots = [array for array in (hessian.weights, hessian.probabilities) if array is not None]
        is_plain = all(array.dtype == self._dtype and array.ndim == 2 for array in roots)
        is_small = outputs <= _MOST_OUTPUTS and features <= _MOST_FEATURES
        return is_plain and is_small and head.inputs.flags.c_contiguous and head.weight.flags.c_contiguous

    def _turn_around(self, terms: _Terms, v: Array, hessian: Hessian, out: Array) -> None:
        head = self.layers[-1]
        _, w, p = hessian
        layer = (head.inputs, head.weight, _weight_in(v, head), _bias_in(v, head))
        root = (w, *steps(w), p, *steps(p))
        blocks = blocks_for(self._samples)
        self._launch("turn_around", blocks, *terms, *layer, *root, out, *head.inputs.shape, outputs=len(out))

    def _launch(self, kernel: str, blocks: tuple[int], *arguments: object, outputs: int = 1) -> None:
        launch(f"chain.{kernel}", blocks, *arguments, REAL=self._dtype, OUTPUTS=outputs)


def _weight_in(vector: Array, layer: Layer) -> Array:
    return vector[layer.weight_span].reshape(layer.weight.shape)


def _bias_in(vector: Array, layer: Layer) -> Array | None:
    if layer.bias_span is None:
        return None
    return vector[layer.bias_span]
