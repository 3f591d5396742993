"""Keeps frames flowing to this worker's shards: follows what Faust assigns, and replaces a Faust that has stalled."""

import asyncio
import logging
import time
from collections.abc import Iterable

from streams.broker import LATEST, Broker, open_broker
from streams.faust_app import SESSION_TIMEOUT, Member, OnFrame
from streams.installation import Installation
from streams.runtime import OUTAGES, ServiceError
from streams.stalls import Stalls, TimedLock

log = logging.getLogger(__name__)

CHECK_INTERVAL = 1.0  # seconds, like the next four
LEAVE_TIMEOUT = 5.0
_LAPSE = 2 * SESSION_TIMEOUT  # a rebalance may wait out a dead worker's session, and sends no heartbeats meanwhile
_LONGEST_JOIN = 90.0  # Kafka ends a rebalance after 60
_FORGIVEN_AFTER = 600.0
MOST_REPLACEMENTS = 2  # within that time


class FrameFeed:
    """Keeps `owned` equal to this worker's shards. Those that a rebalance gives back stay in it throughout."""

    def __init__(self, site: Installation, owned: set[int], on_frame: OnFrame) -> None:
        self._site, self._owned, self._on_frame = site, owned, on_frame
        self.is_kafka_usable = True
        self.stalls = 0
        self.member: Member | None = None
        self._is_open = True
        self._folding = TimedLock()
        self._failure: asyncio.Future[None] = asyncio.Future()
        self._delivered: dict[int, int] = {}  # each shard's next offset
        self._heard: set[int] = set()  # since the last check
        self._replaced_at: list[float] = []

    async def run(self) -> None:
        """Until cancelled or something fails. The worker stays in the group until `leave`."""
        self._join()
        tasks = [asyncio.create_task(each) for each in (self._notice_lapses(), self._watch())]
        try:
            for ended in (await asyncio.wait([*tasks, self._failure], return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            for task in tasks:
                task.cancel()

    async def catch_up(self) -> None:
        """Until the frames that Kafka has now are folded."""
        async with open_broker(self._site.kafka) as broker:
            await broker.partition_counts([self._site.frames_topic])
            ends = await self._ends(broker, self._owned & self._delivered.keys())
        while any(self._delivered.get(shard, end) < end for shard, end in ends.items()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """Deliver no more, and wait for the frame that is being folded."""
        self._is_open = False
        async with self._folding:
            pass

    async def leave(self) -> None:
        self._is_open = False
        self._owned.clear()
        member, self.member = self.member, None
        if member and not await member.leave(LEAVE_TIMEOUT):
            log.warning("could not leave the group; the shards move after %d s", SESSION_TIMEOUT)

    def _join(self) -> None:
        async def deliver(shard: int, offset: int, value: bytes) -> None:
            async with self._folding:
                self._heard.add(shard)
                if not (self._is_open and member is self.member and member.holds(shard)):
                    return
                try:
                    await self._on_frame(shard, offset, value)
                    self._delivered[shard] = offset + 1
                except Exception as error:
                    # Faust would restart the agent and go on with a half-folded frame.
                    self._is_open = False
                    self._owned.clear()
                    self._failure.set_exception(error)

        self.member = member = Member(self._site, deliver, self._follow)

    async def _notice_lapses(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            self._follow()

    def _follow(self) -> None:
        if not (member := self.member):
            return
        if time.monotonic() - member.confirmed_at > _LAPSE:
            if self._owned:
                log.warning("Kafka has not confirmed this worker for %d s, so it gives up its shards", _LAPSE)
            shards: set[int] = set()
        elif member.shards is None or not self._is_open:
            return
        else:
            shards = member.shards
        if shards != self._owned:
            log.info("this worker has the shards %s", sorted(shards))
            self._owned.intersection_update(shards)
            self._owned.update(shards)
            self._delivered = {shard: offset for shard, offset in self._delivered.items() if shard in shards}

    async def _watch(self) -> None:
        while True:
            try:
                async with open_broker(self._site.kafka) as broker:
                    problem = await self._next_problem(broker)
            except OUTAGES as error:
                if self.is_kafka_usable:
                    log.error("Kafka is unusable: %r", error)
                self.is_kafka_usable = False
                await asyncio.sleep(CHECK_INTERVAL)
            else:
                await self._replace(problem)

    async def _next_problem(self, broker: Broker) -> str:
        """Only time in which Kafka answers counts against Faust. Rounds are counted, so a frozen process loses none."""
        stalls, unconfirmed = Stalls(), 0.0
        while True:
            exists = (await broker.partition_counts([self._site.frames_topic]))[self._site.frames_topic]
            if not self.is_kafka_usable:
                log.info("Kafka is usable again")
            self.is_kafka_usable, member = True, self.member
            if member and exists and self._is_open:
                if failure := member.failure:
                    return f"Faust has stopped ({failure})"
                is_confirmed = member.shards is not None and time.monotonic() - member.confirmed_at < SESSION_TIMEOUT
                if (unconfirmed := 0 if is_confirmed else unconfirmed + CHECK_INTERVAL) > _LONGEST_JOIN:
                    return f"Faust has been out of its group for {_LONGEST_JOIN:.0f} s"
                silent, self._heard = self._owned - self._heard if is_confirmed else set(), set()
                # Frames wait in one line, so time spent on others, as in a recovery, is not Faust's fault.
                idle_seconds = CHECK_INTERVAL * self._folding.idle_share()
                if stalled := stalls.observe(await self._ends(broker, silent), idle_seconds):
                    return f"Faust delivers no frames to the shards {stalled}, although Kafka has new ones"
            await asyncio.sleep(CHECK_INTERVAL)

    async def _ends(self, broker: Broker, shards: Iterable[int]) -> dict[int, int]:
        return {shard: await broker.offset_at((self._site.frames_topic, shard), LATEST) for shard in list(shards)}

    async def _replace(self, problem: str) -> None:
        """The shards stay in memory and keep their own offsets, so a new Faust is like a rebalance to them."""
        self.stalls += 1
        self._replaced_at = [each for each in self._replaced_at if time.monotonic() - each < _FORGIVEN_AFTER]
        if len(self._replaced_at) >= MOST_REPLACEMENTS:
            raise ServiceError(f"{problem}, and replacing it has not helped. Start again.")
        log.error("%s; replacing it", problem)
        self._replaced_at.append(time.monotonic())
        async with self._folding:  # stopping Faust cancels its agent
            member = self.member
            assert member
            member.shards = None
        if not await member.leave(2 * LEAVE_TIMEOUT):
            raise ServiceError(f"{problem}, and it does not stop. Start again.")
        self._join()
