"""Fetched records wait here as rows, per source partition, and leave merged by broker time.

Without the merge, a backlog is read unevenly: a topic keyed by variant then fakes a mismatch, and
metrics outrun their exposures by more than `lateness`.
"""

import heapq
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array
from monitor.judge import IN_FLIGHT
from monitor.keys import shard_of
from monitor.quantities import NEVER, SECOND
from streams.broker import Fetched, Partition
from streams.events import decode_clean_lines, decode_json
from streams.frames import MAX_ROWS, Position, source_name
from streams.records import Batch, Records, unpack
from streams.selection import Selection

_SLICE_RECORDS = 2048  # few enough to be decoded within the processor's cache
_SLICE_SPAN = SECOND // 10
_BATCH_START = struct.Struct(">qi")  # its first offset, and the length of the rest


class Reject(NamedTuple):
    offset: int
    reason: str
    record: bytes


@dataclass(frozen=True)
class Slice:
    """Consecutive records that reached the broker at about one time."""

    time: int
    end: int  # Kafka's offset to go on from
    read: int
    excluded: int
    rejects: list[Reject]
    rows: Array  # those that the plan wants; the next two go with them
    offsets: Array
    shards: Array


class Cursor:
    def __init__(self, partition: Partition, stored: Position | None, selection: Selection, shards: int) -> None:
        self.partition = partition
        self.name = source_name(*partition)
        self.stored = stored  # what Redis holds
        self.position = stored or Position()  # as the next frame will give it
        self.sent = self.position.offset
        self.next_fetch = self.position.offset - self.position.base
        self.slices: deque[Slice] = deque()
        self.as_of = 0
        self.problem: str | None = None
        self.moved_at = 0  # when the partition last gave records, or had none to hold back
        self.damaged_since: int | None = None  # while the batch at `next_fetch` is corrupt
        self._emptied_at: int | None = None  # when a fetch last reached the partition's end
        self._was_clean = True  # a stream with bad records would be decoded twice by trying it all at once
        self._selection, self._shards = selection, shards

    @property
    def is_at_end(self) -> bool:
        return self._emptied_at is not None

    @property
    def is_stalled(self) -> bool:
        return bool(self.problem) and not self.slices

    def accept(self, fetched: Fetched, now: int) -> None:
        before = self.next_fetch
        size = max(1, min(_SLICE_RECORDS, MAX_ROWS // self._selection.most_rows_per_record))
        batches, self._emptied_at = fetched.batches(before), None
        # One by one after a failure, so that a corrupt batch takes no others with it.
        for group in ([each] for each in batches) if self.damaged_since else _grouped(batches, size):
            records, time = unpack(group, before), min(group[0].time, now)
            for first in range(0, max(1, len(records.offsets)), size):
                is_last = first + size >= len(records.offsets)
                self.next_fetch = group[-1].end if is_last else int(records.offsets[first + size])
                self.slices.append(self._decode(records.part(first, first + size), time, self.next_fetch))
            self.damaged_since = None
        self.damaged_since = None
        self._emptied_at = now if self.next_fetch >= fetched.end else None
        if self.next_fetch > before or (self.is_at_end and not fetched.has_open_transaction) or not self.moved_at:
            self.moved_at = now
        if self._emptied_at and fetched.has_open_transaction:
            # It holds back all that follows, whoever wrote that.
            self._emptied_at = min(now, self.moved_at + IN_FLIGHT)

    def past_first_batch(self, fetched: Fetched) -> int:
        """Where the second begins, since a corrupt batch's word on its own end is worthless. Failing that, one on."""
        second = _BATCH_START.size + _BATCH_START.unpack_from(fetched.data)[1]
        is_there = _BATCH_START.size < second <= len(fetched.data) - _BATCH_START.size
        offset: int = _BATCH_START.unpack_from(fetched.data, second)[0] if is_there else 0
        return offset if self.next_fetch < offset <= fetched.end else self.next_fetch + 1

    def _decode(self, records: Records, time: int, end: int) -> Slice:
        kind, count, decoded = self._selection.event_type, len(records.offsets), None
        # The first bytes keep an empty record from making up for one that holds two events.
        if self._was_clean and (records.text[records.starts[:-1]] == ord("{")).all():
            decoded = decode_clean_lines(records.lines(), count, kind)
        decoded = decoded or decode_json(records.values(), kind)
        self._was_clean = not decoded.rejects
        rejects = [Reject(int(records.offsets[at]), why, records.value(at)) for at, why in decoded.rejects.items()]
        rows, wanted, excluded = self._selection.select(decoded)
        shards = shard_of(rows["unit"], self._shards)
        return Slice(time, end, count, excluded, rejects, rows, records.offsets[wanted], shards)

    def next_time(self) -> int:
        """When the first record that has not left arrived, as far as is known."""
        if len(self.slices) > 1:
            # Producers set these times. One with a fast clock must not hold back those behind it.
            return min(self.slices[0].time, self.slices[1].time)
        return self.slices[0].time if self.slices else self._emptied_at or self.as_of


def _grouped(batches: Iterator[Batch], most: int) -> Iterator[list[Batch]]:
    """Small batches of about one time go together."""
    group: list[Batch] = []
    size = 0
    for batch in batches:
        if group and (size + batch.size > most or abs(batch.time - group[0].time) > _SLICE_SPAN):
            yield group
            group, size = [], 0
        group.append(batch)
        size += batch.size
    if group:
        yield group


def take_in_time_order(cursors: list[Cursor], shards: int, horizon: int = NEVER) -> list[tuple[int, Slice]]:
    """Slices with their cursors' indices, up to `horizon`, a full frame, or a cursor that could hold earlier ones."""

    def rank(index: int) -> tuple[int, bool, int]:
        return cursors[index].next_time(), not cursors[index].slices, index

    queue = [rank(index) for index, cursor in enumerate(cursors) if not cursor.is_stalled]
    heapq.heapify(queue)
    taken: list[tuple[int, Slice]] = []
    frame_rows = np.zeros(shards, np.int64)
    while queue:
        time, _, index = queue[0]
        cursor = cursors[index]
        if cursor.slices:
            frame_rows += np.bincount(cursor.slices[0].shards, minlength=shards)
        awaits_fetch = len(cursor.slices) == 1 and not cursor.is_at_end and bool(taken)
        if not cursor.slices or awaits_fetch or time > horizon or frame_rows.max() > MAX_ROWS:
            for _, _, each in queue:
                cursors[each].as_of = max(cursors[each].as_of, time)
            break
        taken.append((index, cursor.slices.popleft()))
        cursor.as_of = max(cursor.as_of, time)
        if cursor.is_stalled:
            heapq.heappop(queue)
        else:
            heapq.heapreplace(queue, rank(index))
    return taken
