"""What a few samples show of a module: whether its K is well defined, and what its layers are."""

import math
from typing import Any

import numpy as np
import torch

from gnopt.curvature.arguments import Arguments
from gnopt.errors import InputError
from gnopt.sources.checks import ROUNDING, agree
from gnopt.sources.pytorch.copying import Watch
from gnopt.sources.pytorch.entries.grids import Grid, grids_of
from gnopt.sources.pytorch.entries.layers import Convolution, Dense
from gnopt.sources.pytorch.entries.sample_gradients import SampleGradients
from gnopt.sources.pytorch.entries.uses import Use, uses_in
from gnopt.sources.pytorch.running import Calls, exact_arithmetic
from gnopt.sources.pytorch.source import TorchSource
from gnopt.tensors import as_array

_REMEDY = "dropout and batch normalisation must be in evaluation mode: call module.eval()"


def examine(source: TorchSource, X: Arguments, original: Any) -> None:
    """Refuse a module that is not a fixed function of each sample alone, and note its layers and sizes."""
    calls = Calls(source.tensors[0].dtype)
    outputs = _repeatable_outputs(source, X, calls)
    _require_independent(source, X, outputs, _tolerance(calls))

    uses = uses_in(outputs, source.tensors)
    originals = {id(value): name for name, value in original.named_parameters()}
    for tensor in uses.strangers:
        if id(tensor) in originals:
            raise InputError(
                f"a copy of the module still reaches the original's {originals[id(tensor)]}, as through a "
                "closure or a global; use the parameter through self"
            )
    shapes = list(source.layout.shapes.values())
    source.examined = X
    source.grids = grids_of(uses.of_parameter, shapes, len(X))
    source.work = sum(_work(use) for own in uses.of_parameter for use in own or ()) / len(X)
    if calls.rounds_to_float32:
        source.rounding = float(np.finfo(np.float32).eps)


def plain_grids(source: TorchSource) -> list[Grid]:
    """Return the grids that have one row for each sample, which is that sample's own.

    The samples may share a grid's rows, which are as many as they are by chance. It takes two backward
    passes to tell, so that waits until a job needs to know.
    """
    candidates = [grid for grid in source.grids if grid.is_plain]
    if any(grid.weight not in source.has_own_rows for grid in candidates):
        with exact_arithmetic():
            gradients = SampleGradients(source, source.linearize(source.example(())))
        for grid in candidates:
            source.has_own_rows[grid.weight] = not any(map(gradients.is_free, grid.parameters))
    return [grid for grid in candidates if source.has_own_rows[grid.weight]]


def _repeatable_outputs(source: TorchSource, X: Arguments, calls: Calls) -> Any:
    """Return the outputs with their graph, if the module neither draws random numbers nor changes itself."""
    devices = [source.device] if source.device.type == "cuda" else []
    with exact_arithmetic(), torch.random.fork_rng(devices):
        states = _random_states(devices)
        outputs = source.run(X, calls)
        # Comparing outputs is not enough: at a low rate, dropout may spare all of these samples.
        has_drawn = not all(map(torch.equal, states, _random_states(devices)))
        if has_drawn and any(part.training for part in source.module.modules()):
            raise InputError(f"the module draws random numbers; {_REMEDY}")
        watch = Watch(source.module)  # Not before, since a first run may fill a cache.
        again = source.measure(X)
    changed = watch.first_change(only_shared=False)
    if changed is not None:
        raise InputError(
            f"running the module changes its {changed}; leave out any max_norm, and note that {_REMEDY}"
        )
    if not agree(as_array(outputs), again, _tolerance(calls)):
        raise InputError("the module gives other outputs each time that it runs on the same samples")
    return outputs


def _random_states(devices: list[Any]) -> list[Any]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def _require_independent(source: TorchSource, X: Arguments, outputs: Any, tolerance: float) -> None:
    if len(X) == 1:
        return
    alone = source.outputs(X[1:])
    together = as_array(outputs[1:])
    if alone.size != together.size or not agree(together, alone.reshape(together.shape), tolerance):
        raise InputError(f"the module gives a sample other outputs alone than in a batch; {_REMEDY}")


def _tolerance(calls: Calls) -> float:
    return ROUNDING["float32" if calls.rounds_to_float32 else "float64"]


def _work(use: Use) -> int:
    """Return the multiply-adds of a use's forward pass."""
    layer = use.layer
    if isinstance(layer, Dense):
        return layer.rows * math.prod(layer.shape)
    if isinstance(layer, Convolution):
        positions = math.prod(layer.inputs().shape[2:])
        if not layer.is_transposed:
            positions //= math.prod(layer.stride)
        return layer.rows * positions * math.prod(layer.shape)
    return 0
