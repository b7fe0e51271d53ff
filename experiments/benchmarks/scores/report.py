"""The scores as plain text or as Markdown, with any failures first."""

from collections import defaultdict
from statistics import geometric_mean

from .rows import SIZES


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


def markdown(cases, scores):
    """The tables of docs/benchmarks.md, for these cases' scores."""
    failures = [f"Failed: {score.name}: {score.failure}" for score in scores if score.failure]
    pairs = [(case, score) for case, score in zip(cases, scores, strict=True) if not score.failure]
    if all(case.row.startswith("measures:") for case in cases):
        return "\n".join([*failures, *_measures(pairs)])
    return "\n".join([*failures, *_areas(pairs), "", *_losses(pairs)])


def _measures(pairs):
    yield "| Measure | gnopt | Beside it | Its time | Ratio |"
    yield "|---|---|---|---|---|"
    for _, score in pairs:
        own = _duration(score.own_seconds)
        peer = _duration(score.peer_seconds)
        name = score.name.removeprefix("measures: ").replace(", large", "")
        yield _table_row(name, own, _peer_and_note(score), peer, _ratio(score.ratio))


def _areas(pairs):
    """For each area and size, the geometric mean of the ratios, and their range."""
    ratios = defaultdict(lambda: defaultdict(list))
    for case, score in pairs:
        ratios[case.row.partition(":")[0]][case.size].append(score.ratio)

    def summary(values):
        if not values:
            return ""
        return f"{_ratio(geometric_mean(values))} ({_ratio(min(values))} to {_ratio(max(values))})"

    yield "| Area | Small | Large |"
    yield "|---|---|---|"
    for area, by_size in sorted(ratios.items()):
        yield _table_row(area, *(summary(by_size[size]) for size in SIZES))


def _losses(pairs):
    """For each operation, the variants that are under 1× in either dtype, with the lower ratio."""
    least = defaultdict(lambda: defaultdict(dict))
    for case, score in sorted(pairs, key=lambda pair: pair[1].ratio):
        if score.ratio < 1:
            least[case.row][case.size].setdefault(case.variant, score.ratio)

    def listed(ratios):
        return ", ".join(f"{variant} {_ratio(ratio)}".strip() for variant, ratio in ratios.items())

    yield "| Operation | Small | Large |"
    yield "|---|---|---|"
    for operation, by_size in sorted(least.items()):
        yield _table_row(operation, *(listed(by_size[size]) for size in SIZES))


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
