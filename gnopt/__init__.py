"""Index, solve and train with the Gauss-Newton matrix of a model, without storing it."""

import importlib
from types import ModuleType

from gnopt import autodiff, kernels, losses, nn
from gnopt.curvature.layer_grid import LayerGrid
from gnopt.curvature.source import Linearization, Source
from gnopt.curvature.structure import Structure
from gnopt.device import use_device
from gnopt.errors import (
    BudgetError,
    ConvergenceError,
    DerivativeError,
    DeviceError,
    FormatError,
    GnoptError,
    InputError,
    ParallelError,
    TracingError,
)
from gnopt.hessians import hessian
from gnopt.losses import Loss
from gnopt.matrices.explicit import from_entries
from gnopt.matrices.from_jacobian import from_jacobian
from gnopt.matrices.sharded_products import RowShard, ShardedProducts
from gnopt.matrices.store.hmlp import export_hmlp
from gnopt.matrices.store.reader import open_jacobian
from gnopt.matrices.store.writer import write_jacobian
from gnopt.models import fisher, gauss_newton
from gnopt.nn.pytorch.network import from_torch
from gnopt.problems.factorization.fit import factorize
from gnopt.problems.factorization.saved import load_factors
from gnopt.problems.least_squares.curve_fit import curve_fit
from gnopt.problems.least_squares.fit import least_squares
from gnopt.problems.training import train
from gnopt.problems.uncertainty.influence.influence import influence
from gnopt.problems.uncertainty.influence.result import Influences
from gnopt.problems.uncertainty.influence.self_influence import self_influence
from gnopt.problems.uncertainty.posterior.laplace import laplace, load_posterior
from gnopt.progress import show_progress
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.base import Method
from gnopt.solvers.density import spectral_density
from gnopt.solvers.eigen import eigenpairs
from gnopt.solvers.logdet import logdet
from gnopt.solvers.saved.file import load_approximation
from gnopt.solvers.solve import approximate, solve
from gnopt.tables.model import TableModel, load_table_model
from gnopt.tables.training import train_table
from gnopt.tangent import tangent_kernel

__version__ = "0.1.0"
__all__ = [
    "Approximation",
    "BudgetError",
    "ConvergenceError",
    "DerivativeError",
    "DeviceError",
    "FormatError",
    "GnoptError",
    "Influences",
    "InputError",
    "LayerGrid",
    "Linearization",
    "Loss",
    "Method",
    "ParallelError",
    "RowShard",
    "ShardedProducts",
    "Source",
    "Structure",
    "TableModel",
    "TracingError",
    "approximate",
    "autodiff",
    "curve_fit",
    "eigenpairs",
    "export_hmlp",
    "factorize",
    "fisher",
    "from_entries",
    "from_jacobian",
    "from_torch",
    "gauss_newton",
    "hessian",
    "influence",
    "kernels",
    "laplace",
    "least_squares",
    "load_approximation",
    "load_factors",
    "load_posterior",
    "load_table_model",
    "logdet",
    "losses",
    "nn",
    "open_jacobian",
    "self_influence",
    "show_progress",
    "solve",
    "spectral_density",
    "tangent_kernel",
    "train",
    "train_table",
    "use_device",
    "write_jacobian",
]


def __getattr__(name: str) -> ModuleType:
    """``gnopt.torch`` imports PyTorch, so it is imported only when it is asked for."""
    if name == "torch":
        return importlib.import_module("gnopt.torch")
    raise AttributeError(f"module 'gnopt' has no attribute {name!r}")
