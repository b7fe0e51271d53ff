"""``gnopt COMMAND``. The same words work under mpiexec and srun."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import gnopt
from gnopt import launcher
from gnopt.checks import whole_number
from gnopt.cli import commands
from gnopt.cli.demo import demo
from gnopt.cli.dry_run import dry_run
from gnopt.cli.experiment import Experiment, FactorizationExperiment, read_experiment
from gnopt.cli.factorization import dry_factorization, factorize
from gnopt.cli.interruption import INTERRUPTED, listening
from gnopt.cli.job import Job
from gnopt.cli.loading import load
from gnopt.cli.report import Report
from gnopt.parallel import Communicator

_COMMANDS = {
    command.__name__: command
    for command in (commands.train, commands.jacobian, commands.solve, commands.spectrum)
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(arguments)
    if getattr(options, "ranks", None) is not None and not options.dry_run:
        parser.error("--ranks is for --dry-run; a launcher, such as mpiexec, starts ranks")
    job = None
    try:
        job = Job()
        # A batch job's log stays free of bars, unless they are asked for.
        shown = (
            options.progress
            if options.progress is not None
            else options.command == "demo" or sys.stderr.isatty()
        )
        with gnopt.show_progress(shown and job.comm.rank == 0), listening():
            return _run(options, job.comm)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (gnopt.GnoptError, MemoryError) as error:
        message = " ".join(str(error).split()) or "out of memory"
    except KeyboardInterrupt:
        message = "interrupted"
    except Exception:
        message = f"this is a bug in gnopt\n{traceback.format_exc()}"
    if job is not None:
        job.fail(f"gnopt: error: {message}")
    elif launcher.launched()[1] == 0:
        print(f"gnopt: error: {message}", file=sys.stderr)
    else:
        time.sleep(2)  # Without MPI, the others can only leave the first rank time to speak.
    return 1


def _run(options: argparse.Namespace, comm: Communicator) -> int:
    experiment = None if options.command == "demo" else read_experiment(options.experiment, options.set)
    if isinstance(experiment, FactorizationExperiment) and options.command != "train":
        raise gnopt.InputError(
            f"gnopt {options.command} needs a network; a factorization can only be trained"
        )
    if experiment and options.dry_run:
        report = Report(options.command, experiment.output, {}, comm, gnopt.use_device("cpu"))
        if isinstance(experiment, Experiment):
            dry_run(
                options.command,
                experiment,
                whole_number(comm.size if options.ranks is None else options.ranks, "--ranks"),
                report,
            )
        else:
            dry_factorization(experiment, report)
        return 0
    folder, settings = (
        (experiment.output, experiment.model_dump(mode="json")) if experiment else (options.output, {})
    )
    report = Report(options.command, folder, settings, comm, gnopt.use_device(options.device, comm))
    try:
        if isinstance(experiment, Experiment):
            with report.phase("read"):
                job = load(experiment, comm, report.xp)
            if job.data.classes:
                report.say(
                    "classes", ", ".join(f"{k} is {name!r}" for k, name in enumerate(job.data.classes))
                )
            report.results |= {"classes": job.data.classes, "input_columns": job.data.columns}
            _COMMANDS[options.command](job, report)
        elif experiment:
            factorize(experiment, report)
        else:
            demo(report)
    except BaseException as error:
        report.fail(error)
        raise
    report.finish()
    return INTERRUPTED if report.results.get("status") == "interrupted" else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gnopt", description=gnopt.__doc__)
    parser.add_argument("--version", action="version", version=f"gnopt {gnopt.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in {"demo": demo, **_COMMANDS}.items():
        sub = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        sub.add_argument("--progress", action=argparse.BooleanOptionalAction, help="draw progress bars")
        sub.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
        if name == "demo":
            sub.add_argument("--output", type=Path, default=Path("runs/demo"), help="default: %(default)s")
        else:
            sub.add_argument("experiment", type=Path, help="a TOML file; the paths in it are relative to it")
            sub.add_argument("--dry-run", action="store_true", help="print the memory, disk and work needed")
            sub.add_argument("--ranks", type=int, help="the number of ranks for which a dry run plans")
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override a key, as in data.samples=1000",
            )
    return parser
