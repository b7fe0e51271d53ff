"""What a command prints and leaves in its output folder. Only rank 0 does either."""

import os
import platform
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import gnopt
from gnopt.errors import InputError
from gnopt.parallel import Communicator
from gnopt.storage import write_bytes, write_document
from gnopt.threads import thread_count


class Report:
    """Files wait for ``finish``, so that a command that fails leaves earlier results as they were."""

    def __init__(
        self, command: str, folder: Path, settings: dict[str, Any], comm: Communicator, xp: Any
    ) -> None:
        self.folder, self.comm, self.xp = folder, comm, xp
        self.results: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        self._files: dict[str, bytes] = {}
        self._record = {
            "command": command,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "settings": settings,
            "seeds": {
                name: section["seed"]
                for name, section in settings.items()
                if isinstance(section, dict) and "seed" in section
            },
            "versions": {"python": platform.python_version(), "gnopt": gnopt.__version__}
            | {name: version(name) for name in ("numpy", "scipy", "numba")}
            | {xp.__name__: xp.__version__},
            "device": "cpu" if xp is np else "cuda",
            "ranks": comm.size,
            "nodes": len(set(comm.gather(socket.gethostname()))),
            "threads": thread_count(),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        existing = nearest_existing(folder)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(
                f"the output cannot go to {folder}: {existing} is not a folder that can be written"
            )

    def say(self, label: str, text: str) -> None:
        if self.comm.rank == 0:
            print(f"{label:<13}{text}".replace("\n", "\n" + " " * 13), flush=True)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] = round(time.perf_counter() - start, 3)

    def attach(self, name: str, content: bytes) -> None:
        self._files[name] = content

    def fail(self, error: BaseException) -> None:
        """Once the work has begun, a failure leaves a record too, beside the last success's."""
        if self.comm.rank == 0 and set(self._seconds) - {"read", "set-up"}:
            with suppress(OSError):
                self._write_record("failure.json", error=str(error) or type(error).__name__)

    def finish(self) -> None:
        with self.comm.together():
            if self.comm.rank == 0:
                self.folder.mkdir(parents=True, exist_ok=True)
                for name, content in self._files.items():
                    write_bytes(self.folder / name, content)
                self._write_record("run.json")
                (self.folder / "failure.json").unlink(missing_ok=True)
        self.say("time", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in self._seconds.items()))
        self.say("output", f"{os.path.normpath(self.folder)}: {', '.join([*self._files, 'run.json'])}")
        self.comm.gather(None)  # Under srun -K1, the first rank to leave could cut that output short.

    def _write_record(self, name: str, **more: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        outcome = {
            "seconds": self._seconds,
            "bytes_communicated": self.comm.array_bytes,
            "results": self.results,
        }
        write_document(self.folder / name, "gnopt-run", 1, self._record | outcome | more)


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
