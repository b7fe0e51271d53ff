"""``gnopt COMMAND``. The same words work under mpiexec and srun."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import gnopt
from gnopt import launcher
from gnopt.checks import whole_number
from gnopt.cli import commands
from gnopt.cli.demo import demo
from gnopt.cli.dry_run import dry_run, require_room
from gnopt.cli.experiment import Experiment, FactorizationExperiment
from gnopt.cli.experiment_file import read_experiment
from gnopt.cli.factorization import dry_factorization, factorize
from gnopt.cli.influence import influence
from gnopt.cli.inputs import shared_experiment
from gnopt.cli.interruption import INTERRUPTED, listening
from gnopt.cli.job import GRACE_SECONDS, Job
from gnopt.cli.loading import load
from gnopt.cli.networks import listed_parameters
from gnopt.cli.prediction import predict
from gnopt.cli.report import Report
from gnopt.cli.scaling import checked_plan, scaling
from gnopt.cli.table_training import describe_table
from gnopt.cli.user_code import blamed, forget_files
from gnopt.cli.weights import chosen_weights
from gnopt.parallel import Communicator
from gnopt.storage import array_digest

_COMMANDS = {
    command.__name__: command
    for command in (commands.train, commands.jacobian, commands.solve, commands.spectrum, influence)
}


_RANDOM_START_SERVES = ("jacobian", "solve", "spectrum", "scaling")
"""The commands that mean something for a network that has not been trained."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if getattr(options, "ranks", None) is not None and not options.dry_run:
        parser.error("--ranks is for --dry-run; a launcher, such as mpiexec, starts ranks")
    shows_progress = options.progress
    if shows_progress is None:  # A batch job's log stays free of bars.
        shows_progress = options.command == "demo" or sys.stderr.isatty()

    forget_files()
    job = None
    try:
        job = Job()
        with gnopt.show_progress(shows_progress and job.comm.rank == 0), listening():
            return _run(options, job.comm)
    except (Exception, KeyboardInterrupt) as error:
        message = f"gnopt: error: {_explanation(error)}"
    if job is not None:
        job.fail(message)
    elif launcher.launched()[1] == 0:
        print(message, file=sys.stderr)
    else:
        time.sleep(GRACE_SECONDS)  # Without MPI, the others can only leave the first rank time to speak.
    return 1


def _explanation(error: BaseException) -> str:
    """One line for a fault that the user can mend, and a traceback for any other."""
    in_users_code = blamed(error)
    if in_users_code is not None and not isinstance(error, KeyboardInterrupt):
        return " ".join(in_users_code.split())
    if isinstance(error, OSError):
        if error.filename:
            return f"{error.filename}: {error.strerror}"
        return str(error)
    if isinstance(error, gnopt.GnoptError | MemoryError):
        return " ".join(str(error).split()) or "out of memory"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return f"this is a bug in gnopt\n{traceback.format_exc()}"


def _run(options: argparse.Namespace, comm: Communicator) -> int:
    if options.command == "demo":
        report = Report("demo", options.output, comm, gnopt.use_device(options.device, comm))
        with report.running():
            demo(report)
        return 0

    experiment = shared_experiment(options.experiment, options.set, comm)
    if isinstance(experiment, FactorizationExperiment) and options.command != "train":
        raise gnopt.InputError(
            f"gnopt {options.command} needs a network; a factorization can only be trained"
        )
    if options.dry_run:
        _dry_run(options, experiment, comm)
        return 0

    report = Report(options.command, experiment.output, comm, gnopt.use_device(options.device, comm))
    if isinstance(experiment, FactorizationExperiment):
        report.settings = experiment.model_dump(mode="json")
        with report.running():
            factorize(experiment, report)
    elif options.command == "predict":
        with report.running(inputs=[*_input_files(experiment), options.table]):
            predict(_with_weights(options, experiment, report), options.table, report)
    else:
        with report.running(inputs=_input_files(experiment)):
            _run_on_network(options, experiment, report)
    return INTERRUPTED if report.is_interrupted else 0


def _input_files(experiment: Experiment) -> list[Path]:
    """The files that the experiment reads, which its results must not overwrite."""
    named = [experiment.model.weights, experiment.solve.right_hand_side, experiment.solve.approximation]
    for data in (experiment.data, experiment.validation):
        if data is not None:
            named += [data.inputs, data.targets_file]
    return [path for path in named if isinstance(path, Path)]


