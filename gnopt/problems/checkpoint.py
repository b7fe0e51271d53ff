"""A training run on disk: a saved network, or a module's weights, with the optimiser's state."""

import glob
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.errors import FormatError, InputError
from gnopt.layout import Layout
from gnopt.nn.network import Network
from gnopt.nn.saved import load, network_bytes, read_network
from gnopt.optimize.levenberg_marquardt import Iteration, State
from gnopt.parallel import Communicator
from gnopt.problems.module_file import ModuleFile, is_module_file, read_module_file
from gnopt.sharing import shared_folder
from gnopt.storage import (
    GRAPH_VERSION,
    SAME_FUNCTION_RTOL,
    array_digest,
    differences,
    is_present,
    may_be_retraced,
    write_bytes,
)

FULL_STEPS_VERSION = 1
EPOCHS_VERSION = 2
"""A run in epochs has its own version, so that a reader that would ignore its further state refuses it."""

_COMPARED_SAMPLES = 256
"""Two networks are compared on this many samples, in one batch."""

_NUDGE = 0.01
"""Small beside usual weights, yet enough to show what lies under a layer of zeros."""


class _Stored(NamedTuple):
    """What a file holds: the flat parameters, and the JSON content and the arrays beside them."""

    parameters: Array
    run: Any
    arrays: dict[str, Array]


class EpochState(NamedTuple):
    """What a run in epochs adds to the file: its ``progress`` as JSON content, and further arrays."""

    progress: dict[str, Any]
    arrays: dict[str, Array]


class Saved(NamedTuple):
    """A run as it was written. ``best`` are the parameters that validated best."""

    state: State
    best: Array
    epochs: EpochState | None


@dataclass(frozen=True)
class Checkpoint(ABC):
    """``origin`` identifies the run: a file with another is never resumed from, and never overwritten."""

    path: Path
    origin: dict[str, str]

    _best_name: ClassVar[str] = "best"

    def resume(self, comm: Communicator) -> Saved | None:
        """Return on every rank what ``read`` does on the first, and get ready to write. Collective."""
        # From node-local scratch, a later job with rank 0 on another node would silently start again.
        with shared_folder(self.path.parent, comm):
            saved = comm.on_first(self.read)
            comm.on_first(self.prepare)
        return saved

    def read(self) -> Saved | None:
        """Return the run, or None before the first write."""
        if not is_present(self.path):
            return None
        if self.path.is_dir():
            raise InputError(f"the checkpoint must be a file, but {self.path} is a folder")
        parameters, run, arrays = read_stored(self.path)
        if run is None or "format" in run:
            raise InputError(f"{self.path} is a saved network, not a checkpoint; choose another path")
        if run.get("version") not in (FULL_STEPS_VERSION, EPOCHS_VERSION):
            raise FormatError(
                f"{self.path} has unknown checkpoint version {run.get('version')!r}; "
                f"this gnopt reads versions {FULL_STEPS_VERSION} and {EPOCHS_VERSION}"
            )
        changed = differences(run["origin"], self.origin)
        is_retraced = may_be_retraced(changed, run.get("graph_version", 1)) and self._is_same_function()
        if changed and not is_retraced:
            raise InputError(
                f"{self.path} is from a run with other {changed}; remove it, or choose another path"
            )
        history = [Iteration(**entry) for entry in run["state"].pop("history")]
        state = State(parameters, history, **run["state"])
        best = arrays.pop(self._best_name, parameters)
        if run["version"] == FULL_STEPS_VERSION:
            return Saved(state, best, None)
        if _checksums(arrays) != run["checksums"]:
            raise FormatError(f"{self.path} has been altered: its arrays do not match their checksums")
        return Saved(state, best, EpochState(run["epochs"], arrays))

    def prepare(self) -> None:
        """Make the folder, and remove what a kill in the middle of a write has left."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        random_suffix = "[0-9a-f]" * 32  # As ``storage`` names its temporary files.
        for unfinished in self.path.parent.glob(f".{glob.escape(self.path.name)}.{random_suffix}.tmp"):
            unfinished.unlink()

    def write(self, state: State, best: Array | None, epochs: EpochState | None = None) -> None:
        """Replace the file atomically. The state's parameters are stored as the model's."""
        fields = {name: value for name, value in vars(state).items() if name != "x"}
        run = {
            "version": FULL_STEPS_VERSION,
            "graph_version": GRAPH_VERSION,
            "origin": self.origin,
            "state": fields | {"history": [entry._asdict() for entry in state.history]},
        }
        arrays = {} if best is None else {self._best_name: best}
        if epochs is not None:
            run["version"] = EPOCHS_VERSION
            run["epochs"] = epochs.progress
            run["checksums"] = _checksums(epochs.arrays)
            arrays |= epochs.arrays
        write_bytes(self.path, self._file_bytes(state.x, run, arrays))

    @abstractmethod
    def _file_bytes(self, x: Array, run: Any, arrays: dict[str, Array]) -> bytes: ...

    def _is_same_function(self) -> bool:
        """Return whether a file of release 0.1.0, whose hashes may differ, is of this run's model."""
        return False


@dataclass(frozen=True)
class NetworkCheckpoint(Checkpoint):
    """``network`` is the one that the run starts from, and ``inputs`` are some of this rank's samples."""

    network: Network
    inputs: Any

    def _file_bytes(self, x: Array, run: Any, arrays: dict[str, Array]) -> bytes:
        sample_shape = np.shape(self.inputs)[1:]
        return network_bytes(self.network.with_parameters(x.copy()), sample_shape, run, arrays)

    def _is_same_function(self) -> bool:
        """Return whether the file has this run's outputs, at its parameters and at a point near them."""
        stored = load(self.path)
        samples = self.inputs[:_COMPARED_SAMPLES]
        if not len(samples) or list(stored.named_parameters()) != list(self.network.named_parameters()):
            return False
        nudge = _NUDGE * np.random.default_rng(0).standard_normal(len(stored.parameters))
        for parameters in (stored.parameters, stored.parameters + nudge):
            with np.errstate(all="ignore"):
                theirs = to_host(stored.with_parameters(parameters)(samples))
                ours = to_host(self.network.with_parameters(parameters)(samples))
            if theirs.shape != ours.shape:
                return False
            tolerance = SAME_FUNCTION_RTOL * np.max(abs(ours), where=np.isfinite(ours), initial=0)
            if not np.allclose(theirs, ours, rtol=0, atol=tolerance, equal_nan=True):
                return False
        return True


@dataclass(frozen=True)
class ModuleCheckpoint(Checkpoint):
    """It holds only the trainable parameters. The rest of the module is part of the ``origin``."""

    layout: Layout
    frozen: str
    """A hash of the module's other tensors, for a reader that only wants the weights."""

    _best_name: ClassVar[str] = "/best"
    """A module may well have a parameter called best."""

    def _file_bytes(self, x: Array, run: Any, arrays: dict[str, Array]) -> bytes:
        return ModuleFile(self.layout.split(x), run | {"frozen": self.frozen}, arrays).to_bytes()


def read_stored(path: Path) -> _Stored:
    """Return what is in the file of a network or of a module."""
    if not is_module_file(path):
        net, run, arrays = read_network(path)
        return _Stored(net.parameters, run, arrays)
    content = read_module_file(path)
    return _Stored(content.flat_parameters, content.run, content.arrays)


def _checksums(arrays: dict[str, Array]) -> dict[str, str]:
    return {name: array_digest(array) for name, array in arrays.items()}
