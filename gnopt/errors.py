"""The exceptions that gnopt raises on purpose. Each message names the cause in one line."""

from typing import Any


class GnoptError(Exception):
    """Base class of every error below."""


class InputError(GnoptError, ValueError):
    """An argument, array or setting is not acceptable."""


class FormatError(GnoptError, ValueError):
    """A file or store is damaged, incomplete, of an unknown version, or not the one expected."""


class DamagedError(FormatError):
    """A document cannot be parsed at all, as when it is cut short."""


class BudgetError(GnoptError, MemoryError):
    """A job cannot fit in its memory budget or on the disk. The message gives the size it needs."""


class TracingError(GnoptError, TypeError):
    """A function did something to a traced value that has no derivative rule."""


class DerivativeError(GnoptError, AssertionError):
    """A derivative disagrees with finite differences or with its own transpose."""


class ParallelError(GnoptError, RuntimeError):
    """MPI is missing or mismatched."""


class DeviceError(GnoptError, RuntimeError):
    """A GPU was asked for, but CuPy or the device is missing."""


class ConvergenceError(GnoptError, RuntimeError):
    """An iteration missed its tolerance. ``solution`` holds the best result it reached."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
