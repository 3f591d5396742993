"""The metric events of the last `lateness`: a late exposure claims them, and duplicates are found here.

Events are numbered in arrival order and lie in a ring. Those numbered below `oldest` are forgotten.
"""

from dataclasses import dataclass, replace

import numpy as np

from monitor.bundle import Bundle
from monitor.compiled import Array, Record, inlined, kernel
from monitor.keys import table_size
from monitor.rows import IS_COPY, ROW

EXTENT = np.dtype([("oldest", "i8"), ("next", "i8"), ("ids", "i8")])


@dataclass(frozen=True)
class Recent(Bundle):
    rows: Array
    previous: Array  # the number of the same unit's event before this one
    ids: Array  # open addressing by tag: an event's number, or -1
    extent: Array  # [1]


def empty_recent() -> Recent:
    size = table_size(1000)
    return Recent(np.zeros(size, ROW), np.zeros(size, np.int64), np.full(size, -1), np.zeros(1, EXTENT))


@inlined
def has_room(recent: Recent) -> bool:
    extent = recent.extent[0]
    return bool(extent.next - extent.oldest < len(recent.rows) and 2 * extent.ids < len(recent.ids))


def with_room(recent: Recent) -> Recent:
    oldest, following, ids = recent.extent[0].item()
    if following - oldest >= len(recent.rows):
        size = 2 * len(recent.rows)
        grown = replace(recent, rows=np.empty(size, ROW), previous=np.empty(size, np.int64))
        _copy_events(recent, grown)
        recent = grown
    if 2 * ids >= len(recent.ids):
        live = int(np.count_nonzero(recent.ids >= oldest))
        recent = replace(recent, ids=np.full(table_size(live * 3 // 2 + 500), -1))
        _index_ids(recent)
    return recent


def rows_from(recent: Recent, first: int) -> Array:
    following = int(recent.extent["next"][0])
    return recent.rows.take(np.arange(first, following) & (len(recent.rows) - 1))


@kernel
def _copy_events(recent: Recent, grown: Recent) -> None:
    for number in range(recent.extent[0].oldest, recent.extent[0].next):
        old, new = number & (len(recent.rows) - 1), number & (len(grown.rows) - 1)
        grown.rows[new], grown.previous[new] = recent.rows[old], recent.previous[old]


@inlined
def _is_new_id(recent: Recent, tag: int, number: int) -> bool:
    mask, extent = len(recent.ids) - 1, recent.extent[0]
    slot = (tag >> 1) & mask
    while recent.ids[slot] >= 0:
        other = recent.ids[slot]
        if other >= extent.oldest and recent.rows[other & (len(recent.rows) - 1)].tag == tag:
            return False
        slot = (slot + 1) & mask
    recent.ids[slot] = number
    extent.ids += 1
    return True


@kernel
def _index_ids(recent: Recent) -> None:
    extent = recent.extent[0]
    extent.ids = 0
    for number in range(extent.oldest, extent.next):
        tag = recent.rows[number & (len(recent.rows) - 1)].tag
        if tag & ~IS_COPY:
            _is_new_id(recent, tag, number)


@inlined
def remember(recent: Recent, unit: Record, row: Record) -> bool:
    """Keep a unit's event, unless it repeats one that is kept already."""
    number = recent.extent[0].next
    if row.tag & ~IS_COPY and not _is_new_id(recent, row.tag, number):
        return False
    position = number & (len(recent.rows) - 1)
    recent.rows[position] = row
    recent.previous[position] = unit.newest_event
    recent.extent[0].next += 1
    unit.newest_event, unit.latest_ts = number, max(unit.latest_ts, row.ts)
    return True
