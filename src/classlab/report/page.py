"""report.html and figures/, from a run's files alone."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from classlab.display import SPLIT_TITLES
from classlab.files import write_text
from classlab.report.charts import COLOURS, Chart
from classlab.report.render import render
from classlab.run import GALLERIES, Row, Run
from classlab.scores import interval, per_class

CONFUSED_PAIRS = 8
VISIBLE = 0.01  # as a gap between two curves of accuracy


def write_report(run: Run) -> Path:
    summary = run.summary() | {"status": run.status()}
    config = run.config_path.read_text(encoding="utf-8")
    return write_page(run.folder, summary, run.exhibits(), config, run.rows(), run.evaluation())


def write_page(
    folder: Path,
    summary: dict[str, Any],
    exhibits: dict[str, Any],
    config: str,
    rows: list[Row] | None = None,
    evaluation: dict[str, Any] | None = None,
) -> Path:
    """Whatever is missing, as it is before training, is left off the page."""
    epochs = [row for row in rows or [] if "epoch" in row]
    charts = {name: chart.svg() for name, chart in _charts(rows or [], epochs, exhibits).items() if chart.lines}
    classes, galleries = summary.get("classes", []), exhibits.get("galleries", {})
    drawings, results = {}, {}
    if classes:
        counts = {SPLIT_TITLES[name]: found for name, found in summary["data"]["class_counts"].items()}
        drawings["class_counts"] = render("class_counts.svg", classes=classes, counts=counts, colours=COLOURS)
    if evaluation:
        drawings["confusion"] = render("confusion.svg", classes=classes, matrix=evaluation["confusion"])
        results = _results(summary, evaluation)

    sheets = {name: render("gallery.svg", tiles=galleries[name]) for name in GALLERIES if galleries.get(name)}
    run = Run(folder)
    paths = run.figures()
    run.figures_folder.mkdir(parents=True, exist_ok=True)
    for name, svg in (charts | drawings | sheets).items():
        write_text(paths[name], svg)
    parts = {"charts": charts, "drawings": drawings, "galleries": galleries, "epochs": epochs, "config": config}
    write_text(run.report_path, render("report.html", run=summary, exhibits=exhibits, **parts, **results))
    return run.report_path


def _charts(rows: list[Row], epochs: list[Row], exhibits: dict[str, Any]) -> dict[str, Chart]:
    changes = {after["stage"]: before for before, after in pairwise(epochs) if before["stage"] != after["stage"]}
    at_step, at_epoch, between = (
        {name: last[axis] + offset for name, last in changes.items()}
        for axis, offset in (("step", 0), ("epoch", 0), ("epoch", 0.5))
    )

    def by_epoch(keys: dict[str, str]) -> dict[str, list[tuple[float, float]]]:
        present = {title: key for title, key in keys.items() if epochs and key in epochs[0]}
        return {title: [(row["epoch"], row[key]) for row in epochs] for title, key in present.items()}

    accuracy, loss = (
        by_epoch({title: f"{name}_{key}" for name, title in SPLIT_TITLES.items()}) for key in ("accuracy", "loss")
    )
    if any(abs(row.get("val_accuracy", 0) - row.get("val_balanced_accuracy", 0)) > VISIBLE for row in epochs):
        accuracy |= by_epoch({"validation, balanced": "val_balanced_accuracy"})
    steps = [(row["step"], row["loss"]) for row in rows if "loss" in row]
    # With their heights, because a backbone's curve may be too low to tell from zero.
    rates = {
        f"{part}, up to {max(y for _, y in curve):.3g}": curve for part, curve in exhibits.get("rates", {}).items()
    }
    return {
        "accuracy": Chart(
            "Training accuracy" if len(accuracy) == 1 else "Accuracy", "epoch", accuracy, percent=True, stages=between
        ),
        "loss": Chart("Training loss" if len(loss) == 1 else "Loss", "epoch", loss, stages=between),
        "step_loss": Chart("Training loss by step", "step", {"loss": steps} if steps else {}, stages=at_step),
        "learning_rate": Chart("Learning rate", "epochs done", rates, from_zero=True, stages=at_epoch),
        "seconds": Chart(
            "Seconds per epoch", "epoch", by_epoch({"seconds": "seconds"}), from_zero=True, stages=between
        ),
    }


def _results(summary: dict[str, Any], evaluation: dict[str, Any]) -> dict[str, Any]:
    matrix, classes = np.array(evaluation["confusion"]), summary["classes"]
    images = int(matrix.sum())
    accuracy = matrix.trace() / images
    mistakes = matrix - np.diag(matrix.diagonal())
    worst = zip(*np.unravel_index((-mistakes).argsort(None, kind="stable")[:CONFUSED_PAIRS], matrix.shape), strict=True)
    return {
        "result": {
            "split": SPLIT_TITLES[evaluation["split"]],
            "accuracy": accuracy,
            "interval": interval(accuracy, images),
            "images": images,
        },
        "scores": per_class(matrix, classes),
        "confused": [
            (classes[true], classes[said], mistakes[true, said]) for true, said in worst if mistakes[true, said]
        ],
    }
