"""What signals do to a worker. These are Python's own handlers, since asyncio's wait for a loop that may be stuck."""

import os
import signal
from collections.abc import Callable

_STOPS = (signal.SIGINT, signal.SIGTERM)


def while_starting() -> None:
    """Nothing is held yet, so there is nothing to drain. Process 1 of a container ignores a signal with no handler."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the plan's file is watched anyway
    for each in _STOPS:
        signal.signal(each, lambda *_: os._exit(0))


def while_running(drain: Callable[[], object]) -> None:
    """The first signal calls `drain`, and a second ends the process at once."""

    def on_first(*_: object) -> None:
        for each in _STOPS:
            signal.signal(each, lambda number, _: os._exit(128 + number))
        drain()

    for each in _STOPS:
        signal.signal(each, on_first)
