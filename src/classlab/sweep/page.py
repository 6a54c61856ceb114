"""A comparison as one self-contained page."""

import statistics
from collections import defaultdict

from classlab.report.charts import COLOURS, Chart, Point
from classlab.report.render import render
from classlab.sweep.results import Comparison, Entry, Ranking
from classlab.sweep.tables import tabulate

TITLES = {
    "val_accuracy": "Validation accuracy",
    "val_balanced_accuracy": "Balanced validation accuracy",
    "val_loss": "Validation loss",
    "train_loss": "Training loss",
}


def as_html(comparison: Comparison) -> str:
    sections = [vars(tabulate(ranking)) | {"charts": _charts(ranking)} for ranking in comparison.rankings]
    runs = sum(len(entry.outcomes) for ranking in comparison.rankings for entry in ranking.entries)
    return render("comparison.html", sections=sections, problems=comparison.problems, runs=runs, row_colours=COLOURS)


def _charts(ranking: Ranking) -> list[Chart]:
    curves = [_mean_curves(entry) for entry in ranking.entries[: len(COLOURS)]]
    measure = f"val_{ranking.measure}"
    charts = [
        Chart(
            TITLES[key],
            "epoch",
            {str(place): found[key] for place, found in enumerate(curves)},
            "accuracy" in key,
            legend=False,
        )
        for key in (measure, "val_loss", "train_loss")
        if any(key in found for found in curves)
    ]
    for key in ranking.entries[0].settings:
        values = sorted({entry.settings[key] for entry in ranking.entries}, key=_numbers_first)
        dots = [
            (values.index(entry.settings[key]), score)
            for entry in ranking.entries
            for score in entry.values("val", ranking.measure)
        ]
        if dots:
            ticks = [value[-16:] if place % (len(values) // 12 + 1) == 0 else "" for place, value in enumerate(values)]
            charts.append(Chart(TITLES[measure], key, {key: dots}, percent=True, joined=False, ticks=ticks))
    return charts


def _mean_curves(entry: Entry) -> dict[str, list[Point]]:
    values = defaultdict(list)
    for row in (row for outcome in entry.finished for row in outcome.run.rows() if "epoch" in row):
        for key in TITLES.keys() & row.keys():
            values[key, row["epoch"]].append(row[key])
    curves = defaultdict(list)
    for (key, epoch), found in values.items():
        curves[key].append((epoch, statistics.fmean(found)))
    return curves


def _numbers_first(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return float("inf"), value
