"""What the loop over epochs asks of a model and its samples."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from gnopt.backend import Array
from gnopt.problems.checkpoint import Checkpoint


class Learner(ABC):
    """A private copy of the user's model, with this rank's samples.

    The loop changes ``parameters`` in place. They are NumPy's, CuPy's or PyTorch's arrays, in the order of
    the flat vector, and a weight's units lie along its first axis. No loss here includes the weight decay.
    Every rank calls each method, and gets the same result to the bit.
    """

    parameters: list[Any]
    steps_per_epoch: int

    has_own_threads = False
    """Whether ``gradients`` runs on gnopt's threads. BLAS's would spin beside them, and must not wake."""

    @abstractmethod
    def gradients(self, step: int) -> tuple[float | None, list[Any]]:
        """Return the mean loss on a mini-batch of all ranks, and its gradient in each of the parameters.

        ``step`` counts from 0 through all epochs. It rises by one with each call, and a resumed run starts
        at any. A gradient is None if it is zero, and the loss is None if no target of the batch counts.
        """

    @abstractmethod
    def mean_loss(self) -> float:
        """Return the mean loss of ``model()`` on all the samples, with no effect on later steps."""

    @abstractmethod
    def validation_loss(self) -> float:
        """Return the same on the validation data. It is called only if there are any."""

    @abstractmethod
    def model(self) -> Any:
        """Return a copy of the model as it is, for the user to keep."""

    @abstractmethod
    def flat_parameters(self) -> Array:
        """Return a copy of the parameters as one vector on the host."""

    @abstractmethod
    def load_parameters(self, flat: Array) -> None:
        """Copy such a vector into ``parameters``."""

    @abstractmethod
    def checkpoint(self, path: Path, settings: dict[str, str]) -> Checkpoint:
        """Return the run's file. Its origin has the settings, and hashes of the model, data and loss.

        It is called before the first step, and only if the user wants a checkpoint.
        """

    def spot_check(self) -> str | None:
        """Return a quick hash of samples that the user could change unnoticed, if there are such."""
        return None

    def stepping(self) -> AbstractContextManager[None]:
        """Return a context for a stretch of steps, with no callback or checkpoint between them."""
        return nullcontext()

    def buffers(self) -> dict[str, Array]:
        """Return copies, on the host and by name, of the model's other numbers that training changes."""
        return {}

    def load_buffers(self, buffers: dict[str, Array]) -> None:
        """Go back to what ``buffers`` returned."""
        return None

    def state(self) -> dict[str, Array]:
        """Return, on the host, whatever else the next steps depend on, such as a generator's state."""
        return {}

    def load_state(self, state: dict[str, Array]) -> None:
        """Go on from what ``state`` returned, perhaps on another number of ranks."""
        return None
