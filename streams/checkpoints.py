"""Checkpoints as a log of chunks: the units that changed, and now and then all of them.

A manifest lists the chunks and says how far the sources had been folded. Storing it is the commit.
"""

import uuid
from collections.abc import Awaitable, Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from monitor import recent
from monitor.compiled import Array
from monitor.fold import Fold
from monitor.layout import Layout, StageShape
from monitor.rows import ROW
from monitor.snapshot import SAVED, Restorer, count_changed, take_enrolments
from streams.shard import Shard, Sources

_CHUNK_BYTES = 1 << 20  # Redis serves nobody else while it copies one
_MOST_CHUNKS_PER_WHOLE = 200  # beyond those that one whole copy takes
_TOTAL = np.dtype("<f8")


class Chunk(msgspec.Struct, frozen=True):
    name: str
    count: int
    arrived: int = 0  # for recent events: they had reached their sources by then


class Manifest(msgspec.Struct, frozen=True):
    next_frame: int  # the internal topic's offset to go on from
    sources: Sources
    stream_time: int
    stages: list[StageShape]
    width: int
    enrolments: list[Chunk]  # oldest first; a later entry for a unit and stage replaces an earlier one
    recent_events: list[Chunk]
    unknown_variants: dict[str, int]
    duplicates: int


class Checkpointer:
    """Remembers what of one shard is stored already."""

    def __init__(self) -> None:
        self._enrolments: list[Chunk] | None = None  # None when the next must be whole
        self._recent: list[tuple[Chunk, int]] = []  # with the number of the event after its last

    def take(self, shard: Shard, next_frame: int) -> tuple[bytes, list[str], dict[str, list[Array]]]:
        """The manifest, every chunk it names, and the new chunks' contents. All must then be stored."""
        fold, new = shard.fold, dict[str, list[Array]]()
        kept = self._enrolments
        if kept is None or _is_bloated(kept, fold):
            kept = None
        saved, totals = take_enrolments(fold, everyone=kept is None)
        self._enrolments = (kept or []) + _cut([saved, totals], new)

        oldest, following = fold.recent_extent()
        self._recent = [(chunk, end) for chunk, end in self._recent if end > oldest]
        end = self._recent[-1][1] if self._recent else oldest
        for chunk in _cut([recent.rows_from(fold.state.recent, end)] if end < following else [], new):
            end += chunk.count
            self._recent.append((replace(chunk, arrived=fold.latest_arrival()), end))

        unknown_variants = zip(fold.layout.names, fold.tally.unknown_variants.tolist(), strict=True)
        manifest = Manifest(
            next_frame=next_frame,
            sources=shard.sources,
            stream_time=shard.clock.time,
            stages=fold.layout.shapes,
            width=fold.layout.width,
            enrolments=self._enrolments,
            recent_events=[chunk for chunk, _ in self._recent],
            unknown_variants={name: count for name, count in unknown_variants if count},
            duplicates=int(fold.tally.duplicates[0]),
        )
        names = [chunk.name for chunk in manifest.enrolments + manifest.recent_events]
        return msgspec.json.encode(manifest), names, new

    async def restore(
        self, layout: Layout, stored: bytes, read_chunk: Callable[[str], Awaitable[bytearray]]
    ) -> tuple[Shard, int]:
        """The shard, and the offset of the first frame that it lacks."""
        manifest = msgspec.json.decode(stored, type=Manifest)
        restorer = Restorer(layout, manifest.stages)
        for chunk in manifest.enrolments:
            data = await read_chunk(chunk.name)
            saved = np.frombuffer(data, SAVED, chunk.count)
            totals = np.frombuffer(data, _TOTAL, offset=saved.nbytes).reshape(chunk.count, manifest.width)
            restorer.add_enrolments(saved, totals)
        for chunk in manifest.recent_events:
            restorer.add_recent(np.frombuffer(await read_chunk(chunk.name), ROW), chunk.arrived)
            self._recent.append((chunk, restorer.fold.recent_extent()[1]))
        fold = restorer.finish()
        fold.tally.unknown_variants[:] = [manifest.unknown_variants.get(name, 0) for name in layout.names]
        fold.tally.duplicates[0] = manifest.duplicates
        self._enrolments = manifest.enrolments if manifest.stages == layout.shapes else None
        return Shard(fold, manifest.sources, manifest.stream_time), manifest.next_frame


def _is_bloated(chunks: list[Chunk], fold: Fold) -> bool:
    """Whether adding the changes would make the log twice a whole copy, or a long run of crumbs."""
    whole = int(fold.tally.units.sum())
    whole_chunks = whole * (SAVED.itemsize + fold.layout.width * _TOTAL.itemsize) // _CHUNK_BYTES
    too_large = sum(chunk.count for chunk in chunks) + count_changed(fold) > 2 * whole
    return too_large or len(chunks) > 2 * whole_chunks + _MOST_CHUNKS_PER_WHOLE


def _cut(columns: list[Array], contents: dict[str, list[Array]]) -> list[Chunk]:
    """Cut columns of one length into chunks, and add the chunks' parts to `contents`."""
    if not columns or not len(columns[0]):
        return []
    step = _CHUNK_BYTES // sum(column.strides[0] for column in columns)
    chunks = []
    for start in range(0, len(columns[0]), step):
        parts = [column[start : start + step] for column in columns]
        chunks.append(Chunk(uuid.uuid4().hex[:16], len(parts[0])))
        contents[chunks[-1].name] = parts
    return chunks
