"""Runs the shards that this worker owns: recovers them, feeds them frames, publishes and checkpoints."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress

import msgspec
from aiokafka.errors import OffsetOutOfRangeError

from monitor.fold import Fold
from monitor.layout import Layout
from monitor.quantities import NEVER, SECOND
from streams.broker import open_broker
from streams.checkpoints import Checkpointer
from streams.frames import FORMAT, Frame, decode_frame
from streams.inquiry import Inquiry, Question
from streams.installation import Installation
from streams.positions import Positions
from streams.records import unpack
from streams.running_shard import RunningShard
from streams.runtime import OUTAGES, ServiceError, described, wall_clock
from streams.shard import Shard, Sources
from streams.shard_store import ShardLost, ShardStore

log = logging.getLogger(__name__)

PUBLISH_INTERVAL = 0.1  # seconds, like the next four
LONGEST_PAUSE = 0.5
POLL_INTERVAL, LONE_POLL_INTERVAL = 0.05, 0.25
INQUIRY_INTERVAL = 0.5
PLAN_INTERVAL = 0.2
SUMS_BYTES_PER_SECOND = 20_000_000


class ShardHost:
    def __init__(
        self,
        site: Installation,
        present_layout: Callable[[], Layout],
        refresh_layout: Callable[[], Awaitable[None]],
        owned: Set[int],
        checkpoint_interval: float,
    ) -> None:
        self._site, self._owned = site, owned
        self._layout, self._refresh_layout = present_layout, refresh_layout
        self._changing = asyncio.Lock()  # held to fold, to adopt a layout, or to begin a checkpoint
        self._checkpoint_interval = checkpoint_interval
        self._positions = Positions(site)
        self._running: dict[int, RunningShard] = {}
        self._news, self._published = asyncio.Event(), asyncio.Event()
        self._publishing, self._checkpointing = asyncio.Lock(), asyncio.Lock()
        self._paused_until = 0.0

    async def on_frame(self, number: int, offset: int, value: bytes) -> None:
        """Frames may be missed or repeated on the way here: gaps are filled, and repeats change nothing."""
        if number not in self._owned or time.monotonic() < self._paused_until:
            return
        try:
            async with self._changing:
                running = self._running.get(number) or await self._recover(number)
                await running.adopt(self._layout())
                if running.next_frame is not None and running.next_frame < offset:
                    await self._fill_gap(number, running, running.next_frame, offset)
                await self._apply(number, running, offset, value)
        except (ShardLost, *OUTAGES) as error:
            log.warning("shard %d is waiting for Redis or Kafka: %s", number, described(error))
            self._paused_until = time.monotonic() + 1

    @property
    def runs_all(self) -> bool:
        return len(self._still_owned()) == self._site.shards

    async def fold_own(self, frames: Iterable[Frame]) -> None:
        """One for each shard, from this worker's reader. A shard that is not running finds a hole later."""
        async with self._changing:
            for number, frame in enumerate(frames):
                if running := self._running.get(number):
                    await running.adopt(self._layout())
                    await self._fold(number, running, frame)
                    await asyncio.sleep(0)  # each step of an abort waits for whatever is running
        self._news.set()

    async def keep_following_plan(self) -> None:
        while True:
            await self._refresh_layout()
            for _, running in self._still_owned():
                if running.shard.fold.layout is not self._layout():
                    async with self._changing:
                        await running.adopt(self._layout())
                    self._news.set()
            await asyncio.sleep(PLAN_INTERVAL)

    async def keep_publishing(self) -> None:
        question, inquiry_due = None, 0.0
        while True:
            await self._news.wait()
            self._news.clear()
            if not any(running.is_due for running in self._running.values()):
                continue
            started = time.monotonic()
            await self._publish(question)
            if started >= inquiry_due:
                inquiry_due = started + INQUIRY_INTERVAL
                with suppress(*OUTAGES):
                    question = await Inquiry(self._site, self._layout()).open_question()
            await asyncio.sleep(self._publishing_pause())

    def _publishing_pause(self) -> float:
        """Longer for thousands of experiments, and for what is late already and gains more from catching up."""
        shards = self._running.values()
        lag = (wall_clock() - min((each.read_until for each in shards), default=NEVER)) / SECOND
        sending = sum(each.sums_bytes for each in shards) / SUMS_BYTES_PER_SECOND
        return min(max(PUBLISH_INTERVAL, sending, lag / 4 - PUBLISH_INTERVAL), LONGEST_PAUSE)

    async def hand_over(self) -> None:
        """Leave Redis all that has been folded."""
        for _, running in self._still_owned():
            running.publish_all_next()
        await self._publish(None)
        await self._checkpoint(due_by=math.inf)

    async def _publish(self, question: Question | None) -> None:
        async def publish(number: int, running: RunningShard) -> None:
            with self._dropping_on_failure(number, running):
                await running.publish(question)

        async with self._publishing:
            await asyncio.gather(*(publish(*each) for each in self._still_owned() if each[1].is_due))
        self._published.set()

    async def await_news(self) -> None:
        """Until a shard may have published. Other workers' have to be polled."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONE_POLL_INTERVAL if self.runs_all else POLL_INTERVAL):
                await self._published.wait()
        self._published.clear()

    async def keep_checkpointing(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._checkpoint_interval))
            await self._checkpoint(due_by=time.monotonic())

    async def _checkpoint(self, due_by: float) -> None:
        async with self._checkpointing:
            for number, running in self._still_owned():
                if running.next_frame is not None and running.checkpoint_due <= due_by:
                    running.checkpoint_due = time.monotonic() + self._checkpoint_interval
                    try:
                        await running.checkpoint(self._changing)
                    except (ShardLost, *OUTAGES) as error:
                        log.warning("shard %d could not store its checkpoint: %s", number, described(error))
                        with suppress(*OUTAGES):
                            await running.store.discard_uncommitted()

    def _still_owned(self) -> list[tuple[int, RunningShard]]:
        self._running = {number: each for number, each in self._running.items() if number in self._owned}
        return list(self._running.items())

    @contextmanager
    def _dropping_on_failure(self, number: int, running: RunningShard) -> Iterator[None]:
        """After a write that failed or was cut short, only Redis knows what is stored: recover from it."""
        try:
            yield
        except BaseException as error:
            if self._running.get(number) is running:
                del self._running[number]
            if not isinstance(error, (ShardLost, *OUTAGES)):
                raise
            log.warning("shard %d will be recovered from its checkpoint: %s", number, described(error))

    async def _recover(self, number: int) -> RunningShard:
        store, checkpointer = ShardStore(self._site, number), Checkpointer()
        manifest, published_events = await store.claim()
        await self._refresh_layout()  # the checkpoint may have stages that this worker has not heard of
        if manifest:
            shard, next_frame = await checkpointer.restore(self._layout(), manifest, store.read_chunks)
        else:
            shard, next_frame = Shard(Fold(self._layout()), Sources()), None
        running = self._running[number] = RunningShard(store, checkpointer, shard, published_events)
        running.next_frame = next_frame
        log.info("shard %d is running with %d enrolments", number, shard.fold.tally.units.sum())
        return running

    async def _fill_gap(self, number: int, running: RunningShard, offset: int, end: int) -> None:
        partition = (self._site.frames_topic, number)
        async with open_broker(self._site.kafka) as broker:
            await broker.partition_counts([partition[0]])
            while offset < end:
                fetched = (await broker.fetch({partition: offset}, wait=0))[partition]
                if isinstance(fetched.error, OffsetOutOfRangeError):
                    return  # expired: the next frame shows a hole, and the readers rewind
                if fetched.error:
                    raise fetched.error
                if not fetched.data:
                    return
                for batch in fetched.batches(offset):
                    records = unpack([batch], offset)
                    for at, value in zip(records.offsets.tolist(), records.values(), strict=True):
                        if at < end:
                            await self._apply(number, running, at, value)
                    offset = batch.end

    async def _apply(self, number: int, running: RunningShard, offset: int, value: bytes) -> None:
        try:
            frame = decode_frame(value or b"")
        except msgspec.DecodeError as error:
            log.error("shard %d skips offset %d, which is not a frame: %s", number, offset, error)
        else:
            if frame.installation == self._site.id:
                if frame.format != FORMAT:
                    raise ServiceError(f"A worker writes frames in format {frame.format}; upgrade this one.")
                await self._fold(number, running, frame)
                self._news.set()
        running.next_frame = offset + 1

    async def _fold(self, number: int, running: RunningShard, frame: Frame) -> None:
        try:
            holes = running.shard.apply(frame)
        except BaseException:
            running.is_half_folded = True
            self._running.pop(number, None)
            raise
        running.has_news |= bool(frame.partitions)
        if holes:
            log.info("shard %d lacks earlier frames, so %s will be read again", number, ", ".join(holes))
            await self._positions.rewind(holes)
