"""Fetched records wait here as rows, per source partition, and leave merged by broker time.

Without the merge, a backlog is read unevenly: a topic keyed by variant then fakes a mismatch, and
metrics outrun their exposures by more than `lateness`.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array
from monitor.keys import shard_of
from monitor.quantities import SECOND
from streams.broker import Fetched, Partition, Records
from streams.events import decode_json
from streams.frames import MAX_ROWS, OFFSET, Position, source_name
from streams.selection import Selection

_SLICE_RECORDS = 2048  # few enough to be decoded within the processor's cache
_SLICE_SPAN = SECOND // 10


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
        self._emptied_at: int | None = None  # when a fetch last reached the partition's end
        self._selection, self._shards = selection, shards

    @property
    def is_at_end(self) -> bool:
        return self._emptied_at is not None

    def accept(self, fetched: Fetched, now: int) -> None:
        before = self.next_fetch
        size = max(1, min(_SLICE_RECORDS, MAX_ROWS // self._selection.most_rows_per_record))
        for records in _evened(fetched.records(before), size):
            self.slices.append(self._decode(records, now))
            self.next_fetch = records.end
        self._emptied_at = now if self.next_fetch >= fetched.end else None
        if self.next_fetch > before or not fetched.has_open_transaction or not self.moved_at:
            self.moved_at = now

    def _decode(self, records: Records, now: int) -> Slice:
        time, end, values, offsets = records
        decoded = decode_json(values, self._selection.event_type)
        rejects = [Reject(offsets[at], reason, values[at]) for at, reason in decoded.rejects.items()]
        rows, wanted, excluded = self._selection.select(decoded)
        kept = offsets.start + wanted if isinstance(offsets, range) else np.array(offsets, OFFSET)[wanted]
        shards = shard_of(rows["unit"], self._shards)
        return Slice(min(time, now), end, len(values), excluded, rejects, rows, kept, shards)

    def next_time(self) -> int:
        """When the first record that has not left arrived, as far as is known."""
        if len(self.slices) > 1:
            # Producers set these times. One with a fast clock must not hold back those behind it.
            return min(self.slices[0].time, self.slices[1].time)
        return self.slices[0].time if self.slices else self._emptied_at or self.as_of


def _evened(batches: Iterator[Records], most: int) -> Iterator[Records]:
    """Join small batches of about one time, and cut large ones."""
    waiting: list[Records] = []
    size = 0
    for batch in batches:
        if waiting and (size + len(batch.values) > most or abs(batch.time - waiting[0].time) > _SLICE_SPAN):
            yield _joined(waiting)
            waiting, size = [], 0
        start = 0
        while len(batch.values) - start > most:
            stop = start + most
            yield Records(batch.time, batch.offsets[stop], batch.values[start:stop], batch.offsets[start:stop])
            start = stop
        waiting.append(batch._replace(values=batch.values[start:], offsets=batch.offsets[start:]) if start else batch)
        size += len(batch.values) - start
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[Records]) -> Records:
    values = [value for batch in batches for value in batch.values] if len(batches) > 1 else batches[0].values
    end = batches[-1].end
    has_no_gaps = bool(batches[0].offsets) and end - batches[0].offsets[0] == len(values)
    offsets = range(end - len(values), end) if has_no_gaps else [each for batch in batches for each in batch.offsets]
    return Records(batches[0].time, end, values, offsets)


def take_in_time_order(cursors: list[Cursor], shards: int) -> list[tuple[int, Slice]]:
    """Slices with their cursors' indices, until a shard's frame is full or a cursor could hold earlier ones."""

    def rank(index: int) -> tuple[int, bool, int]:
        return cursors[index].next_time(), not cursors[index].slices, index

    queue = [rank(index) for index, cursor in enumerate(cursors) if not cursor.problem]
    heapq.heapify(queue)
    taken: list[tuple[int, Slice]] = []
    frame_rows = np.zeros(shards, np.int64)
    while queue:
        time, _, index = queue[0]
        cursor = cursors[index]
        if cursor.slices:
            frame_rows += np.bincount(cursor.slices[0].shards, minlength=shards)
        awaits_fetch = len(cursor.slices) == 1 and not cursor.is_at_end and bool(taken)
        if not cursor.slices or awaits_fetch or frame_rows.max() > MAX_ROWS:
            for _, _, each in queue:
                cursors[each].as_of = max(cursors[each].as_of, time)
            break
        taken.append((index, cursor.slices.popleft()))
        cursor.as_of = max(cursor.as_of, time)
        heapq.heapreplace(queue, rank(index))
    return taken
