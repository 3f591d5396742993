"""Keeps each flag as the log says it should be, and reads it back. The leader runs this.

What to do follows from the log alone, so it outlasts a restart, and an abort replaces any ramp that is under way.
"""

import asyncio
import logging
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial

import aiohttp

from alerts.flags.factory import open_switch
from alerts.flags.switch import Change, Switch, WrongShape
from alerts.outbox import FIRST_RETRY, LONGEST_RETRY_AFTER, DeliveryFailed
from monitor import flag_news
from monitor.decisions import Decision
from monitor.flags import FlagState
from monitor.plan import Plan
from monitor.situation import Situation
from monitor.standing import Standing
from monitor.steering import fulfil
from rampguard.controls import Act, Controls
from streams.runtime import keep_running

log = logging.getLogger(__name__)

LONGEST_PAUSE = 15.0  # seconds, like the next four: between attempts, and between reads
_TIME_TO_DROP_AN_ARM = 3.0  # after which the whole flag goes off
_SHUTDOWN_PATIENCE = 5.0  # how long failures go on before they page
_RAMP_PATIENCE = 60.0
_READ_PATIENCE = 300.0


class FlagKeeper:
    def __init__(self, controls: Controls, session: aiohttp.ClientSession) -> None:
        self._controls, self._session = controls, session
        self._plan: Plan | None = None
        self._errands: dict[str, tuple[object, asyncio.Task[None]]] = {}

    def follow(self) -> None:
        """Start on what has changed in the log or the plan."""
        live, standings = self._controls.live, self._controls.decisions.standings
        if live.plan is not self._plan:
            self.stop()
            self._plan = live.plan
        plan = live.plan
        flagged = ((name, standings[name]) for name, each in plan.experiments.items() if each.flag)
        watched = [name for name, standing in flagged if standing.request or not standing.is_retired]
        flags_of = Counter(map(plan.flag_service_of, watched))
        for name in self._errands.keys() - set(watched):
            self._errands.pop(name)[1].cancel()
        for name in watched:
            goal, (earlier_goal, task) = _goal(standings[name]), self._errands.get(name, (None, None))
            if task and task.done():
                task.result()
            if goal != earlier_goal:
                if task:
                    task.cancel()
                switch = open_switch(plan, name, live.file.flag_secrets, self._session)
                errand = _Errand(self._controls, name, goal, switch, flags_of[plan.flag_service_of(name)])
                self._errands[name] = (goal, asyncio.create_task(keep_running(f"the flag of {name}", errand.run)))

    async def finish_shutdowns(self, seconds: float) -> None:
        """There may be no next leader to try again soon."""
        plan, standings = self._controls.live.plan, self._controls.decisions.standings
        own = [
            standings[name] for name in self._errands if name in plan.experiments and plan.experiments[name].moves_flag
        ]
        until = time.monotonic() + seconds
        while any(each.aborts and not each.is_flag_off for each in own) and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def stop(self) -> None:
        while self._errands:
            self._errands.popitem()[1][1].cancel()


def _goal(standing: Standing) -> object:
    """Differs whenever something else is wanted of the flag."""
    return standing.request and standing.request.id, [each.id for each in standing.aborts], standing.advanced_at


