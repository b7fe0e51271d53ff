"""``gnopt COMMAND``. The same words work under mpiexec and srun."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import gnopt
from gnopt.cli import commands
from gnopt.cli.demo import demo
from gnopt.cli.experiment import Experiment, read_experiment
from gnopt.cli.factorization import factorize
from gnopt.cli.loading import load
from gnopt.cli.report import Report
from gnopt.parallel import Communicator, Job

_COMMANDS = {
    command.__name__: command
    for command in (commands.train, commands.jacobian, commands.solve, commands.spectrum)
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    job = None
    try:
        job = Job()
        # A batch job's log stays free of bars, unless they are asked for.
        shown = (
            options.progress
            if options.progress is not None
            else options.command == "demo" or sys.stderr.isatty()
        )
        with gnopt.show_progress(shown and job.comm.rank == 0):
            _run(options, job.comm)
        return 0
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (gnopt.GnoptError, MemoryError) as error:
        message = " ".join(str(error).split()) or "out of memory"
    except KeyboardInterrupt:
        message = "interrupted"
    except Exception:
        message = f"this is a bug in gnopt\n{traceback.format_exc()}"
    if job is None:
        print(f"gnopt: error: {message}", file=sys.stderr)
    else:
        job.fail(f"gnopt: error: {message}")
    return 1


def _run(options: argparse.Namespace, comm: Communicator) -> None:
    xp = gnopt.use_device(options.device, comm)
    if options.command == "demo":
        report = Report("demo", options.output, {}, comm, xp)
        demo(report)
    else:
        experiment = read_experiment(options.experiment, options.set)
        report = Report(options.command, experiment.output, experiment.model_dump(mode="json"), comm, xp)
        if isinstance(experiment, Experiment):
            with report.phase("read"):
                job = load(experiment, comm, xp)
            _COMMANDS[options.command](job, report)
        elif options.command == "train":
            factorize(experiment, report)
        else:
            raise gnopt.InputError(
                f"gnopt {options.command} needs a network; a factorization can only be trained"
            )
    report.finish()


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
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override a key, as in data.samples=1000",
            )
    return parser
