"""The record of races.py, with its table and its figure."""

import json
from fractions import Fraction
from statistics import median

from matplotlib.figure import Figure
from race_problems import PROBLEMS

from gnopt.storage import write_bytes

SEEDS = (0, 1, 2)
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
"""The parts of Adam's time that gnopt may be given."""

COLOURS = {"Adam": "tab:grey", "Muon": "tab:orange", "gnopt": "tab:blue"}


class Results:
    """One problem's part of ``all_runs``, the list that is kept in the file at ``path``.

    A run's ``side`` is a peer, or the form in which gnopt had the model. Its ``share`` is of Adam's time.
    """

    def __init__(self, name, scale, all_runs, path):
        self.name = name
        self.problem = PROBLEMS[name]
        self.seconds = scale * self.problem.seconds
        self._own = {"problem": name, "scale": scale}
        self._all_runs = all_runs
        self._path = path

    def add(self, run):
        self._all_runs.append(self._own | run)
        write_bytes(self._path, json.dumps(self._all_runs, indent=1).encode())
        print(self.name, {key: value for key, value in run.items() if key != "curve"}, flush=True)

    def runs(self, **key):
        return [run for run in self._all_runs if (self._own | key).items() <= run.items()]

    def error(self, **key):
        return median(map(self.problem.error, self.runs(**key)))

    def best_rate(self, peer, share=1):
        """The best on the one seed that tried them all."""
        seed = self.runs(side=peer, share=share)[0]["seed"]
        return min(self.runs(side=peer, share=share, seed=seed), key=self.problem.error)["rate"]

    def target(self):
        return self.error(side="Adam", rate=self.best_rate("Adam"))

    def passes(self, form, share):
        return self.error(side=form, share=share) <= self.target()

    def deciding_share(self):
        """The least share in which gnopt passed on all the seeds' median, else the most it had, or None."""
        complete = [
            (form, share)
            for share in SHARES
            for form in self.problem.forms
            if len(self.runs(side=form, share=share)) == len(SEEDS)
        ]
        passed = [share for form, share in complete if self.passes(form, share)]
        if passed:
            return min(passed)
        return max((share for _, share in complete), default=None)

    def groups(self):
        """Yield the keys of the runs that share a row of the table."""
        yield {"side": "Adam", "share": 1, "rate": self.best_rate("Adam")}
        for share in SHARES:
            for form in self.problem.forms:
                if self.runs(side=form, share=share):
                    yield {"side": form, "share": share}
            if self.runs(side="Muon", share=share):
                yield {"side": "Muon", "share": share, "rate": self.best_rate("Muon", share)}


def table(all_results):
    """Markdown, with medians over the seeds."""
    lines = [
        "| Problem | Optimiser | Share of the time | Seconds | Epochs | Seeds | Held out | As good as Adam |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for results in all_results:
        for key in results.groups():
            runs = results.runs(**key)
            error = results.error(**key)
            verdict = "yes" if error <= results.target() else "no"
            cells = [
                results.name,
                optimizer_name(results, key),
                str(Fraction(key["share"])),
                f"{median(run['seconds'] for run in runs):.1f}",
                f"{median(run['epochs'] for run in runs):.3g}",
                str(len(runs)),
                results.problem.shown(error),
                "" if key["side"] == "Adam" else verdict,
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def optimizer_name(results, key):
    if "rate" not in key:
        return f"gnopt, {key['side']}"
    name = f"{key['side']} at {key['rate']:.2g}"
    tried = [run["rate"] for run in results.runs(side=key["side"])]
    if key["side"] == "Adam" and key["rate"] == min(tried):
        return f"{name}, the lowest tried"
    if key["side"] == "Adam" and key["rate"] == max(tried):
        return f"{name}, the highest tried"
    return name


def figure(all_results):
    """A panel of held-out loss against time for each problem, on one seed."""
    picture = Figure(figsize=(2.3 * len(all_results) + 0.5, 2.6), layout="constrained")
    panels = picture.subplots(1, len(all_results), squeeze=False)[0]
    for axes, results in zip(panels, all_results, strict=True):
        for key in results.groups():
            if key["side"] != "Adam" and key["share"] != results.deciding_share():
                continue
            label = key["side"] if "rate" in key else "gnopt"
            for run in results.runs(**key):
                if "curve" in run:
                    axes.plot(*zip(*run["curve"], strict=True), ".-", color=COLOURS[label], label=label)
        axes.set(title=results.name, xlabel="seconds", xlim=(0, None))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("held-out loss")
    panels[0].legend()
    return picture
