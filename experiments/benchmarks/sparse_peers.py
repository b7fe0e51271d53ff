"""Other tools on the large sparse problems. Each returns its progress, as rows of (seconds, cost)."""

import os
import subprocess
import time
from functools import cache
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.sparse.linalg import splu

CERES_SOURCE = Path(__file__).with_name("ceres_bundle.cpp")
CERES_PROGRAM = Path.home() / ".cache" / "gnopt-benchmarks" / "ceres_bundle"


class Progress(list):
    """The seconds since it was made, and the cost, at each call of ``note``."""

    def __init__(self):
        self._start = time.perf_counter()

    def note(self, cost):
        self.append((time.perf_counter() - self._start, cost))


@cache
def ceres_program():
    if not CERES_PROGRAM.exists() or CERES_PROGRAM.stat().st_mtime < CERES_SOURCE.stat().st_mtime:
        CERES_PROGRAM.parent.mkdir(parents=True, exist_ok=True)
        # -march=native would change Eigen's alignment from that of Debian's build of Ceres.
        options = ["-O3", "-DNDEBUG", "-std=c++17", "-I/usr/include/eigen3"]
        subprocess.run(["g++", *options, CERES_SOURCE, "-o", CERES_PROGRAM, "-lceres", "-lglog"], check=True)
    return CERES_PROGRAM


def by_ceres(path, solver):
    threads = len(os.sched_getaffinity(0))
    output = subprocess.check_output([ceres_program(), path, solver, str(threads)], text=True)
    return np.loadtxt(output.splitlines())


def by_gtsam(graph, optimizer):
    """Only the optimiser is timed, since the factors are added one by one from Python."""
    import gtsam

    factors = gtsam.NonlinearFactorGraph()
    factors.add(
        gtsam.PriorFactorPose2(0, gtsam.Pose2(*graph.poses[0]), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3))
    )
    for first, second, measured, information in zip(*graph[1:], strict=True):
        noise = gtsam.noiseModel.Gaussian.Information(information)
        factors.add(gtsam.BetweenFactorPose2(first, second, gtsam.Pose2(*measured), noise))
    start = gtsam.Values()
    for key, pose in enumerate(graph.poses):
        start.insert(key, gtsam.Pose2(*pose))

    progress = Progress()
    running = getattr(gtsam, optimizer)(factors, start)
    running.optimize()
    progress.note(running.error())
    return progress


def by_scipy(problem, pattern, **options):
    progress = Progress()
    fit = scipy.optimize.least_squares(problem.residual, problem.start, jac_sparsity=pattern, **options)
    progress.note(fit.cost)
    return progress


def bundle_pattern(scene):
    camera_columns = 9 * scene.camera_of[:, None] + np.arange(9)
    point_columns = scene.cameras.size + 3 * scene.point_of[:, None] + np.arange(3)
    columns = np.hstack([camera_columns, point_columns]).repeat(2, axis=0)
    starts = np.arange(0, columns.size + 1, columns.shape[1])
    return scipy.sparse.csr_array((np.ones(columns.size), columns.ravel(), starts))


def tridiagonal(count, diagonals):
    return scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(count, count), dtype=float)


def bratu_by_hand(problem, strength, target):
    """Levenberg-Marquardt with the exact Jacobian and ``splu``, from next to no damping."""
    count = len(problem.start)
    side = round(count**0.5)
    second_difference = tridiagonal(side, [-1, 2, -1])
    laplacian = scipy.sparse.kronsum(second_difference, second_difference)

    progress = Progress()
    x = problem.start
    r = problem.residual(x)
    damping = 1e-12
    while r @ r / 2 > target:
        J = laplacian - scipy.sparse.diags_array(strength * np.exp(x) / (side + 1) ** 2)
        normal = (J.T @ J + damping * scipy.sparse.eye_array(count)).tocsc()
        factor = splu(
            normal, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
        trial = x - factor.solve(J.T @ r)
        trial_r = problem.residual(trial)
        if trial_r @ trial_r < r @ r:
            x = trial
            r = trial_r
            damping /= 10
        else:
            damping *= 10
        progress.note(r @ r / 2)
    return progress
