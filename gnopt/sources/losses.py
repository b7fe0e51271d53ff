"""What a user's ``loss`` argument means for a model, as far as a few samples show."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array, placed
from gnopt.errors import InputError
from gnopt.losses import CrossEntropy, Loss, TokenCrossEntropy
from gnopt.losses.standard import as_loss
from gnopt.losses.tokens import class_axis

EXAMINED_SAMPLES = 3
"""Enough to tell a batch from a part of it, and from an axis that happens to have length 2."""


def _never(loss: TokenCrossEntropy) -> bool:
    return False


@dataclass(frozen=True)
class Example:
    """A model's outputs on a few samples, and the targets as the user gave them.

    A module may suggest the ``likely_axis`` of its classes, and tell whether it ``shifts`` its labels.
    Unless the job ``needs_curvature`` of the loss, any function that has a gradient will do.
    """

    outputs: Array
    targets: Array | None
    likely_axis: int | None = None
    shifts: Callable[[TokenCrossEntropy], bool] = _never
    needs_curvature: bool = True

    def mapped(self, function: Callable[[Array], Array]) -> "Example":
        targets = None if self.targets is None else function(self.targets)
        return replace(self, outputs=function(self.outputs), targets=targets)

    def laid_out(self, loss: TokenCrossEntropy, usual_axis: int | None = None) -> TokenCrossEntropy:
        """Return the loss with this model's axis and shift."""
        axis = class_axis(self.outputs.shape, self.targets, self.likely_axis or usual_axis)
        loss = replace(loss, axis=axis, has_diagonal_root=self.outputs.ndim == 2)
        loss.check_outputs(self.outputs.shape)
        return replace(loss, shift=self.shifts(loss))


def fitted_loss(loss: Any, example: Example) -> Loss:
    """Return the loss as an object of gnopt's, which later changes to the user's cannot reach."""
    if callable(loss) and not isinstance(loss, Loss) and "torch" in sys.modules:
        from gnopt.sources.pytorch.losses.objects import translated_loss  # It imports PyTorch.

        return translated_loss(loss, example)
    loss = as_loss(loss)
    # Any label might be left out. ``Model.reduced`` goes back to the plain loss if none is.
    if type(loss) is CrossEntropy and (example.targets is not None or example.outputs.ndim > 2):
        return example.laid_out(TokenCrossEntropy(is_named=True))
    return loss


def targets_for(loss: Loss, y: Any, output_shape: tuple[int, ...], xp: Any, mask: Any = None) -> Array | None:
    """Return the targets as the loss wants them. Without labels, all positions count, or those in a mask."""
    if y is not None:
        return placed(loss.checked_targets(y, output_shape), xp, "y")
    if not loss.needs_targets:
        return None
    if not isinstance(loss, TokenCrossEntropy) or loss.class_weights is not None:
        raise InputError(f"the Hessian of {loss} depends on the targets; give y")
    shape = (output_shape[0], *loss.positions(output_shape).shape)
    if mask is None or np.shape(mask) != shape:
        return xp.ones(shape, bool)
    return xp.asarray(mask != 0)
