"""Recording how a value was made, and recomputing or differentiating it from that record."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.incidents import collecting_doubts, note_suspicion
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.lineage.leaves import Description, Input, describe, value_of
from gnopt.autodiff.lineage.text import graph_from_text, graph_to_text
from gnopt.autodiff.linear import linearize
from gnopt.autodiff.primitives.structure import shape_of
from gnopt.autodiff.tracer import dtype_of, is_complex
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import as_float
from gnopt.autodiff.type_tests import may_test_types
from gnopt.autodiff.verification import verify
from gnopt.backend import Array, namespace, side_by_side
from gnopt.checks import real_array, require_memory
from gnopt.errors import InputError
from gnopt.storage import PathLike, write_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """How a value was made. Nodes are numbered as ``print(trace)`` shows; ``leaves`` describes the first.

    Any named leaf can be given another value of the same shape, as a keyword argument.
    """

    graph: Graph
    leaves: list[Description]

    def __len__(self) -> int:
        return len(self.graph.operations)

    def recompute(self, node: int | str | None = None, /, **values: Any) -> Array:
        """The value of a node, given by number or name; by default, of the result."""
        graph = self.graph
        if node is not None:
            slot = self._slot(node)
            earlier_guards = [guard for guard in graph.guards if guard < slot]
            graph = replace(graph, outputs=[slot], guards=earlier_guards)
        (result,) = graph(*self._leaf_values(graph, values))
        return namespace(result).array(result)[()]

    def gradients(
        self, upstream: Any = None, /, of: Sequence[int | str] | None = None, **values: Any
    ) -> dict[Any, Array]:
        """upstreamᵀ·∂result/∂leaf for the leaves ``of``, by default all the named ones that hold floats.

        ``upstream`` is shaped like the result, and may be left out if that is a single number.
        """
        leaves = self._leaf_values(self.graph, values, everything=True)
        float_slots = [slot for slot, value in enumerate(leaves) if dtype_of(value).kind == "f"]
        if of is None:
            of = [self.leaves[slot]["name"] for slot in float_slots if "name" in self.leaves[slot]]
        slots = [self._slot(node) for node in of]
        if not set(slots).issubset(float_slots):
            raise InputError(f"the nodes {list(of)} are not all leaves that hold floats")
        varied = {slot: namespace(leaves[slot]).asarray(leaves[slot]) for slot in slots}

        def replay(*traced: Array) -> Array:
            inputs = list(leaves)
            for slot, value in zip(varied, traced, strict=True):
                inputs[slot] = value
            return self.graph(*inputs)[0]

        graph, computed = trace(replay, *varied.values())
        cotangent = _checked_upstream(upstream, computed[graph.outputs[0]])
        if not varied:
            return {}
        cotangents = linearize(graph, computed).pull_back(cotangent[None])
        by_slot = dict(zip(varied, cotangents, strict=True))
        return {
            node: by_slot[slot][0].astype(varied[slot].dtype) for node, slot in zip(of, slots, strict=True)
        }

    def save(self, path: PathLike) -> None:
        """Write the trace atomically. The paths of its files are stored relative to it."""
        write_bytes(path, self.to_text(Path(path).parent).encode())

    def to_text(self, folder: PathLike | None = None) -> str:
        return graph_to_text(self.graph, self.leaves, folder)

    @classmethod
    def from_text(cls, text: str, source: str, folder: PathLike = ".") -> "Trace":
        """Read what ``to_text`` wrote. ``source`` names it in errors."""
        return cls(*graph_from_text(text, source, folder))

    def __repr__(self) -> str:
        return f"<trace of {len(self):,} nodes>"

    def __str__(self) -> str:
        lines = []
        for slot, operation in enumerate(self.graph.operations):
            if slot < len(self.leaves):
                leaf = self.leaves[slot]
                label = leaf.get("name", leaf.get("value", ""))
                lines.append(f"{slot}: {leaf['leaf']} {label}")
            else:
                lines.append(f"{slot}: {operation.primitive}{list(operation.operands)} → {operation.shape}")
        return "\n".join(lines)

    def _slot(self, node: int | str) -> int:
        names = [leaf.get("name") for leaf in self.leaves]
        if isinstance(node, str):
            if node in names:
                return names.index(node)
        elif node in range(len(self)):
            return int(node)
        known = [name for name in names if name]
        raise InputError(f"the trace has no node {node!r}; it has {len(self):,} nodes, and the names {known}")

    def _leaf_values(self, graph: Graph, given: dict[str, Any], everything: bool = False) -> list[Array]:
        """Return each leaf's value. One that is not needed is None, unless ``everything`` is read."""
        live = graph.live_slots([*graph.outputs, *graph.guards])
        largest = max((math.prod(graph.operations[slot].shape) for slot in live), default=0)
        require_memory(8 * largest, f"a node of {largest:,} numbers in the trace")
        values = {self._slot(name): self._replacement(name, value) for name, value in given.items()}
        for slot, leaf in enumerate(self.leaves):
            if slot not in values and (everything or slot in live):
                value = value_of(leaf)
                # A named number was traced as an array, and a constant as a Python number.
                values[slot] = np.asarray(value) if "name" in leaf else value
        return list(side_by_side([values.get(slot) for slot in range(len(self.leaves))]))

    def _replacement(self, name: str, value: Any) -> Array:
        """Return a value given for a leaf, checked, and as floats if the leaf was recorded so."""
        slot = self._slot(name)
        array = real_array(value, name)
        shape = self.graph.operations[slot].shape
        if array.shape != shape:
            raise InputError(f"{name} has shape {array.shape}, but was recorded with {shape}")
        recorded_dtype = np.dtype(self.leaves[slot].get("dtype", float))
        if recorded_dtype.kind == "f" and array.dtype.kind != "f":
            return array.astype(float)
        return array


