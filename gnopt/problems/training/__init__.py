"""``train``: fit a model to data, by Levenberg-Marquardt steps or by epochs of mini-batch steps."""

from gnopt.problems.training.full_steps import TRAINING_VECTORS
from gnopt.problems.training.interface import train
from gnopt.problems.training.loop import EPOCH_VECTORS
from gnopt.problems.training.request import INTERRUPTED, Run

__all__ = ["EPOCH_VECTORS", "INTERRUPTED", "TRAINING_VECTORS", "Run", "train"]
