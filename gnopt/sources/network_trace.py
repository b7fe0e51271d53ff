"""A network's graph on a fixed batch, checked for what the curvature code assumes, and hashed."""

import hashlib

import numpy as np

from gnopt.autodiff.custom import UserPrimitive
from gnopt.autodiff.fingerprint import fingerprint
from gnopt.autodiff.graph import Graph
from gnopt.autodiff.incidents import collecting_doubts
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import linearized
from gnopt.autodiff.verification import verify
from gnopt.backend import Array, namespace, on_device, read_only
from gnopt.curvature.source import PROBE_SAMPLES, probe
from gnopt.errors import InputError
from gnopt.nn.network import Network
from gnopt.sources.checks import ROUNDING, agree, rows_are_samples
from gnopt.storage import array_digest

_REPEAT_ROUNDING = 1e-6
"""Two runs of the same steps on the same batch agree to this, even if one is in float32."""


def trace_network(network: Network, X: Array) -> tuple[Graph, list[Array]]:
    """Return the graph of the outputs, with an input for each named parameter, and the value of each slot."""
    named = network.named_parameters()

    def outputs(*parameters: Array) -> Array:
        return network.apply(X, dict(zip(named, parameters, strict=True)))

    return trace(outputs, *named.values())


class NetworkTrace:
    """``graph`` is the network's on one sample. On any other batch it has the same slots.

    The factors, the batches and the ranks all assume that a sample gives the same alone as in a batch, so
    that is checked here.
    """

    def __init__(self, network: Network, sample_shape: tuple[int, ...]) -> None:
        self._network = network
        self._probe = probe(network.parameters, sample_shape)
        zeros = read_only(namespace(network.parameters).zeros((1, *sample_shape), network.dtype))
        self.graph, self._values = trace_network(network, zeros)
        output = self.graph.outputs[0]
        if self.graph.guards:
            raise InputError("a layer branches on the values in its batch; use np.where instead")
        if self.graph.operations[output].shape[:1] != (1,):
            raise InputError("the network's outputs must have one row for each sample of X")

        batch_graph, self._together = self._verified_trace()
        self._alone = [trace_network(network, self._probe[k : k + 1])[1] for k in range(PROBE_SAMPLES)]
        if _wiring(batch_graph) != _wiring(self.graph):
            raise InputError("a layer's operations depend on the number of samples in its batch")
        if not self.has_a_row_for_each_sample(output):
            raise InputError("a layer makes a sample's outputs depend on the other samples in its batch")

        # A constant that is the same on every batch is an array that a layer holds, and not the data.
        self._held_arrays = {
            slot: self._together[slot]
            for slot in self.graph.constants
            if np.ndim(self._together[slot]) and agree(self._together[slot], self._alone[0][slot], 0)
        }
        self._probe_outputs = self._plain_outputs() if network.has_own_code() else None

    def has_a_row_for_each_sample(self, slot: int) -> bool:
        alone = [values[slot] for values in self._alone]
        return rows_are_samples(self._together[slot], alone, ROUNDING[self._network.dtype.name])

    def has_the_slots_of(self, twin: Network) -> bool:
        """Return whether the network in another dtype has this graph. A float64 constant brings in casts."""
        if not twin.has_own_code():
            return True
        with np.errstate(all="ignore"):
            self.require_unchanged(trace_network(self._network, self._probe)[1])
            graph, _ = trace_network(twin, read_only(self._probe.astype(twin.dtype)))
        return _wiring(graph) == _wiring(self.graph)

    def forget_probes(self) -> None:
        """Free the values that ``has_a_row_for_each_sample`` needs, once the layers have been found."""
        self._together = []
        self._alone = []

    def require_unchanged(self, values: list[Array]) -> None:
        """Refuse the values of a later trace if something that a layer holds has changed since this one."""
        for slot, kept in self._held_arrays.items():
            if not agree(values[slot], kept, _REPEAT_ROUNDING):
                raise InputError("an array that a layer holds has changed since K was made; make K again")
        # A number, a captured variable or an array that acts on X alone shows only in the outputs.
        kept_outputs = self._probe_outputs
        if kept_outputs is not None and not agree(self._plain_outputs(), kept_outputs, _REPEAT_ROUNDING):
            raise InputError("a setting of a layer has changed since K was made; make K again")

    def _plain_outputs(self) -> Array:
        with np.errstate(all="ignore"):
            return self._network.apply(self._probe, self._network.named_parameters()).copy()

    def _verified_trace(self) -> tuple[Graph, list[Array]]:
        """Trace the fixed batch, refusing a user's layer that does something else on plain arrays."""
        network = self._network
        if not network.has_own_code():
            return trace_network(network, self._probe)
        with collecting_doubts() as doubts:
            graph, values = trace_network(network, self._probe)
        # On a GPU a layer may not run untraced, since it is the trace that brings its constants there.
        is_on_host = not on_device(self._probe)
        if is_on_host and not agree(self._plain_outputs(), values[graph.outputs[0]], _REPEAT_ROUNDING):
            doubts.suspicions.add("has a layer that tells traced values from plain ones")
        if doubts:

            def function(parameters: Array) -> Array:
                return network.apply(self._probe, network.layout.split(parameters))

            verify(function, network.parameters, *linearized(function, network.parameters), doubts)
        return graph, values

    # Stores and checkpoints hold these hashes, so what goes into them must never change.

    def identity(self) -> dict[str, str]:
        """Return a hash of the operations and their constants, and one of any primitives of the user's."""
        graph, values, is_x_traced = self._trace_with_x()
        constants = {
            slot: array_digest(self._values[slot])
            for slot in self.graph.constants
            if slot in self._held_arrays or not np.ndim(self._values[slot])
        }
        text = repr((self.graph.operations, constants)) + _steps_on_x_alone(graph, values, is_x_traced)
        identity = {"architecture": hashlib.sha256(text.encode()).hexdigest()}

        used = [step.primitive for step in graph.operations if isinstance(step.primitive, UserPrimitive)]
        if used:
            found = fingerprint(used)
            if not found.is_complete:
                # A compiled object such as a sparse LU hides its contents, so the outputs must speak for it.
                found = fingerprint([found.digest, array_digest(values[graph.outputs[0]])])
            identity["primitives"] = found.digest
        return identity

    def _trace_with_x(self) -> tuple[Graph, list[Array], bool]:
        """Return the graph and its values on the fixed batch, and whether X could be its first input."""
        network = self._network
        named = network.named_parameters()

        def outputs(x: Array, *parameters: Array) -> Array:
            return network.apply(x, dict(zip(named, parameters, strict=True)))

        try:
            return (*trace(outputs, self._probe, *named.values()), True)
        except (TypeError, ValueError):
            return (*trace_network(network, self._probe), False)


def _wiring(graph: Graph) -> list[object]:
    return [(operation.primitive, operation.operands) for operation in graph.operations]


def _steps_on_x_alone(graph: Graph, values: list[Array], is_x_traced: bool) -> str:
    """Describe the steps before the first parameter, of which the usual graph holds only the results."""
    if not is_x_traced:  # Those results must speak for them.
        return "".join(array_digest(values[slot]) for slot in graph.constants)
    after_a_parameter = graph.dependents(graph.inputs[1:])
    steps = []
    for slot, operation in enumerate(graph.operations):
        if operation.primitive and slot not in after_a_parameter:
            constants = [array_digest(values[k]) for k in operation.operands if k in graph.constants]
            steps.append(repr((operation, constants)))
    return "".join(steps)
