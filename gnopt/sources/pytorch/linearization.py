"""J·v and Jᵀ·g on one batch, from PyTorch's graph.

Jᵀ·g is a backward pass through the kept graph. That pass is linear in g, so a backward pass through *it*,
from v, gives J·v. With both graphs kept, neither product runs the module again.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from gnopt.backend import Array, Indices, namespace
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.source import Linearization
from gnopt.errors import InputError
from gnopt.layout import Layout
from gnopt.sources.pytorch.copying import shared_tensor, tensors_in
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.sources.pytorch.tangents import direct_tangents
from gnopt.tensors import as_array

_TRANSPOSE_RTOL = 1e-3
_ROUNDINGS = 1e-5
"""gᵀ(Jv) and (Jᵀg)ᵀv may differ by the first share of their terms, and the second of ‖Jᵀg‖·‖v‖. That allows
for float32. A backward pass that PyTorch cannot follow leaves out whole terms."""


@dataclass
class Shortcuts:
    """Faster routes that not every operation supports. Each is given up for a module once it has failed."""

    vectorizing: bool = True
    forward_mode: bool = True
    single_columns: bool = True


class _Recording(NamedTuple):
    """A backward pass from ``seed``, and where it reaches each parameter, by that one's number."""

    seed: Any
    edges: dict[int, Any]


class TorchLinearization(Linearization):
    """``result`` is the module's outputs on ``inputs``, with the graph that leads from ``parameters``."""

    def __init__(
        self, inputs: Arguments, result: Any, parameters: Sequence[Any], layout: Layout, shortcuts: Shortcuts
    ) -> None:
        self.inputs = inputs
        self.result = result
        self.parameters = parameters
        self.outputs = as_array(result.to(parameters[0].dtype))
        self.layout = layout
        self._shortcuts = shortcuts
        self._recording: _Recording | None = None

    def push_forward(self, directions: Array) -> Array:
        pieces = dict(enumerate(tensors_in(directions, self.layout)))
        with exact_arithmetic():
            if self._recording is not None:
                return as_array(self._tangents(pieces, self._recording))
            recording, gradients = self._recorded(list(pieces))
            backward = sum(values @ pieces[k][0].reshape(-1) for k, values in gradients.items())
            bound = sum(values.norm() * pieces[k][0].norm() for k, values in gradients.items())
            del gradients
            tangents = self._tangents(pieces, recording)
            _require_transposes(recording.seed, tangents[0], backward, bound)
            self._recording = recording
            return as_array(tangents)

    def columns(self, parameters: Indices) -> Array:
        """Each pass starts at its own parameter. Only these are recorded, unless a product came first."""
        names = list(self.layout.shapes)
        places = []
        for index in parameters.tolist():
            name = self.layout.name_at(index)
            places.append((names.index(name), index - self.layout.spans[name].start))

        with exact_arithmetic():
            if self._recording is not None:
                return as_array(self._unit_tangents(places, self._recording))
            recording, gradients = self._recorded(sorted({number for number, _ in places}))
            backward = sum(gradients[k][place] for k, place in places if k in gradients)
            bound = sum(gradients[k].norm() for k, _ in places if k in gradients)
            del gradients
            columns = self._unit_tangents(places, recording)
            _require_transposes(recording.seed, columns.sum(0), backward, bound)
            return as_array(columns)

    def pull_back(self, cotangents: Array) -> Array:
        rows = namespace(self.outputs).zeros((len(cotangents), self.layout.size), self.outputs.dtype)
        self.add_pull_back(rows, cotangents)
        return rows

    def add_pull_back(self, rows: Array, cotangents: Array) -> None:
        """Add Jᵀ·g to each row, which saves ``pull_back``'s array of the parameters' size."""
        with exact_arithmetic():
            gradients = self.carried_back(shared_tensor(cotangents), self.parameters)
            for destination, gradient in zip(tensors_in(rows, self.layout), gradients, strict=True):
                if gradient is not None:
                    destination += gradient

    def carried_back(self, cotangents: Any, places: Sequence[Any]) -> list[Any]:
        """Return k cotangents of the outputs at these tensors or edges of the graph, or None for zeros."""
        if not self.result.requires_grad or not places:
            return [None] * len(places)
        cotangents = cotangents.to(self.result.dtype)
        with exact_arithmetic():
            return self.for_each(lambda g: backward_pass([self.result], places, [g]), [cotangents])

    def _recorded(self, numbers: list[int]) -> tuple[_Recording, dict[int, Any]]:
        """Record a backward pass to these parameters. Return it, and the flat gradients that it found."""
        generator = torch.Generator().manual_seed(0)
        seed = torch.randn(self.result.shape, generator=generator).to(self.result).requires_grad_()
        found = [None] * len(numbers)
        if self.result.requires_grad:
            with direct_tangents(self.result):
                places = [self.parameters[number] for number in numbers]
                found = backward_pass([self.result], places, [seed], create_graph=True)
        edges: dict[int, Any] = {}
        gradients: dict[int, Any] = {}
        for number, gradient in zip(numbers, found, strict=True):
            if gradient is None:
                continue
            gradients[number] = gradient.detach().reshape(-1)
            if gradient.requires_grad:  # An edge keeps the graph, without the memory of a gradient.
                edges[number] = get_gradient_edge(gradient)
        return _Recording(seed, edges), gradients

    def _unit_tangents(self, places: list[tuple[int, int]], recording: _Recording) -> Any:
        """Return J's column for each parameter's number and flat place in it."""
        columns = []
        for number, place in places:
            parameter = self.parameters[number]
            direction = parameter.new_zeros((1, *parameter.shape))
            direction.view(-1)[place] = 1
            columns.append(self._tangents({number: direction}, recording))
        return torch.cat(columns)

    def _tangents(self, pieces: dict[int, Any], recording: _Recording) -> Any:
        """Return J·v for k directions, from their ``pieces`` for some parameters. The others' are zero."""
        seed = recording.seed
        numbers = [number for number in pieces if number in recording.edges]
        edges = [recording.edges[number] for number in numbers]
        tangents = None
        if edges:
            used = [pieces[number] for number in numbers]
            (tangents,) = self.for_each(lambda *direction: backward_pass(edges, [seed], direction), used)
        any_piece = next(iter(pieces.values()))
        if tangents is None:
            return any_piece.new_zeros((len(any_piece), *seed.shape))
        return tangents.to(any_piece.dtype)

    def for_each(self, function: Callable[..., list[Any]], stacks: Sequence[Any]) -> list[Any]:
        """Return the function's results for each k along the first axis of the stacks, stacked likewise."""
        count = stacks[0].shape[0]
        if count > 1 and self._shortcuts.vectorizing:
            try:
                return _vectorized(function, stacks)
            except (RuntimeError, InputError):
                self._shortcuts.vectorizing = False

        results = [function(*(stack[k] for stack in stacks)) for k in range(count)]
        if count == 1:
            return [None if value is None else value[None] for value in results[0]]
        return [None if values[0] is None else torch.stack(values) for values in zip(*results, strict=True)]


