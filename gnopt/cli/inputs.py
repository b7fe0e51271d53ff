"""An experiment and the files that it names, each of which every rank reads for itself."""

from collections.abc import Sequence
from pathlib import Path

from gnopt.cli.experiment import Experiment, FactorizationExperiment
from gnopt.cli.experiment_file import read_experiment
from gnopt.cli.user_code import is_reference
from gnopt.parallel import Communicator
from gnopt.sharing import require_same_files


def shared_experiment(
    path: Path, overrides: Sequence[str], comm: Communicator
) -> Experiment | FactorizationExperiment:
    """Return ``read_experiment``, once the file and its inputs are known to be the same for all ranks."""
    require_same_files([path], comm)
    experiment = read_experiment(path, overrides)
    require_same_files(_named_files(experiment), comm)
    return experiment


def _named_files(experiment: Experiment | FactorizationExperiment) -> list[Path]:
    """The data and the code. Weights, stores and approximations are checked when they are opened."""
    if isinstance(experiment, FactorizationExperiment):
        return [experiment.factorization.ratings]
    model = experiment.model
    named: list[object] = [model.module, model.loss_function, experiment.solve.right_hand_side]
    for data in (experiment.data, experiment.validation):
        if data is not None:
            named += [data.inputs, data.targets]
    files = [_without_function(path) for path in named if isinstance(path, Path)]
    return list(dict.fromkeys(files))


def _without_function(path: Path) -> Path:
    """Such as model.py, for model.py:build."""
    if is_reference(path):
        return path.with_name(path.name.rpartition(":")[0])
    return path
