"""Checkpoints as a log of chunks: the units that changed, and now and then all of them.

A manifest lists the chunks and says how far the sources had been folded. Storing it is the commit.
"""

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from monitor import recent
from monitor.compiled import Array
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.restoring import Restorer
from monitor.snapshot import (
    Counters,
    Kind,
    count_records,
    saved_columns,
    take_counters,
    take_units,
    take_values,
)
from streams.shard import Shard, Sources

_CHUNK_BYTES = 1 << 20  # Redis serves nobody else while it copies one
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

    def take(self, shard: Shard, next_frame: int) -> tuple[bytes, list[str], dict[str, list[Array]]]:
        """The manifest, every chunk it names, and the new chunks' contents. All must then be stored."""
        fold, new = shard.fold, dict[str, list[Array]]()
        is_whole = self._units is None or _is_bloated(self._units, fold)
        enrolments, units = take_units(fold, everyone=is_whole)
        kept = [] if is_whole else self._units or []
        self._units = kept + _cut("enrolments", enrolments, new) + _cut("units", units, new)

        oldest, _ = fold.recent_extent()
        self._recent = [(chunk, end) for chunk, end in self._recent if end > oldest]
        end = self._recent[-1][1] if self._recent else oldest
        for chunk in _cut("recent", [recent.rows_from(fold.state.recent, end)], new):
            end += chunk.count
            self._recent.append((replace(chunk, arrived=fold.latest_arrival()), end))

        chunks = self._units + _cut("values", [take_values(fold)], new) + [chunk for chunk, _ in self._recent]
        manifest = Manifest(next_frame, shard.sources, shard.clock.time, take_counters(fold), chunks)
        return msgspec.json.encode(manifest), [chunk.name for chunk in chunks], new

    async def restore(
        self, layout: Layout, stored: bytes, read_chunk: Callable[[str], Awaitable[bytearray]]
    ) -> tuple[Shard, int]:
        """The shard, and the offset of the first frame that it lacks."""
        manifest = msgspec.json.decode(stored, type=Manifest)
        restorer = Restorer(layout, manifest.counters)
        for chunk in manifest.chunks:
            data, columns, offset = await read_chunk(chunk.name), [], 0
            for kind, shape in saved_columns(manifest.counters)[chunk.kind]:
                column = np.frombuffer(data, kind, chunk.count * math.prod(shape), offset)
                columns.append(column.reshape(chunk.count, *shape))
                offset += column.nbytes
            restorer.add(chunk.kind, columns, chunk.arrived)
            if chunk.kind == "recent":
                self._recent.append((chunk, restorer.fold.recent_extent()[1]))
        fold = restorer.finish()
        if take_counters(fold).has_meaning_of(manifest.counters):
            self._units = [chunk for chunk in manifest.chunks if chunk.kind in ("enrolments", "units")]
        return Shard(fold, manifest.sources, manifest.stream_time), manifest.next_frame


async def carried_over(shard: Shard, layout: Layout) -> Shard:
    """A shard under an edited plan, by the same way as through a restart."""
    manifest, _, chunks = Checkpointer().take(shard, 0)

    async def read_chunk(name: str) -> bytearray:
        await asyncio.sleep(0)  # Kafka drops a worker that sends no heartbeats
        return bytearray(chunk_bytes(chunks.pop(name)))

    return (await Checkpointer().restore(layout, manifest, read_chunk))[0]


def chunk_bytes(parts: list[Array]) -> bytes:
    return b"".join(part.reshape(-1).view(np.uint8).data for part in parts)


def _is_bloated(chunks: list[Chunk], fold: Fold) -> bool:
    """Whether adding the changes would make the log twice a whole copy, or a long run of crumbs."""
    whole = sum(count_records(fold, everyone=True))
    too_large = sum(chunk.count for chunk in chunks) + sum(count_records(fold, everyone=False)) > 2 * whole
    return too_large or len(chunks) > 2 * whole // max((each.count for each in chunks), default=1) + _MOST_CRUMBS


def _cut(kind: Kind, columns: list[Array], contents: dict[str, list[Array]]) -> list[Chunk]:
    """Cut columns of one length into chunks, and add the chunks' parts to `contents`."""
    step = _CHUNK_BYTES // sum(column.itemsize * math.prod(column.shape[1:]) for column in columns)
    chunks = []
    for start in range(0, len(columns[0]), step):
        parts = [column[start : start + step] for column in columns]
        chunks.append(Chunk(uuid.uuid4().hex[:16], kind, len(parts[0])))
        contents[chunks[-1].name] = parts
    return chunks
