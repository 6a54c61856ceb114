"""Giving way while other programs want the cores.

OpenMP's threads spin between operations, which is fastest on idle cores. On shared ones they spin for a partner that
is not running, and two runs at once can each take twenty times as long. Only the waiting changes here, not the result.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import torch

LOOK_SECONDS = 0.25
CROWDED = 0.15  # the share of its time that a thread waits for a core; about 0.01 on an idle machine


@contextmanager
def giving_way(device: torch.device) -> Iterator[None]:
    if sys.platform != "linux" or device.type != "cpu" or torch.get_num_threads() == 1:
        yield
        return
    done = Event()
    (watcher := Thread(target=_watch, args=(done,), daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        if not sys.is_finalizing():  # an unfinished generator is closed only then
            watcher.join()


def _watch(done: Event) -> None:
    while not done.wait(LOOK_SECONDS):
        if _is_crowded(done):
            (holder := Thread(target=_stop_spinning, args=(done,), daemon=True)).start()
            holder.join()


def _stop_spinning(done: Event) -> None:
    """GNU OpenMP hardly spins while it has more threads than cores. These ones sleep, and end with their caller."""
    library = ctypes.CDLL(torch._C.__file__)
    library.GOMP_parallel(library.getpid, None, (os.process_cpu_count() or 1) + 1, 0)
    while _is_crowded(done):
        pass


def _is_crowded(done: Event) -> bool:
    before = _seconds_waited()
    if done.wait(LOOK_SECONDS):
        return False
    return any(now - before.get(thread, now) > CROWDED * LOOK_SECONDS for thread, now in _seconds_waited().items())


def _seconds_waited() -> dict[Path, float]:
    """For a core, by each of our threads."""
    waited = {}
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it may just have ended
            waited[thread] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited
