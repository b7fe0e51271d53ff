"""A network: an architecture and one flat vector of parameters, neither of which ever changes."""

import copy
import importlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives.structure import in_dtype
from gnopt.autodiff.tracer import Tracer, concrete
from gnopt.autodiff.transforms import as_float, jvp
from gnopt.backend import Array, is_host_array, namespace, on_device, read_only, to_host
from gnopt.checks import finite_array
from gnopt.errors import InputError
from gnopt.layout import Layout, Names, Position
from gnopt.nn.input_derivatives import by_features, recalled_outputs
from gnopt.nn.inputs import require_inputs_only
from gnopt.nn.layers import Layer
from gnopt.nn.preparation import Preparation
from gnopt.tensors import as_array


class Network(Layer):
    """Outputs f(X; θ) for a batch X. Inputs and parameters may be traced, so f can be differentiated.

    ``parameters`` is the read-only flat vector θ: arrays named, shaped and ordered as in PyTorch.
    ``preparation`` records how raw data becomes X, for ``predict``.
    """

    preparation = Preparation()

    def __init__(self, named: dict[str, Array]) -> None:
        self.layout = Layout({name: np.shape(value) for name, value in named.items()})
        self.parameters: Array = read_only(self.layout.join(named))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parameters.dtype

    def named_parameters(self) -> dict[str, Array]:
        """Views of ``parameters`` under names such as ``"0.weight"``."""
        return self.layout.split(self.parameters)

    def initial_parameters(self, rng: np.random.Generator) -> dict[str, Array]:
        """A network inside another keeps its own values."""
        return self.named_parameters()

    def parameter_count(self) -> int:
        return self.layout.size

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        read_only(self.parameters)  # Pickling forgets that an array is read-only.

    def with_parameters(self, p: Any) -> Self:
        """This architecture with a copy of other values: a flat vector or a dictionary by name.

        The new network is float32 if the values are, and otherwise float64.
        """
        if isinstance(p, Mapping):
            p = self.layout.join(p)
        flat = as_float(p, "the parameters")
        if flat.shape != (self.layout.size,):
            raise InputError(
                f"the parameters have shape {flat.shape}, but the network has {self.layout.size}"
            )
        if not isinstance(flat, Tracer):
            finite_array(flat, "p")
        network = copy.copy(self)
        network.parameters = read_only(np.copy(flat))
        return network

    def with_preparation(self, preparation: Preparation) -> Self:
        """The same network with another record of its raw data's scale, columns and classes."""
        network = copy.copy(self)
        network.preparation = preparation
        return network

    def only(self, *names: str | int) -> "Network":
        """The same network with all parameters frozen but those of these names, or in these layers.

        ``only("fc", "0.bias")`` keeps ``fc.weight``, ``fc.bias`` and ``0.bias``, in the network's own order.
        """
        whole = self.whole()
        known = Names(whole.layout.shapes, whole.aliases())
        wanted: set[str] = set()
        # No names at all is refused like an unknown one, with the list of choices.
        for name in names or [""]:
            wanted.update(known.selected_by(str(name)))
        return Partial(whole, [name for name in whole.layout.shapes if name in wanted])

    def whole(self) -> "Network":
        """The network with nothing frozen."""
        return self

    def other_state(self) -> dict[str, Any]:
        """The rest of a state dict: a buffer's or a frozen weight's values, or a tied weight's other name."""
        return {}

    def aliases(self) -> dict[str, str]:
        """For each further name of a tied parameter, its first name."""
        return {name: value for name, value in self.other_state().items() if isinstance(value, str)}

    def state_dict(self) -> dict[str, Any]:
        """Copies of all weights, frozen ones too, as tensors for a PyTorch module's ``load_state_dict``."""
        torch = importlib.import_module("torch")
        state = self.named_parameters() | self.other_state()
        tensors = {}
        for name, value in state.items():
            if isinstance(value, str):  # A tied weight's other name.
                value = state[value]
            tensors[name] = torch.tensor(to_host(value))
        return tensors

    def require_sample_shape(self, x: Array) -> None:
        if x.shape[1:] != self.sample_shape:
            raise InputError(
                f"this network takes samples of shape {self.sample_shape}, but X has shape {x.shape}"
            )

    def beside(self, X: Any) -> Self:
        """This network, or a copy on the device if X is there and its parameters are not."""
        data = as_array(concrete(X), "X")
        if on_device(data) and is_host_array(self.parameters):
            return self.with_parameters(namespace(data).asarray(self.parameters))
        return self

    def __call__(self, X: Any) -> Array:
        """The outputs, in the network's dtype."""
        x = self._inputs(X)
        outputs = recalled_outputs(self, x)
        if outputs is not None:
            return outputs
        return self.apply(x, self.beside(x).named_parameters())

    def predict(self, data: Any) -> Array:
        """The outputs for raw data, which is first prepared as the training data was.

        ``data`` is an array, or has named columns: a CSV file, a dictionary, a data frame or a structured
        array. Those are found in any order and letter case, and further columns are ignored. Targets that
        were standardised for training come back in their own units.
        """
        outputs = self(self.preparation.inputs(data, self.sample_shape, self.dtype))
        return self.preparation.targets(outputs)

    def locate(self, index: int) -> Position:
        """The (layer, row, column) of a flat index. A dense layer's bias is column ``in_features``."""
        return self.layout.locate(index)

    def index(self, layer: int | str, row: int, column: int) -> int:
        """The flat index of a (layer, row, column)."""
        return self.layout.index(layer, row, column)

    def perturbed_gradient(self, X: Any, index: int) -> Array:
        """∂f/∂θ[index], shaped like the outputs: one column of J, through every later layer and mask."""
        x = self._inputs(X)
        start = self.beside(X).parameters
        direction = unit_vector(start, self.layout.checked(index))
        return jvp(lambda p: self.apply(x, self.layout.split(p)), start, direction)[1]

    def derivative(self, X: Any, *features: int) -> Array:
        """The outputs' derivative by each listed input feature in turn, for X of shape (n, d).

        ``derivative(X, 0)`` is ∂f/∂x₀ and ``derivative(X, 0, 1)`` is ∂²f/∂x₀∂x₁. Both are shaped like f.
        """
        x = self._inputs(X)
        if not features:
            return self(x)
        for feature in features:
            if x.ndim != 2 or not -x.shape[1] <= feature < x.shape[1]:
                raise InputError(f"X has shape {x.shape}, so it has no feature {feature} in a matrix")
        return by_features(self, x, features)

    def _inputs(self, X: Any) -> Array:
        """Return X checked, as one array in the network's dtype, and on the device if the parameters are."""
        require_inputs_only(X, self.sample_shape)
        x = as_array(X, "X")
        # A list or an object array may hold traced values, which have to be stacked.
        if isinstance(X, list | tuple) or getattr(X, "dtype", None) == np.object_:
            try:
                x = operand(X)
            except ValueError as error:
                raise InputError(f"X is not an array of numbers: {error}") from error
        if not isinstance(x, Tracer):
            xp = namespace(concrete(self.parameters), x)
            x = xp.asarray(finite_array(x, "X"), self.dtype)
        return in_dtype(x, self.dtype)


