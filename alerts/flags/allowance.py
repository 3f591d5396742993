"""Keep part of a service's rate limit for switching flags off."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from alerts.outbox import LONGEST_RETRY_AFTER, DeliveryFailed

KEPT_SHARE = 1 / 3


class Window(NamedTuple):
    """One rate limit, as an answer reports it."""

    limit: float
    remaining: float
    seconds_left: float


class Allowance:
    """Goes by the service's own count, which includes other clients and outlives a restart."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._not_before = 0.0

    @asynccontextmanager
    async def routine(self) -> AsyncIterator[None]:
        """For all but a shutdown. One at a time, so that each knows what the last has left."""
        async with self._turn:
            if (pause := self._not_before - time.monotonic()) > 0:
                raise DeliveryFailed("what is left of the service's rate limit is kept for switching flags off", pause)
            yield

    def note(self, windows: Iterable[Window]) -> None:
        for window in windows:
            if window.remaining <= math.ceil(KEPT_SHARE * window.limit):
                self.rest(window.seconds_left)

    def rest(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + min(seconds, LONGEST_RETRY_AFTER))