class _Errand:
    """One goal for one flag."""

    def __init__(self, controls: Controls, name: str, goal: object, switch: Switch, flags_in_service: int) -> None:
        self._controls, self._name, self._goal, self._switch = controls, name, goal, switch
        self._experiment = controls.live.plan.experiments[name]
        self._standing = controls.decisions.standings[name]
        # A change should be noticed while the flag would still be settling.
        wished = min(max(self._experiment.settle.total_seconds() / 4, 0.5), LONGEST_PAUSE)
        self._read_interval = max(wished, switch.read_gap * flags_in_service)

    async def run(self) -> None:
        if not self._experiment.moves_flag:
            await self._watch(flag_news.observed)
        elif request := self._standing.request:
            await self._ramp(request)
        elif self._standing.aborts:
            await self._shut_down()
        else:
            await self._watch(flag_news.seen)

    async def _record(self, act: Act) -> None:
        """Unless the goal has changed, of which this may not have been told yet."""
        await self._controls.act(self._name, lambda at: act(at) if _goal(at.standing) == self._goal else [])

    async def _shut_down(self) -> None:
        abort = self._standing.aborts[-1]
        change, retries = Change(abort.id, abort.reason), _Retries(_SHUTDOWN_PATIENCE)
        if not self._standing.is_flag_off and await self._drop_arms(change):
            return
        while not self._standing.is_flag_off and _goal(self._standing) == self._goal:
            try:
                await self._switch_off(change)
            except DeliveryFailed as failure:
                log.warning("the flag of %s is not off (%s); will retry", self._name, failure)
                if retries.are_exhausted_by(failure) or failure.retry_after > _SHUTDOWN_PATIENCE:
                    await self._record(partial(flag_news.shutdown_failed, why=str(failure)))
                await retries.pause(failure)
            else:
                await self._record(flag_news.switched_off)
        await self._watch(flag_news.seen_after_abort)

    async def _switch_off(self, change: Change) -> None:
        refusal = None
        try:
            await self._switch.switch_off(change)
        except DeliveryFailed as failure:
            if not failure.is_final and not self._standing.has_failed_shutdown:
                raise
            refusal = failure  # somebody may have done it by hand
        try:
            state = await self._switch.read()
        except WrongShape as failure:
            raise refusal or failure from None
        except DeliveryFailed:
            state = None
        if state and flag_news.serves_aborted(self._situation(), state):
            raise refusal or DeliveryFailed("the flag service took the request, and the flag is still on")
        if refusal and not state:
            raise refusal

    async def _drop_arms(self, change: Change) -> bool:
        """Take out the aborted arms alone, if others remain and the flag lets that be done at once."""
        at = self._situation()
        if not flag_news.remaining_split(at, at.period.split):
            return False
        try:
            async with asyncio.timeout(_TIME_TO_DROP_AN_ARM):
                state = await self._switch.read() or FlagState(True, at.period.split)
                present = at.period.split if state.serves(at.period.split) else state.split
                if not state.is_on or not (split := flag_news.remaining_split(at, present)):
                    return False
                await self._switch.set_split(split, change)
                await self._confirm(split)
        except (DeliveryFailed, TimeoutError) as failure:
            log.warning("one arm of %s could not be dropped (%r), so its flag goes off", self._name, failure)
            return False
        await self._record(partial(flag_news.arm_dropped, split=split))
        return True

    async def _ramp(self, request: Decision) -> None:
        retries = _Retries(_RAMP_PATIENCE)
        while _goal(self._standing) == self._goal:
            try:
                await self._try_ramping(request)
                await asyncio.sleep(FIRST_RETRY)
            except DeliveryFailed as failure:
                log.warning("the flag of %s did not change (%s); will retry", self._name, failure)
                if retries.are_exhausted_by(failure):
                    reason = f"The flag has not gone to stage {request.stage}: {failure}."
                    await self._record(partial(flag_news.trouble, cause="flag_failed", reason=reason))
                await retries.pause(failure)

    async def _try_ramping(self, request: Decision) -> None:
        split, change, state = request.details["split"], Change(request.id, request.reason), await self._switch.read()
        await self._controls.refresh()  # a worker that has lost the lead may not know of an abort
        at = self._situation()
        if _goal(self._standing) != self._goal:
            return
        if state and state.serves(split):
            return await self._record(partial(fulfil, request=request))
        is_unexpected = state and (not state.serves(at.period.split) if request.cause == "gate" else not state.is_on)
        if is_unexpected and request.cause != "restart":
            why = "somebody has changed it" if state and state.is_on else "it is off, and only a restart switches it on"
            return await self._record(lambda at: flag_news.withdrawn(at, why) + flag_news.seen(at, state))
        if flag_news.must_withdraw(at, request):
            return await self._record(partial(flag_news.withdrawn, why="the ramp may no longer advance"))
        if request.cause == "gate" and at.freshness.state != "current":
            return await asyncio.sleep(self._read_interval)
        await self._switch.set_split(split, change)
        if request.cause == "restart":
            await self._switch.switch_on(change)
        await self._confirm(split)
        await self._record(partial(fulfil, request=request))

    async def _confirm(self, split: dict[str, float]) -> None:
        if (state := await self._switch.read()) and not state.serves(split):
            raise DeliveryFailed(f"the flag service took the request, and the flag is {flag_news.in_words(state)}")

    async def _watch(self, interpret: Callable[[Situation, FlagState | None], list[Decision]]) -> None:
        # Flags take turns, so that a new leader does not read them all at once.
        await asyncio.sleep(self._read_interval * (zlib.crc32(self._name.encode()) / 2**32))
        retries = _Retries(_READ_PATIENCE)
        while True:
            try:
                state = await self._switch.read()
            except DeliveryFailed as failure:
                log.warning("the flag of %s cannot be read (%s)", self._name, failure)
                if retries.are_exhausted_by(failure):
                    await self._record(
                        partial(flag_news.unreadable, why=str(failure), is_own=isinstance(failure, WrongShape))
                    )
                await asyncio.sleep(max(self._read_interval, min(failure.retry_after, LONGEST_RETRY_AFTER)))
            else:
                retries = _Retries(_READ_PATIENCE)
                await self._record(partial(lambda state, at: interpret(at, state), state))
                await asyncio.sleep(self._read_interval)

    def _situation(self) -> Situation:
        return self._controls.situation(self._name)


class _Retries:
    def __init__(self, patience: float) -> None:
        self._page_at, self._pause = time.monotonic() + patience, FIRST_RETRY

    def are_exhausted_by(self, failure: DeliveryFailed) -> bool:
        """Whether it is time to page. The attempts go on all the same."""
        return failure.is_final or time.monotonic() >= self._page_at

    async def pause(self, failure: DeliveryFailed) -> None:
        await asyncio.sleep(max(self._pause, min(failure.retry_after, LONGEST_RETRY_AFTER)))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
