"""The Laplace approximation: a Gaussian around a network's parameters, with the full Gauss-Newton matrix."""

from dataclasses import replace
from typing import Any

import numpy as np

from gnopt.checks import one_of, positive_number
from gnopt.curvature.matrix import GaussNewton
from gnopt.device import limited_by, use_device
from gnopt.errors import InputError
from gnopt.losses import Loss
from gnopt.losses.standard import name_of
from gnopt.models import is_module, make_objective, targets_and_loss
from gnopt.parallel import Communicator, communicator
from gnopt.problems.module_file import is_module_file, read_module_file
from gnopt.problems.uncertainty.inverse.approximate import Float32Inverse
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.inverse.choice import FORMS, inverse_of
from gnopt.problems.uncertainty.posterior.likelihood import as_likelihood
from gnopt.problems.uncertainty.posterior.posterior import Posterior
from gnopt.problems.uncertainty.posterior.saved import read_posterior, require_posterior
from gnopt.problems.uncertainty.posterior.scales import (
    DEFAULT_PRIOR_PRECISION,
    Residuals,
    Scales,
    estimated_scales,
)
from gnopt.sharing import require_same_files
from gnopt.solvers.approximation import Settings
from gnopt.solvers.base import Method
from gnopt.storage import PathLike


@limited_by("max_bytes")
def laplace(
    net: Any,
    X: Any,
    y: Any = None,
    loss: str | Loss = "squared",
    *,
    prior_precision: float | None = None,
    noise: float | None = None,
    approximation: str | Method = "full",
    sample_weights: Any = None,
    max_bytes: float | None = None,
    comm: Any = None,
    memory_budget: int | None = None,
    seed: int = 0,
) -> Posterior:
    """The posterior N(θ, Λ⁻¹) around the network's parameters θ, with Λ = K/noise² + prior_precision·I.

    K is summed over the samples, and the prior is N(0, I/prior_precision). ``noise`` is the standard
    deviation of the targets under the squared loss. Unless it is given, it is estimated, and so is a prior
    precision that is not given. Otherwise that is 1, unless the scale of the targets or of θ is at odds
    with it. The result has both as attributes.

    A module's data may hold their targets, and then y is left out. PyTorch's ``MSELoss`` stands for the
    squared loss. Any other loss is summed, is taken for a negative log-likelihood, and has no noise.
    An ``approximation`` of ``"diagonal"`` or ``"kronecker"``, or a ``Method``, replaces K by that form.
    ``"sampled"`` factorises a sample of the Jacobian's rows once, for any number of inputs, and is exact if
    that would take all the rows. ``check`` measures the error of any of them.
    With ``comm``, each rank passes its own samples, and all later calls are collective.
    """
    y, loss = targets_and_loss(y, loss)
    if y is None and not is_module(net):
        raise InputError("a posterior needs the targets y")
    loss = as_likelihood(loss)
    objective = make_objective(
        net,
        X,
        y,
        loss,
        reduction="sum",
        sample_weights=sample_weights,
        comm=comm,
        memory_budget=memory_budget,
        checks_outputs=False,
    )
    K = GaussNewton(objective)
    K.objective.require_targets("a posterior needs the targets")
    K.objective.stop_following()
    fitted = K.objective.model.loss
    loss = name_of(fitted) or (fitted if isinstance(loss, Loss) else loss)
    with K.comm.validating() as same:
        if noise is not None:
            noise = positive_number(noise, "noise")
        if prior_precision is not None:
            prior_precision = positive_number(prior_precision, "prior_precision")
        if loss != "squared" and noise not in (None, 1):
            raise InputError(f"noise belongs to the squared loss; {loss} has none")
        if isinstance(approximation, Method):
            form_name = approximation.name
        else:
            form_name = one_of(approximation, FORMS, "approximation")
        settings = Settings(max_bytes=max_bytes, seed=seed)
        same["settings"] = (prior_precision, noise, form_name, settings)

    # The damping follows from the scales, and what is factorised to find them serves for any damping.
    inverse: Inverse
    if K.dtype == np.float32 and approximation in ("kronecker", "diagonal"):
        inverse = Float32Inverse(K, 1.0, approximation, settings)
        objective.check_outputs()
    else:  # The check is made in the precision of the fit, which can then use its pass.
        K.in_float64().objective.check_outputs()
        inverse = inverse_of(K, 1.0, approximation, settings)
    if loss == "squared":
        scales = _regression_scales(inverse, Residuals(K.in_float64().objective), noise, prior_precision)
    else:
        scales = Scales(1.0, prior_precision or DEFAULT_PRIOR_PRECISION)
    damping = positive_number(scales.prior_precision * scales.noise**2, "prior_precision·noise²")
    is_noise_estimated = loss == "squared" and noise is None
    return Posterior(
        K, loss, scales.prior_precision, scales.noise, inverse.with_damping(damping), is_noise_estimated
    )


