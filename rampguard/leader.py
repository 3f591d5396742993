"""The loop that judges, steers, switches flags and delivers. Every worker runs it, and the one with the lease acts."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
import numpy as np
from redis.exceptions import OutOfMemoryError

from alerts.alertmanager import Alertmanager
from alerts.destinations import destinations_of
from alerts.outbox import Outbox
from monitor.compiled import Array
from monitor.decisions import Decision
from monitor.edits import WHOLE_PLAN
from monitor.judge import IN_FLIGHT, Judge
from monitor.lingering import Lingering
from monitor.plan import Plan
from monitor.quantities import SECOND
from monitor.recovery import answer_loss, awaits_hold, hold_for_recovery
from monitor.steering import steer
from rampguard.controls import Controls
from rampguard.flag_keeper import FlagKeeper
from streams.archive import keep_archiving
from streams.decision_log import Lease
from streams.inquiry import Inquiry
from streams.installation import Installation
from streams.runtime import keep_running

CHORE_INTERVAL = 1.0  # seconds, like the next two
DEFERENCE = 6.0  # longer than the pause before the leader tries Redis again
# Each new stage keeps all verdicts back for a moment, and some verdicts need seconds without such a break.
STEP_INTERVAL, STEPS_AT_ONCE = 5.0, 5


class Leader:
    def __init__(self, site: Installation, controls: Controls, session: aiohttp.ClientSession) -> None:
        self._site, self._controls, self._session = site, controls, session
        self._board, self._decisions = controls.board, controls.decisions
        self.outbox = Outbox({}, self._decisions.mark_delivered)
        self._lease, self._flags, self._lingering = Lease(site), FlagKeeper(controls, session), Lingering()
        self._plan: Plan | None = None  # the one that the outbox's destinations are of
        self._judge = Judge(self._board.layout, self._decisions.standings)
        self._inquiry = Inquiry(site, self._board.layout)
        self._past_units: deque[tuple[float, Array]] = deque()
        self._archiving: asyncio.Task[None] | None = None
        self._next_steps_at = 0.0
        self._acted_on = 0  # the log's length
        self._was_standing_by = False

    async def run(self, await_news: Callable[[], Awaitable[None]]) -> None:
        """Raises at an outage. Redis may come back without decisions that only the leader knows, so it goes first."""
        await self._site.check_still_stored()
        defer_until = time.monotonic() + DEFERENCE * self._was_standing_by
        while True:
            self._was_standing_by = time.monotonic() < defer_until or not await self._lease.hold()
            await (self._stand_by() if self._was_standing_by else self._lead(await_news))
            await self._site.check_still_stored()

    async def step_down(self) -> None:
        if self._plan:
            self._flags.follow()
        await asyncio.gather(self.outbox.wait(seconds=2), self._flags.finish_shutdowns(seconds=2))
        if await self._lease.hold():
            await self._deliver()
        await self._let_go()
        await self._lease.release()

    async def _stand_by(self) -> None:
        await self._let_go()
        await self._board.refresh()
        await asyncio.sleep(CHORE_INTERVAL)

    async def _let_go(self) -> None:
        self._past_units.clear()
        self._flags.stop()
        if self._archiving:
            self._archiving.cancel()
        self._plan = self._archiving = None
        await self.outbox.follow([])

    async def _lead(self, await_news: Callable[[], Awaitable[None]]) -> None:
        if not self._archiving:
            archive = partial(keep_archiving, self._site.kafka, self._site.archive_topic, self._decisions.stored)
            self._archiving = asyncio.create_task(keep_running("archiving decisions", archive))
        elif self._archiving.done():
            self._archiving.result()
        await self._controls.refresh()
        await self._decisions.propose(self._holds_for_recovery)
        await self._act()
        with suppress(OutOfMemoryError):  # the holds and pages that a full Redis calls for come next
            await self._inquire()
        judged = (self._board.following_plan().changes, self._board.freshness.comparable)
        await self._decisions.propose(self._steer)
        for destination in self.outbox.destinations.values():
            if isinstance(destination, Alertmanager):
                destination.resend_if_due()
        until = time.monotonic() + CHORE_INTERVAL
        while time.monotonic() < until:
            await self._board.refresh()
            if judged != (judged := (self._board.following_plan().changes, self._board.freshness.comparable)):
                await self._decisions.propose(self._verdicts)
            if self._acted_on != len(self._decisions.stored):
                await self._act()
            await await_news()

    async def _follow_plan(self) -> None:
        live = self._controls.live
        if (plan := live.plan) is not self._plan:
            await self._controls.record_edits("the plan's file")
            await self.outbox.follow([])
            secrets, log = live.file.receiver_secrets, self._decisions.stored
            self.outbox.destinations = destinations_of(plan, secrets, log, self._site.name, self._session)
            self._plan = plan

    def _holds_for_recovery(self) -> list[Decision]:
        standings = self._decisions.standings
        names = [
            name
            for name in self._board.following_plan().layout.names
            if awaits_hold(standings[name], standings[WHOLE_PLAN])
        ]
        return [each for at in self._controls.situations(names).values() for each in hold_for_recovery(at)]

    def _holds_for_loss(self) -> list[Decision]:
        board, whole_plan = self._board.following_plan(), self._decisions.standings[WHOLE_PLAN]
        if (lost := max((each.lost for each in board.progress if each), default=0)) <= whole_plan.lost_records:
            return []
        return answer_loss(lost, whole_plan, self._controls.situations(board.layout.names).values(), board.now)

    def _present_judge(self) -> Judge:
        if (layout := self._board.following_plan().layout) is not self._judge.layout:
            self._judge, self._inquiry = Judge(layout, self._decisions.standings), Inquiry(self._site, layout)
            self._past_units.clear()
        return self._judge

    async def _inquire(self) -> None:
        judge, board = self._present_judge(), self._board
        suspects = judge.suspects(board.now)
        judge.diagnoses = {each: judge.diagnoses.get(each) for each in suspects}
        judge.diagnoses |= await self._inquiry.pursue(suspects, board.stream_time or board.now)

    def _verdicts(self) -> list[Decision]:
        judge, board = self._present_judge(), self._board
        return judge.look(board.tally, self._earlier_units(), board.now, self._controls.freshness)

    def _steer(self) -> list[Decision]:
        """A gate may open only on evidence that the judge has seen, and has nothing to say about."""
        judge, board = self._present_judge(), self._board
        if verdicts := self._verdicts() or self._holds_for_loss():
            return verdicts
        layout, decisions = board.layout, []
        busy = {name for name, each in judge.standings.items() if each.off_since or each.request or each.holds}
        names = [name for name in layout.names if name in busy or layout.stages_of[name][-1].period.start > board.now]
        for at in self._controls.situations(names).values():
            decisions += steer(at)
            if at.standing.off_since and at.experiment.mode == "act":
                decisions += self._lingering.check(at, layout.stages_of[at.name], board.tally)
        steps = [each for each in decisions if each.action == "request"]
        others = [each for each in decisions if each.action != "request"]
        if not steps or time.monotonic() < self._next_steps_at:
            return others
        self._next_steps_at = time.monotonic() + STEP_INTERVAL
        return others + sorted(steps, key=lambda step: judge.standings[step.experiment].advanced_at)[:STEPS_AT_ONCE]

    async def _act(self) -> None:
        """Flags first, and they wait for nothing."""
        self._acted_on = len(self._decisions.stored)
        self._flags.follow()
        await self._deliver()

    async def _deliver(self) -> None:
        await self._follow_plan()
        undelivered = await self._decisions.undelivered()
        await self.outbox.follow(each for each in undelivered if each[0] in self.outbox.destinations)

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
