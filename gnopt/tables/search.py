"""The weight decay of a table's network, chosen by cross-validation, and the noise that is left at it.

The decay is searched as the precision α of a prior, so that a fit to n rows has the decay α/n. That carries
over from the folds to all the rows. Every fit begins at the same random start: a strong decay makes hidden
units equal, and a fit that went on from there could not part them again.

The evidence would spare the folds. But a network with about as many weights as rows picks its features to
suit the noise, which the evidence of its linearisation does not see.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from gnopt.backend import Array, namespace, to_host
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.models import gauss_newton
from gnopt.nn.network import Network
from gnopt.nn.preparation import Preparation
from gnopt.optimize.levenberg_marquardt import Iteration
from gnopt.parallel import Communicator
from gnopt.problems.training import train
from gnopt.progress import progress_bar, show_progress
from gnopt.solvers.solve import solve
from gnopt.tables.calibration import COVERAGE, Classification, Regression
from gnopt.tables.model import DRAWS, leverages, outputs_of, probabilities, spreads
from gnopt.tables.samples import Samples

_MOST_SEARCHED = 10_000
"""Rows. Of a larger table the search takes a random part, and so does each step for its curvature."""

_FOLDS = 5

_ENOUGH_HELD_OUT = 600
"""Folds are fitted until they hold out this many rows, which measure a coverage of 95% to about 1%."""

_LEVELS = range(-8, 9)
"""α = √10 to the power of a level. The best α was 0.3 for the concrete, and 10 for the Ames prices."""

_FEATURES_PER_PRECISION = 50
"""The search starts at one α for so many features, near the best on both of those tables."""

_CLEAR_RATIO = 1.03
"""Fits end in different local minima, so held-out losses differ clearly only from this ratio on."""

_IDLE_STEPS = 2

_LOG_LOSS_FLOOR = 0.1
"""The loss of classes that can be separated falls for ever. With this added, its gains soon look small."""

_WINDOW = 4
_LEAST_PROGRESS = 0.01
"""A fit ends once so many iterations gain under this share. Held-out losses level off well before that."""

_LAST_FIT_LENGTH = 2
"""In units of the longest fit to a fold. The second half adds 0.003 to the concrete's R²."""

_TRAINING_DEFAULTS: dict[str, Any] = {
    "max_iterations": 100,
    "tol": 1e-3,
    "batch_size": _MOST_SEARCHED,
    "seed": 0,
}

_ENOUGH_FOR_A_QUANTILE = 200
"""With fewer errors than this, their 95th percentile is noisier than a rule that takes them for normal."""

_FREEDOM_SPENT = 3
"""The errors are the least of several trials. Without this allowance, tables of 20 rows were covered 89%."""

_LEAST_PRECISION = 1e-6
"""A posterior needs a prior, even if the user trains without one."""

_DRAW_RTOL = 1e-4
"""A draw's right-hand side is 100 times larger along K's stiff directions than along those of the prior."""


@dataclass(frozen=True, eq=False)
class Search:
    """``start`` is the network to ``train``, with these ``options``. ``noise`` is None for a classifier."""

    start: Network
    options: dict[str, Any]
    noise: Array | None
    held_out: Regression | Classification


class _Fold(NamedTuple):
    fitted: Array
    held: Array


class _Fit(NamedTuple):
    """A fit to one fold, and its outputs on the rows that it has not seen."""

    parameters: Array
    outputs: Array
    iterations: int


class _Trial(NamedTuple):
    """A fit for each fold, their outputs on all the held-out rows in turn, and the mean loss there."""

    precision: float
    fits: list[_Fit]
    outputs: Array
    loss: float


