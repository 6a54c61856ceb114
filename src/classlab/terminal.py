"""The console that every command writes to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from classlab.cells import for_terminal

# Markup is off, so that users' names and paths stay text; style with rich.text.Text.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
if not console.is_terminal:
    console.width = 1000  # a file has no edge to fold a table at


def say(label: str, text: str, style: str = "") -> None:
    console.print(Text.assemble((f"{label:<10}", "bold cyan"), (for_terminal(text), style)))


def show_table(headings: list[str], rows: list[list[str]], left: int = 1) -> None:
    console.print(make_table(headings, rows, left))


def make_table(headings: list[str], rows: list[list[str]], left: int = 1) -> Table:
    """The first `left` columns are text; the rest are numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        table.add_column(for_terminal(heading), justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(for_terminal, row))
    return table


def warn(message: str) -> None:
    error_console.print(for_terminal(f"Warning: {message}"), style="yellow")


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """A passing bar over `total` images; yields the function that advances it. Silent in a file."""
    if not console.is_terminal or console.quiet or total == 0:
        yield lambda _: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[speed]:,.0f} images/s"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total, completed=done, speed=0)
        started, seen = time.perf_counter(), 0

        def advance(images: int) -> None:
            nonlocal seen
            seen += images
            bar.update(task, advance=images, speed=seen / (time.perf_counter() - started))

        yield advance
