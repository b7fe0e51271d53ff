"""Jacobians of long loops over scalars and tiny arrays, at compiled speed.

In such a graph NumPy's overhead is all of the cost. So ``expansion`` spells it out as a tape of instructions
on single numbers, ``interpreter`` has the kernels that run any such tape, and ``tape`` gives the Jacobian.
"""

from gnopt.autodiff.scalars.tape import ScalarTape, scalar_tape

__all__ = ["ScalarTape", "scalar_tape"]
