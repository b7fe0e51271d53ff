"""From an experiment's settings to its network or its PyTorch module, with its data."""

from dataclasses import dataclass
from typing import Any

from gnopt import nn
from gnopt.backend import Array
from gnopt.cli.data import AnyModel, Share, read_share
from gnopt.cli.experiment import Data, Experiment, Model
from gnopt.cli.networks import built_network, with_widths
from gnopt.cli.remembered import remembered_data, validation_data
from gnopt.cli.table_data import require_fit, share_of, training_samples, validation_samples
from gnopt.cli.user_code import called, looked_up
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import InputError
from gnopt.models import data_and_targets, gauss_newton
from gnopt.nn.preparation import Preparation
from gnopt.nn.saved import network_bytes
from gnopt.parallel import Communicator
from gnopt.sharing import require_same_files
from gnopt.tables.samples import Samples


@dataclass(frozen=True, eq=False)
class Loaded:
    """An experiment with its network, and this rank's share of its data."""

    experiment: Experiment
    comm: Communicator
    net: AnyModel
    data: Share
    table: Samples | None = None
    """All the ranks' rows, if the network was sized for a table, or has its columns' encodings."""

    @property
    def model(self) -> Any:
        """The network or the module, as gnopt's functions take it."""
        return self.net if isinstance(self.net, nn.Network) else self.net.module

    @property
    def loss(self) -> Any:
        return loss_of(self.experiment.model)

    @property
    def X(self) -> Array:
        return self.data.X

    @property
    def y(self) -> Array | None:
        """The targets, for work that needs them. They are None if the data hold their own."""
        if self.data.y is None and not self.experiment.data.is_from_python:
            raise InputError(
                "the key data.targets or data.target_columns is missing, and the gradient needs it"
            )
        return self.data.y

    @property
    def y_for_solve(self) -> Array | None:
        """The targets that ``matrix()`` lacks for the right-hand side of a solve, if any."""
        if self.experiment.solve.right_hand_side != "gradient":
            return None
        y = self.y
        # A module's K holds this rank's share of them, whereas the user's function may have returned all.
        return y if self.experiment.model.module is None else None

    def validation(self) -> tuple[Array, Array | None] | None:
        """This rank's validation data, with the training data's scale, columns and classes."""
        settings = self.experiment.validation
        if settings is None:
            return None
        if self.table is not None:
            share = share_of(self.validation_table(), self.comm)
            return share.X, share.y
        if not settings.is_from_python:
            settings = validation_data(settings, self.experiment.data, self.data.preparation)
        share = _share(settings, self.net, self.experiment.model, self.comm, "validation")
        if share.y is None and not settings.is_from_python:
            raise InputError("the key validation.targets is missing")
        return share.X, share.y

    def validation_table(self) -> Samples:
        """All the validation rows, prepared as the ``table`` was."""
        assert self.table is not None
        with self.comm.together():
            return validation_samples(self.experiment, self.table)

    def matrix(self) -> GaussNewton:
        model = self.experiment.model
        return gauss_newton(
            self.model,
            self.X,
            self.loss,
            y=None if model.module is None else self.data.y,  # A network's K does not depend on them.
            reduction=model.reduction,
            comm=self.comm,
            memory_budget=model.memory_budget,
        )

    def file_of(self, trained: Any) -> bytes:
        """The file of a trained copy of the model."""
        if isinstance(trained, nn.Network):
            return network_bytes(trained, self.X.shape[1:])
        from gnopt.cli.modules import module_bytes

        return module_bytes(trained, self.data.preparation)


def load(experiment: Experiment, comm: Communicator, xp: Any, is_trained: bool = False) -> Loaded:
    """The network goes to the device. The samples follow it when K copies them.

    ``is_trained`` says that ``model.weights`` are not the user's choice, but what gnopt train has left.
    """
    if experiment.model.weights is not None:
        require_same_files([experiment.model.weights], comm, "weights")
    with comm.together():
        table = training_samples(experiment)
    if table is not None:
        return _loaded_for_table(experiment, table, comm, xp)

    with comm.together():
        net = built_model(experiment.model, xp, is_trained)
        settings = remembered_data(experiment)
    data = _share(settings, net, experiment.model, comm, "data")
    if isinstance(net, nn.Network):
        net = net.with_preparation(data.preparation)
    return Loaded(experiment, comm, net, data)


def _loaded_for_table(experiment: Experiment, table: Samples, comm: Communicator, xp: Any) -> Loaded:
    model = with_widths(experiment.model, table.X.shape[1], table.output_count)
    model = model.model_copy(update={"loss": table.loss})
    with comm.together():
        net = built_network(model)
        require_fit(net, table)
    net = net.beside(xp.empty(0)).with_preparation(table.preparation)
    return Loaded(experiment.model_copy(update={"model": model}), comm, net, share_of(table, comm), table)


def built_model(model: Model, xp: Any, is_trained: bool = False) -> AnyModel:
    if model.module is None:
        return built_network(model).beside(xp.empty(0))
    try:
        from gnopt.cli.modules import built_module
    except ImportError as error:
        raise InputError(
            f"model.module needs PyTorch, which gnopt's 'torch' extra installs: {error}"
        ) from None
    return built_module(model, xp, is_trained)


def loss_of(model: Model) -> Any:
    """The loss's name, or the user's own function or loss object."""
    if model.loss_function is None:
        return model.loss
    return looked_up(model.loss_function)


def _share(data: Data, net: AnyModel, model: Model, comm: Communicator, section: str) -> Share:
    if isinstance(net, nn.Network) or not data.is_from_python:
        return read_share(data, net, model.loss, comm, section)
    with comm.together():
        # If every rank gets the same data, the objective keeps only each one's share.
        samples = called(data.inputs, rank=comm.rank, size=comm.size)
        if samples is None:
            raise InputError(f"{data.inputs} returned None, but must return the data")
    return Share(*data_and_targets(samples), Preparation())