def search(start: Network, samples: Samples, given: dict[str, Any], comm: Communicator) -> Search:
    """Every rank passes all the samples. ``given`` are the options of ``train`` that the user has set."""
    options = _TRAINING_DEFAULTS | given
    if "epochs" in given:  # Those defaults are for full steps. A mini-batch has train's own size.
        options = {"seed": 0} | given
    weight_decay = options.pop("weight_decay", None)
    validation = _CrossValidation(start, samples, _folds(samples, options["seed"]), options, comm)
    if weight_decay is None:
        best = validation.best_trial()
    else:
        best = validation.trial(weight_decay * len(samples.X))
    iterations = _LAST_FIT_LENGTH * max(fit.iterations for fit in best.fits)
    chosen = options | {"weight_decay": best.precision / len(samples.X), "max_iterations": iterations} | given

    y = samples.y[validation.held]
    if samples.loss != "squared":
        return Search(start, chosen, None, Classification(y.ravel(), probabilities(best.outputs)))

    start = start.with_preparation(_with_mean_shifts(start.preparation, best.outputs - y))
    names = start.preparation.target_columns or []
    targets = samples.targets[validation.held]
    means = start.preparation.targets(best.outputs)
    spread = spreads(start, best.outputs, validation.leverages(best))
    noise = comm.decide(_calibrated_noise((targets - means) / spread))
    return Search(start, chosen, noise, Regression(names, targets, means, noise * spread))


def posterior_draws(network: Network, X: Array, precision: float, seed: int, comm: Any = None) -> Array:
    """Return rows δ from N(0, (K + αI)⁻¹), for the K that is summed over all ranks' X."""
    K = gauss_newton(network, X, reduction="sum", comm=comm).in_float64()
    precision = max(precision, _LEAST_PRECISION)
    A = WholeJacobian(K)
    # Aᵀz + √α·z' has the covariance K + αI. Each rank draws all the signs z, so their number does not matter.
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=(A.row_count, DRAWS), dtype=np.int8)
    pulls = A.apply_transpose(K.xp.asarray(2.0 * bits[A.own_rows] - 1))
    pulls += math.sqrt(precision) * K.xp.asarray(rng.standard_normal(pulls.shape))
    return to_host(solve(K, pulls, damping=precision, rtol=_DRAW_RTOL).x).T


