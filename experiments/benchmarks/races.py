"""How long gnopt's mini-batch training needs for what Adam reaches in 30 or 60 seconds, beside Muon.

python races.py [PROBLEM ...] [--scale 0.05] [--minutes 27] [--output runs/races.json]

Adam tries three rates on one seed, and its best on two more. gnopt gets a quarter of Adam's time on the three
seeds, and then an eighth if its median was as good, and else a half and the whole. It races as a network or
as a module, whichever is faster for an epoch. The other form and Muon then get the time that sufficed.

Every run is added to the output at once, and is not made again. With --minutes 0, the script only reports.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from race_problems import PROBLEMS
from race_results import SEEDS, Results, figure, table
from race_runners import epoch_seconds, own_run, peer_run
from workloads import describe_machine

RATE_FACTOR = 2
"""Between neighbouring rates of Adam."""

MUON_RATES = (1.5, 4)
"""In units of Adam's best. Muon's steps are scaled to the size of Adam's, and usually bear a higher rate."""

CURVE_SEED = SEEDS[1]
"""Adam's rate is settled by then, so no time goes into curves that are not drawn."""

MARGIN = 0.95
"""gnopt's epochs are chosen for this much of its time, since timings vary by a few percent."""

LAST_PASS = 0.2
"""A run of an epoch or more ends with a pass for its true loss, which costs about this much of an epoch."""

UNDER_ONE_EPOCH = 0.99

MOST_CORRECTION = 1.5
"""One run that was held up, as by compiling, should not leave the next ones without steps."""

MANY_EPOCHS = 1000
"""Enough for gnopt to choose its largest batch."""


class OutOfTime(Exception):
    """A run would end after the deadline."""


class Race:
    """The runs on one problem. The peers run in the process ``worker``, which flushes denormals."""

    def __init__(self, name, results, worker, deadline):
        self.name = name
        self.problem = PROBLEMS[name]
        self.results = results
        self.worker = worker
        self.deadline = deadline

    def adam(self):
        """The third rate lies beyond the better of the first two."""
        first = self.problem.rate
        error = self._peer("Adam", SEEDS[0], first)
        if self._peer("Adam", SEEDS[0], first * RATE_FACTOR) < error:
            self._peer("Adam", SEEDS[0], first * RATE_FACTOR**2)
        else:
            self._peer("Adam", SEEDS[0], first / RATE_FACTOR)
        for seed in SEEDS[1:]:
            self._peer("Adam", seed, self.results.best_rate("Adam"))

    def gnopt(self):
        if self._passes(1 / 4):
            self._passes(1 / 8)
        else:
            self._passes(1 / 2)

    def gnopt_in_the_whole_time(self):
        if self.results.deciding_share() >= 1 / 2 and not self._passes(1 / 2):
            self._passes(1)

    def muon(self):
        for factor in MUON_RATES:
            rate = factor * self.results.best_rate("Adam")
            self._peer("Muon", CURVE_SEED, rate, self.results.deciding_share())

    def both_forms_on_one_seed(self):
        for form in self.problem.forms:
            self._own(form, self.results.deciding_share(), [CURVE_SEED])

    def both_forms_on_all_seeds(self):
        for form in self.problem.forms:
            self._own(form, self.results.deciding_share(), SEEDS)

    def _passes(self, share):
        batch = self.problem.default_batch(MANY_EPOCHS)
        form = min(self.problem.forms, key=lambda form: self._calibration(form, batch)["epoch_seconds"])
        self._own(form, share, SEEDS)
        return self.results.passes(form, share)

    def _peer(self, peer, seed, rate, share=1):
        """The error of this run."""
        key = {"side": peer, "share": share, "rate": rate, "seed": seed}
        seconds = share * self.results.seconds
        if not self.results.runs(**key):
            self._require_time(seconds)
            run = self.worker.submit(peer_run, self.name, peer, seed, rate, seconds, seed == CURVE_SEED)
            self.results.add(key | run.result())
        return self.results.error(**key)

    def _own(self, form, share, seeds):
        seconds = share * self.results.seconds
        seeds = [seed for seed in seeds if not self.results.runs(side=form, share=share, seed=seed)]
        self._require_time(len(seeds) * seconds)
        for seed in seeds:
            epochs = self._epochs_for(form, seconds)
            has_curve = form == "module" and seed == CURVE_SEED
            key = {"side": form, "share": share, "seed": seed, "batch": self.problem.default_batch(epochs)}
            self.results.add(key | own_run(self.name, form, seed, epochs, seconds, has_curve))

    def _epochs_for(self, form, seconds):
        """Fewer epochs make gnopt choose smaller batches, in which an epoch costs more."""
        epochs = self._epochs_in_batches(form, seconds, self.problem.default_batch(MANY_EPOCHS))
        while True:
            batch = self.problem.default_batch(epochs)
            epochs = min(epochs, self._epochs_in_batches(form, seconds, batch))
            if self.problem.default_batch(epochs) == batch:
                return epochs

    def _epochs_in_batches(self, form, seconds, batch):
        """Earlier runs include the whole call, and tell the cost of an epoch better than the calibration."""
        cost = self._calibration(form, batch)["epoch_seconds"]
        runs = self.results.runs(side=form, batch=batch)
        if runs:
            measured = median(run["seconds"] / with_last_pass(run["epochs"]) for run in runs)
            cost = min(measured, MOST_CORRECTION * cost)
        affordable = MARGIN * seconds / cost
        if affordable >= with_last_pass(1):
            return affordable - LAST_PASS
        return min(affordable, UNDER_ONE_EPOCH)

    def _calibration(self, form, batch):
        """The seconds of an epoch in such batches, from a run on a few. No model is judged here."""
        key = {"side": "calibration", "form": form, "batch": batch}
        if not self.results.runs(**key):
            self._require_time(0)
            self.results.add(key | {"epoch_seconds": epoch_seconds(self.problem, form, batch)})
        return self.results.runs(**key)[0]

    def _require_time(self, seconds):
        if time.monotonic() + seconds >= self.deadline:
            raise OutOfTime


