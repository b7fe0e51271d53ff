"""Large sparse least-squares problems, each as the plain NumPy residual that a user would write.

``FITTING_DATA`` names a folder with ``ladybug-49-7776.txt`` from "Bundle Adjustment in the Large" (Agarwal,
Snavely, Seitz and Szeliski), and with the pose graphs ``intel.g2o`` and ``manhattan.g2o``.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    residual: Callable
    start: np.ndarray


class Scene(NamedTuple):
    """A camera is a rotation vector, a translation, a focal length and two radial distortions."""

    cameras: np.ndarray
    points: np.ndarray
    camera_of: np.ndarray
    point_of: np.ndarray
    pixels: np.ndarray


class PoseGraph(NamedTuple):
    """A pose is (x, y, angle). Each edge has measured ``second`` in the frame of ``first``."""

    poses: np.ndarray
    first: np.ndarray
    second: np.ndarray
    measured: np.ndarray
    information: np.ndarray


def data_file(name):
    return Path(os.environ["FITTING_DATA"]) / name


def read_scene(path):
    numbers = np.array(path.read_text().split(), float)
    camera_count, point_count, observation_count = numbers[:3].astype(int)
    observations, parameters = np.split(numbers[3:], [4 * observation_count])
    observations = observations.reshape(-1, 4)
    return Scene(
        cameras=parameters[: 9 * camera_count].reshape(camera_count, 9),
        points=parameters[9 * camera_count :].reshape(point_count, 3),
        camera_of=observations[:, 0].astype(int),
        point_of=observations[:, 1].astype(int),
        pixels=observations[:, 2:].copy(),
    )


def rotated(points, rotations):
    """Rodrigues's formula."""
    angle = np.linalg.norm(rotations, axis=1)[:, None]
    with np.errstate(invalid="ignore"):
        axis = np.nan_to_num(rotations / angle)
    along = np.sum(points * axis, axis=1)[:, None]
    cosine = np.cos(angle)
    return cosine * points + np.sin(angle) * np.cross(axis, points) + along * (1 - cosine) * axis


def bundle_adjustment(scene):
    split = scene.cameras.size

    def residual(x):
        cameras = x[:split].reshape(-1, 9)[scene.camera_of]
        points = x[split:].reshape(-1, 3)[scene.point_of]
        seen = rotated(points, cameras[:, :3]) + cameras[:, 3:6]
        projected = -seen[:, :2] / seen[:, 2:]
        radius = np.sum(projected**2, axis=1)
        zoom = cameras[:, 6] * (1 + cameras[:, 7] * radius + cameras[:, 8] * radius**2)
        return (projected * zoom[:, None] - scene.pixels).ravel()

    return Problem(residual, np.concatenate([scene.cameras.ravel(), scene.points.ravel()]))


def read_pose_graph(path):
    lines = [line.split() for line in path.read_text().splitlines()]
    poses = np.array([line[2:] for line in lines if line[0] == "VERTEX_SE2"], float)
    edges = np.array([line[1:] for line in lines if line[0] == "EDGE_SE2"], float)
    first, second = edges[:, :2].T.astype(int)
    measured = edges[:, 2:5]
    information = edges[:, [5, 6, 7, 6, 8, 9, 7, 9, 10]].reshape(-1, 3, 3)
    if not len(poses):
        poses = dead_reckoning(measured[second == first + 1])
    return PoseGraph(poses, first, second, measured, information)


def dead_reckoning(moves):
    headings = np.r_[0, np.cumsum(moves[:, 2])]
    positions = np.r_[0, np.cumsum((moves[:, 0] + 1j * moves[:, 1]) * np.exp(1j * headings[:-1]))]
    return np.c_[positions.real, positions.imag, headings]


def in_frame(dx, dy, angle):
    cosine = np.cos(angle)
    sine = np.sin(angle)
    return cosine * dx + sine * dy, cosine * dy - sine * dx


def pose_graph(graph):
    """The first pose is held by a prior."""
    roots = np.linalg.cholesky(graph.information).transpose(0, 2, 1)
    measured = graph.measured

    def residual(x):
        poses = x.reshape(-1, 3)
        first = poses[graph.first]
        move = poses[graph.second] - first
        ahead, left = in_frame(move[:, 0], move[:, 1], first[:, 2])
        misses = in_frame(ahead - measured[:, 0], left - measured[:, 1], measured[:, 2])
        turn = move[:, 2] - measured[:, 2]
        errors = np.stack([*misses, np.arctan2(np.sin(turn), np.cos(turn))], axis=1)
        weighted = np.einsum("eij,ej->ei", roots, errors)
        return np.concatenate([weighted.ravel(), 1000 * (poses[0] - graph.poses[0])])

    return Problem(residual, graph.poses.ravel())


def broyden_tridiagonal(count):
    def residual(x):
        r = (3 - x) * x + 1
        r[1:] -= x[:-1]
        r[:-1] -= 2 * x[1:]
        return r

    return Problem(residual, -np.ones(count))


def bratu(side, strength=6.0):
    """−Δu = strength·eᵘ on the unit square, with u = 0 on its boundary, by five-point differences."""
    spacing = 1 / (side + 1)

    def residual(x):
        u = np.pad(x.reshape(side, side), 1)
        inner = u[1:-1, 1:-1]
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return (4 * inner - neighbours - spacing**2 * strength * np.exp(inner)).ravel()

    return Problem(residual, np.zeros(side * side))
