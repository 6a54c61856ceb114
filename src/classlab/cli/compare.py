"""`classlab compare`."""

import argparse
from pathlib import Path

from classlab.cli.options import prepare_output
from classlab.cli.receipts import COMPARISONS
from classlab.files import write_text
from classlab.sweep import tables
from classlab.sweep.page import as_html
from classlab.sweep.results import compare, find_runs
from classlab.terminal import say, warn

FORMATS = {
    "csv": (".csv", tables.as_csv),
    "markdown": (".md", tables.as_markdown),
    "latex": (".tex", tables.as_latex),
    "html": (".html", as_html),
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("classlab compare", description="Rank runs on validation, folded over seeds.")
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="runs, sweeps, or folders of them")
    parser.add_argument("--format", choices=["table", *FORMATS], default="table")
    parser.add_argument("--output", "-o", type=Path, help="a .csv, .md, .tex or .html file; it implies the format")
    options = parser.parse_intermixed_args(arguments)
    comparison = compare(find_runs(options.folders))
    if options.format == "table" and not options.output:
        tables.show(comparison)
        return
    writers = dict(FORMATS.values() if options.format == "table" else [FORMATS[options.format]])
    if options.output:
        prepare_output(options.output, tuple(writers))
        COMPARISONS.require_replaceable(options.output)
        write_text(options.output, writers[options.output.suffix.lower()](comparison))
        COMPARISONS.keep(options.output)
        say("Saved", str(options.output))
    else:
        print(FORMATS[options.format][1](comparison), end="")
    for problem in comparison.problems:
        warn(problem)