def _checked_upstream(upstream: Any, result: Array) -> Array:
    if upstream is None and np.size(result) == 1:
        upstream = namespace(result).ones_like(result)
    if upstream is None or np.shape(upstream) != shape_of(result):
        raise InputError(f"the upstream gradient must have the result's shape, {shape_of(result)}")
    return real_array(upstream, "the upstream gradient").astype(np.result_type(result, 1.0))


def record(function: Callable[..., Any], /, **leaves: Any) -> Trace:
    """The trace of ``function(**leaves)``, without its dead and repeated operations.

    A leaf is an array, which is stored in the trace, or an ``Input``, a ``File`` or a ``Random``.
    """
    descriptions = [describe(leaf, name) | {"name": name} for name, leaf in leaves.items()]
    arrays = []
    for leaf, description in zip(leaves.values(), descriptions, strict=True):
        value = leaf.value if isinstance(leaf, Input) else value_of(description)
        arrays.append(real_array(value, description["name"]))

    def by_position(*values: Array) -> Any:
        return function(**dict(zip(leaves, values, strict=True)))

    graph = _verified_graph(by_position, arrays, may_test_types(function))
    descriptions += [describe(graph.constants[slot], "a constant") for slot in sorted(graph.constants)]
    graph = _with_leaves_as_inputs(graph)
    for slot, description in enumerate(descriptions):
        description["shape"] = graph.operations[slot].shape
    return Trace(graph, descriptions)


def _with_leaves_as_inputs(graph: Graph) -> Graph:
    """Return the graph with its inputs and then its constants in the first slots, all as inputs."""
    leaves = [slot for slot, operation in enumerate(graph.operations) if operation.primitive is None]
    computed = [slot for slot, operation in enumerate(graph.operations) if operation.primitive is not None]
    new_slots = {old: new for new, old in enumerate(leaves + computed)}
    operations = []
    for slot in leaves + computed:
        operation = graph.operations[slot]
        operands = tuple(new_slots[operand] for operand in operation.operands)
        operations.append(operation._replace(operands=operands))
    return Graph(
        operations,
        inputs=list(range(len(leaves))),
        constants={},
        outputs=[new_slots[slot] for slot in graph.outputs],
        guards=[new_slots[slot] for slot in graph.guards],
    )


def _verified_graph(function: Callable[..., Any], arrays: list[Array], tests_types: bool) -> Graph:
    """Return the function's simplified graph. If it is in doubt, it is verified in each array of floats."""
    with collecting_doubts() as doubts:
        if tests_types:
            note_suspicion("may test the type of a traced value")
        graph, values = trace(lambda *traced: operand(function(*traced)), *arrays)
    result = values[graph.outputs[0]]
    if is_complex(result):
        raise InputError("a trace's result must be real; return its real and imaginary parts")
    for position, array in enumerate(arrays):
        if not doubts or array.dtype.kind != "f":
            continue

        def plain(changed: Array, position: int = position) -> Array:
            arguments = [other.copy() for other in arrays]
            arguments[position] = changed
            return as_float(function(*arguments), "the function's result")

        derivative = linearize(graph, values, [graph.inputs[position]])
        verify(plain, array, as_float(result, "the function's result"), derivative, doubts)
    return graph.simplified()[0]


def load(path: PathLike) -> Trace:
    """Read a saved trace. No code from it is run: operations are looked up by name."""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    return Trace.from_text(text, str(path), Path(path).parent)
