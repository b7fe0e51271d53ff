"""The cost model of docs/scaling.md, and its prediction for the "wide" network on 1,000 ranks.

python experiments/cost_model.py

tests/parallel/cost_model.py and counted_calls.py hold these formulas against what real ranks count.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from gnopt.solvers.grid import grid_width

PANEL_ROWS = 512
BAND_ROWS = 256

SCALARS = 5
"""An iteration agrees on so many inner products, in one call."""


class Messages(NamedTuple):
    """MPI ``calls``, and the ``numbers`` that they sum or broadcast."""

    calls: int
    numbers: float


class Machine(NamedTuple):
    multiply_adds_per_second: float = 1e10
    seconds_per_call: float = 10e-6
    bytes_per_second: float = 1e9

    def seconds(self, messages):
        return messages.calls * self.seconds_per_call + 8 * messages.numbers / self.bytes_per_second


class Network(NamedTuple):
    """Its ``parameters`` p, the multiply-adds c of a ``product`` for one sample, and a row's numbers w."""

    parameters: int
    product: int
    row_numbers: int

    @classmethod
    def of(cls, *widths):
        weights = [inputs * outputs for inputs, outputs in pairwise(widths)]
        biases = sum(widths[1:])
        inputs_and_outputs = sum(widths[:-1]) + biases + len(weights)
        return cls(sum(weights) + biases, 2 * weights[0] + 4 * sum(weights[1:]), inputs_and_outputs)


def total(*parts):
    return Messages(sum(part.calls for part in parts), sum(part.numbers for part in parts))


def inverse_messages(method, p, r, is_refined):
    """Return the messages of P⁻¹v, for p parameters and a preconditioner of r rows."""
    if method == "cg":
        return Messages(0, 0)
    if method in ("diagonal", "kronecker", "units"):
        return Messages(1, p)
    if method == "direct":
        r = p
    if is_refined or method in ("direct", "rows"):
        return Messages(4, p + 4 * r)
    return Messages(2, p + r)


def iteration_messages(method, p, r, is_refined=False):
    """Return the messages of one iteration: for the product, for the scalars, and for P⁻¹v."""
    return total(Messages(2, p + SCALARS), inverse_messages(method, p, r, is_refined))


def block_iteration_calls(method, is_refined=False):
    """Return the calls of an iteration on a block of columns, which also broadcasts its directions."""
    if method in ("diagonal", "kronecker"):  # Their only call is such a broadcast.
        return 4
    return 4 + inverse_messages(method, 0, 0, is_refined).calls


def sweep_messages(order, ranks, panel_rows):
    """Return the messages of a sweep over a triangle's panels, which factorises it or inverts it."""
    panels = math.ceil(order / panel_rows)
    width = grid_width(ranks)
    # A panel's rows travel before their triangular solve, and after it.
    along_columns = Messages(2 * panels, order * (order + panel_rows / 2) / width)
    if width == 1:
        return along_columns
    # Its corner and its columns travel along the grid's rows.
    along_rows = Messages(2 * panels, order * panel_rows + order * (order - panel_rows) / 2 / (ranks / width))
    bands_of_a_rank = 2 * max(1, round(order / (2 * ranks * BAND_ROWS)))
    onto_grid_and_back = Messages(2 + 4 * bands_of_a_rank, order**2 / ranks)
    return total(along_columns, along_rows, onto_grid_and_back)


def sample_messages(w, r, ranks, panel_rows=PANEL_ROWS):
    """Return the messages that build ``"sampled"``: a pilot of half the size, and then the sample."""
    parts = []
    for rows in (r // 2, r):
        scoring_and_drawing = Messages(24, 0)
        gram = Messages(2 * math.ceil(rows / panel_rows), rows * w)
        inverse = sweep_messages(rows, ranks, panel_rows)
        parts += [scoring_and_drawing, gram, inverse]
        for order in (rows // 2, rows):  # The factor of half the Gram matrix gives the floor.
            corners = Messages(math.ceil(order / panel_rows), order * panel_rows)
            parts += [corners, sweep_messages(order, ranks, panel_rows)]
    return total(*parts)


class Prediction(NamedTuple):
    """Seconds on each rank, for work that the ranks divide, for work that all repeat, and for messages."""

    divided: float
    repeated: float
    messages: float

    @property
    def computing(self):
        """The share of the time that goes on divided work."""
        return self.divided / sum(self)


REPEATED_WORK = 200
"""Every rank updates whole vectors. With Python's part, that took as long as so many multiply-adds for each
parameter, on two ranks with next to no samples."""


def predicted_iteration(net, samples, r, ranks, machine):
    """Return the prediction for an iteration with ``"sampled"``, whose solves are refined."""
    p = net.parameters
    divided = (net.product * samples + 2 * r * p + 3 * r**2) / ranks
    rate = machine.multiply_adds_per_second
    messages = machine.seconds(iteration_messages("sampled", p, r, is_refined=True))
    return Prediction(divided / rate, REPEATED_WORK * p / rate, messages)


def predicted_setup(net, samples, r, ranks, machine):
    """Return the prediction for building ``"sampled"``. Its pilot adds a quarter to r², an eighth to r³."""
    scoring = 6 * net.product * samples
    gram = 1.25 * r**2 * net.row_numbers / 2
    factors = 1.125 * r**3 * (1 / 6 + 1 / 6 + 1 / 48)
    corners = 2.25 * r * PANEL_ROWS**2 / 6
    rate = machine.multiply_adds_per_second
    messages = machine.seconds(sample_messages(net.row_numbers, r, ranks))
    return Prediction((scoring + gram + factors) / ranks / rate, corners / rate, messages)


WIDE = Network.of(784, 128, 64, 10)
SAMPLE_COUNTS = (60_000, 600_000, 60_000_000)


def table(ranks=1000, r=16_000):
    """Return the prediction as it stands in the docs."""
    lines = [
        "| Samples | Step | Divided work | Repeated work | MPI | Time spent computing |",
        "|---|---|---|---|---|---|",
    ]
    for step, predicted in [("An iteration", predicted_iteration), ("The set-up", predicted_setup)]:
        for samples in SAMPLE_COUNTS:
            prediction = predicted(WIDE, samples, r, ranks, Machine())
            times = " | ".join(f"{1000 * seconds:,.1f} ms" for seconds in prediction)
            lines.append(f"| {samples:,} | {step} | {times} | {prediction.computing:.0%} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
