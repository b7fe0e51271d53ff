"""The plots that the examples share. They are saved as runs/NAME.png."""

from pathlib import Path

from gnopt.cli.plots import line_plot


def plot_against_time(curves, label, name):
    """Save the labelled (seconds, errors) curves."""
    _announced_path(name).write_bytes(line_plot(curves, "seconds", label))


def save(figure, name):
    figure.savefig(_announced_path(name), dpi=120)


def _announced_path(name):
    path = Path("runs", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    print(f"writing {path}")
    return path
