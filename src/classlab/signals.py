"""Ctrl-C, SIGTERM and Slurm's warnings, as one exception that arrives only where state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Stop:
    """While entered, the first stop signal raises `Interrupted`. Later ones would cut the clean-up short."""

    def __init__(self) -> None:
        self.received: int = 0
        self._held = False

    def __enter__(self) -> Stop:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number
            if not self._held:
                raise Interrupted(number)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put the exception off until the block ends. The block may watch `received` and end early."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
        if self.received:
            raise Interrupted(self.received)
