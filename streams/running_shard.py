"""A shard with its keys in Redis: what it has published and stored, and what is due."""

import asyncio
import time
from contextlib import ExitStack
from itertools import islice

import msgspec

from monitor.layout import Layout
from monitor.retiming import retime
from streams.checkpoints import Checkpointer, carried_over
from streams.freshness import MAX_SKEW
from streams.inquiry import Question, answer
from streams.reports import pack_details, pack_sums
from streams.runtime import wall_clock
from streams.shard import Shard
from streams.shard_store import CHUNKS_PER_REQUEST, ShardStore

LONGEST_DETAIL_INTERVAL = 3.0  # seconds, like the next
PROGRESS_INTERVAL = 0.5  # while the statistics stay the same
DETAIL_BYTES_PER_SECOND = 250_000  # a small plan's details go with every publication


class RunningShard:
    def __init__(self, store: ShardStore, checkpointer: Checkpointer, shard: Shard, published_events: int) -> None:
        self.store, self.checkpointer, self.shard = store, checkpointer, shard
        self.next_frame: int | None = None
        self.has_news = self.is_half_folded = self._was_skewed = False
        self.checkpoint_due = 0.0
        self.read_until = self.sums_bytes = 0  # as last published
        self._published_events, self._claimed_at = published_events, wall_clock()
        self._sums_at = self._details_at = -1  # the shard's `changes` when each was last published
        self._details_due = self._progress_due = 0.0
        self._answered: Question | None = None

    async def adopt(self, layout: Layout) -> None:
        shard = self.shard
        if layout.fingerprint == shard.fold.layout.fingerprint:
            shard.fold.layout = layout
            return
        if not retime(shard.fold, layout):
            # Copying forgets which units have changed, so the next checkpoint must be whole even if it is cut short.
            self.checkpointer, self.checkpoint_due = Checkpointer(), 0.0
            self.shard = await carried_over(shard, layout)
        self.shard.changes = shard.changes + 1
        self.publish_all_next()

    def publish_all_next(self) -> None:
        self._details_due, self._progress_due, self.has_news = 0.0, 0.0, True

    @property
    def is_due(self) -> bool:
        is_urgent = self._sums_at != self.shard.changes or time.monotonic() >= self._progress_due
        return self.has_news and is_urgent and not self.is_half_folded

    async def checkpoint(self, changing: asyncio.Lock) -> None:
        """Frames are folded while the chunks are stored. After a failure, the next checkpoint is a whole one."""
        with ExitStack() as stack:
            async with changing:
                if self.is_half_folded:
                    return
                checkpointer = self.checkpointer
                manifest, chunks = stack.enter_context(checkpointer.take(self.shard, self.next_frame or 0))
            while some := list(islice(chunks, CHUNKS_PER_REQUEST)):
                await self.store.add_chunks(some)
                if self.checkpointer is not checkpointer:
                    return await self.store.discard_uncommitted()  # an edit is copying the units
            await self.store.commit(msgspec.json.encode(manifest), (each.name for each in manifest.chunks))

    async def publish(self, question: Question | None) -> None:
        shard, progress = self.shard, self.shard.progress()
        if progress.events.read < self._published_events and progress.oldest < self._claimed_at:
            return  # still recovering: statistics go back only if Kafka has dropped what they covered
        self.has_news, self.read_until = False, progress.newest
        self._progress_due = time.monotonic() + PROGRESS_INTERVAL
        if self._was_skewed > (is_skewed := progress.newest - progress.oldest > MAX_SKEW):
            self._details_due = 0.0  # or windows that lack a partition would pass for comparable
        self._was_skewed = is_skewed
        version = f"{self.store.owner}.{shard.changes}"
        fields: dict[str, bytes | str | int] = {
            "layout": shard.fold.layout.structure,
            "progress": msgspec.json.encode(progress),
            "events": progress.events.read,
        }
        if self._sums_at != shard.changes:
            self._sums_at, self.sums_bytes = shard.changes, len(sums := pack_sums(shard.fold.tally))
            fields |= {"sums": sums, "sums_version": version}
        if self._details_at != shard.changes and time.monotonic() >= self._details_due:
            details = pack_details(shard.fold.layout.tables, shard.fold.tally)
            pause = min(len(details) / DETAIL_BYTES_PER_SECOND, LONGEST_DETAIL_INTERVAL)
            self._details_at, self._details_due = shard.changes, time.monotonic() + pause
            fields |= {"details": details, "details_version": version}
        if question and question != self._answered and question.layout == progress.layout:
            self._answered, fields["census"] = question, answer(shard.fold, question)
        await self.store.publish(fields)
