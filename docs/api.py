"""Write the API reference from the docstrings: python docs/api.py > docs/api.md"""

import inspect
import re
from functools import cached_property

import gnopt
from gnopt.curvature.matrix import GaussNewton
from gnopt.matrices.base import Matrix
from gnopt.problems.factorization.fit import Factorization
from gnopt.problems.factorization.saved import Factors
from gnopt.problems.least_squares.fit import Fit
from gnopt.problems.training import Run
from gnopt.problems.uncertainty.posterior.posterior import Posterior
from gnopt.solvers.density import SpectralDensity
from gnopt.solvers.solve import Solution

MEMBERS = {
    gnopt.nn.Network: "named_parameters with_parameters only whole state_dict perturbed_gradient "
    "derivative locate index predict with_preparation",
    Matrix: "__matmul__ __getitem__ block blocks indices_of diagonal trace in_float64 to_scipy",
    GaussNewton: "loss gradient with_parameters sampled",
    gnopt.Source: "with_parameters linearize outputs structure identity activations",
    gnopt.Linearization: "push_forward pull_back layer_inputs sensitivities",
    gnopt.Loss: "value root gradient",
    Solution: "",
    SpectralDensity: "mean smoothed plot",
    gnopt.Method: "build unmet_need setup_work nbytes",
    gnopt.Approximation: "__matmul__ solve logdet sample with_damping error nbytes total_nbytes "
    "apply apply_inverse draw redamped",
    Posterior: "variance covariance probabilities sample log_evidence tuned save",
    Fit: "grad optimality rank covariance standard_errors standard_errors_of",
    Run: "",
    gnopt.TableModel: "predict predictions save",
    Factorization: "predict",
    Factors: "predict",
}


def summary(value):
    first = inspect.getdoc(value).split("\n\n")[0]
    return re.sub("``", "`", " ".join(first.split()))


def entry(name, value):
    is_called = callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
    if is_called and not isinstance(value, cached_property):
        plain = [
            p.replace(annotation=p.empty)
            for p in inspect.signature(value).parameters.values()
            if p.name != "self"
        ]
        name += str(inspect.Signature(plain))
    return f"- `{name}`  \n  {summary(value)}"


print(
    "# API reference\n\nEach name with the start of its docstring. `help()` shows the rest, with "
    "the formulas and shapes.\n`gnopt.torch.Optimizer` is in [pytorch.md](pytorch.md#in-your-own-loop)."
)
for module in (gnopt, gnopt.nn, gnopt.losses, gnopt.autodiff, gnopt.autodiff.lineage, gnopt.kernels):
    print(f"\n## {module.__name__}\n")
    for name in sorted(module.__all__, key=lambda name: name[0].isupper()):
        if not inspect.ismodule(value := getattr(module, name)) and not any(
            value is kind for kind in MEMBERS
        ):
            print(entry(name, value))
for kind, members in MEMBERS.items():
    print(f"\n## {kind.__name__}\n\n{summary(kind)}" + "\n" * bool(members))
    for name in members.split():
        print(entry(name, getattr(kind, name)))
