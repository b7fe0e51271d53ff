"""The exact Hessian of a module's objective, from PyTorch's graph.

On a batch the gradient is Jᵀg, where g is the loss's slope in the outputs f. Along a direction v both of
those factors change:

    H·v = Jᵀ·∇²ℓ·Jv + ∂(Jᵀg)/∂θ·v, the latter at a fixed g.

The first term is K·v. One backward pass through the graph of Jᵀg, from v, gives the second term where it
reaches θ, and Jv where it reaches g. So PyTorch never sees the loss, and any of gnopt's will do. For a single
v, ∇²ℓ·Jv joins that same pass at the outputs, which saves a pass for the first term.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from gnopt.autodiff.transforms import grad, verified_linearization
from gnopt.backend import Array, batches, namespace, on_device, to_host
from gnopt.curvature.batches import Batch
from gnopt.curvature.model import LinearizedBatch, Model
from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.matrices.base import Costs, Matrix
from gnopt.sources.pytorch.copying import shared_tensor, tensors_in
from gnopt.sources.pytorch.graph import consumers_under, kind_of
from gnopt.sources.pytorch.jacobian import ModuleJacobian
from gnopt.sources.pytorch.linearization import TorchLinearization, backward_pass
from gnopt.sources.pytorch.panel import ModulePanel
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.sources.pytorch.source import TorchSource
from gnopt.tensors import as_array

_COST_BESIDE_K = 2
"""A product with the Hessian takes about twice the work of one with K."""

_DIFFERENCE_RTOL = 1e-2
"""How far a finite difference may be from PyTorch's derivative. A term that PyTorch misses is far larger."""


def module_hessian(objective: Objective) -> "ModuleHessian":
    """Return the Hessian, if PyTorch can give it. Collective."""
    assert isinstance(objective.jacobian, ModuleJacobian)
    with objective.comm.together():
        _require_second_derivatives(objective.jacobian.source)
    return ModuleHessian(objective)


class ModuleHessian(Matrix):
    """∇² of the objective, summed over ranks. Batches keep their graphs as far as its budget reaches."""

    has_entries = False
    has_own_threads = True

    def __init__(self, objective: Objective) -> None:
        assert isinstance(objective.jacobian, ModuleJacobian)
        self._objective = objective
        self._jacobian = objective.jacobian
        self._kept: dict[int, _GradientGraph] = {}
        order = len(objective.parameters)
        product = _COST_BESIDE_K * self._jacobian.costs(objective.sample_count).product
        model = objective.model
        super().__init__(order, model.dtype, Costs(product, product / order), model.xp, objective.comm)
        self.rounding = model.source.rounding
        self.layout = model.source.parameter_shapes
        self.aliases = model.source.parameter_aliases

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def _product(self, vectors: Array) -> Array:
        @exact_arithmetic()
        def own_term() -> Array:
            rows = self.xp.zeros(vectors.T.shape, self.dtype)
            directions = self.xp.ascontiguousarray(vectors.T)
            for number, panel in enumerate(self._jacobian.current_panels()):
                graph = self._graph(number, panel)
                for part in batches(len(rows), _directions_at_once(panel)):
                    graph.add_product(rows[part], directions[part])
                del graph  # Unless it is kept, it goes before the next is made.
            return rows.T

        return self.comm.sum_of(own_term, like=vectors)

    def _graph(self, number: int, panel: ModulePanel) -> "_GradientGraph":
        if number in self._kept:
            return self._kept[number]
        graph = _GradientGraph(panel.linearized(), self._objective.data[number])
        if panel.keeps_activations:
            self._kept[number] = graph
        return graph

    def _in_float64(self) -> "ModuleHessian":
        return ModuleHessian(self._objective.in_float64())


def _directions_at_once(panel: ModulePanel) -> int:
    """Each has a tangent of the whole graph, and a vector of the parameters' length."""
    entries = panel.samples * panel.model.structure.activations + panel.shape[1]
    return panel.model.work_entries // entries


class _GradientGraph:
    """One batch's term of the gradient, and its derivative."""

    def __init__(self, linearized: LinearizedBatch, batch: Batch) -> None:
        assert isinstance(linearized.linearization, TorchLinearization)
        assert batch.targets is not None
        self._linearized = linearized
        self._linearization = linearized.linearization
        model = linearized.model
        weights = model.xp.ones(len(batch)) if batch.weights is None else batch.weights
        by_sample = weights.reshape(-1, *[1] * (linearized.outputs.ndim - 1))
        slopes = model.scale * by_sample * model.loss.gradient(linearized.outputs, batch.targets)
        self._pull_back = _RecordedPullBack(self._linearization, slopes)

        # A user's root may be only a stand-in for the loss's Hessian, so then the loss itself is traced.
        self._change_of_slopes = None
        if not model.loss.has_exact_root:
            slopes_at = grad(partial(_scaled_loss, model, batch))
            self._change_of_slopes = verified_linearization(slopes_at, linearized.outputs)[1]

    def add_product(self, rows: Array, directions: Array) -> None:
        """Add H·v to a row for each row v of ``directions``."""
        # Arrays cannot enter a vectorised pass, nor one that PyTorch runs on a device's own thread.
        if len(directions) == 1 and not on_device(rows):
            self._pull_back.add_derivative(rows, directions, self._curved)
        else:
            tangents = self._pull_back.add_derivative(rows, directions)
            self._linearization.add_pull_back(rows, self._curved(tangents))

    def _curved(self, tangents: Array) -> Array:
        """Return ∇²ℓ·t for each tangent t of the outputs."""
        if self._change_of_slopes is not None:
            return self._change_of_slopes.push_forward(tangents)
        by_output = tangents.reshape(*tangents.shape[:2], -1).swapaxes(1, 2)
        return self._linearized.like_outputs(self._linearized.root.hessian_product(by_output))


