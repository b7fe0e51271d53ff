"""From the ``approximation`` that the user names to a kind of inverse."""

from gnopt.curvature.matrix import GaussNewton
from gnopt.problems.uncertainty.inverse import sample_size
from gnopt.problems.uncertainty.inverse.approximate import LayerwiseInverse, MethodInverse
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.inverse.exact import ExactInverse, FactorizedInverse
from gnopt.problems.uncertainty.inverse.sampled import SampledInverse
from gnopt.solvers.approximation import Settings
from gnopt.solvers.base import Method

FORMS = ("full", "sampled", "kronecker", "diagonal")


def inverse_of(
    K: GaussNewton, damping: float, form: str | Method, settings: Settings, is_reused: bool = True
) -> Inverse:
    """Return (K + λI)⁻¹ in one of the ``FORMS``, or a method's. It builds nothing. Collective."""
    if isinstance(form, Method):
        return MethodInverse(K, damping, form, settings)
    if form == "full":
        return ExactInverse(K, damping, form, settings, is_reused=is_reused)
    if form != "sampled":
        return LayerwiseInverse(K, damping, form, settings)

    method = sample_size.exact_method(K.in_float64(), settings)
    if method is None:
        return SampledInverse(K, damping, form, settings)
    return FactorizedInverse(K, damping, form, settings, method=method)
