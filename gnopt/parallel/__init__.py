"""The one wrapper around MPI. Serial use never imports mpi4py.

Each rank (an MPI process) holds some of the samples, and all ranks run the same code. A call is *collective*
if every rank must make it. With one rank, each method here does the obvious serial thing.

Three of them serve most algorithms. ``validating`` checks a public function's arguments, ``sum_of`` adds the
ranks' terms, and ``decide`` makes all ranks take the same branch. The first two also see to it that an error
on one rank is raised on all, where it would otherwise leave the others waiting for ever.

An iteration uses only ``sum``, ``sum_of``, ``broadcast``, ``anywhere`` and ``largest``. Each is one MPI call,
whose time grows at most as the logarithm of the ranks. ``gather``, ``join`` and ``exchange`` take something
from every rank, and are for setting up.

Ranks that branch differently would wait for ever too, so one rule holds at the seams: what ``Objective``,
``Matrix``, ``WholeJacobian``, ``Approximation`` and ``Inverse`` return is the same on every rank, to the bit,
unless its docstring says otherwise. MPI requires that of a sum, and entrywise arithmetic and NumPy's sums on
the host keep it so. BLAS, LAPACK, logarithms and a device's sums do not, since they round differently with
other threads or processors. Their results must be agreed before they steer a branch or enter a product with
K: by ``cg.DampedMatrix``, by ``Objective.inner_product``, or else by ``decide`` or ``broadcast``.
"""

from gnopt.parallel.collectives import Communicator
from gnopt.parallel.startup import communicator
from gnopt.parallel.wire import Traffic, mpi

__all__ = ["Communicator", "Traffic", "communicator", "mpi"]
