"""``gnopt train`` for an experiment file that has a [factorization] section."""

import json

import numpy as np
import safetensors.numpy

import gnopt
from gnopt.backend import placed, to_host
from gnopt.checks import format_bytes
from gnopt.cli.commands import describe_run
from gnopt.cli.experiment import FactorizationExperiment
from gnopt.cli.plots import line_plot
from gnopt.cli.ratings import read_ratings
from gnopt.cli.report import Report
from gnopt.errors import InputError


def factorize(experiment: FactorizationExperiment, report: Report) -> None:
    if report.comm.size > 1:
        raise InputError("a factorization runs on one rank; start it without mpiexec, or with one task")
    with report.phase("read"):
        matrix, users, items = read_ratings(experiment.factorization.ratings)
    report.say(
        "ratings",
        f"{matrix.nnz:,} by {len(users):,} users of {len(items):,} items, "
        f"with mean {matrix.data.mean() if matrix.nnz else 0:.4g}",
    )
    with report.phase("train"):
        low = gnopt.factorize(
            placed(matrix, report.xp), **experiment.factorization.model_dump(exclude={"ratings"})
        )
    report.say("model", f"rank {low.U.shape[1]}, regularization {low.regularization:.3g}")
    describe_run(low, report)
    report.results |= {"regularization": low.regularization, "bias_regularization": low.bias_regularization}
    arrays = {
        name: np.array(to_host(getattr(low, name)))
        for name in ("U", "V", "row_offsets", "column_offsets", "offset")
    }
    document = {
        "format": "gnopt-factors",
        "version": 1,
        "loss": experiment.factorization.loss,
        "users": users,
        "items": items,
    }
    report.attach("factors.safetensors", safetensors.numpy.save(arrays, {"gnopt": json.dumps(document)}))
    curve = [entry.seconds for entry in low.history], [entry.value for entry in low.history]
    report.attach("training.png", line_plot({"training": curve}, "seconds", "objective"))


def dry_factorization(experiment: FactorizationExperiment, report: Report) -> None:
    settings = experiment.factorization
    matrix, width = read_ratings(settings.ratings).matrix, settings.rank + settings.biases
    cells, order = matrix.nnz, sum(matrix.shape) * width
    report.say("ratings", f"{cells:,} in a matrix of {matrix.shape[0]:,} x {matrix.shape[1]:,}")
    report.say(
        "memory", f"about {format_bytes(8 * (30 * cells + order * (4 * width + 30)))}, besides the program"
    )
    report.say("disk", f"about {format_bytes(8 * order)}")
    report.say("work", f"a product takes {4 * cells * width:.2g} multiply-adds")
