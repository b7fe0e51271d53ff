"""What a command prints and leaves in its output folder. Only rank 0 does either."""

import os
import platform
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import gnopt
from gnopt.cli.interruption import announce_stop
from gnopt.cli.output import LAST_RECORD, SUPERSEDED, OutputFolder
from gnopt.parallel import Communicator
from gnopt.sharing import shared_folder
from gnopt.threads import thread_count

_LABEL_WIDTH = 13

_PRELIMINARIES = {"read", "set-up", "load"}
"""A failure in these phases is a mistake in the input, which needs no record."""


class Report:
    """Files wait until the end, so that a command that fails leaves earlier results as they were."""

    def __init__(self, command: str, folder: Path, comm: Communicator, xp: Any) -> None:
        self.command = command
        self.folder = folder
        self.comm = comm
        self.xp = xp
        self.settings: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self._output = OutputFolder(folder, command)
        self._started = datetime.now(UTC)
        self._nodes = len(set(comm.gather(socket.gethostname())))
        self._seconds: dict[str, float] = {}
        self._files: dict[str, bytes] = {}
        comm.on_first(self._output.require_writable)

    @property
    def is_interrupted(self) -> bool:
        return self.results.get("status") == "interrupted"

    def say(self, label: str, text: str) -> None:
        if self.comm.rank == 0:
            indented = text.replace("\n", "\n" + " " * _LABEL_WIDTH)
            print(f"{label:<{_LABEL_WIDTH}}{indented}", flush=True)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block, for the record."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] = round(time.perf_counter() - start, 3)

    def attach(self, name: str, content: bytes) -> None:
        """Keep a file, to be written if the command succeeds."""
        self._files[name] = content

    def move_aside(self, name: str) -> None:
        """Make room for a new file in the output folder, without losing the one that has its name."""
        self._say_superseded(self.comm.on_first(lambda: self._output.move_aside([self.folder / name])))

    def _say_superseded(self, moved: list[str]) -> None:
        if moved:
            self.say("superseded", f"{', '.join(moved)} moved to {self.folder / SUPERSEDED}")

    @contextmanager
    def running(self, inputs: Collection[Path] = ()) -> Iterator[None]:
        """Hold the output folder while the block works, and then record its results or its failure.

        ``inputs`` are files that the experiment names, and that must not be lost.
        """
        with shared_folder(self.folder, self.comm), ExitStack() as held:
            self.comm.on_first(lambda: held.enter_context(self._output.held()))
            try:
                yield
            except BaseException as error:
                self._fail(error)
                raise
            self._finish(inputs)
        # The ranks meet, since under srun -K1 the first to leave could cut short what rank 0 does.
        self.comm.anywhere(False)

    def _fail(self, error: BaseException) -> None:
        has_begun_work = any(phase not in _PRELIMINARIES for phase in self._seconds)
        if self.comm.rank == 0 and has_begun_work:
            with suppress(OSError):
                self._output.note_failure(self._record() | {"error": str(error) or type(error).__name__})

    def _finish(self, inputs: Collection[Path]) -> None:
        if self.is_interrupted:
            self.comm.on_first(lambda: self._output.note_interruption(self._record()))
            announce_stop()
        else:
            moved = self.comm.on_first(lambda: self._output.publish(self._files, self._record(), inputs))
            self._say_superseded(moved)
        self.say("time", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in self._seconds.items()))
        self.say("output", f"{os.path.normpath(self.folder)}: {', '.join([*self._files, LAST_RECORD])}")

    def _record(self) -> dict[str, Any]:
        seeds = {}
        for name, section in self.settings.items():
            if isinstance(section, dict) and "seed" in section:
                seeds[name] = section["seed"]
        versions = {"python": platform.python_version(), "gnopt": gnopt.__version__}
        versions |= {name: version(name) for name in ("numpy", "scipy", "numba")}
        versions[self.xp.__name__] = self.xp.__version__
        return {
            "command": self.command,
            "started": self._started.isoformat(timespec="seconds"),
            "settings": self.settings,
            "seeds": seeds,
            "versions": versions,
            "device": "cpu" if self.xp is np else "cuda",
            "ranks": self.comm.size,
            "nodes": self._nodes,
            "threads": thread_count(),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "seconds": self._seconds,
            "bytes_communicated": self.comm.traffic.array_bytes,
            "mpi_calls": self.comm.traffic.calls,
            "mpi_seconds": round(self.comm.traffic.seconds, 3),
            "results": self.results,
        }
