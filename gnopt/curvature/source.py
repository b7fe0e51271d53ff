"""A source of curvature: a model that can be linearised on a batch of samples.

This is all that gnopt asks of a model. Products, entries, diagonals, Kronecker factors, rows and the store
are written once, above it. Arrays are NumPy's, or CuPy's if the parameters are, in the parameters' dtype.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gnopt.autodiff.fingerprint import fingerprint
from gnopt.backend import Array, Indices, namespace, read_only
from gnopt.curvature.input_table import InputTable
from gnopt.curvature.structure import Structure
from gnopt.losses.roots import Root
from gnopt.storage import array_digest

PROBE_SAMPLES = 3
"""Enough to tell a batch from a single sample, and from an axis that happens to have length 2."""

OUTPUTS = -1
"""Stands for the model's outputs where a layer's number would."""


class Linearization(ABC):
    """A model's ``outputs`` on n samples, of shape (n, *output_shape), and their Jacobian J.

    Every method works on k directions at once. A source with layers also gives ``layer_inputs`` and
    ``sensitivities``. The other methods only make entries cheaper.
    """

    outputs: Array

    @abstractmethod
    def push_forward(self, directions: Array) -> Array:
        """Return J·v for each row v of ``directions``, of shape (k, n, *output_shape)."""

    @abstractmethod
    def pull_back(self, cotangents: Array) -> Array:
        """Return Jᵀ·g for each g, of shape (k, p), for cotangents of shape (k, n, *output_shape)."""

    def fused_product(self, directions: Array, root: Root) -> Array | None:
        """Return JᵀLᵀLJ·v for each row v, if there is a quicker way to it than the two passes above."""
        return None

    def layer_inputs(self, layer: int, features: Indices | None = None) -> Array:
        """Return a layer's inputs, of shape (n, uses, features), or a copy of only these features.

        The features of an entrywise layer are its units.
        """
        raise NotImplementedError

    def sensitivities(self, cotangents: Array, layers: Sequence[int]) -> list[Array]:
        """Return ∂(gᵀ·outputs)/∂(a layer's units) for each of these layers, of shape (k, n, uses, units)."""
        raise NotImplementedError

    def sensitivities_before_last_layer(self, cotangents: Array, layers: Sequence[int]) -> list[Array]:
        """Return the same for cotangents of the last layer's inputs, of shape (k, n, features)."""
        raise NotImplementedError

    def columns(self, parameters: Indices) -> Array | None:
        """Return these columns of J, as ``push_forward`` does, if there is a quicker way than that."""
        return None

    def input_table(self, layer: int, is_entrywise: bool) -> InputTable:
        """Return a layer's inputs without repeats."""
        return InputTable.of_uses(self.layer_inputs(layer), is_entrywise)

    def next_layer(self, layer: int) -> int | None:
        """Return the plain layer through whose inputs alone this one acts, or ``OUTPUTS``, if that is known.

        No other product with a layer's weights lies between the two.
        """
        return None

    def sensitivities_from_next(self, cotangents: Array, layer: int) -> Array:
        """Return a layer's sensitivities for cotangents of what ``next_layer`` takes, (k, n, features)."""
        raise NotImplementedError


class Activation(NamedTuple):
    """One use of a ``function`` that can saturate: ``"tanh"``, ``"sigmoid"``, ``"relu"`` or ``"GELU"``."""

    function: str
    arguments: Array
    is_output: bool


class Source(ABC):
    """A model at fixed ``parameters``, a flat vector of float32 or float64. It treats each sample on its own.

    To write one, give ``with_parameters`` and ``linearize``. Giving ``structure`` too makes entries cheap.
    Several threads may use a source at once.
    """

    parameters: Array

    rounding = float(np.finfo(np.float64).eps)
    """The relative rounding of its outputs when its parameters are float64."""

    narrows_to_float32 = False
    """Whether ``solve`` should iterate on a float32 copy of a float64 model, because that is quicker."""

    @abstractmethod
    def with_parameters(self, parameters: Array) -> Self:
        """Return the same model at other parameters, which it may keep, of either dtype."""

    @abstractmethod
    def linearize(self, X: Array) -> Linearization:
        """Return the outputs on a batch, with their derivative."""

    def outputs(self, X: Array) -> Array:
        """Return the outputs alone, of shape (n, *output_shape)."""
        return self.linearize(X).outputs

    def structure(self, sample_shape: tuple[int, ...]) -> Structure:
        """Return the model's sizes and layers, for samples of this shape. By default it has no layers."""
        output_shape = self.outputs(probe(self.parameters, sample_shape)).shape[1:]
        widest = max(math.prod(sample_shape), math.prod(output_shape))
        size = len(self.parameters)
        return Structure(size, sample_shape, output_shape, activations=widest + size, widest=widest)

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each named parameter, in order."""
        return {"parameters": self.parameters.shape}

    @property
    def parameter_aliases(self) -> dict[str, str]:
        """For each further name of a tied parameter, its name in ``parameter_shapes``."""
        return {}

    @property
    def model(self) -> Any:
        """What users hold, and what ``train`` returns to them."""
        return self

    def identity(self, sample_shape: tuple[int, ...]) -> dict[str, str]:
        """Return hashes, by name, that tell this model from any other with the same parameters."""
        outputs = self.outputs(probe(self.parameters, sample_shape))
        return {"architecture": fingerprint([type(self).__qualname__, array_digest(outputs)]).digest}

    def example(self, sample_shape: tuple[int, ...]) -> Any:
        """Return a batch that the model can take, the same on every rank."""
        return probe(self.parameters, sample_shape)

    def activations(self, X: Array) -> list[Activation]:
        """Return the activations that the parameters act on, by which ``train`` notices saturated units."""
        return []


def probe(like: Array, sample_shape: tuple[int, ...]) -> Array:
    """Return a fixed batch, the same on every rank, in the dtype and on the device of ``like``."""
    values = np.random.default_rng(0).uniform(0, 1, (PROBE_SAMPLES, *sample_shape))
    return read_only(namespace(like).asarray(values, like.dtype))
