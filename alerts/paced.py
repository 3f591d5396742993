"""The part that is common to services which take one page at a time."""

import asyncio
import time
from abc import ABC, abstractmethod
from contextlib import nullcontext

from alerts.incidents import Incident, Incidents
from alerts.outbox import LONGEST_RETRY_AFTER, DeliveryFailed
from alerts.pages import Page, write_page
from monitor.decisions import Decision


class PacedDestination(ABC):
    """Tells an incident as it stands when its turn comes, so that no retry can reopen one that has ended."""

    PAUSE = 0.0  # seconds from one answer to the next request

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._told: set[tuple[Incident, bool]] = set()
        self._turn, self._behind_aborts = asyncio.Lock(), asyncio.Lock()
        self._not_before = 0.0

    @abstractmethod
    async def post(self, page: Page) -> None:
        """Raises DeliveryFailed."""

    async def send(self, decision: Decision) -> None:
        for incident in self._incidents.touched_by(decision):
            # The rest line up for their turn one by one, so an abort never has more than one of them ahead.
            async with nullcontext() if incident.first.action == "abort" else self._behind_aborts, self._turn:
                await asyncio.sleep(self._not_before - time.monotonic())
                if (news := (incident, incident.end is not None)) not in self._told:
                    await self._tell(incident)
                    self._told.add(news)

    async def _tell(self, incident: Incident) -> None:
        pause = self.PAUSE
        try:
            await self.post(write_page(self._incidents.plan, incident))
        except DeliveryFailed as failure:
            pause = max(pause, min(failure.retry_after, LONGEST_RETRY_AFTER))
            raise
        finally:
            self._not_before = time.monotonic() + pause
