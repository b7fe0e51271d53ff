"""Fixed workloads by which gnopt's goals are judged. They take many minutes, and each has its own process."""

from functools import partial
from statistics import geometric_mean, median

import numpy as np
import torch
from peers import BLOCK_COLUMNS, Curvlinops
from workloads import BLOCK_SIDE, peak_megabytes, random_queries, workload

import gnopt
from scores.areas.convolution import convolution_contests
from scores.contest import (
    TOLERANCES,
    Contest,
    Part,
    Score,
    least_seconds,
    require_at_most,
    require_close,
    seconds_of,
)
from scores.rows import row

measure = partial(row, sizes=("large",), dtypes=("float32",), is_measure=True)

ENTRIES = 9
SHAPES = 20


def resnet_matrix():
    from pretrained import CLASSES, resnet  # It imports transformers, which takes seconds.

    model, inputs = resnet()
    labels = torch.randint(CLASSES, (len(inputs["x"]),))
    return gnopt.gauss_newton(model.eval(), [inputs | {"labels": labels}], "cross_entropy")


@measure("one entry against a product", ["LeNet", "million", "ResNet-18"])
def entry(case):
    """The median over new entries, after a first request. Each lies in two parameters drawn by their size."""
    K = resnet_matrix() if case.variant == "ResNet-18" else workload(case.variant).matrix()
    first, *pairs = case.generator("entries").integers(K.shape[0], size=(1 + ENTRIES, 2)).tolist()
    first_entry = K[tuple(first)]
    unit = np.zeros(K.shape[0], K.dtype)
    unit[first[1]] = 1
    column = K @ unit
    require_at_most(
        abs(first_entry - column[first[0]]), TOLERANCES[case.dtype] * abs(column).max(), "the error"
    )

    times = [seconds_of(partial(K.__getitem__, tuple(pair))) for pair in pairs]
    v = case.normal("v", K.shape[0])
    product = least_seconds(lambda: K @ v)
    return Score(
        median(times),
        "gnopt's K·v",
        product,
        f"the slowest of {ENTRIES} has ratio {product / max(times):.3g}",
    )


@measure("a solve against 25 products", ["million"])
def solve(case):
    """To 10⁻⁶ at damping 10⁻⁴ for a Gaussian b, with all set-up. The peak memory includes the libraries."""
    b = case.normal("b", workload(case.variant, 1).net.parameters.size)
    gnopt.solve(
        workload(case.variant, 600).matrix(), b, damping=1, method="sampled", rank=8
    )  # Loads kernels.
    work = workload(case.variant)
    solutions = []
    seconds = seconds_of(lambda: solutions.append(gnopt.solve(work.matrix(), b, damping=1e-4, rtol=1e-6)))
    gigabytes = peak_megabytes() / 1000
    x = solutions[0].x
    iterations = solutions.pop().iterations

    product = least_seconds(partial(Curvlinops(work, batch_sizes=[2500]).product, torch.from_numpy(b)))
    precise = Curvlinops(
        workload(case.variant, dtype="float64")._replace(X=work.X.astype(float)), batch_sizes=[2500]
    )
    residual = np.linalg.norm(b - precise.product(torch.from_numpy(x)).numpy() - 1e-4 * x) / np.linalg.norm(b)
    require_at_most(residual, 1.01e-6, "the residual by curvlinops")
    note = f"{seconds / product:.1f} products, {iterations} iterations, {gigabytes:.1f} GB"
    return Score(seconds, "25 of curvlinops' products", 25 * product, note)


@measure("K·v", ["wide"])
def product(case):
    work = workload(case.variant)
    K = work.matrix()
    v, _, _ = random_queries(K)
    return Contest(lambda: K @ v, {"curvlinops": partial(Curvlinops(work).product, torch.from_numpy(v))})


@measure(f"a {BLOCK_SIDE} × {BLOCK_SIDE} block", ["wide"])
def block(case):
    work = workload(case.variant)
    K = work.matrix()
    _, rows, cols = random_queries(K)
    peer = Part(partial(Curvlinops(work).block, rows, cols[:BLOCK_COLUMNS]), BLOCK_COLUMNS / BLOCK_SIDE)
    return Contest(
        lambda: K.block(rows, cols),
        {"curvlinops": peer},
        lambda own, peer: require_close(own[:, :BLOCK_COLUMNS], peer),
    )


@measure(f"convolution over {SHAPES} shapes", dtypes=("float32", "float64"))
def convolution(case):
    """A shape's time is that of the convolution and both its gradients. The times are geometric means."""
    rng = case.generator("shapes")
    totals = []
    for _ in range(SHAPES):
        images = int(rng.choice([16, 32, 64, 128]))
        channels = int(rng.choice([1, 3, 8, 16, 32, 64]))
        side = int(rng.integers(8, 40))
        filters = int(rng.choice([6, 16, 32, 64, 96]))
        window = int(rng.choice([1, 3, 3, 5, 7]))
        stride = int(rng.choice([1, 1, 2]))
        contests = convolution_contests(case, (images, channels, side, side), filters, window, stride)
        scores = [contest.score() for contest in contests]
        own = sum(score.own_seconds for score in scores)
        peer = sum(score.peer_seconds for score in scores)
        totals.append(Score(own, "PyTorch", peer, scores[0].note))
    worst = min(totals, key=lambda total: total.ratio)
    own = geometric_mean(total.own_seconds for total in totals)
    peer = geometric_mean(total.peer_seconds for total in totals)
    return Score(own, "PyTorch", peer, f"the least ratio is {worst.ratio:.2f}, for {worst.note}")
