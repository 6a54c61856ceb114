"""The console that every command writes to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Markup is off, so that users' names and paths stay text; style with rich.text.Text.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(message: str) -> None:
    error_console.print(f"Warning: {message}", style="yellow")


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """A passing bar over `total` images; yields the function that advances it. Silent in a file."""
    if not console.is_terminal or console.quiet:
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
