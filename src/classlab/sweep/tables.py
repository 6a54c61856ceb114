"""A comparison as text: for the terminal, CSV, Markdown and LaTeX."""

import csv
import io
from dataclasses import dataclass

from classlab.cells import for_latex, for_markdown, for_spreadsheet, for_terminal
from classlab.sweep.results import SCORES, Comparison, Entry, Ranking
from classlab.terminal import console, say, show_table


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    left: int  # columns of text, before the numbers
    best: str  # the folder of the top row's best run, if the table is ranked


def tabulate(ranking: Ranking) -> Table:
    entries, title = ranking.entries, ranking.title
    texts = [entry.settings for entry in entries]
    if len({entry.caveats for entry in entries}) > 1:
        texts = [entry.settings | {"with": entry.caveats} for entry in entries]
    elif entries[0].caveats:
        title += f", with {entries[0].caveats}"
    rows = [
        [
            ranking.rank(place),
            *texts[place].values(),
            str(len(entry.finished)),
            *(_accuracy(entry, split, ranking.measure) for split in SCORES),
            *_costs(entry),
        ]
        for place, entry in enumerate(entries)
    ]
    scores = [f"{split} {'balanced ' * (ranking.measure != 'accuracy')}%" for split in SCORES]
    best = entries[0].best_folder(ranking.measure) if ranking.rank(0) else ""
    return Table(title, ["rank", *texts[0], "n", *scores, "seconds", "failed"], rows, 1 + len(texts[0]), best)


def show(comparison: Comparison) -> None:
    for table in map(tabulate, comparison.rankings):
        console.print(for_terminal(f"\n{table.title}"), style="bold")
        show_table(table.headings, table.rows, table.left)
        if table.best:
            say("Best", table.best)
    if len(comparison.rankings) > 1:
        say("Note", "Runs on different data or splits are ranked apart.")
    for problem in comparison.problems:
        say("Left out", problem, "red")


def as_csv(comparison: Comparison) -> str:
    """One table of plain numbers; accuracies are fractions."""
    keys = dict.fromkeys(key for ranking in comparison.rankings for key in ranking.entries[0].settings)
    numbers = [f"{split}_{name}" for split in SCORES for name in ("accuracy", "deviation")]
    balanced = [f"{split}_balanced_{name}" for name in ("accuracy", "deviation") for split in SCORES]
    rows = [["data", "rank", *keys, "n", *numbers, "seconds", "failed", "with", *balanced, "folder"]]
    for ranking in comparison.rankings:
        for place, entry in enumerate(ranking.entries):
            scores = [value for split in SCORES for value in (entry.mean(split), entry.deviation(split))]
            row = [ranking.title, ranking.rank(place), *(entry.settings.get(key, "") for key in keys)]
            row += [str(len(entry.finished)), *(_number(value, ".6f") for value in scores)]
            row += [*_costs(entry), entry.caveats]
            for figure in (entry.mean, entry.deviation):
                row += [_number(figure(split, "balanced_accuracy"), ".6f") for split in SCORES]
            rows.append([*row, entry.best_folder(ranking.measure)])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(for_spreadsheet, row) for row in rows)
    return text.getvalue()


def as_markdown(comparison: Comparison) -> str:
    blocks = []
    for table in map(tabulate, comparison.rankings):
        lines = [f"| {' | '.join(map(for_markdown, row))} |" for row in (table.headings, *table.rows)]
        lines.insert(1, "|" + " --- |" * table.left + " ---: |" * (len(table.headings) - table.left))
        blocks += [f"**{for_markdown(table.title)}**", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def as_latex(comparison: Comparison) -> str:
    lines = []
    for table in map(tabulate, comparison.rankings):
        header, *rows = (" & ".join(map(for_latex, row)) + r" \\" for row in (table.headings, *table.rows))
        alignment = "l" * table.left + "r" * (len(table.headings) - table.left)
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{for_latex(table.title)}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _costs(entry: Entry) -> list[str]:
    failed = sum(outcome.status == "failed" for outcome in entry.outcomes)
    return [_number(entry.mean("seconds", "total"), ".1f"), str(failed)]


def _accuracy(entry: Entry, split: str, measure: str) -> str:
    figures = (entry.mean(split, measure), entry.deviation(split, measure))
    return " ± ".join(f"{100 * figure:.2f}" for figure in figures if figure is not None)


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
