"""Networks on disk: a safetensors file of the named parameters, with the graph as a trace in its metadata.

The trace is that of a batch of two. ``growth`` holds the params of the operations that differ for a batch
of three, such as a slice's length, and from the two those for any batch follow.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.incidents import trusted
from gnopt.autodiff.lineage import Input, Trace, record
from gnopt.autodiff.lineage.leaves import value_of
from gnopt.autodiff.lineage.text import as_tuples
from gnopt.autodiff.tracer import concrete
from gnopt.backend import Array, namespace, to_host
from gnopt.errors import FormatError, InputError
from gnopt.nn.network import Network
from gnopt.nn.preparation import Preparation
from gnopt.storage import PathLike, array_digest, is_of_format, parse_document, read_tensors, write_bytes

FORMAT = "gnopt-network"
PLAIN_VERSION = 1
PREPARED_VERSION = 2
ENCODED_VERSION = 3
"""A file with a preparation has its own version, so that a reader that would ignore it refuses the file."""
_VERSIONS = (PLAIN_VERSION, PREPARED_VERSION, ENCODED_VERSION)
MODULE_FORMAT = "gnopt-module"
"""The file of a PyTorch module, which has no graph."""
TABLE_FORMAT = "gnopt-table"
"""The record in which a file of version 1 may hold its columns and classes, but not its scale."""


class GraphNetwork(Network):
    """A network that replays a trace, and so needs none of the code that built it."""

    def __init__(
        self, trace: Trace, growth: dict[str, Any], named: dict[str, Array], others: dict[str, Any]
    ) -> None:
        super().__init__(named)
        self.trace = trace
        self._growth = growth
        self._others = others
        self.sample_shape = trace.graph.operations[0].shape[1:]
        # The leaves are the inputs, the parameters and then the constants.
        self._constants = [value_of(leaf) for leaf in trace.leaves[1 + len(named) :]]

    def apply(self, x: Array, parameters: dict[str, Array]) -> Array:
        self.require_sample_shape(x)
        constants = [_like_inputs(constant, x) for constant in self._constants]
        (outputs,) = self._graph_for(len(x))(x, *parameters.values(), *constants)
        return outputs

    def _graph_for(self, samples: int) -> Graph:
        """Return the graph with the params that this many samples need. Its shapes stay those of two."""
        operations = list(self.trace.graph.operations)
        for slot, params_of_three in self._growth.items():
            operation = operations[int(slot)]
            params = {}
            for name, of_two in operation.params.items():
                params[name] = _extrapolated(of_two, as_tuples(params_of_three[name]), samples)
            operations[int(slot)] = operation._replace(params=params)
        return replace(self.trace.graph, operations=operations)

    def other_state(self) -> dict[str, Any]:
        return self._others

    def __repr__(self) -> str:
        return f"<network of {self.layout.size:,} parameters for samples of shape {self.sample_shape}>"


def save(net: Network, path: PathLike, example_input: Any = None) -> None:
    """Write the network atomically. ``example_input``, a batch, is needed unless a ``Dense`` comes first."""
    shape = net.sample_shape if example_input is None else np.shape(example_input)[1:]
    if shape is None:
        raise InputError(f"the shape of the inputs does not follow from {net!r}; give example_input")
    write_bytes(path, network_bytes(net, tuple(shape)))


def load(path: PathLike) -> GraphNetwork:
    """Read a saved network, or the one in a checkpoint. No code from the file is run."""
    net, _, _ = read_network(path)
    return net


def network_bytes(
    net: Network, shape: tuple[int, ...], run: Any = None, arrays: dict[str, Array] | None = None
) -> bytes:
    """The file for samples of this shape. A checkpoint adds JSON content, ``run``, and further arrays."""
    named = {name: to_host(value) for name, value in net.named_parameters().items()}
    if net.has_own_code():  # Recording refuses a layer that does something else when it is traced.
        _traced(net, named, np.random.default_rng(0).uniform(0, 1, (2, *shape)))
    with trusted():  # Nothing is differentiated at these zeros, so their ties do not matter.
        two = _traced(net, named, np.zeros((2, *shape)))
        three = _traced(net, named, np.zeros((3, *shape)))
    growth = _growth(two, three)

    # A tied weight is stored as its other name, and any other entry as None, with a tensor beside it.
    others: dict[str, str | None] = {}
    tensors = dict(arrays or {})
    for name, value in net.other_state().items():
        if isinstance(value, str):
            others[name] = value
        else:
            others[name] = None
            tensors[name] = value
    document = {
        "format": FORMAT,
        "version": PLAIN_VERSION,
        "trace": two.to_text(),
        "growth": growth,
        "sha256": array_digest(net.parameters),
        "run": run,
        "others": others,
    }
    preparation = net.preparation.to_record()
    if preparation:
        document |= {"version": PREPARED_VERSION, "preparation": preparation}
    if preparation.keys() & {"encodings", "target_scales"}:
        document["version"] = ENCODED_VERSION
    contiguous = {name: np.asarray(to_host(array), order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(named | contiguous, {"gnopt": json.dumps(document)})


def read_network(path: PathLike) -> tuple[GraphNetwork, Any, dict[str, Array]]:
    """The network, and the content and arrays that were written beside it."""
    text, tensors = read_tensors(path)
    if text is None:
        raise FormatError(
            f"{path} holds weights but no graph; build the layers, and pass it to with_parameters"
        )
    if is_of_format(text, MODULE_FORMAT, str(path)):
        raise FormatError(
            f"{path} holds the weights of a PyTorch module, but no graph; build the module, and load them "
            "with safetensors.torch.load_file and load_state_dict"
        )
    document = parse_document(text, str(path), FORMAT, *_VERSIONS)
    try:
        trace = Trace.from_text(document["trace"], str(path))
        names = [leaf["name"] for leaf in trace.leaves[1:] if "name" in leaf]
        others = {}
        for name, tied_to in document.get("others", {}).items():
            others[name] = tied_to or tensors.pop(name)
        named = {name: tensors.pop(name) for name in names}
        net = GraphNetwork(trace, dict(document["growth"]), named, others)
        if array_digest(net.parameters) != document["sha256"]:
            raise FormatError(f"{path} has been altered: its parameters do not match their checksum")
        return net.with_preparation(stored_preparation(text, str(path))), document["run"], tensors
    except KeyError as error:
        raise FormatError(f"{path} is damaged: it lacks {error}") from error
    except (AttributeError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from error


def stored_preparation(text: str, source: str) -> Preparation:
    """The preparation in the document of a network file. ``source`` names the file in errors."""
    document = parse_document(text, source, FORMAT, *_VERSIONS)
    if "preparation" in document:
        return Preparation.from_record(document["preparation"], source)
    run = document.get("run")
    if not isinstance(run, dict) or run.get("format") != TABLE_FORMAT:
        return Preparation()
    table = parse_document(json.dumps(run), source, TABLE_FORMAT, 1)
    # Columns without distinct names were recorded as false.
    return Preparation.from_record({key: names or None for key, names in table.items()}, source)


def _traced(net: Network, named: dict[str, Array], X: Array) -> Trace:
    """Return the trace of the outputs. The inputs' leaf has the empty name, which no parameter has."""

    def outputs(**leaves: Array) -> Array:
        x = leaves.pop("")
        return net.apply(x, leaves)

    arrays = {"": X.astype(net.dtype), **named}
    with np.errstate(all="ignore"):
        return record(outputs, **{name: Input(array) for name, array in arrays.items()})


