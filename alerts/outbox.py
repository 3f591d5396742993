"""Deliver stored decisions at least once. No delivery waits for another receiver, and an abort for nothing."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import Protocol
from weakref import WeakValueDictionary

from monitor.decisions import Decision

log = logging.getLogger(__name__)

FIRST_RETRY = 0.25  # seconds; doubles each time
LONGEST_RETRY = 60.0
LONGEST_RETRY_AFTER = 3600.0


class DeliveryFailed(Exception):
    def __init__(self, reason: str, retry_after: float = 0, is_final: bool = False) -> None:
        super().__init__(reason)
        self.retry_after, self.is_final = retry_after, is_final


class Destination(Protocol):
    async def send(self, decision: Decision) -> None:
        """Raises DeliveryFailed."""


class Outbox:
    def __init__(
        self, destinations: Mapping[str, Destination], mark_done: Callable[[str, Decision], Awaitable[None]]
    ) -> None:
        self.destinations = destinations
        self.attempts: Counter[tuple[str, str]] = Counter()  # by receiver and outcome
        self._mark_done = mark_done
        self._deliveries: dict[tuple[str, str], asyncio.Task[None]] = {}
        # A resume must not overtake its hold.
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def follow(self, undelivered: Iterable[tuple[str, Decision]]) -> None:
        """Work on exactly these deliveries, given oldest first, and mark those that have finished."""
        wanted = {(receiver, decision.id): decision for receiver, decision in undelivered}
        for key in self._deliveries.keys() - wanted.keys():
            self._deliveries.pop(key).cancel()
        for (receiver, identity), decision in wanted.items():
            if (receiver, identity) not in self._deliveries:
                self._deliveries[receiver, identity] = asyncio.create_task(self._deliver(receiver, decision))
        # Listed before any is marked: a resume marked without its hold would leave the hold to be sent again.
        finished = [(key, delivery) for key, delivery in self._deliveries.items() if delivery.done()]
        for (receiver, identity), delivery in finished:
            delivery.result()
            await self._mark_done(receiver, wanted[receiver, identity])

    async def wait(self, seconds: float) -> None:
        """Until every delivery has finished, or the time is up."""
        if self._deliveries:
            await asyncio.wait(self._deliveries.values(), timeout=seconds)

    async def _deliver(self, receiver: str, decision: Decision) -> None:
        subject = decision.concern if decision.action in ("hold", "resume") else decision.id
        pause = FIRST_RETRY
        async with self._turns.setdefault((receiver, decision.experiment, subject), asyncio.Lock()):
            while failure := await self._attempt(receiver, decision):
                await asyncio.sleep(max(pause, min(failure.retry_after, LONGEST_RETRY_AFTER)))
                pause = min(2 * pause, LONGEST_RETRY)

    async def _attempt(self, receiver: str, decision: Decision) -> DeliveryFailed | None:
        """The failure, if it is worth another attempt."""
        try:
            await self.destinations[receiver].send(decision)
        except DeliveryFailed as failure:
            self.attempts[receiver, "refused" if failure.is_final else "failed"] += 1
            outlook = "giving up" if failure.is_final else "will retry"
            log.warning(
                "%s of %s did not reach %s (%s); %s", decision.action, decision.experiment, receiver, failure, outlook
            )
            return None if failure.is_final else failure
        self.attempts[receiver, "delivered"] += 1
        return None
