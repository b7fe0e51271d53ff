"""Correct a robot's drifting path through a grid of streets, from the places that it recognised.

A pose is (x, y, heading). Each edge of the graph has measured one pose in the frame of another.
"""

import numpy as np
from matplotlib.figure import Figure
from plotting import save

import gnopt

POSES = 2000
BLOCK = 5
HALF_WIDTH = 20
NOISE = np.array([0.03, 0.03, 0.005])


def relative(origin, pose):
    """Return each pose in the frame of its origin."""
    dx, dy, turn = (pose - origin).T
    cosine = np.cos(origin[:, 2])
    sine = np.sin(origin[:, 2])
    return np.stack([cosine * dx + sine * dy, cosine * dy - sine * dx, turn], axis=1)


def dead_reckoning(moves):
    headings = np.r_[0, np.cumsum(moves[:, 2])]
    places = np.r_[0, np.cumsum((moves[:, 0] + 1j * moves[:, 1]) * np.exp(1j * headings[:-1]))]
    return np.c_[places.real, places.imag, headings]


def wander(rng):
    """Return a path of unit steps that turns at random at each crossing, and stays in the town."""
    path = [np.zeros(3)]
    while len(path) < POSES:
        x, y, heading = path[-1]
        heading += rng.integers(-1, 2) * np.pi / 2
        direction = np.round([np.cos(heading), np.sin(heading)])
        block = [np.r_[(x, y) + step * direction, heading] for step in range(1, BLOCK + 1)]
        if abs(block[-1][:2]).max() <= HALF_WIDTH:
            path += block
    return np.array(path[:POSES])


rng = np.random.default_rng(0)
truth = wander(rng)

# Odometry joins each pose to the next, and a loop closure joins it to the first visit of the same place.
_, first_visits, place_of = np.unique(truth[:, :2], axis=0, return_index=True, return_inverse=True)
returns = np.flatnonzero(first_visits[place_of] < np.arange(POSES))
origins = np.r_[np.arange(POSES - 1), first_visits[place_of[returns]]]
ends = np.r_[np.arange(1, POSES), returns]
measured = relative(truth[origins], truth[ends]) + rng.normal(0, NOISE, (len(ends), 3))


def residual(poses):
    misses = relative(poses[origins], poses[ends]) - measured
    misses[:, 2] = np.arctan2(np.sin(misses[:, 2]), np.cos(misses[:, 2]))
    # The first pose defines the map's frame.
    return [misses / NOISE, 1e6 * poses[0]]


start = dead_reckoning(measured[: POSES - 1])
fit = gnopt.least_squares(residual, start)

print(f"{fit.status} after {len(fit.history) - 1} iterations on {fit.x.size:,} unknowns ({fit.derivatives})")
last_errors = fit.standard_errors_of([-3, -2, -1])
for name, value, error, true in zip(["x", "y", "heading"], fit.x[-1], last_errors, truth[-1], strict=True):
    print(f"last {name} = {value:.3f} ± {error:.3f}   (truly {true:.3f})")

figure = Figure(figsize=(9, 4.5), layout="constrained")
panels = figure.subplots(1, 2, sharex=True, sharey=True)
for axes, shown, title in zip(panels, [start, fit.x], ["odometry alone", "fit"], strict=True):
    axes.plot(shown[:, 0], shown[:, 1], linewidth=0.6)
    axes.set(title=title, aspect="equal")
save(figure, "pose_graph")
