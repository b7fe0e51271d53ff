"""A command's ranks: starting them, and ending them all with one message."""

import importlib
import sys
import time

from gnopt import launcher
from gnopt.parallel import communicator, mpi
from gnopt.threads import limit_threads

_GRACE_SECONDS = 2


class Job:
    """All the ranks that a launcher started, or this process alone, without loading MPI."""

    def __init__(self) -> None:
        if (size := launcher.launched()[0]) > 1:
            _start()
        else:
            limit_threads(launcher.allotted_threads(1, 1))
        self.comm = communicator(mpi().COMM_WORLD if size > 1 else None)
        self._failures = mpi().COMM_WORLD.Dup() if self.comm.size > 1 else None

    def fail(self, message: str) -> None:
        """Print the message, once if all ranks fail together. Otherwise end them, or they would hang."""
        alone = False
        if self._failures is not None:
            everyone, deadline = (
                self._failures.Ibarrier(),
                time.monotonic() + _GRACE_SECONDS + self.comm.rank / self.comm.size,
            )
            while (alone := not everyone.Test()) and time.monotonic() < deadline:
                time.sleep(0.01)
        if alone or self.comm.rank == 0:
            print(message + (f" (on rank {self.comm.rank})" if alone else ""), file=sys.stderr, flush=True)
        if alone:
            time.sleep(0.2)  # The launcher drops output that it has not yet forwarded.
            mpi().COMM_WORLD.Abort(1)
        if self._failures is not None:
            self._failures.Barrier()  # Under srun -K1, the first rank to leave ends the one that reports.


def _start() -> None:
    """Start MPI. Under the wrong launcher that aborts with no useful word, so the remedy goes out first."""
    importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
    library = mpi().Get_library_version()
    if not mpi().Is_initialized():
        if not launcher.suits(library):
            if launcher.launched()[1] == 0:
                name = " ".join(library.split()[:3]).rstrip(",")
                print(
                    f"gnopt: this launcher seldom suits {name}; if MPI fails to start, {launcher.REMEDY}",
                    file=sys.stderr,
                    flush=True,
                )
            time.sleep(_GRACE_SECONDS)
        mpi().Init_thread(mpi().THREAD_FUNNELED)
