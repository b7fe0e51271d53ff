"""Recover points and cameras from noisy photographs, with a focal length that all the cameras share.

The residual is plain NumPy. gnopt finds its sparsity, and eliminates the points by a Schur complement.
"""

import numpy as np
from matplotlib.figure import Figure
from plotting import save

import gnopt

CAMERAS = 24
POINTS = 2000
VIEWS_OF_A_POINT = 5
FOCAL_LENGTH = 800.0
PIXEL_NOISE = 0.5


def rotated(vectors, turns):
    """Rotate each vector by its turn, which is the axis times the tangent of half the angle."""
    once = np.cross(turns, vectors)
    twice = np.cross(turns, once)
    return vectors + 2 * (once + twice) / (1 + np.sum(turns**2, axis=1, keepdims=True))


def photographed(focal_length, cameras, points):
    """Return the pixel of each point in its camera, which is a position followed by a turn."""
    seen = rotated(points - cameras[:, :3], cameras[:, 3:])
    return focal_length * seen[:, :2] / seen[:, 2:]


# The cameras stand on an arc around a trefoil knot, and look at its centre.
rng = np.random.default_rng(0)
along = rng.uniform(0, 2 * np.pi, POINTS)
true_points = np.c_[
    np.sin(along) + 2 * np.sin(2 * along), np.cos(along) - 2 * np.cos(2 * along), np.sin(3 * along)
]
true_points += rng.normal(0, 0.05, (POINTS, 3))
bearings = np.linspace(-1.2, 1.2, CAMERAS)
true_cameras = np.zeros((CAMERAS, 6))
true_cameras[:, :3] = np.c_[10 * np.sin(bearings), rng.normal(0, 1, CAMERAS), -10 * np.cos(bearings)]
true_cameras[:, 4] = np.tan(bearings / 2)

point_of = np.repeat(np.arange(POINTS), VIEWS_OF_A_POINT)
camera_of = rng.random((POINTS, CAMERAS)).argsort(axis=1)[:, :VIEWS_OF_A_POINT].ravel()
pixels = photographed(FOCAL_LENGTH, true_cameras[camera_of], true_points[point_of])
pixels += rng.normal(0, PIXEL_NOISE, pixels.shape)


def unpacked(x):
    split = 1 + 6 * CAMERAS
    return x[0], x[1:split].reshape(-1, 6), x[split:].reshape(-1, 3)


def residual(x):
    focal_length, cameras, points = unpacked(x)
    misses = photographed(focal_length, cameras[camera_of], points[point_of]) - pixels
    # Photographs fix a scene only up to a similarity, so three of its points have been surveyed.
    return [misses, 1000 * (points[:3] - true_points[:3])]


rough_cameras = true_cameras + rng.normal(0, 0.02, true_cameras.shape)
rough_points = true_points + rng.normal(0, 0.4, true_points.shape)
fit = gnopt.least_squares(residual, np.r_[700, rough_cameras.ravel(), rough_points.ravel()])
focal_length, cameras, points = unpacked(fit.x)

print(f"{fit.status} after {len(fit.history) - 1} iterations on {fit.x.size:,} unknowns ({fit.derivatives})")
print(f"focal length = {focal_length:.1f} ± {fit.standard_errors_of([0])[0]:.1f}   (truly {FOCAL_LENGTH})")
print(f"the points are off by {np.linalg.norm(points - true_points, axis=1).mean():.4f} on average")

figure = Figure(figsize=(9, 4.5), layout="constrained")
panels = figure.subplots(1, 2, sharex=True, sharey=True)
for axes, shown, title in zip(panels, [rough_points, points], ["start", "fit"], strict=True):
    axes.scatter(shown[:, 0], shown[:, 1], c=shown[:, 2], s=3)
    axes.set(title=title, aspect="equal")
save(figure, "bundle_adjustment")