def _folds(samples: Samples, seed: int) -> list[_Fold]:
    """Return the same folds on every rank. Each has its share of every class, or range of the targets."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(samples.X))[:_MOST_SEARCHED]
    first_targets = samples.y.reshape(len(samples.y), -1)[rows, 0]
    rows = rows[np.argsort(first_targets, kind="stable")]
    # Each run of five rows is dealt out at random, so that no fold always has the largest.
    hands = rng.permuted(np.tile(np.arange(_FOLDS), (math.ceil(len(rows) / _FOLDS), 1)), axis=1)
    fold_of_row = hands.ravel()[: len(rows)]
    count = min(_FOLDS, math.ceil(_ENOUGH_HELD_OUT * _FOLDS / len(rows)))
    return [_Fold(np.sort(rows[fold_of_row != k]), np.sort(rows[fold_of_row == k])) for k in range(count)]


@dataclass(frozen=True, eq=False)
class _CrossValidation:
    """The folds are shared out among the ranks and their threads, and each is fitted by one alone."""

    start: Network
    samples: Samples
    folds: list[_Fold]
    options: dict[str, Any]
    comm: Communicator

    @property
    def held(self) -> Array:
        return np.concatenate([fold.held for fold in self.folds])

    def best_trial(self) -> _Trial:
        """Raise α until the loss is past its least. Unless that was clearly higher up, lower α too."""
        first_level = round(2 * math.log10(self.samples.X.shape[1] / _FEATURES_PER_PRECISION))
        first_level = min(max(first_level, -1), _LEVELS[-1])
        with progress_bar("weight decays") as bar:
            first = self.trial(_precision(first_level))
            best = self._walk(first, range(first_level + 1, _LEVELS.stop), bar)
            if first.loss < _CLEAR_RATIO * best.loss:
                best = self._walk(best, range(first_level - 1, _LEVELS.start - 1, -1), bar)
        return best

    def _walk(self, best: _Trial, levels: range, bar: Any) -> _Trial:
        """Return the best trial, having gone on until one was clearly worse, or two no clear gain."""
        idle_steps = 0
        for level in levels:
            trial = self.trial(_precision(level))
            bar.update()
            is_gain = _CLEAR_RATIO * trial.loss < best.loss
            idle_steps = 0 if is_gain else idle_steps + 1
            if trial.loss < best.loss:
                best = trial
            if trial.loss > _CLEAR_RATIO * best.loss or idle_steps == _IDLE_STEPS:
                break
        return best

    def trial(self, precision: float) -> _Trial:
        fits = self.comm.map(lambda fold: self._fit(fold, precision), self.folds, self._xp)
        outputs = np.concatenate([fit.outputs for fit in fits])
        y = self.samples.y[self.held]
        if self.samples.loss == "squared":
            loss = float(np.mean((outputs - y) ** 2))
        else:
            loss = Classification(y.ravel(), probabilities(outputs)).log_loss + _LOG_LOSS_FLOOR
        return _Trial(precision, fits, outputs, self.comm.decide(loss))

    def _fit(self, fold: _Fold, precision: float) -> _Fit:
        X = self.samples.X
        values: list[float] = []

        def has_levelled_off(_: Network, iteration: Iteration) -> bool:
            values.append(iteration.value)
            return len(values) > _WINDOW and values[-1] > (1 - _LEAST_PROGRESS) * values[-1 - _WINDOW]

        with show_progress(False):
            run = train(
                self.start,
                X[fold.fitted],
                self.samples.y[fold.fitted],
                self.samples.loss,
                weight_decay=precision / len(fold.fitted),
                # Epochs follow a schedule, and gain most at its end.
                callback=None if "epochs" in self.options else has_levelled_off,
                **self.options,
            )
        outputs = outputs_of(run.network, X[fold.held])
        return _Fit(to_host(run.network.parameters), outputs, len(run.history) - 1)

    def leverages(self, trial: _Trial) -> Array:
        """Return h on the held-out rows, each under the posterior of the fit that did not see it."""
        X = self.samples.X

        def of_fold(number: int) -> Array:
            fold = self.folds[number]
            network = self.start.with_parameters(self._xp.asarray(trial.fits[number].parameters))
            with show_progress(False):
                draws = posterior_draws(network, X[fold.fitted], trial.precision, seed=number)
            return leverages(network, draws, X[fold.held])

        return np.concatenate(self.comm.map(of_fold, range(len(self.folds)), self._xp))

    @property
    def _xp(self) -> Any:
        return namespace(self.start.parameters)


def _precision(level: int) -> float:
    return 10 ** (level / 2)


def _with_mean_shifts(preparation: Preparation, errors: Array) -> Preparation:
    """Return the preparation with each logarithmic target raised, to restore a mean and not a median.

    If log y is normal with variance s², the mean of y is the median times exp(s²/2).
    """
    if preparation.target_scales is None:
        return preparation
    scales = []
    for scale, error in zip(preparation.target_scales, errors.T, strict=True):
        if scale.log_from is not None:
            variance = scale.deviation**2 * float(np.mean(error**2))
            scale = replace(scale, log_shift=variance / 2)
        scales.append(scale)
    return replace(preparation, target_scales=scales)


def _calibrated_noise(errors: Array) -> Array:
    """Return the noise at which 95% intervals cover 95% of each column of errors, given at a noise of 1."""
    count = len(errors)
    upper = (1 + COVERAGE) / 2
    if count < _ENOUGH_FOR_A_QUANTILE:
        freedom = count - _FREEDOM_SPENT
        half_width = stdtrit(freedom, upper) * np.sqrt(np.sum(errors**2, axis=0) / freedom)
    else:
        half_width = np.quantile(abs(errors), COVERAGE, axis=0, method="weibull")
    # A constant target leaves no error at all.
    return np.maximum(half_width / ndtri(upper), np.finfo(float).eps)
