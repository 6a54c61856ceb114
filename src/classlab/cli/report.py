"""`classlab report`."""

import argparse

from classlab.report.page import write_report
from classlab.run import Run
from classlab.terminal import say


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("classlab report", description="Build a run's report.html and figures/ again.")
    parser.add_argument("run", metavar="RUN_DIR")
    say("Report", str(write_report(Run.open(parser.parse_args(arguments).run))))
