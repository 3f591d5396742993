"""Fetched records wait here, per source partition, and leave merged by broker time.

Without the merge, a backlog is read unevenly: a topic keyed by variant then fakes a mismatch, and
metrics outrun their exposures by more than `lateness`.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from monitor.quantities import SECOND
from streams.broker import Fetched, Partition
from streams.frames import MAX_ROWS, Position, source_name

_SLICE_RECORDS = 2048
_SLICE_SPAN = SECOND // 10
_value_of, _offset_of = attrgetter("value"), attrgetter("offset")


@dataclass
class Slice:
    """Consecutive records that reached the broker at about one time."""

    time: int
    end: int = 0  # Kafka's offset to go on from
    values: list[bytes] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)


class Cursor:
    def __init__(self, partition: Partition, stored: Position | None) -> None:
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

    @property
    def is_at_end(self) -> bool:
        return self._emptied_at is not None

    def accept(self, fetched: Fetched, now: int) -> None:
        before = self.next_fetch
        for batch, counts in fetched.batches():
            if batch.next_offset <= self.next_fetch:
                continue
            records = list(batch) if counts else []
            values, offsets = list(map(_value_of, records)), list(map(_offset_of, records))
            if batch.base_offset < self.next_fetch or None in values:  # a batch begun earlier, or tombstones
                kept = [at for at, value in enumerate(values) if value is not None and offsets[at] >= self.next_fetch]
                values, offsets = [values[at] for at in kept], [offsets[at] for at in kept]
            self._queue(min(1000 * batch.max_timestamp, now), values, offsets, batch.next_offset)
            self.next_fetch = batch.next_offset
        self._emptied_at = now if self.next_fetch >= fetched.end else None
        if self.next_fetch > before or not fetched.has_open_transaction or not self.moved_at:
            self.moved_at = now

    def _queue(self, time: int, values: list[bytes], offsets: list[int], end: int) -> None:
        last = self.slices[-1] if self.slices else None
        if last and abs(time - last.time) < _SLICE_SPAN and len(last.values) + len(values) <= _SLICE_RECORDS:
            last.values += values
            last.offsets += offsets
            last.end = end
            return
        for start in range(0, max(1, len(values)), _SLICE_RECORDS):
            stop = start + _SLICE_RECORDS
            slice_end = offsets[stop] if stop < len(offsets) else end
            self.slices.append(Slice(time, slice_end, values[start:stop], offsets[start:stop]))

    def next_time(self) -> int:
        """When the first record that has not left arrived, as far as is known."""
        if len(self.slices) > 1:
            # Producers set these times. One with a fast clock must not hold back those behind it.
            return min(self.slices[0].time, self.slices[1].time)
        return self.slices[0].time if self.slices else self._emptied_at or self.as_of


def take_in_time_order(cursors: list[Cursor]) -> list[tuple[int, Slice]]:
    """Up to a frame's worth of slices, each with its cursor's index, while no cursor could hold earlier ones."""

    def rank(index: int) -> tuple[int, bool, int]:
        return cursors[index].next_time(), not cursors[index].slices, index

    queue = [rank(index) for index, cursor in enumerate(cursors) if not cursor.problem]
    heapq.heapify(queue)
    taken: list[tuple[int, Slice]] = []
    size = 0
    while queue:
        time, _, index = queue[0]
        cursor = cursors[index]
        awaits_fetch = len(cursor.slices) == 1 and not cursor.is_at_end and bool(taken)
        if not cursor.slices or awaits_fetch or size + len(cursor.slices[0].values) > MAX_ROWS:
            for _, _, each in queue:
                cursors[each].as_of = max(cursors[each].as_of, time)
            break
        taken.append((index, cursor.slices.popleft()))
        size += len(taken[-1][1].values)
        cursor.as_of = max(cursor.as_of, time)
        heapq.heapreplace(queue, rank(index))
    return taken
