"""The sections and keys of an experiment file, each checked before any work starts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from gnopt.checks import one_of
from gnopt.cli.user_code import is_reference
from gnopt.errors import InputError
from gnopt.solvers.methods import METHODS, as_method
from gnopt.text.dialect import Dialect, Number, RefuseOrKeep, Section, Whole, Word

MOST_LAYERS = 5_000
"""A residual network of depth 1,000 lists about 3,000."""


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".", path.expanduser())


def _names_python(path: Path) -> Path:
    if not is_reference(path):
        raise ValueError(f'{path.name!r} must name a Python file and a function in it, as "model.py:build"')
    return path


def _listed(names: Any) -> list[str]:
    """One name or a list of them. Columns without a header are named by numbers."""
    if not isinstance(names, list):
        names = [names]
    if any(isinstance(name, list | dict) for name in names):
        raise ValueError("it must be a name, or a flat list of names")
    return [str(name) for name in names]


def _few_enough_layers(layers: Any) -> Any:
    if not isinstance(layers, list):
        return layers
    count = 0
    for entry in layers:
        branch = entry if isinstance(entry, list) else [entry]
        if any(isinstance(layer, list) for layer in branch):
            raise ValueError("its lists are nested past the limit of 2 levels: the network, and a branch")
        count += max(len(branch), 1)
    if count > MOST_LAYERS:
        raise ValueError(f"it has {count:,} layers, but the limit is {MOST_LAYERS:,}")
    return layers


# The kinds of value that a key may have, each with its checks.
Names = Annotated[list[str], BeforeValidator(_listed)]
File = Annotated[Path, AfterValidator(_beside_the_file)]
InPython = Annotated[File, AfterValidator(_names_python)]
Count = Annotated[int, Field(ge=1), Number]
Several = Annotated[int, Field(ge=2), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
Layers = Annotated[list[str | list[str]], Field(min_length=1), BeforeValidator(_few_enough_layers)]
Method = Annotated[str, Word, AfterValidator(lambda name: one_of(name, ["auto", *METHODS], "method"))]


class Model(Section):
    layers: Layers | None = None
    hidden: Annotated[list[Count], Field(max_length=MOST_LAYERS // 2 - 1)] | None = None
    activation: Annotated[Literal["gelu", "tanh", "relu"], Word] = "tanh"
    module: InPython | None = None
    weights: File | None = None
    loss: Annotated[Literal["squared", "cross_entropy", "binary_cross_entropy"], Word] = "squared"
    loss_function: InPython | None = None
    reduction: Annotated[Literal["mean", "sum"], Word] = "mean"
    dtype: Annotated[Literal["float32", "float64"], Word] = "float64"
    seed: Whole = 0
    memory_budget: Whole | None = None

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.module is not None and self.layers is not None:
            raise ValueError("it has both layers and a module; give one of them")
        if self.hidden is not None and (self.module is not None or self.layers is not None):
            raise ValueError("hidden takes the place of layers or a module; give one of them")
        if self.hidden is None and "activation" in self.model_fields_set:
            raise ValueError("activation goes with the key hidden, which is missing")
        if self.loss_function is not None and self.module is None:
            raise ValueError("loss_function is for a PyTorch module, but the key module is missing")
        return self


class RatingsDialect(Dialect):
    columns: Names = []
    missing_ids: Names = ["NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N"]
    similar_ids: RefuseOrKeep = "refuse"

    @model_validator(mode="after")
    def _three_columns(self) -> Self:
        if self.columns and not len(self.columns) == len(set(self.columns)) == 3:
            raise ValueError("columns must list three: the user's, the item's and the rating's")
        return self


class Data(Dialect):
    inputs: File
    inputs_name: str | None = None
    targets: Annotated[Literal["inputs"] | File, Field(union_mode="left_to_right")] | None = None
    targets_name: str | None = None
    divide_by: Positive = 1
    samples: Count | None = None
    target_columns: Names = []
    input_columns: Names = []
    ignore_columns: Names = []
    classes: Names = []
    prepare: bool | None = None
    text_columns: Names = []
    date_format: str | None = None
    logarithms: bool | None = None

    @property
    def is_from_python(self) -> bool:
        """Whether ``inputs`` names a function, which gives the samples with their targets."""
        return is_reference(self.inputs)

    @model_validator(mode="after")
    def _function_alone(self) -> Self:
        others = sorted(self.model_fields_set - {"inputs"})
        if self.is_from_python and others:
            raise ValueError(f"{others[0]} is for data in files, but inputs names a function")
        return self

    @property
    def targets_file(self) -> Path:
        """The file in which to look for the targets."""
        if isinstance(self.targets, Path):
            return self.targets
        return self.inputs


class Solve(Section):
    damping: Amount | None = None
    right_hand_side: Annotated[Literal["gradient", "random"] | File, Field(union_mode="left_to_right")] = (
        "gradient"
    )
    from_store: bool = False
    approximation: File | None = None
    reuse: bool = True
    method: Method = "auto"
    rtol: Positive = 1e-6
    max_iterations: Count = 20_000
    tol: Positive | None = None
    rank: Count | None = None
    max_bytes: Positive | None = None
    seed: Whole = 0


class Jacobian(Section):
    folder: File | None = None
    hmlp: File | None = None
    drop_biases: bool = False


class Spectrum(Section):
    eigenvalues: Count = 30
    density: bool = True
    probes: Several = 8
    steps: Several = 64
    methods: list[Method] = ["hierarchical", "low_rank", "sampled", "kronecker"]
    ranks: list[Count] = [16, 64, 256]

    def ranks_of(self, method: str) -> Sequence[int | None]:
        """The ranks at which to build a method's approximation: only None, if it has no rank."""
        if as_method(method).has_rank:
            return self.ranks
        return [None]


class Train(Section):
    epochs: Positive | None = None
    finish: Whole = 0
    rate: Positive = 1
    max_iterations: Whole = 200
    weight_decay: Amount = 0
    batch_size: Count | None = None
    method: Method = "auto"
    tol: Positive = 1e-8
    seed: Whole = 0

    @model_validator(mode="after")
    def _only_with_epochs(self) -> Self:
        if self.epochs is None and (self.finish != 0 or self.rate != 1):
            raise ValueError("finish and rate go with the key epochs, which is missing")
        return self

    @property
    def full_steps(self) -> int:
        """The most Levenberg-Marquardt iterations."""
        return self.max_iterations if self.epochs is None else self.finish


class Experiment(Section):
    output: File
    model: Model
    data: Data
    validation: Data | None = None
    predict: Dialect = Dialect()
    train: Train = Train()
    jacobian: Jacobian = Jacobian()
    solve: Solve = Solve()
    spectrum: Spectrum = Spectrum()

    @property
    def store(self) -> Path:
        return self.jacobian.folder or self.output / "jacobian"

    @property
    def damping(self) -> float:
        if self.solve.damping is None:
            raise InputError("the key solve.damping is missing; K alone is only semidefinite")
        return self.solve.damping


class Factorization(RatingsDialect):
    ratings: File
    rank: Count
    loss: Annotated[Literal["squared", "poisson", "logistic"], Word] = "squared"
    regularization: Amount | None = None
    biases: bool = False
    bias_regularization: Amount | None = None
    max_iterations: Whole = 100
    tol: Positive = 1e-5
    seed: Whole = 0


class FactorizationExperiment(Section):
    output: File
    factorization: Factorization
