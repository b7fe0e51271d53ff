"""``gnopt train`` for an experiment file that has a [factorization] section."""

import gnopt
from gnopt.backend import placed
from gnopt.checks import format_bytes
from gnopt.cli.commands import describe_run
from gnopt.cli.experiment import FactorizationExperiment, RatingsDialect
from gnopt.cli.plots import line_plot
from gnopt.cli.ratings import read_ratings
from gnopt.cli.report import Report
from gnopt.problems.factorization.fit import typical_bytes
from gnopt.problems.factorization.saved import factors_bytes


def factorize(experiment: FactorizationExperiment, report: Report) -> None:
    """Read the ratings, fit them, and attach the factors with their ids."""
    comm = report.comm
    settings = experiment.factorization
    with report.phase("read"):
        matrix, users, items = read_ratings(settings.ratings, settings, comm)
    count = comm.total(matrix.nnz)
    mean = comm.total((matrix.data / max(count, 1)).sum().item())
    report.say("ratings", f"{count:,} by {len(users):,} users of {len(items):,} items, with mean {mean:.4g}")

    options = settings.model_dump(exclude={"ratings", *RatingsDialect.model_fields})
    with report.phase("train"):
        fit = gnopt.factorize(placed(matrix, report.xp), **options, comm=comm)
    report.say("model", f"rank {fit.U.shape[1]}, regularization {fit.regularization:.3g}")
    describe_run(fit, report)
    report.results |= {"regularization": fit.regularization, "bias_regularization": fit.bias_regularization}

    if comm.rank > 0:  # Only the first writes files.
        return
    report.attach("factors.safetensors", factors_bytes(fit, settings.loss, users, items))
    seconds = [entry.seconds for entry in fit.history]
    values = [entry.value for entry in fit.history]
    report.attach("training.png", line_plot({"training": (seconds, values)}, "seconds", "objective"))


def dry_factorization(experiment: FactorizationExperiment, ranks: int, report: Report) -> None:
    """Print the memory, disk and work that the fit needs on so many ranks."""
    settings = experiment.factorization
    comm = report.comm
    matrix = read_ratings(settings.ratings, settings, comm).matrix
    count = comm.total(matrix.nnz)
    width = settings.rank + settings.biases
    parameters = sum(matrix.shape) * width
    memory = typical_bytes(matrix.shape, count, width, ranks)
    where = " on each rank" if ranks > 1 else ""
    report.say("ratings", f"{count:,} in a matrix of {matrix.shape[0]:,} x {matrix.shape[1]:,}")
    report.say("memory", f"about {format_bytes(memory)}{where}, besides the program")
    report.say("disk", f"about {format_bytes(8 * parameters)}")
    report.say("work", f"a product takes {4 * count * width:.2g} multiply-adds")