def _growth(two: Trace, three: Trace) -> dict[str, dict[str, Any]]:
    """Return, by slot, the params for three samples where they differ. Nothing else may differ."""
    is_same = not two.graph.guards and two.leaves[1:] == three.leaves[1:]
    growth = {}
    for slot, (of_two, of_three) in enumerate(
        zip(two.graph.operations, three.graph.operations, strict=False)
    ):
        if of_two.primitive is not of_three.primitive or of_two.operands != of_three.operands:
            is_same = False
        if of_two.params != of_three.params:
            growth[str(slot)] = of_three.params
    if not is_same:
        raise InputError(
            "the network cannot be saved: a layer branches, or builds arrays from the batch's size"
        )
    return growth


def _extrapolated(of_two: Any, of_three: Any, samples: int) -> Any:
    """Return a param for this many samples. Every number in it is taken to be linear in their count."""
    if isinstance(of_two, tuple):
        return tuple(_extrapolated(a, b, samples) for a, b in zip(of_two, of_three, strict=True))
    if of_two == of_three:
        return of_two
    return of_two + (of_three - of_two) * (samples - 2)


def _like_inputs(constant: Array, x: Array) -> Array:
    """Return a constant array where x is, and in x's dtype if it holds floats. A number stays as it is."""
    if not hasattr(constant, "dtype"):
        return constant
    dtype = x.dtype if constant.dtype.kind == "f" else None
    return namespace(concrete(x)).asarray(constant, dtype)
