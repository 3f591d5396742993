"""Checkpoints as a log of chunks: the units that changed, and now and then all of them.

A manifest lists the chunks and says how far the sources had been folded. Storing it is the commit.
"""

import asyncio
import copy
import math
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
from msgspec.structs import replace

from monitor.fold import Fold
from monitor.layout import Layout
from monitor.restoring import Restorer
from monitor.snapshot import UNIT_KINDS, Counters, Kind, Snapshot, count_records, saved_columns, take_counters
from streams.shard import Shard, Sources

_MOST_CRUMBS = 200  # chunks beyond those that one whole copy takes


class Chunk(msgspec.Struct, frozen=True):
    name: str
    kind: Kind
    count: int
    arrived: int = 0  # for recent events: they had reached their sources by then


class Manifest(msgspec.Struct, frozen=True):
    next_frame: int  # the internal topic's offset to go on from
    sources: Sources
    stream_time: int
    counters: Counters
    chunks: list[Chunk]  # oldest first; a later entry for a unit, or a unit and stage, replaces an earlier one


class Checkpointer:
    """Remembers what of one shard is stored already."""

    def __init__(self) -> None:
        self._units: list[Chunk] | None = None  # None when the next must be whole
        self._recent: list[tuple[Chunk, int]] = []  # with the number of the event after its last

    @contextmanager
    def take(self, shard: Shard, next_frame: int) -> Iterator[tuple[Manifest, Iterator[tuple[str, bytes]]]]:
        """The shard as it is now, though it may go on folding. The manifest is whole once the new chunks are read."""
        fold, units, recent = shard.fold, self._units, self._recent
        self._units, self._recent = None, []  # nothing is known to be stored if this one is cut short
        fold.shed_idle_units()
        is_whole = units is None or _is_bloated(units, fold)
        oldest, arrived = fold.recent_extent()[0], fold.latest_arrival()
        recent = [(chunk, end) for chunk, end in recent if end > oldest]
        first_event = recent[-1][1] if recent else oldest
        shard.snapshot = snapshot = Snapshot(fold, is_whole, first_event)
        chunks = [] if is_whole else list(units or [])

        def new_chunks() -> Iterator[tuple[str, bytes]]:
            for kind, columns in snapshot.parts():
                chunk = Chunk(uuid.uuid4().hex[:16], kind, len(columns[0]))
                if kind == "recent":
                    end = (recent[-1][1] if recent else oldest) + chunk.count
                    recent.append((replace(chunk, arrived=arrived), end))
                else:
                    chunks.append(chunk)
                yield chunk.name, b"".join(column.reshape(-1).view(np.uint8).data for column in columns)
            chunks.extend(chunk for chunk, _ in recent)

        try:
            sources = copy.deepcopy(shard.sources)
            yield Manifest(next_frame, sources, shard.clock.time, snapshot.counters, chunks), new_chunks()
        finally:
            shard.snapshot = None
        self._units, self._recent = [chunk for chunk in chunks if chunk.kind in UNIT_KINDS], recent

    async def restore(
        self, layout: Layout, stored: bytes, read_chunks: Callable[[list[str]], AsyncIterator[bytearray]]
    ) -> tuple[Shard, int]:
        """The shard, and the offset of the first frame that it lacks."""
        manifest = msgspec.json.decode(stored, type=Manifest)
        restorer, contents = Restorer(layout, manifest.counters), read_chunks([each.name for each in manifest.chunks])
        for chunk in manifest.chunks:
            data, columns, offset = await anext(contents), [], 0
            for kind, shape in saved_columns(manifest.counters)[chunk.kind]:
                column = np.frombuffer(data, kind, chunk.count * math.prod(shape), offset)
                columns.append(column.reshape(chunk.count, *shape))
                offset += column.nbytes
            restorer.add(chunk.kind, columns, chunk.arrived)
            if chunk.kind == "recent":
                self._recent.append((chunk, restorer.fold.recent_extent()[1]))
        fold = await _finished(restorer)
        if take_counters(fold).has_meaning_of(manifest.counters):
            self._units = [chunk for chunk in manifest.chunks if chunk.kind in UNIT_KINDS]
        return Shard(fold, manifest.sources, manifest.stream_time), manifest.next_frame


async def carried_over(shard: Shard, layout: Layout) -> Shard:
    """A shard under an edited plan, by the same way as through a restart. Nothing may be folded meanwhile."""
    snapshot = Snapshot(shard.fold, everyone=True, first_event=shard.fold.recent_extent()[0])
    restorer = Restorer(layout, snapshot.counters)
    for part in snapshot.parts():
        restorer.add(*part, shard.fold.latest_arrival())
        await asyncio.sleep(0)
    return Shard(await _finished(restorer), shard.sources, shard.clock.time)


async def _finished(restorer: Restorer) -> Fold:
    for _ in restorer.count_in_steps():
        await asyncio.sleep(0)  # Kafka drops a worker that sends no heartbeats
    return restorer.fold


def _is_bloated(chunks: list[Chunk], fold: Fold) -> bool:
    """Whether adding the changes would make the log twice a whole copy, or a long run of crumbs."""
    whole, changed = count_records(fold)
    too_large = sum(chunk.count for chunk in chunks) + changed > 2 * whole
    return too_large or len(chunks) > 2 * whole // max((each.count for each in chunks), default=1) + _MOST_CRUMBS