def with_last_pass(epochs):
    """A run's work, in epochs."""
    return epochs + LAST_PASS if epochs >= 1 else epochs


STAGES = [
    [Race.adam, Race.gnopt],
    [Race.both_forms_on_one_seed, Race.muon],
    [Race.gnopt_in_the_whole_time, Race.both_forms_on_one_seed, Race.muon],
    [Race.both_forms_on_all_seeds],
]
"""All problems go through one stage before the next, so that the deadline cuts what matters least."""


def run_races(all_results, minutes):
    deadline = time.monotonic() + 60 * minutes
    # Threads take over the flushing of denormals only when they start, and gnopt is to run without it.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=flush_denormals) as worker:
        races = [Race(results.name, results, worker, deadline) for results in all_results]
        for stage in STAGES:
            for race in races:
                with suppress(OutOfTime):
                    for step in stage:
                        step(race)
            races = [race for race in races if race.results.deciding_share() is not None]


def flush_denormals():
    torch.set_flush_denormal(True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(PROBLEMS)}; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies Adam's time")
    parser.add_argument("--minutes", type=float, default=27.5, help="no run starts that would end later")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/races.json"), help="the figure goes beside it"
    )
    options = parser.parse_args()
    if not set(options.problems) <= set(PROBLEMS):
        parser.error(f"the problems are {', '.join(PROBLEMS)}")

    describe_machine()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    runs = json.loads(options.output.read_text()) if options.output.exists() else []
    all_results = {name: Results(name, options.scale, runs, options.output) for name in PROBLEMS}
    run_races([all_results[name] for name in options.problems or PROBLEMS], options.minutes)

    raced = [results for results in all_results.values() if results.deciding_share() is not None]
    if raced:
        print(table(raced))
        figure(raced).savefig(options.output.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
