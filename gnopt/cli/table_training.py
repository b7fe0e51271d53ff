"""What ``gnopt train`` adds for a table: the search for a weight decay, error bars, and their calibration."""

from collections import Counter
from typing import Any

from gnopt.cli.loading import Loaded
from gnopt.cli.output import CALIBRATION, MODEL
from gnopt.cli.plots import Curve, calibration_plot
from gnopt.cli.report import Report
from gnopt.nn.network import Network
from gnopt.tables.samples import Samples
from gnopt.tables.search import Search, search
from gnopt.tables.training import evaluation, finished_model


def describe_table(table: Samples, report: Report) -> None:
    kinds = Counter(encoding.kind for encoding in table.preparation.encodings or [])
    columns = ", ".join(f"{count:,} of {kind}" for kind, count in kinds.items()) or "as they are"
    report.say("table", f"{len(table.X):,} rows; {table.X.shape[1]:,} inputs from the columns ({columns})")
    for note in table.notes:
        report.say("note", note)
    report.results["notes"] = table.notes


def reported_search(loaded: Loaded, report: Report) -> Search:
    assert loaded.table is not None
    given = loaded.experiment.train.model_dump(exclude_unset=True)
    with report.phase("search"):
        found = search(loaded.model, loaded.table, given, loaded.comm)
    weight_decay = found.options["weight_decay"]
    origin = "as given" if "weight_decay" in given else "the best by cross-validation"
    report.say("weight decay", f"{weight_decay:.3g}, {origin}")
    scores = found.held_out.scores()
    report.say("held out", f"{scores['rows']:,} rows: {_summary(scores)}")
    report.results |= {"weight_decay": weight_decay, "held_out": scores}
    return found


def attach_table_model(trained: Network, loaded: Loaded, found: Search, report: Report) -> None:
    """Attach the model with its error bars, and the plot of how honest they were on held-out rows."""
    assert loaded.table is not None
    with report.phase("posterior"):
        model = finished_model(trained, loaded.table, found, loaded.comm)
    report.attach(MODEL, model.to_bytes())
    if loaded.experiment.validation is not None:
        validation = loaded.validation_table()
        for note in validation.notes:
            report.say("note", note)
        scores = evaluation(model, validation).scores()
        report.say("validation", f"{scores['rows']:,} rows: {_summary(scores)}")
        report.results["validation"] = scores
    curves: dict[str, Curve] = dict(found.held_out.curves())
    report.results["calibration"] = curves
    report.attach(CALIBRATION, calibration_plot(curves, f"{model.held_out['rows']:,} held-out rows"))


def _summary(scores: dict[str, Any]) -> str:
    if "accuracy" in scores:
        return f"accuracy {scores['accuracy']:.1%}, log loss {scores['log_loss']:.3g}"
    return "\n".join(
        f"{name!r} has R² {r2:.3f} and a root mean square error of {scores['rmse'][name]:.4g}"
        for name, r2 in scores["r2"].items()
    )