class Partial(Network):
    """A network of which only some parameters vary."""

    def __init__(self, whole: Network, names: list[str]) -> None:
        self._whole = whole
        self.sample_shape = whole.sample_shape
        named = whole.named_parameters()
        super().__init__({name: named[name] for name in names})
        self.preparation = whole.preparation
        self.nesting = whole.nesting + 1

    def apply(self, x: Array, parameters: dict[str, Array]) -> Array:
        frozen = {name: value.astype(x.dtype, copy=False) for name, value in self._frozen().items()}
        return self._whole.apply(x, self._whole.named_parameters() | frozen | parameters)

    def has_own_code(self) -> bool:
        return self._whole.has_own_code()

    def whole(self) -> Network:
        named = self._whole.named_parameters() | self.named_parameters()
        whole = self._whole.with_parameters({name: value.astype(self.dtype) for name, value in named.items()})
        return whole.with_preparation(self.preparation)

    def other_state(self) -> dict[str, Any]:
        return self._frozen() | self._whole.other_state()

    def aliases(self) -> dict[str, str]:
        return self._whole.aliases()

    def _frozen(self) -> dict[str, Array]:
        named = self._whole.named_parameters()
        return {name: value for name, value in named.items() if name not in self.layout.shapes}

    def __repr__(self) -> str:
        return f"<{self.layout.size:,} parameters of {self._whole!r}>"


def unit_vector(like: Array, index: int) -> Array:
    """Return a plain vector like this one, with a 1 at ``index`` and zeros elsewhere."""
    vector = namespace(concrete(like)).zeros(like.shape, like.dtype)
    vector[index] = 1
    return vector
