"""The system (K + damping·I)x = b that an experiment's [solve] section describes."""

from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.cli.experiment import Experiment, Solve
from gnopt.cli.readers import read_array
from gnopt.curvature.matrix import GaussNewton
from gnopt.matrices.base import Matrix, as_columns
from gnopt.matrices.store.reader import open_jacobian
from gnopt.tensors import as_array


class System(NamedTuple):
    """The iteration runs on ``solved``, and the preconditioner is of ``approximated``. Either may be a store.

    ``building`` has the keywords for ``approximate``, and ``options`` those for ``solve``.
    """

    solved: Matrix
    approximated: Matrix
    b: Array
    building: dict[str, Any]
    options: dict[str, Any]


def system_of(experiment: Experiment, K: GaussNewton, y: Array | None) -> System:
    """Return the system. If b is the gradient, it is ``K.gradient(y)``. Collective."""
    settings = experiment.solve
    b = _right_hand_side(settings, K, y)
    approximated: Matrix = K
    if settings.from_store:
        approximated = open_jacobian(experiment.store, expect=K, comm=K.comm)
    # A float32 store's entries are rounded, so it can only precondition the network's own K.
    solved = K if K.dtype == np.float32 else approximated

    building = settings.model_dump(include={"method", "tol", "rank", "max_bytes", "seed"})
    building["damping"] = experiment.damping
    options = building | settings.model_dump(include={"rtol", "max_iterations"})
    return System(solved, approximated, b, building, options)


def _right_hand_side(settings: Solve, K: GaussNewton, y: Array | None) -> Array:
    source = settings.right_hand_side
    if source == "gradient":
        return as_array(K.gradient(y))
    if source == "random":
        return np.random.default_rng(settings.seed).standard_normal(K.shape[0])
    b = np.array(read_array(source, None, "the file's only array"))
    as_columns(b, K.shape[0], str(source), np)
    return b
