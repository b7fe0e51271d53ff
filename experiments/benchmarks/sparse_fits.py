"""Large sparse fits from plain NumPy, beside Ceres, GTSAM and SciPy.

FITTING_DATA=FOLDER python sparse_fits.py [PROBLEM ...]

gnopt is given no Jacobian and no pattern, and its times include tracing. A time is the least of a few rounds.
The peers need Debian's libceres-dev, and gtsam from PyPI.
"""

import argparse
from functools import partial

import numpy as np
import sparse_peers as peers
import sparse_problems as problems

import gnopt

BRATU_STRENGTH = 6.0
# A round that takes this many seconds averages over the machine's noise, and is not repeated.
LONG_SECONDS = 4
ROUNDS = 3


def by_gnopt(problem):
    progress = peers.Progress()
    fit = gnopt.least_squares(
        problem.residual, problem.start, callback=lambda _, step: progress.note(step.value)
    )
    progress.note(fit.cost)
    if not fit.success:
        print(f"  gnopt ended as {fit.status}: {fit.message}")
    return progress


def ladybug():
    path = problems.data_file("ladybug-49-7776.txt")
    scene = problems.read_scene(path)
    problem = problems.bundle_adjustment(scene)
    others = {
        f"Ceres, {name}": partial(peers.by_ceres, path, name) for name in ["DENSE_SCHUR", "SPARSE_SCHUR"]
    }
    pattern = peers.bundle_pattern(scene)
    others["SciPy with the pattern"] = partial(peers.by_scipy, problem, pattern, x_scale="jac", ftol=1e-4)
    return problem, 13_346, others


def pose_graph(name, target):
    graph = problems.read_pose_graph(problems.data_file(f"{name}.g2o"))
    others = {
        f"GTSAM, {method}": partial(peers.by_gtsam, graph, f"{method}Optimizer")
        for method in ["LevenbergMarquardt", "GaussNewton"]
    }
    return problems.pose_graph(graph), target, others


def broyden():
    problem = problems.broyden_tridiagonal(100_000)
    pattern = peers.tridiagonal(100_000, [1, 1, 1])
    return problem, 1e-18, {"SciPy with the pattern": partial(peers.by_scipy, problem, pattern)}


def bratu():
    problem = problems.bratu(316, BRATU_STRENGTH)
    target = 1e-22
    return (
        problem,
        target,
        {"By hand, with splu": partial(peers.bratu_by_hand, problem, BRATU_STRENGTH, target)},
    )


RACES = {
    "ladybug": ladybug,
    "intel": partial(pose_graph, "intel", 22.51),
    "manhattan": partial(pose_graph, "manhattan", 1774.6),
    "broyden": broyden,
    "bratu": bratu,
}


def report(name, run, target):
    rounds = [np.array(run())]
    while len(rounds) < ROUNDS and rounds[0][-1, 0] < LONG_SECONDS:
        rounds.append(np.array(run()))
    arrivals = [progress[progress[:, 1] <= target, 0].min(initial=np.inf) for progress in rounds]
    end = min(progress[-1, 0] for progress in rounds)
    cost = rounds[0][-1, 1]
    print(
        f"  {name:26} at the target after {min(arrivals):6.3f} s (first round {arrivals[0]:6.3f}),",
        f"ends after {end:6.3f} s at {cost:.7g}",
        flush=True,
    )


def compile_kernels():
    """Run gnopt on small problems of the same kinds, so that its own kernels are loaded."""
    scene = problems.read_scene(problems.data_file("ladybug-49-7776.txt"))
    is_kept = scene.point_of < 1000
    part = problems.Scene(scene.cameras, scene.points[:1000], *[column[is_kept] for column in scene[2:]])
    for problem in [problems.bundle_adjustment(part), problems.broyden_tridiagonal(3000), problems.bratu(60)]:
        gnopt.least_squares(problem.residual, problem.start, max_iterations=3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("problems", nargs="*", default=list(RACES))
parser.add_argument("--without", nargs="*", default=[], help="leave out the tools whose names begin so")
arguments = parser.parse_args()
if "gnopt" not in arguments.without:
    compile_kernels()
for race in arguments.problems:
    problem, target, others = RACES[race]()
    print(f"{race}: {len(problem.start):,} unknowns, to a cost of {target:g}")
    for name, run in {"gnopt": partial(by_gnopt, problem), **others}.items():
        if not name.startswith(tuple(arguments.without)):
            report(name, run, target)
