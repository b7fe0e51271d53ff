"""A scaling study's printed table, its file and its plot. Each kind is judged against its fewest ranks."""

from dataclasses import asdict
from typing import Any

from gnopt.checks import format_bytes
from gnopt.cli.dry_run import counted_ranks
from gnopt.cli.plots import png
from gnopt.cli.scaling.timing import Timing
from gnopt.text.writing import csv_bytes

Timings = dict[str, list[Timing]]
"""For "strong" and for "weak", by increasing ranks."""

_COLUMNS = "{:>5} {:>10}  {:<12} {:>10} {:>8} {:>8} | {:>9} {:>10} {:>6} {:>5} {:>8}"

HEADING = "\n".join(
    [
        f"{'':<60}| an iteration",
        _COLUMNS.format(
            *("ranks", "samples", "method", "iterations", "solve", "set-up"),
            *("time", "efficiency", "in MPI", "calls", "bytes"),
        ),
    ]
)

_PARTS = {"solve_seconds": "whole solve", "set_up_seconds": "set-up", "iteration_seconds": "an iteration"}

_LEAST_SET_UP_SHARE = 0.05
"""The set-up is a difference of two times. Below this share of the solve it is noise, and is not drawn."""

_LEAST_TICK_RATIO = 1.3
"""The labels of closer counts, such as 64 and 72, would overlap."""


def efficiency(kind: str, timing: Timing, first: Timing, part: str) -> float:
    """Return ideal / measured time. Ideally the ``first``'s time stays, or in strong scaling is divided."""
    ideal: float = getattr(first, part)
    if kind == "strong":
        ideal *= first.ranks / timing.ranks
    return ideal / float(getattr(timing, part))


def line(kind: str, timing: Timing, first: Timing) -> str:
    """Return a row to go under ``HEADING``."""
    row = _COLUMNS.format(
        f"{timing.ranks:,}",
        f"{timing.samples:,}",
        timing.method,
        f"{timing.iterations:,}",
        _duration(timing.solve_seconds),
        _duration(timing.set_up_seconds),
        _duration(timing.iteration_seconds),
        f"{efficiency(kind, timing, first, 'iteration_seconds'):.0%}",
        f"{timing.iteration_mpi_share:.0%}",
        f"{timing.iteration_calls:.1f}",
        format_bytes(timing.iteration_bytes),
    )
    if timing.iterations == 1:
        row += "\nits one iteration includes the checks with which a solve starts and ends"
    if not timing.converged:
        row += f"\nthat solve missed rtol, with the residual {timing.residual:.2e}"
    return row


def rows_of(timings: Timings) -> list[dict[str, Any]]:
    """Return each solve's numbers by name, for the record and the file."""
    rows = []
    for kind, of_kind in timings.items():
        for timing in of_kind:
            row = {"kind": kind} | asdict(timing)
            row["solve_efficiency"] = efficiency(kind, timing, of_kind[0], "solve_seconds")
            row["iteration_efficiency"] = efficiency(kind, timing, of_kind[0], "iteration_seconds")
            rows.append(row)
    return rows


def table_file(rows: list[dict[str, Any]]) -> bytes:
    return csv_bytes({name: [str(row[name]) for row in rows] for name in rows[0]})


def plot(timings: Timings) -> bytes:
    """Return a PNG with a panel for each kind that has timings, and one for the time in MPI."""
    from matplotlib.figure import Figure  # Takes a second, which a failing command should not pay.

    timings = {kind: of_kind for kind, of_kind in timings.items() if of_kind}
    panel_count = len(timings) + 1
    figure = Figure(figsize=(4.4 * panel_count, 4.2), layout="constrained")
    panels = figure.subplots(1, panel_count)
    for axes, (kind, of_kind) in zip(panels, timings.items(), strict=False):
        draw = _draw_strong if kind == "strong" else _draw_weak
        draw(axes, of_kind)
    _draw_mpi_shares(panels[-1], timings)

    counts = sorted({timing.ranks for of_kind in timings.values() for timing in of_kind})
    ticks = [count for count in counts[:-1] if _LEAST_TICK_RATIO * count <= counts[-1]] + counts[-1:]
    for axes in panels:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set_xlabel("ranks")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return png(figure)


def _draw_strong(axes: Any, timings: list[Timing]) -> None:
    first = timings[0]
    counts = [timing.ranks for timing in timings]
    _draw_speeds(axes, timings, ideal=[count / first.ranks for count in counts])
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set_title(f"Strong scaling: {first.samples:,} samples")
    axes.set_ylabel(f"speed-up: time on {counted_ranks(first.ranks)} / time")


def _draw_weak(axes: Any, timings: list[Timing]) -> None:
    first = timings[0]
    _draw_speeds(axes, timings, ideal=[1.0] * len(timings))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set_title(f"Weak scaling: {first.samples // first.ranks:,} samples a rank")
    axes.set_ylabel(f"efficiency: time on {counted_ranks(first.ranks)} / time")


def _draw_speeds(axes: Any, timings: list[Timing], ideal: list[float]) -> None:
    """Draw the first timing's seconds over each one's, for each part of the solve."""
    counts = [timing.ranks for timing in timings]
    axes.plot(counts, ideal, ":", color="black", label="ideal")
    has_set_up = all(timing.set_up_seconds > _LEAST_SET_UP_SHARE * timing.solve_seconds for timing in timings)
    for number, (part, name) in enumerate(_PARTS.items()):
        if part == "set_up_seconds" and not has_set_up:
            continue
        seconds = [getattr(timing, part) for timing in timings]
        label = f"{name}: {_duration(seconds[0])} to {_duration(seconds[-1])}"
        axes.plot(counts, [seconds[0] / time for time in seconds], "o-", color=f"C{number}", label=label)


def _draw_mpi_shares(axes: Any, timings: Timings) -> None:
    for kind, of_kind in timings.items():
        counts = [timing.ranks for timing in of_kind]
        style = "o-" if kind == "strong" else "s--"
        of_solves = [timing.solve_mpi_share for timing in of_kind]
        of_iterations = [timing.iteration_mpi_share for timing in of_kind]
        axes.plot(counts, of_solves, style, color="C0", label=f"whole solve, {kind}", clip_on=False)
        axes.plot(counts, of_iterations, style, color="C2", label=f"an iteration, {kind}", clip_on=False)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.set_title("Time in MPI")
    axes.set_ylabel("share, with waiting for other ranks")


def _duration(seconds: float) -> str:
    """Return the time to three digits."""
    rounded = float(f"{seconds:.3g}")
    if rounded < 1:
        return f"{1000 * rounded:g} ms"
    return f"{rounded:,g} s"
