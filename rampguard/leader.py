"""The loop that judges and delivers. Every worker runs it, and the one with the lease acts."""

import asyncio
import logging
import time
from collections import deque

import numpy as np

from alerts.alertmanager import Alertmanager
from alerts.outbox import Outbox
from monitor.compiled import Array
from monitor.judge import IN_FLIGHT, Judge
from monitor.quantities import SECOND
from streams.board import Board
from streams.decision_log import DecisionLog, Lease
from streams.inquiry import Inquiry
from streams.installation import Installation

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.05  # seconds, like the next
CHORE_INTERVAL = 1.0


class Leader:
    def __init__(self, site: Installation, judge: Judge, board: Board, decisions: DecisionLog, outbox: Outbox) -> None:
        self._site, self._judge, self._board = site, judge, board
        self._decisions, self._outbox = decisions, outbox
        self._lease, self._inquiry = Lease(site), Inquiry(site, judge.layout)
        self._alertmanagers = [each for each in outbox.destinations.values() if isinstance(each, Alertmanager)]
        self._past_units: deque[tuple[float, Array]] = deque()

    async def run(self) -> None:
        while True:
            await self._site.check_still_stored()
            if not await self._lease.hold():
                self._past_units.clear()
                await self._outbox.follow([])
                await self._board.refresh()
                await asyncio.sleep(CHORE_INTERVAL)
                continue
            await self._decisions.refresh()
            await self._deliver()
            for alertmanager in self._alertmanagers:
                alertmanager.resend_if_due()
            suspects = self._judge.suspects(self._board.now)
            self._judge.diagnoses = {each: self._judge.diagnoses.get(each) for each in suspects}
            self._judge.diagnoses |= await self._inquiry.pursue(suspects, self._board.stream_time or self._board.now)
            until, judged = time.monotonic() + CHORE_INTERVAL, None
            while time.monotonic() < until:
                await self._board.refresh()
                if judged != (judged := (self._board.changes, self._board.freshness.comparable)):
                    await self._look()
                await asyncio.sleep(POLL_INTERVAL)

    async def step_down(self) -> None:
        await self._outbox.wait(seconds=2)
        if await self._lease.hold():
            await self._deliver()
        await self._outbox.follow([])
        await self._lease.release()

    async def _look(self) -> None:
        board = self._board
        proposed = self._judge.look(board.tally, self._earlier_units(), board.now, board.freshness)
        if proposed and await self._decisions.append(proposed):
            await self._deliver()
            for decision in proposed:
                level = logging.WARNING if decision.action in ("abort", "hold", "warn") else logging.INFO
                log.log(level, "%s %s: %s", decision.action, decision.experiment, decision.reason)

    async def _deliver(self) -> None:
        await self._outbox.follow(await self._decisions.undelivered())

    def _earlier_units(self) -> Array:
        """The units as they stood at least IN_FLIGHT ago."""
        now, units, past = time.monotonic() * SECOND, self._board.tally.units, self._past_units
        if not self._board.freshness.comparable:
            past.clear()
        elif not past or now - past[-1][0] > SECOND / 4:
            past.append((now, units.copy()))
        while len(past) > 1 and now - past[1][0] >= IN_FLIGHT:
            past.popleft()
        return past[0][1] if past and now - past[0][0] >= IN_FLIGHT else np.zeros_like(units)
