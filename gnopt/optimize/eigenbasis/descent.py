"""Adam in the eigenbasis of each layer's Kronecker factors, with step sizes that need no tuning.

A layer's gradient G is a grid of units × inputs. Near a fit, the covariance of a batch's gradient is
proportional to the Gauss-Newton matrix, so the running means of GGᵀ and GᵀG estimate its two Kronecker
factors. In their eigenvectors U and V, the curvature is nearly diagonal. A step is

    Z = UᵀGV,    m = mean of Z,    v = mean of Z²,    W ← W − η·U (m / (√v + damping)) Vᵀ.

This follows Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam", 2024. Long sides keep only
their leading eigenvectors (``basis``), η is automatic (``pace``), and a divergence is undone (``guard``).

What steers a step is kept in Python's numbers. It comes from a device in one transfer, before the step's
work is queued, so the sums over the moments are those of the step before.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import positive_number, whole_number
from gnopt.errors import FormatError, InputError
from gnopt.optimize.eigenbasis import guard, pace
from gnopt.optimize.eigenbasis.arrays import arrays_for, host_copy
from gnopt.optimize.eigenbasis.blocks import make_blocks
from gnopt.optimize.eigenbasis.owners import Owners
from gnopt.optimize.eigenbasis.pace import Stride, default_batch_size
from gnopt.optimize.eigenbasis.trend import Trend
from gnopt.parallel import communicator

__all__ = ["Descent", "default_batch_size"]

STATE_VERSION = 1

REFRESH_PERIOD = 10
"""Steps between updates of the bases. 10 beat 20 on the transformer and on a regression."""

SKETCH_PERIOD = 2
"""Steps between the gradients that join the sketches, each at a quarter of the cost of a step."""

RESTORE_PERIOD = 20
"""Steps between restore points, whose copies then cost little. A short run takes one every tenth of it."""


@dataclasses.dataclass
class _Clock:
    """``unit`` is the first gradient's norm. Gradients are divided by it, so their squares fit float32."""

    steps_taken: int = 0
    sound_steps: int = 0
    unit: float = 0.0
    shrinkage_due: float = 0.0


