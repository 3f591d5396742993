"""The reader: source topics in, one frame per shard out.

Each round fetches, decodes, sends, waits for Kafka's acknowledgement, and only then stores the new
positions. A crash in between repeats a range, which shards skip. A frame that never reaches its shard leaves a hole,
and the shard has it read again.
"""

import asyncio
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Set
from typing import Any

import numpy as np
from aiokafka import errors
from msgspec.structs import replace
from numpy.typing import DTypeLike

from monitor.compiled import Array
from monitor.layout import Layout
from monitor.quantities import ALWAYS, SECOND, micros
from monitor.rows import ROW, EventCounts
from monitor.segments import Segments
from streams.broker import EARLIEST, LATEST, REQUEST_TIMEOUT, Broker, Fetched, Partition, open_broker, open_producer
from streams.cursors import Cursor, Slice, take_in_time_order
from streams.dead_letters import DeadLetters
from streams.frames import ARRIVAL, FORMAT, OFFSET, SOURCE_INDEX, Frame, Span, encode_frame, make_frames, source_name
from streams.installation import Installation
from streams.pacing import Mark, Marks, horizon
from streams.positions import Positions
from streams.runtime import wall_clock
from streams.selection import Selection
from streams.shard_host import ShardHost

log = logging.getLogger(__name__)

# A trickle is gathered for this long, since each round costs the same however few its events.
FETCH_WAIT = 0.2  # seconds, like the next four
PAUSE = 0.02
HEARTBEAT_INTERVAL = 0.5
METADATA_INTERVAL = 1.0
WAKE_UP_INTERVAL = 1.0
DAMAGE_PATIENCE = 10 * SECOND  # a batch that was damaged on its way comes whole when it is fetched again
STALL_PATIENCE = 10 * SECOND
_LONGEST_FETCH = SECOND // 2


