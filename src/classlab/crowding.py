"""Giving way while other programs want the cores.

OpenMP's threads spin between operations, which is fastest on idle cores. On shared ones they spin for a partner that
is not running, and two runs at once can each take twenty times as long. Only the waiting changes here, not the result.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Thread

import torch

LOOK_SECONDS = 0.25
LINGER_SECONDS = 2.0  # so that one watch covers a server's many short calls
CROWDED = 0.15  # the share of its time that a thread waits for a core; about 0.01 on an idle machine


class Watcher:
    """One for the process. It has no lock, because a forgotten generator may leave it from any thread."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._last_use = 0.0
        self._thread = Thread()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._users.add(user := object())
        try:
            if not self._thread.is_alive():
                self._thread = _started(self._watch)
            yield
        finally:
            self._last_use = time.monotonic()
            self._users.remove(user)

    def _is_wanted(self) -> bool:
        return bool(self._users) or time.monotonic() - self._last_use < LINGER_SECONDS

    def _watch(self) -> None:
        while self._is_wanted():
            if _is_crowded():
                _started(self._stop_spinning).join()
            time.sleep(LOOK_SECONDS)

    def _stop_spinning(self) -> None:
        """GNU OpenMP hardly spins while it has more threads than cores. These ones sleep, and end with their caller."""
        _library.GOMP_parallel(_library.getpid, None, (os.process_cpu_count() or 1) + 1, 0)
        while self._is_wanted() and _is_crowded():
            pass


_library, _watcher = ctypes.CDLL(torch._C.__file__), Watcher()


def giving_way(device: torch.device) -> AbstractContextManager[None]:
    threads = torch.get_num_threads()
    # It takes a thread for each core. With a small share of a large host, that could break a limit on threads.
    has_most_cores = threads > 1 and 2 * threads >= (os.process_cpu_count() or 1)
    can = sys.platform == "linux" and device.type == "cpu" and hasattr(_library, "GOMP_parallel")
    return _watcher.watching() if can and has_most_cores else nullcontext()


def _started(task: Callable[[], None]) -> Thread:
    (thread := Thread(target=task, daemon=True)).start()
    return thread


def _is_crowded() -> bool:
    before = _seconds_waited()
    time.sleep(LOOK_SECONDS)
    return any(now - before.get(thread, now) > CROWDED * LOOK_SECONDS for thread, now in _seconds_waited().items())


def _seconds_waited() -> dict[Path, float]:
    """For a core, by each of our threads."""
    waited = {}
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it may just have ended
            waited[thread] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited
