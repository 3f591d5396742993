"""Tell a job that is stuck from one that is waiting for an outage to end."""

import types
from collections.abc import Awaitable, Generator
from typing import Any


class Pulse:
    """A job with a pulse must wake regularly, if only because every request of its own has a timeout."""

    def __init__(self) -> None:
        self._is_running = False
        self.quiet_seconds = 0.0

    def count(self, seconds: float) -> None:
        """Call it for time in which the job had no excuse."""
        if self._is_running:
            self.quiet_seconds += seconds

    async def follow(self, job: Awaitable[None]) -> None:
        self._is_running = True
        try:
            await self._stepping(job.__await__())
        finally:
            self._is_running, self.quiet_seconds = False, 0.0

    @types.coroutine
    def _stepping(self, steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
        """As `await` does, but it sees each time that the job wakes."""
        try:
            awaited = next(steps)
            while True:
                self.quiet_seconds = 0.0
                try:
                    yield awaited
                except BaseException as error:
                    awaited = steps.throw(error)
                else:
                    awaited = next(steps)
        except StopIteration:
            return
