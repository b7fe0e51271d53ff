"""Line plots on a logarithmic scale, and plots of calibration."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

Curve = tuple[Sequence[float], Sequence[float]]

_MOST_MARKERS = 100
"""More points than this would run together."""


def line_plot(curves: dict[str, Curve], x_label: str, y_label: str, x_scale: str = "linear") -> bytes:
    """A PNG of the labelled (x, y) curves, where y is positive."""
    from matplotlib.figure import Figure  # Takes a second, which a failing command should not pay.

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xlabel": x_label, "ylabel": y_label, "xscale": x_scale, "yscale": "log"}
    )
    axes.grid(alpha=0.3)
    for label, (x, y) in curves.items():
        shown = np.greater(y, 0)
        if not shown.any():
            continue
        style = ".-" if len(x) < _MOST_MARKERS else "-"
        axes.plot(np.compress(shown, x), np.compress(shown, y), style, label=label)
        axes.legend()
    return png(figure)


def calibration_plot(curves: dict[str, Curve], title: str) -> bytes:
    """A PNG of how often statements came true, against their probabilities. The diagonal is the ideal."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, 4.8), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "stated probability", "ylabel": "share that came true"})
    axes.set_title(title)
    axes.grid(alpha=0.3)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    lines = [axes.plot(stated, observed, ".-")[0] for stated, observed in curves.values()]
    # The labels are a user's column names, in which a dollar sign does not start a formula.
    axes.legend(lines, [label.replace("$", r"\$") for label in curves])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The font may lack their script.
        return png(figure)


def png(figure: Any) -> bytes:
    """A Matplotlib figure as the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