def _dry_run(
    options: argparse.Namespace, experiment: Experiment | FactorizationExperiment, comm: Communicator
) -> None:
    report = Report(options.command, experiment.output, comm, gnopt.use_device("cpu"))
    ranks = comm.size if options.ranks is None else whole_number(options.ranks, "--ranks")
    if isinstance(experiment, FactorizationExperiment):
        dry_factorization(experiment, ranks, report)
    else:
        dry_run(options.command, experiment, ranks, report)


def _run_on_network(options: argparse.Namespace, experiment: Experiment, report: Report) -> None:
    comm = report.comm
    plan = None
    if options.command == "scaling":
        plan = checked_plan(comm.size, options.min_ranks, options.samples_per_rank, options.experiment)
    with comm.together():
        require_room(options.command, experiment, listed_parameters(experiment.model), report.xp)
    with report.phase("read"):
        named_weights = experiment.model.weights
        experiment = _with_weights(options, experiment, report)
        is_trained = experiment.model.weights != named_weights
        load_on = partial(load, experiment, xp=report.xp, is_trained=is_trained)
        loaded = load_on(comm)
        with comm.together():  # A module's size is known only once it is built.
            require_room(options.command, experiment, len(loaded.net.parameters), report.xp)
    if loaded.table is not None:
        describe_table(loaded.table, report)
    if loaded.data.classes:
        report.say("classes", ", ".join(f"{k} is {name!r}" for k, name in enumerate(loaded.data.classes)))
    report.results["classes"] = loaded.data.classes
    report.results["input_columns"] = loaded.data.columns
    report.results["weights_sha256"] = array_digest(loaded.net.parameters)
    if plan is None:
        _COMMANDS[options.command](loaded, report)
    else:
        scaling(loaded, load_on, plan, report)


def _with_weights(options: argparse.Namespace, experiment: Experiment, report: Report) -> Experiment:
    """The experiment with the weights that the command uses, as its record has it."""
    if options.command != "train":
        folders = _training_folders(options, experiment)
        allows_untrained = options.command in _RANDOM_START_SERVES
        weights = report.comm.on_first(lambda: chosen_weights(experiment, folders, allows_untrained))
        report.say("weights", weights.description)
        experiment = weights.experiment
    report.settings = experiment.model_dump(mode="json")
    return experiment


def _training_folders(options: argparse.Namespace, experiment: Experiment) -> list[Path]:
    """Where gnopt train may have left this experiment's model, in the order of preference."""
    if options.untrained:
        return []
    folders = [experiment.output]
    # A sweep sends each run's results elsewhere, and still means the model that the file's training made.
    keys = [override.partition("=")[0].strip() for override in options.set]
    is_another_model = any(
        key in keys for key in ("model.layers", "model.hidden", "model.module", "model.seed")
    )
    if "output" in keys and not is_another_model:
        others = [override for override, key in zip(options.set, keys, strict=True) if key != "output"]
        with suppress(gnopt.InputError):  # The file itself need not name an output.
            folders.append(read_experiment(options.experiment, others).output)
    return folders


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gnopt", description=gnopt.__doc__)
    parser.add_argument("--version", action="version", version=f"gnopt {gnopt.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in {"demo": demo, **_COMMANDS, "predict": predict, "scaling": scaling}.items():
        sub = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        sub.add_argument("--progress", action=argparse.BooleanOptionalAction, help="draw progress bars")
        sub.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
        if name == "demo":
            sub.add_argument("--output", type=Path, default=Path("runs/demo"), help="default: %(default)s")
            continue
        sub.add_argument("experiment", type=Path, help="a TOML file; the paths in it are relative to it")
        sub.set_defaults(dry_run=False, untrained=False)
        if name == "predict":
            sub.add_argument("table", type=Path, help="the new rows, with the columns of the training table")
        elif name == "scaling":
            sub.add_argument("--min-ranks", type=int, default=1, help="the fewest ranks to time; default: 1")
            sub.add_argument(
                "--samples-per-rank",
                type=int,
                help="for weak scaling; default: a rank's share of the samples",
            )
        else:
            sub.add_argument("--dry-run", action="store_true", help="print the memory, disk and work needed")
            sub.add_argument("--ranks", type=int, help="the number of ranks for which a dry run plans")
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="override a key, as in data.samples=1000",
        )
        if name in _RANDOM_START_SERVES:
            sub.add_argument("--untrained", action="store_true", help="ignore what gnopt train has left")
    return parser