class Reader:
    """Reads the source partitions that belong with `owned_shards`, so one consumer group spreads both."""

    def __init__(
        self,
        site: Installation,
        topics: list[str],
        present_layout: Callable[[], Layout],
        owned_shards: Set[int],
        rejects: DeadLetters,
        host: ShardHost,
    ) -> None:
        self._site, self._topics, self._present_layout = site, topics, present_layout
        self._layout = layout = present_layout()
        self._owned_shards, self._rejects, self._host = owned_shards, rejects, host
        self._positions, self._shared_marks = Positions(site), Marks(site)
        self._marks: dict[str, Mark] = {}
        self._selection = Selection(layout, Segments(layout.plan.segments))
        self._partitions: dict[str, int] = {}
        self._cursors: dict[Partition, Cursor] = {}

    async def run(self) -> None:
        """Raises on any failure. Running it again rewinds to the stored positions."""
        self._cursors, self._marks = {}, {}
        metadata_due = heartbeat_due = marks_due = wake_up_due = 0.0
        async with open_broker(self._site.kafka) as broker, open_producer(self._site.kafka) as producer:
            while True:
                if time.monotonic() >= metadata_due:
                    await self._find_partitions(broker)
                    metadata_due = time.monotonic() + METADATA_INTERVAL
                self._follow_plan()
                if self._is_alone and time.monotonic() >= wake_up_due:
                    await self._produce(producer, [Frame(FORMAT, self._site.id, {}, [], {})] * self._site.shards)
                    wake_up_due = time.monotonic() + (WAKE_UP_INTERVAL if self._host.runs_all else HEARTBEAT_INTERVAL)
                if self._is_alone and not self._host.runs_all:
                    await asyncio.sleep(PAUSE)
                    continue
                await self._follow_ownership(broker)
                cursors = list(self._cursors.values())
                await self._fetch(broker, cursors)
                limit = self._horizon(cursors)
                slices = take_in_time_order(cursors, self._site.shards, limit)
                is_paused = any(cursor.slices for cursor in cursors) and not slices
                if cursors and (is_paused or time.monotonic() >= marks_due):
                    await self._share_marks(cursors)
                    marks_due = time.monotonic() + HEARTBEAT_INTERVAL
                if self._owned_shards and (slices or time.monotonic() >= heartbeat_due):
                    await self._send(producer, cursors, slices, limit)
                    heartbeat_due = time.monotonic() + HEARTBEAT_INTERVAL
                if is_paused and self._horizon(cursors) <= limit < max(cursor.as_of for cursor in cursors):
                    await asyncio.sleep(PAUSE)

    @property
    def _is_alone(self) -> bool:
        """Then frames skip Kafka, but for blank ones that make Faust start the shards and show that it is alive."""
        return len(self._owned_shards) == self._site.shards

    def _horizon(self, cursors: list[Cursor]) -> int:
        """The partitions that are read here are merged by time, and need not be waited for unless they stall."""
        names = {source_name(topic, number) for topic, count in self._partitions.items() for number in range(count)}
        awaited = names - {cursor.name for cursor in cursors if not cursor.is_stalled}
        return horizon(self._marks, awaited, micros(self._layout.plan.lateness))

    async def _share_marks(self, cursors: list[Cursor]) -> None:
        now = wall_clock()
        own = {each.name: Mark(each.as_of or each.position.record_time, now, each.problem) for each in cursors}
        await self._shared_marks.store(own)
        self._marks = await self._shared_marks.load()

    async def _find_partitions(self, broker: Broker) -> None:
        partitions = await broker.partition_counts(self._topics)
        for topic, count in partitions.items():
            if not count and self._partitions.get(topic) != 0:
                log.warning("topic %s does not exist; waiting for it", topic)
        self._partitions = partitions

    def _follow_plan(self) -> None:
        """What has been decoded and not sent is fetched again, since it may lack rows that are now wanted."""
        old, self._layout = self._layout, self._present_layout()
        new = self._layout
        if new is not old and (new.structure, new.plan.exclude) != (old.structure, old.plan.exclude):
            self._selection, self._cursors = Selection(new, Segments(new.plan.segments)), {}

    async def _follow_ownership(self, broker: Broker) -> None:
        owned = [
            (topic, number)
            for topic, count in self._partitions.items()
            for number in range(count)
            if (zlib.crc32(topic.encode()) + number) % self._site.shards in self._owned_shards
        ]
        self._cursors = {each: self._cursors[each] for each in owned if each in self._cursors}
        if not (fresh := [each for each in owned if each not in self._cursors]):
            return
        stored = await self._positions.load([source_name(*each) for each in fresh])
        for partition, position in zip(fresh, stored, strict=True):
            cursor = Cursor(partition, position, self._selection, self._site.shards)
            if cursor.position.history_end is None and (start := self._start_time()) > 0:
                _jump(cursor, await broker.offset_at(partition, start // 1000))
            self._cursors[partition] = cursor

    def _start_time(self) -> int:
        """No experiment needs records from before this."""
        since = min(micros(each.since) if each.since else ALWAYS for each in self._layout.plan.experiments.values())
        return min(since, wall_clock()) - micros(self._layout.plan.lateness)

    async def _fetch(self, broker: Broker, cursors: list[Cursor]) -> None:
        is_idle = all(cursor.problem or (cursor.is_at_end and not cursor.slices) for cursor in cursors)
        hungry = {cursor.partition: cursor.next_fetch for cursor in cursors if len(cursor.slices) <= 1}
        asked_at = wall_clock()
        results = await broker.fetch(hungry, FETCH_WAIT if is_idle else 0)
        now = min(wall_clock(), asked_at + _LONGEST_FETCH)  # an answer that lay unread says nothing of the time since
        for partition, fetched in results.items():
            cursor = self._cursors[partition]
            try:
                problem = await self._accept(broker, cursor, fetched, now)
            except errors.KafkaError as error:
                problem = repr(error)
            if problem and not cursor.problem:
                log.warning("cannot read %s: %s", cursor.name, problem)
            cursor.problem = problem
            if fetched.data:
                await asyncio.sleep(0)
        if is_idle and (not cursors or any(cursor.problem for cursor in cursors)):
            await asyncio.sleep(FETCH_WAIT)  # a failed fetch returns at once

    async def _accept(self, broker: Broker, cursor: Cursor, fetched: Fetched, now: int) -> str | None:
        if isinstance(fetched.error, errors.OffsetOutOfRangeError):
            if not cursor.slices:
                await _find_new_footing(broker, cursor)
            return None
        if fetched.error:
            raise fetched.error
        if cursor.position.history_end is None:
            cursor.position = replace(cursor.position, history_end=cursor.position.base + fetched.end)
        before = cursor.next_fetch
        try:
            cursor.accept(fetched, now)
        except errors.CorruptRecordException:
            cursor.damaged_since = cursor.damaged_since or now
            if cursor.slices or cursor.next_fetch > before or now - cursor.damaged_since <= DAMAGE_PATIENCE:
                raise
            _skip(cursor, cursor.past_first_batch(fetched), "are corrupt")
            return None
        if not cursor.is_at_end and now - cursor.moved_at > STALL_PATIENCE:
            return "the broker has records and gives none"
        if now - cursor.moved_at > micros(self._layout.plan.stale_after):
            return "an open transaction holds its records back"
        return None

    async def _send(self, producer: Any, cursors: list[Cursor], slices: list[tuple[int, Slice]], limit: int) -> None:
        for index, each in slices:
            self._pass(cursors[index], each)
        # The shards' clocks follow these times.
        spans = [Span(cursor.name, cursor.sent, cursor.position, min(cursor.as_of, limit)) for cursor in cursors]
        labels = self._selection.segments.labels() if slices else {}
        header = Frame(FORMAT, self._site.id, self._partitions, spans, labels)
        frames = make_frames(header, self._site.shards, *_columns(cursors, slices))
        await (self._host.fold_own(frames) if self._is_alone else self._produce(producer, frames))

        refused = await self._positions.advance([(each.name, each.stored, each.position) for each in cursors])
        for cursor in cursors:
            cursor.stored, cursor.sent = cursor.position, cursor.position.offset
            if cursor.name in refused:  # a shard asked for a rewind, or another reader has been here
                del self._cursors[cursor.partition]

    async def _produce(self, producer: Any, frames: Iterable[Frame]) -> None:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            topic, values = self._site.frames_topic, map(encode_frame, frames)
            await asyncio.gather(*[await producer.send(topic, each, partition=n) for n, each in enumerate(values)])

    def _pass(self, cursor: Cursor, passed: Slice) -> None:
        for reject in passed.rejects:
            self._rejects.put(cursor.name, *reject)
        before = cursor.position
        counts = before.counts + EventCounts.of(passed.read, (each.reason for each in passed.rejects), passed.excluded)
        cursor.position = replace(before, offset=before.base + passed.end, counts=counts, record_time=passed.time)


def _columns(cursors: list[Cursor], slices: list[tuple[int, Slice]]) -> tuple[Array, ...]:
    """Each row's shard, then the rows, their source indices, their offsets and their arrivals."""

    def joined(parts: Iterable[Array], kind: DTypeLike) -> Array:
        return np.concatenate([np.empty(0, np.uint8), *(part.view(np.uint8) for part in parts)]).view(kind)

    return (
        joined((each.shards for _, each in slices), np.uint8),
        joined((each.rows for _, each in slices), ROW),
        joined((np.full(len(each.rows), index, SOURCE_INDEX) for index, each in slices), SOURCE_INDEX),
        joined((each.offsets + cursors[index].position.base for index, each in slices), OFFSET),
        joined((np.full(len(each.rows), max(0, each.time // SECOND), ARRIVAL) for _, each in slices), ARRIVAL),
    )


def _jump(cursor: Cursor, kafka_offset: int) -> None:
    cursor.next_fetch = kafka_offset
    cursor.position = replace(cursor.position, offset=cursor.position.base + kafka_offset)


def _skip(cursor: Cursor, kafka_offset: int, why: str) -> None:
    """The count goes to the judge, who holds and pages."""
    log.error("%s: offsets %d to %d %s, and are skipped", cursor.name, cursor.next_fetch, kafka_offset - 1, why)
    cursor.position = replace(cursor.position, lost=cursor.position.lost + kafka_offset - cursor.next_fetch)
    _jump(cursor, kafka_offset)


async def _find_new_footing(broker: Broker, cursor: Cursor) -> None:
    """The partition no longer has the offset to read next."""
    position, earliest = cursor.position, await broker.offset_at(cursor.partition, EARLIEST)
    if cursor.next_fetch < earliest:
        if position.history_end is None:
            _jump(cursor, earliest)
        else:
            _skip(cursor, earliest, "were deleted before they were read")
    elif cursor.next_fetch > await broker.offset_at(cursor.partition, LATEST):
        log.error("%s was truncated or made anew; going on from the last record's time", cursor.name)
        cursor.next_fetch = await broker.offset_at(cursor.partition, position.record_time // 1000 + 1)
        cursor.position = replace(position, base=position.offset - cursor.next_fetch, history_end=None)
