"""A posterior on disk: a saved network that also holds its training data and the settings of ``laplace``.

That of a PyTorch module is in ``saved_module``.
"""

from pathlib import Path
from typing import Any

from gnopt.backend import Array
from gnopt.curvature.batches import Batch
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import FormatError, InputError
from gnopt.nn.network import Network
from gnopt.nn.saved import network_bytes, read_network
from gnopt.sharing import require_shared_folder
from gnopt.storage import PathLike, array_digest, write_bytes

FORMAT = "gnopt-posterior"
VERSION = 3
_READ_VERSIONS = (1, 2, 3)


def write_posterior(path: PathLike, K: GaussNewton, settings: dict[str, Any]) -> None:
    """Collect every rank's samples on rank 0, which writes the file."""
    objective = K.objective
    if not isinstance(settings["approximation"], str):
        raise InputError("a file holds no code, so only a posterior with a named approximation can be saved")
    require_shared_folder(Path(path).parent, objective.comm)
    if objective.is_of_module:
        from gnopt.problems.uncertainty.posterior.saved_module import (
            write_module_posterior,  # It imports PyTorch.
        )

        write_module_posterior(path, K, {"format": FORMAT, "version": VERSION, "settings": settings})
        return

    network = objective.model.source.model
    if not isinstance(network, Network) or not isinstance(settings["loss"], str):
        raise InputError(
            "a file holds no code, so only a gnopt network under a named loss, or a module, can be saved"
        )
    comm = objective.comm
    own = objective.data.whole().on_host()
    parcels = comm.exchange([own] + [own[:0]] * (comm.size - 1))

    def write() -> None:
        samples = Batch.joined(parcels)
        named = {"/X": samples.inputs, "/y": samples.targets, "/weights": samples.weights}
        data = {name: array for name, array in named.items() if array is not None}
        content = {"format": FORMAT, "version": VERSION, "settings": settings, "sha256": _digests(data)}
        write_bytes(path, network_bytes(network, objective.model.structure.sample_shape, content, data))

    comm.on_first(write)


def read_posterior(path: PathLike) -> tuple[Network, dict[str, Array], dict[str, Any]]:
    """Return the network, the arrays ``/X``, ``/y`` and perhaps ``/weights``, and the settings."""
    net, content, data = read_network(path)
    require_posterior(content, path)
    if content.get("sha256") != _digests(data):
        raise FormatError(f"{path} has been altered: its data do not match their checksums")
    return net, data, content["settings"]


def require_posterior(content: Any, path: PathLike) -> None:
    """Refuse the JSON content of a network's or a module's file, unless it is a known posterior."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise FormatError(f"{path} holds a network, but no posterior")
    if content.get("version") not in _READ_VERSIONS:
        raise FormatError(
            f"{path} has unknown {FORMAT} version {content.get('version')!r}; this gnopt "
            f"reads versions 1 to {VERSION}"
        )


def _digests(data: dict[str, Array]) -> dict[str, str]:
    return {name: array_digest(array) for name, array in data.items()}