def _require_transposes(seed: Any, tangent: Any, backward: Any, bound: Any) -> None:
    """Refuse a recorded pass unless gᵀ(Jv) is ``backward``, which is (Jᵀg)ᵀv. ``bound`` is ‖Jᵀg‖·‖v‖."""
    terms = seed.detach() * tangent
    if abs(terms.sum() - backward) > _TRANSPOSE_RTOL * terms.abs().sum() + _ROUNDINGS * bound:
        raise InputError(
            "PyTorch cannot differentiate the module twice: part of its backward pass leaves the graph, "
            "as a custom autograd.Function or a hook may"
        )


def _vectorized(function: Callable[..., list[Any]], stacks: Sequence[Any]) -> list[Any]:
    is_tensor: list[bool] = []

    def tensors_only(*arguments: Any) -> list[Any]:
        results = function(*arguments)
        is_tensor.extend(value is not None for value in results)
        return [arguments[0], *(value for value in results if value is not None)]

    with warnings.catch_warnings(action="ignore"):  # It warns of each operation for which it has to loop.
        stacked = iter(torch.vmap(tensors_only)(*stacks)[1:])
    return [next(stacked) if has_value else None for has_value in is_tensor]


def backward_pass(
    starts: Sequence[Any], places: Sequence[Any], cotangents: Sequence[Any], create_graph: bool = False
) -> list[Any]:
    try:
        found = torch.autograd.grad(
            starts, places, cotangents, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(f"PyTorch cannot differentiate the module twice: {error}") from error
    return list(found)
