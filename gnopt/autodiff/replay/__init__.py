"""A function's whole Jacobian at many points, from one trace.

The trace is differentiated once, in forward mode, for all parameters together. Which parameters each entry
depends on is worked out then. What remains for each point is a straight line of NumPy calls on the partial
derivatives that are not structurally zero.

- ``tape`` collects those calls and simplifies them, and ``program`` runs them.
- ``tangents`` holds the derivative of one array by all parameters. Its parts are ``lanes`` and ``patches``.
- ``linear_maps`` says what each linear primitive does to such a tangent, with ``moves``, ``sums`` and
  ``matrix_maps``.
- ``forward`` reduces every other primitive to those, by its own derivative rule.
- ``forms`` puts the result together as a dense or a sparse matrix, and ``plan`` is the whole.
- ``forgetting`` keeps the trace itself small on long data.
"""

from gnopt.autodiff.replay.forms import Replayed, with_entries
from gnopt.autodiff.replay.plan import JacobianPlan, PlanOnData, Replay, structure_of
from gnopt.autodiff.replay.tape import TooDense

__all__ = ["JacobianPlan", "PlanOnData", "Replay", "Replayed", "TooDense", "structure_of", "with_entries"]
