"""The metric events of the last `lateness`: a late exposure claims them, and duplicates are found here.

Events are numbered in arrival order and lie in a ring. Those numbered below `oldest` are forgotten, so a chain of
them ends by itself and nothing has to be deleted.
"""

from dataclasses import dataclass, replace

import numpy as np

from monitor.bundle import Bundle
from monitor.compiled import Array, Record, inlined, kernel, record_type
from monitor.keys import table_size
from monitor.memory import aligned_zeros, release
from monitor.rows import IS_COPY, ROW

EXTENT = record_type("oldest next has_ids")
_SMALLEST = table_size(1000)
# Copying a ring of more rows than the first would stall a worker, so it then takes address space for the second.
_LARGEST_COPIED, _VAST = 1 << 15, 1 << 25
_RELEASED_TOGETHER = 1 << 18  # rows; whole huge pages of every column


@dataclass(frozen=True)
class Recent(Bundle):
    rows: Array
    previous: Array  # the number of the same unit's event before this one
    previous_id: Array  # the number of the event before this one whose tag has the same place in `ids`
    ids: Array  # by tag: the newest event's number, or -1
    extent: Array  # [1]


def empty_recent() -> Recent:
    return Recent(**_empty_ring(_SMALLEST), ids=np.full(_SMALLEST, -1), extent=np.zeros(1, EXTENT))


def _empty_ring(size: int) -> dict[str, Array]:
    kinds = {"rows": ROW, "previous": np.dtype(np.int64), "previous_id": np.dtype(np.int64)}
    return {name: aligned_zeros((size,), kind) for name, kind in kinds.items()}


@inlined
def has_room(recent: Recent) -> bool:
    extent = recent.extent[0]
    count = extent.next - extent.oldest
    return bool(count < len(recent.rows) and count * extent.has_ids < 2 * len(recent.ids))


def with_room(recent: Recent, may_stall: bool) -> Recent:
    oldest, following, has_ids = recent.extent[0].item()
    count = following - oldest
    if count >= len(recent.rows):
        size = 4 * count if count < _LARGEST_COPIED or may_stall else _VAST
        grown = replace(recent, **_empty_ring(size if size < _VAST else max(_VAST, 2 * count)))
        _copy_events(recent, grown)
        recent = grown
    if has_ids and (count >= 2 * len(recent.ids) or 16 * max(count, _SMALLEST) < len(recent.ids)):
        recent = replace(recent, ids=np.full(table_size(max(count, _SMALLEST) - 1), -1))
        _index_ids(recent)
    return recent


def forget_before(recent: Recent, oldest: int) -> None:
    """A large ring gives back the memory behind `oldest`, unless it has come round to that again."""
    before, following, _ = recent.extent[0].item()
    recent.extent["oldest"], size, step = oldest, len(recent.rows), _RELEASED_TOGETHER
    if size >= _VAST:
        for first in range(before - before % step, oldest - step + 1, step):
            if first + size >= following:
                for column in (recent.rows, recent.previous, recent.previous_id):
                    release(column, first % size, step)


def rows_between(recent: Recent, first: int, end: int) -> Array:
    return recent.rows.take(np.arange(first, end) & (len(recent.rows) - 1))


@kernel
def _copy_events(recent: Recent, grown: Recent) -> None:
    for number in range(recent.extent[0].oldest, recent.extent[0].next):
        old, new = number & (len(recent.rows) - 1), number & (len(grown.rows) - 1)
        grown.rows[new], grown.previous[new] = recent.rows[old], recent.previous[old]
        if recent.extent[0].has_ids:
            grown.previous_id[new] = recent.previous_id[old]


@inlined
def place_of_id(recent: Recent, tag: int) -> int:
    return (tag >> 1) & (len(recent.ids) - 1)


@inlined
def _has_id(recent: Recent, tag: int) -> bool:
    number = recent.ids[place_of_id(recent, tag)]
    while number >= recent.extent[0].oldest:
        if recent.rows[number & (len(recent.rows) - 1)].tag == tag:
            return True
        number = recent.previous_id[number & (len(recent.rows) - 1)]
    return False


@inlined
def _add_id(recent: Recent, tag: int, number: int) -> None:
    place = place_of_id(recent, tag)
    recent.previous_id[number & (len(recent.rows) - 1)], recent.ids[place] = recent.ids[place], number


@kernel
def _index_ids(recent: Recent) -> None:
    for number in range(recent.extent[0].oldest, recent.extent[0].next):
        tag = recent.rows[number & (len(recent.rows) - 1)].tag
        if tag & ~IS_COPY:
            _add_id(recent, tag, number)


@inlined
def remember(recent: Recent, unit: Record, row: Record) -> bool:
    """Keep a unit's event, unless it repeats one that is kept already."""
    number = recent.extent[0].next
    if row.tag & ~IS_COPY:
        if _has_id(recent, row.tag):
            return False
        _add_id(recent, row.tag, number)
        recent.extent[0].has_ids = 1
    position = number & (len(recent.rows) - 1)
    recent.rows[position] = row
    recent.previous[position] = unit.newest_event
    recent.extent[0].next += 1
    unit.newest_event, unit.latest_ts = number, max(unit.latest_ts, row.ts)
    return True
