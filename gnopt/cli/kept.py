"""An approximation that a command leaves in its output folder, so that its next run need not build it."""

import os
from contextlib import suppress
from typing import Any

from gnopt.checks import format_bytes
from gnopt.cli.report import Report
from gnopt.errors import BudgetError, FormatError
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.saved.file import load_approximation, read_header, save_approximation
from gnopt.storage import is_present


class KeptApproximation:
    """The file ``name``, for the approximation of K that ``settings`` ask for. Its methods are collective.

    It only saves time, so no trouble with it stops a command. Unless ``is_wanted``, it does nothing.
    """

    def __init__(
        self, report: Report, name: str, K: Matrix, settings: dict[str, Any], is_wanted: bool
    ) -> None:
        self.report = report
        self.name = name
        self.path = report.folder / name
        self.K = K
        self.settings = settings
        self.is_wanted = is_wanted

    def reused(self) -> Approximation | None:
        """Return the saved approximation if there is one for this K and these settings, and say so."""
        if not self.is_wanted or not self._is_present():
            return None
        try:
            P = self._loaded()
        except (FormatError, BudgetError, OSError) as error:
            self.report.say("rebuilding", str(error))
            return None
        self.report.say("reused", f"the {P.method} approximation in {os.path.normpath(self.path)}")
        self.report.results.setdefault("reused", []).append(self.name)
        return P

    def save(self, P: Approximation) -> None:
        if not self.is_wanted or P.built_by.is_identity:
            return
        try:
            self.report.comm.on_first(lambda: self.path.parent.mkdir(exist_ok=True))
            if self._is_present() and not self._is_from_a_command():
                self.report.move_aside(self.name)
            save_approximation(P, self.path, self.settings)
        except (BudgetError, OSError) as error:
            self.report.say("not saved", str(error))
            return
        size = format_bytes(self.report.comm.on_first(lambda: os.path.getsize(self.path)))
        self.report.say("saved", f"the {P.method} approximation ({size}) in {os.path.normpath(self.path)}")

    def _is_present(self) -> bool:
        return self.report.comm.on_first(lambda: is_present(self.path))

    def _loaded(self) -> Approximation:
        saved = read_header(self.path, self.report.comm).settings
        if saved is None:
            raise FormatError(f"{self.path} was not saved by a command; to use it, set solve.approximation")
        changed = " and ".join(key for key, value in self.settings.items() if saved.get(key) != value)
        if changed:
            raise FormatError(
                f"the approximation in {self.path} is stale: it was built with another {changed}"
            )
        return load_approximation(self.path, expect=self.K)

    def _is_from_a_command(self) -> bool:
        """Return whether a command wrote the file. Any other may be the user's only copy."""
        with suppress(FormatError, OSError):
            return read_header(self.path, self.report.comm).settings is not None
        return False
