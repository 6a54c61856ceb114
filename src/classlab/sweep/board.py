"""A sweep's jobs, and the live table of them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group
from rich.live import Live

from classlab.cells import for_terminal
from classlab.provenance import Launch
from classlab.recipe import Recipe
from classlab.run import Run
from classlab.terminal import console, make_table

# In order of interest, for a table that is taller than the terminal.
STATES = ("running", "failed", "interrupted", "queued", "finished", "skipped")


@dataclass
class SweepJob:
    recipe: Recipe
    folder: Path
    launch: Launch
    state: str = "queued"
    place: str = ""  # the device or cores that it has
    epochs: str = ""
    accuracy: str = ""

    @property
    def run(self) -> Run:
        return Run(self.folder)

    def refresh(self) -> None:
        summary = self.run.summary()
        self.epochs = f"{summary.get('epochs_done', 0)}/{self.recipe.trainer.epochs}"
        self.accuracy = f"{summary['val']['accuracy']:.2%}" if summary.get("val") else ""


class Board:
    """A live table on a terminal, and a line for each change elsewhere."""

    def __init__(self, jobs: list[SweepJob]) -> None:
        self.jobs = jobs
        self._shown = ["queued"] * len(jobs)
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None

    def __enter__(self) -> Board:
        if self._live:
            self._live.start()
        self.update()
        return self

    def __exit__(self, *_: object) -> None:
        self.update()
        if self._live:
            self._live.stop()
        console.print(self._tally())

    def update(self) -> None:
        for number, job in enumerate(self.jobs):
            changed, self._shown[number] = job.state != self._shown[number], job.state
            if changed or job.state == "running":
                job.refresh()
            if changed and not self._live:
                line = f"{job.state:<12}{job.launch.name}  {job.place if job.state == 'running' else job.accuracy}"
                console.print(for_terminal(line.rstrip()))
        if self._live:
            room = max(console.height - 7, 1)
            jobs = self.jobs if len(self.jobs) <= room else sorted(self.jobs, key=lambda job: STATES.index(job.state))
            rows = [[str(job.launch.name), job.state, job.place, job.epochs, job.accuracy] for job in jobs[:room]]
            table = make_table(["Job", "State", "On", "Epochs", "Val"], rows, left=3)
            self._live.update(Group(table, self._tally()), refresh=True)

    def _tally(self) -> str:
        counts = Counter(job.state for job in self.jobs)
        return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]).replace(
            "skipped", "skipped (already finished)"
        )