def _regression_scales(
    inverse: Inverse, fit: Residuals, noise: float | None, prior_precision: float | None
) -> Scales:
    """Return the noise and the prior precision, each as it was given or else estimated."""
    if noise is not None and prior_precision is not None:
        return Scales(noise, prior_precision)
    if noise is not None and not fit.contradicts_default_prior():
        return Scales(noise, DEFAULT_PRIOR_PRECISION)
    if noise is None and fit.count == 0:
        raise InputError("every sample has weight 0, so the noise cannot be estimated; give noise=")

    # The noise is a property of the data, so a given prior, however unsuitable, does not enter its estimate.
    estimate = estimated_scales(inverse, fit, noise)
    return Scales(estimate.noise, prior_precision or estimate.prior_precision)


def load_posterior(
    path: PathLike,
    *,
    module: Any = None,
    loss: Any = None,
    device: str = "cpu",
    comm: Any = None,
    **limits: Any,
) -> Posterior:
    """Read what ``Posterior.save`` wrote. ``limits`` are ``max_bytes`` and ``memory_budget``.

    A PyTorch module's posterior needs a ``module`` with the same architecture and frozen weights. A copy of
    that gets the saved weights, on the module's own device. If the loss was your own, pass it as ``loss``.
    """
    ranks = communicator(comm)
    xp = use_device(device)
    require_same_files([path], ranks, "posteriors")
    with ranks.together():
        is_of_module = is_module_file(path)
    if is_of_module:
        return _load_with_module(path, module, loss, ranks, limits)

    with ranks.together():
        net, data, settings = read_posterior(path)
        if module is not None or loss is not None:
            raise InputError(f"{path} holds a gnopt network and its loss; leave out module= and loss=")
    own = {name: xp.asarray(array[ranks.share(len(array))]) for name, array in data.items()}
    weights = own.get("/weights")
    return _reopened(net, own["/X"], own["/y"], sample_weights=weights, comm=ranks, **settings, **limits)


def _reopened(*arguments: Any, is_noise_estimated: bool = False, **options: Any) -> Posterior:
    """Return ``laplace`` for a file's settings, which give the noise even if it was estimated."""
    return replace(laplace(*arguments, **options), is_noise_estimated=is_noise_estimated)


def _load_with_module(
    path: PathLike, module: Any, loss: Any, ranks: Communicator, limits: dict[str, Any]
) -> Posterior:
    with ranks.together():
        content = read_module_file(path)
        require_posterior(content.run, path)
        if not is_module(module):
            raise InputError(
                f"{path} is the posterior of a PyTorch module, and holds no code; build a module of the same "
                "architecture, and pass it as module="
            )
        from gnopt.problems.uncertainty.posterior.saved_module import restored  # It imports PyTorch.

        saved = restored(content, module, loss, path)
    # Every rank passes all the batches, and keeps its share.
    options = saved.settings | limits
    posterior = _reopened(saved.module, saved.batches, sample_weights=saved.weights, comm=ranks, **options)
    saved.require_same_behaviour(posterior.matrix, path)
    return posterior