class Descent:
    """Takes ``steps`` mini-batch steps on NumPy's, CuPy's or PyTorch's arrays, which it updates in place.

    A weight has its units along its first axis, and its bias comes next in the list. ``rate`` multiplies the
    automatic step size, and may be changed between steps. If ``steps`` is None, the run has no planned end,
    and its steps do not fall to zero.

    With ``comm``, all ranks pass the same gradients and divide the layers' work (``owners``). ``step`` then
    makes two MPI calls, and ``state`` is collective too. ``last_loss`` is the latest step's, as on rank 0.
    """

    def __init__(
        self, parameters: Sequence[Any], steps: int | None, *, rate: float = 1.0, comm: Any = None
    ) -> None:
        self.steps = steps
        self._schedule = pace.Schedule(pace.LONG_RUN, has_end=False)
        if steps is not None:
            self._schedule = pace.Schedule(whole_number(steps, "steps"), has_end=True)
        self.rate = positive_number(rate, "rate")
        self.last_loss: float | None = None
        self._arrays = arrays = arrays_for(list(parameters))
        self._parameters = [arrays.adopt(parameter) for parameter in parameters]
        # Half precision would round most steps away, so they go to a copy in the working precision.
        self._copies = {
            index: arrays.copy(parameter)
            for index, parameter in enumerate(self._parameters)
            if parameter.itemsize < 4
        }
        self._weights = [self._copies.get(index, value) for index, value in enumerate(self._parameters)]
        self._starts = [arrays.copy(weight) for weight in self._weights]
        self._blocks = make_blocks(arrays, [tuple(weight.shape) for weight in self._weights])
        self._owners = Owners([block.size for block in self._blocks], arrays, communicator(comm))

        self._clock = _Clock()
        self._trend = Trend()
        self._guard = guard.Guard()
        self._strides = [Stride(scale) for scale in self._starting_scales()]
        self._unread: dict[int, Any] = {}
        self._sound_arrays = {name: arrays.copy(array) for name, array in self._restorable().items()}
        self._sound_records = _copied([self._trend, *self._strides])

    @property
    def steps_taken(self) -> int:
        """The number of calls of ``step`` so far, with those that were undone."""
        return self._clock.steps_taken

    @property
    def sound_steps(self) -> int:
        """``steps_taken`` after the last step that took a restore point, of the parameters before it."""
        return self._clock.sound_steps

    def step(
        self, gradients: Sequence[Any], loss: float | None = None, factors: Sequence[float] | None = None
    ) -> bool:
        """Step along one batch's gradients, which are left as they are. None marks a frozen parameter.

        ``factors`` multiply each parameter's step, as an outside schedule would.
        Return False if the run had diverged, and the parameters were put back to the restore point instead.
        Raise a ``ConvergenceError``, with the parameters put back, if ever smaller steps do not help.
        """
        gradients = self._checked(gradients)
        if factors is None:
            factors = [1.0] * len(gradients)
        if len(factors) != len(gradients) or not all(0 <= factor < math.inf for factor in factors):
            raise InputError("each parameter needs one finite factor on its step, which is not negative")
        moving = {
            index: float(factor)
            for index, factor in enumerate(factors)
            if factor > 0 and gradients[index] is not None
        }
        norm = self._read_measures([gradient for gradient in gradients if gradient is not None])
        if loss is None:
            (norm,) = self._agree_on(norm)
        else:
            norm, loss = self._agree_on(norm, float(loss))
        self.last_loss = loss
        self._clock.steps_taken += 1

        cause = self._divergence(norm, loss)
        if cause is not None:
            self._restore()
            self._guard.back_off(self.steps_taken, cause)
            return False
        if self._needs_restore_point(loss):
            self._take_restore_point()

        clipping = guard.clipping(self._trend, norm)
        if loss is not None:
            loss = min(loss, guard.loss_ceiling(self._trend))
        if not self._clock.unit:
            self._clock.unit = norm
        if self._clock.unit:
            self._trend.add(clipping * norm, loss)
            self._move(gradients, clipping / self._clock.unit, moving, has_loss=loss is not None)
            self._publish()
        return True

    def state(self) -> dict[str, Array]:
        """Return NumPy copies of all that resuming needs to be exact, but for the parameters themselves."""
        self._read_measures([])
        self._agree_on()
        self._owners.spread([self._kept_by_owner(position) for position in range(len(self._blocks))])
        state = {name: host_copy(array) for name, array in self._saved_arrays().items()}
        for name, record in self._saved_records().items():
            state[name] = np.array(dataclasses.astuple(record), float)
        state["version"] = np.array([STATE_VERSION])
        return state

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Carry on from a ``state``, in any library's arrays. The caller puts back the parameters."""
        if "version" not in state or host_copy(state["version"]).tolist() != [STATE_VERSION]:
            raise FormatError(f"the optimiser's state is not of version {STATE_VERSION}")
        arrays = self._saved_arrays()
        records = self._saved_records()
        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        shapes |= {name: (len(dataclasses.fields(record)),) for name, record in records.items()}
        for name in sorted((shapes.keys() | state.keys()) - {"version"}):
            if name not in state or tuple(state[name].shape) != shapes.get(name):
                raise FormatError(f"the optimiser's state is for other parameters: {name!r} does not match")

        self._unread = {}
        for name, array in arrays.items():
            array[...] = self._arrays.adopt(state[name])
        for name, record in records.items():
            for field, value in zip(dataclasses.fields(record), state[name].tolist(), strict=True):
                kind: Any = field.type
                setattr(record, field.name, kind(value))

    # Measuring

    def _checked(self, gradients: Sequence[Any]) -> list[Any]:
        if len(gradients) != len(self._weights):
            raise InputError(f"there are {len(self._weights)} parameters, but {len(gradients)} gradients")
        checked = list(gradients)
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            shape = tuple(self._weights[index].shape)
            if tuple(gradient.shape) != shape:
                raise InputError(f"gradient {index} has the shape {tuple(gradient.shape)}, not {shape}")
            checked[index] = self._arrays.adopt(gradient)
        return checked

    def _starting_scales(self) -> list[float]:
        norms = self._arrays.read(self._arrays.norms(self._starts))
        if not math.isfinite(sum(norms)):
            raise InputError("the starting parameters are not all finite")
        scales: list[float] = []
        for block in self._blocks:
            if block.bases:
                weight = min(block.slots)
                scales.append(pace.layer_scale(norms[weight], tuple(self._weights[weight].shape)))
            else:
                norm = math.hypot(*(norms[index] for index in block.slots))
                scales.append(pace.entrywise_scale(scales, norm / math.sqrt(block.size)))
        return scales

    def _read_measures(self, gradients: list[Array]) -> float:
        """Return the gradients' norm, and bring the strides up to date with what the last step measured."""
        numbers = iter(self._arrays.read([*self._unread.values(), *self._arrays.norms(gradients)]))
        for position in self._unread:
            self._strides[position].noise = next(numbers)
        self._unread = {}
        return math.hypot(*numbers)

    def _agree_on(self, *numbers: float) -> list[float]:
        """Return rank 0's numbers. The same call gives each stride the noise that its owner measured."""
        agreed = self._owners.agreed_numbers(list(numbers), [stride.noise for stride in self._strides])
        for stride, noise in zip(self._strides, agreed[len(numbers) :], strict=True):
            stride.noise = noise
        return agreed[: len(numbers)]

    # Moving

    def _move(self, gradients: list[Any], factor: float, moving: dict[int, float], has_loss: bool) -> None:
        """Take the step for factor·gradients. ``moving`` has each moving parameter's own factor."""
        active = [
            position
            for position, block in enumerate(self._blocks)
            if any(gradients[index] is not None for index in block.slots)
        ]
        for position in active:
            if not self._strides[position].noise:
                self._strides[position].noise = self._blocks[position].start(gradients, factor)

        rate, may_grow = self._choose_rate(active, has_loss)
        may_grow &= max(moving.values(), default=0) > pace.HELD_SHORT
        mean_memory, square_memory = self._schedule.memories()
        mean_weight = self._trend.weight(mean_memory)
        square_weight = self._trend.weight(square_memory)
        count = self._trend.count
        is_early = count < REFRESH_PERIOD  # The bases rest on few gradients, and each one turns them.
        learn = is_early or count % SKETCH_PERIOD == 0
        refresh = count > 1 and (is_early or count % REFRESH_PERIOD == 0)

        for position in filter(self._owners.is_own, active):
            block = self._blocks[position]
            stride = self._strides[position]
            # Each divergence also raises the damping, which turns the step towards the plain gradient.
            relative_damping = min(pace.DAMPING / self._guard.trust**3, 1)
            damping = relative_damping * stride.noise / block.size
            settings = pace.entrywise_settings(mean_weight, square_weight, damping, may_grow)
            self._unread[position] = block.find_direction(gradients, factor, settings, learn)
            for index, direction in block.slots.items():
                if index in moving:
                    step_size = rate * stride.scale * moving[index]
                    self._arrays.add_scaled(self._weights[index], direction, -step_size)
            if refresh:
                block.refresh()
        if refresh:
            self._shrink(moving)

    def _choose_rate(self, active: list[int], has_loss: bool) -> tuple[float, bool]:
        """Return this step's size over a block's scale, and whether boosts may grow. Note the shrinkage."""
        peak = self._schedule.peak_rate()
        wanted = self.rate * self._guard.trust
        may_grow = wanted > pace.HELD_SHORT and self._schedule.is_at_speed(self.steps_taken)
        cap = pace.BLIND_CAP
        if has_loss:
            strides = [self._strides[position] for position in active]
            noise = peak * self._clock.unit * sum(stride.scale * stride.noise for stride in strides)
            cap = pace.noise_cap(noise, self._trend)
            may_grow &= noise < pace.QUIET * self._trend.loss_size()

        fraction = wanted * cap * self._schedule.factor(self.steps_taken)
        self._clock.shrinkage_due += fraction * self._schedule.shrinkage(self.steps_taken)
        return peak * fraction, may_grow

    def _shrink(self, moving: dict[int, float]) -> None:
        """Pull the weights towards their start, which unlike zero keeps what a trained model knows."""
        for index, factor in moving.items():
            weight = self._weights[index]
            pull = -math.expm1(-factor * self._clock.shrinkage_due)
            if pull > 0 and weight.ndim > 1:
                self._arrays.add_scaled(weight, self._starts[index] - weight, pull)
        self._clock.shrinkage_due = 0.0

    def _publish(self) -> None:
        """Bring the caller's parameters up to date, with the steps that other ranks took."""
        self._owners.spread([[self._weights[index] for index in block.slots] for block in self._blocks])
        for index, copy in self._copies.items():
            self._parameters[index][...] = copy

    # Undoing

    def _divergence(self, norm: float, loss: float | None) -> str | None:
        """Return what is wrong with the loss or the gradient, if the run must go back."""
        if not guard.is_finite(norm, loss):
            return "not finite"
        has_just_restored = self._guard.has_just_restored
        self._guard.has_just_restored = False
        if not guard.is_wild(self._trend, norm, loss):
            self._guard.wild_batches = 0
            return None
        if has_just_restored:
            self._trend = Trend()
            return None
        self._guard.wild_batches += 1
        # No batch comes after the last one to show whether it was only an outlier.
        if self._guard.wild_batches > 1 or self.steps_taken == self.steps:
            return "exploding"
        return None

    def _needs_restore_point(self, loss: float | None) -> bool:
        """Return whether one is due, and the batch vouches for the parameters that it was run on."""
        if self.steps_taken - self.sound_steps < min(RESTORE_PERIOD, self._schedule.steps / 10):
            return False
        if self._guard.wild_batches:
            return False
        return loss is None or loss <= self._trend.loss + self._trend.loss_size()

    def _take_restore_point(self) -> None:
        for name, array in self._restorable().items():
            self._sound_arrays[name][...] = array
        self._sound_records = _copied([self._trend, *self._strides])
        self._clock.sound_steps = self.steps_taken
        self._guard.recover()

    def _restore(self) -> None:
        """Go back to the restore point, without the momentum that led away from it."""
        for name, array in self._restorable().items():
            array[...] = self._sound_arrays[name]
        for block in self._blocks:
            block.mean[...] = 0
        self._trend, *self._strides = _copied(self._sound_records)
        self._publish()

    # What is kept, by name

    def _curvature(self) -> dict[str, Array]:
        return {
            f"block.{position}.{name}": array
            for position, block in enumerate(self._blocks)
            for name, array in block.curvature().items()
        }

    def _kept_by_owner(self, position: int) -> list[Array]:
        """Return the arrays of a block that are out of date on all other ranks."""
        block = self._blocks[position]
        curvature = block.curvature()
        sound = [self._sound_arrays[f"block.{position}.{name}"] for name in curvature]
        return [block.mean, *curvature.values(), *sound]

    def _restorable(self) -> dict[str, Array]:
        return self._curvature() | _numbered("weight", self._weights)

    def _saved_arrays(self) -> dict[str, Array]:
        named = self._curvature() | _numbered("start", self._starts)
        named |= _numbered("mean", [block.mean for block in self._blocks])
        named |= {f"weight.{index}": copy for index, copy in self._copies.items()}
        return named | {f"sound.{name}": array for name, array in self._sound_arrays.items()}

    def _saved_records(self) -> dict[str, Any]:
        named = {"clock": self._clock, "trend": self._trend, "guard": self._guard}
        return named | _numbered("stride", self._strides) | _numbered("sound.record", self._sound_records)


def _numbered(prefix: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}.{index}": value for index, value in enumerate(values)}


def _copied(records: list[Any]) -> list[Any]:
    return [dataclasses.replace(record) for record in records]
