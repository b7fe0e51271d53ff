"""A command's ranks: starting them, and ending them all with one message."""

import importlib
import sys
import time
from typing import Any

from gnopt import launcher
from gnopt.parallel import communicator, mpi
from gnopt.threads import limit_threads

GRACE_SECONDS = 2
"""How long ranks wait for one another to fail, or for the first to speak."""

_FORWARDING_SECONDS = 0.2
"""A launcher drops the output that it has not yet forwarded when the job is aborted."""


class Job:
    """All the ranks that a launcher started, or this process alone, without loading MPI."""

    def __init__(self) -> None:
        world = None
        if launcher.launched()[0] > 1:
            _start_mpi()
            world = mpi().COMM_WORLD
        else:
            limit_threads(launcher.allotted_threads(1, 1))
        self.comm = communicator(world)
        # Failing ranks meet on a communicator of their own, where no unfinished call can match theirs.
        self._failures: Any = None
        if world is not None:
            self._failures = world.Dup()

    def fail(self, message: str) -> None:
        """Print the message, once if all ranks fail together. Otherwise end them, or they would hang."""
        if self.comm.size > 1 and not self._have_all_failed():
            print(f"{message} (on rank {self.comm.rank})", file=sys.stderr, flush=True)
            time.sleep(_FORWARDING_SECONDS)
            mpi().COMM_WORLD.Abort(1)
        if self.comm.rank == 0:
            print(message, file=sys.stderr, flush=True)
        if self.comm.size > 1:
            self._failures.Barrier()  # Under srun -K1, the first rank to leave ends the one that reports.

    def _have_all_failed(self) -> bool:
        """Wait a short while for the other ranks to call this too."""
        everyone = self._failures.Ibarrier()
        # The deadlines are staggered, so that of several failing ranks only the lowest speaks.
        deadline = time.monotonic() + GRACE_SECONDS + self.comm.rank / self.comm.size
        while not everyone.Test():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True


def _start_mpi() -> None:
    """Under the wrong launcher, MPI aborts with no useful word. So the remedy goes out first."""
    importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
    library = mpi().Get_library_version()
    if mpi().Is_initialized():
        return
    if not launcher.suits(library):
        if launcher.launched()[1] == 0:
            name = " ".join(library.split()[:3]).rstrip(",")
            warning = f"gnopt: this launcher seldom suits {name}; if MPI fails to start, {launcher.REMEDY}"
            print(warning, file=sys.stderr, flush=True)
        time.sleep(GRACE_SECONDS)
    launcher.choose_network(library)
    mpi().Init_thread(mpi().THREAD_FUNNELED)
