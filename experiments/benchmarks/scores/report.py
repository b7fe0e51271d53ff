"""The scores as plain text or as Markdown, with the failures and then the worst ratios first."""

from collections import defaultdict
from statistics import geometric_mean


def line(score, width=0):
    if score.failure:
        return f"{'FAILED':>7}  {score.name:{width}}  {score.failure}"
    times = f"{_duration(score.own_seconds):>8}  {_duration(score.peer_seconds):>8}"
    return f"{score.ratio:7.2f}  {score.name:{width}}  {times}  {_peer_and_note(score)}"


def text(scores):
    width = max(len(score.name) for score in scores)
    lines = [f"{'ratio':>7}  {'':{width}}  {'gnopt':>8}  {'peer':>8}"]
    lines += [line(score, width) for score in _worst_first(scores)]
    failures = sum(bool(score.failure) for score in scores)
    losses = sum(score.ratio < 1 for score in scores)
    return "\n".join([*lines, f"{len(scores)} rows: {failures} failed, {losses} under 1×"])


def markdown(scores):
    """A table of the areas, and one of the rows that lose. Measures are all listed."""
    ratios = defaultdict(list)
    for score in scores:
        if not score.failure:
            ratios[score.name.partition(":")[0]].append(score.ratio)
    lines = ["| Area | Rows | Worst | Geometric mean | Best |", "|---|---|---|---|---|"]
    for area, values in sorted(ratios.items()):
        figures = [min(values), geometric_mean(values), max(values)]
        lines.append(_table_row(area, len(values), *map(_ratio, figures)))

    lines += ["", "| Row | gnopt | Peer | Its time | Ratio |", "|---|---|---|---|---|"]
    for score in _worst_first(scores):
        if score.failure:
            lines.append(_table_row(score.name, "Failed", score.failure, "", ""))
        elif score.ratio < 1 or score.name.startswith("measures:"):
            own = _duration(score.own_seconds)
            peer = _duration(score.peer_seconds)
            lines.append(_table_row(score.name, own, _peer_and_note(score), peer, _ratio(score.ratio)))
    return "\n".join(lines)


def _worst_first(scores):
    return sorted(scores, key=lambda score: 0 if score.failure else score.ratio)


def _peer_and_note(score):
    return "; ".join(filter(None, [score.peer, score.note]))


def _table_row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def _ratio(value):
    return f"{value:.2f}" if value < 10 else f"{value:,.0f}"


def _duration(seconds):
    for unit, length in [("µs", 1e-6), ("ms", 1e-3)]:
        if seconds < 999 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"