def _scaled_loss(model: Model, batch: Batch, outputs: Array) -> Any:
    assert batch.targets is not None
    return model.scale * model.loss.total(outputs, batch.targets, batch.weights)


class _Slopes(torch.autograd.Function):  # type: ignore[misc]
    """g as a function of the outputs. Its derivative is the one function in a list, or else zero."""

    @staticmethod
    def forward(context: Any, outputs: Any, slopes: Any, derivatives: list[Callable[[Any], Any]]) -> Any:
        context.derivatives = derivatives
        return slopes.to(outputs, copy=True)

    @staticmethod
    def backward(context: Any, tangent: Any) -> tuple[Any, None, None]:
        if not context.derivatives:
            return None, None, None
        return context.derivatives[0](tangent), None, None


class _RecordedPullBack:
    """The graph of Jᵀg, for a g that is shaped like the outputs."""

    def __init__(self, linearization: TorchLinearization, slopes: Array) -> None:
        self._linearization = linearization
        result = linearization.result
        self._edges: dict[int, Any] = {}
        self._seed_derivatives: list[Callable[[Any], Any]] = []
        with exact_arithmetic():
            self._seed = _Slopes.apply(result, shared_tensor(slopes), self._seed_derivatives)
            if not result.requires_grad:
                return
            gradients = backward_pass([result], linearization.parameters, [self._seed], create_graph=True)
            # An edge keeps the graph, without the memory of a gradient.
            for number, gradient in enumerate(gradients):
                if gradient is not None and gradient.requires_grad:
                    self._edges[number] = get_gradient_edge(gradient)

    def add_derivative(
        self, rows: Array, directions: Array, curved: Callable[[Array], Array] | None = None
    ) -> Array:
        """Add ∂(Jᵀg)/∂θ·v to a row for each row v of ``directions``, and return each J·v.

        g is fixed, unless ``curved`` gives its change from J·v. That takes a single direction.
        """
        linearization = self._linearization
        dtype = linearization.parameters[0].dtype

        def change_of_seed(tangent: Any) -> Any:
            assert curved is not None
            return shared_tensor(curved(as_array(tangent.to(dtype)[None])))[0].to(tangent)

        with exact_arithmetic(), ExitStack() as stack:
            if curved is not None:
                self._seed_derivatives.append(change_of_seed)
                stack.callback(self._seed_derivatives.clear)
            tangents = self._seed.new_zeros((len(directions), *self._seed.shape))
            if not self._edges:
                return as_array(tangents.to(dtype))
            pieces = tensors_in(directions, linearization.layout)
            places = [self._seed, *linearization.parameters]
            found = linearization.for_each(
                lambda *direction: backward_pass(list(self._edges.values()), places, direction),
                [pieces[number] for number in self._edges],
            )
            destinations = [tangents, *tensors_in(rows, linearization.layout)]
            for destination, term in zip(destinations, found, strict=True):
                if term is not None:
                    destination += term
            return as_array(tangents.to(dtype))


def _require_second_derivatives(source: TorchSource) -> None:
    """Refuse a module whose backward pass PyTorch cannot follow, judged on the samples that were examined."""
    rng = np.random.default_rng(0)
    xp = namespace(source.parameters)
    direction = xp.asarray(rng.standard_normal((1, len(source.parameters)), np.float32))
    linearization = source.linearize(source.example(()))
    linearization.push_forward(direction.astype(source.parameters.dtype))  # It checks the path back to g.

    # A custom backward pass may also use values that it saved outside the graph, which cuts the path to θ.
    if all(map(kind_of, consumers_under(linearization.result.grad_fn))):
        return
    slopes = xp.asarray(rng.standard_normal((1, *linearization.outputs.shape)))
    direction = direction.astype(np.float64)
    point = source.parameters.astype(np.float64)

    def linearized_at(step: float) -> TorchLinearization:
        moved = source.with_parameters(point + step * direction[0])
        return moved.linearize(moved.example(()))

    claimed = xp.zeros_like(direction)
    _RecordedPullBack(linearized_at(0), slopes[0]).add_derivative(claimed, direction)
    # A short step seldom crosses a kink, and this one leaves half of the digits.
    step = source.rounding**0.5
    ahead = linearized_at(step).pull_back(slopes)
    difference = (ahead - linearized_at(-step).pull_back(slopes)) / (2 * step)
    allowed = _DIFFERENCE_RTOL * _norm(difference) + 10 * step * _norm(ahead)
    if _norm(difference - claimed) > allowed:
        raise InputError(
            "PyTorch's second derivative of the module disagrees with finite differences, as when a custom "
            "autograd.Function saves values other than its inputs and outputs; gauss_newton does not need it"
        )


def _norm(array: Array) -> float:
    return float(np.linalg.norm(to_host(array)))
