"""Where a shard keeps its units.

A unit's enrolments lie side by side in one block, because each metric event visits all of them. Blocks
double when full, and freed ones are reused by size.
"""

from typing import NamedTuple

import numpy as np

from monitor.compiled import Array, Record, inlined, kernel
from monitor.keys import find, table_size
from monitor.quantities import ALWAYS

UNIT = np.dtype(
    [
        ("key", "i8"),
        ("latest_ts", "i8"),  # of its metric events
        ("newest_event", "i8"),  # its last entry among the recent events
        ("block", "i4"),
        ("enrolments", "i4"),
    ]
)
ENROLMENT = np.dtype([("since", "i8"), ("cell", "i4"), ("contaminated", "i4")])
USAGE = np.dtype([("units", "i8"), ("enrolments", "i8"), ("largest_block", "i8")])
_BLOCK_SIZES = 32


class Units(NamedTuple):
    table: Array
    changed: Array  # [slot of the table]: since the last checkpoint
    enrolments: Array
    totals: Array  # [enrolment, slot]
    free_blocks: Array  # [log2 size] -> a free block, whose `since` names the next; or -1
    usage: Array  # [1]


def empty_units(width: int) -> Units:
    size = table_size(1000)
    return Units(
        np.zeros(size, UNIT),
        np.zeros(size, bool),
        np.zeros(size, ENROLMENT),
        np.zeros((size, width)),
        np.full(_BLOCK_SIZES, -1, np.int64),
        np.array([(0, 0, 1)], USAGE),
    )


@inlined
def has_room(units: Units) -> bool:
    usage = units.usage[0]
    table_has_room = 2 * usage.units < len(units.table)
    return bool(table_has_room and usage.enrolments + 2 * usage.largest_block <= len(units.enrolments))


def with_room(units: Units, oldest_event: int) -> Units:
    """Grow whatever `has_room` finds full. Units with no enrolment and no recent event are forgotten."""
    count, used, largest_block = units.usage[0].item()
    if 2 * count >= len(units.table):
        table = units.table
        keep = (table["enrolments"] > 0) | ((table["key"] != 0) & (table["newest_event"] >= oldest_event))
        units.usage["units"] = count = np.count_nonzero(keep)
        size = table_size(int(count) * 3 // 2 + 500)
        grown = units._replace(table=np.zeros(size, UNIT), changed=np.zeros(size, bool))
        _rehash(table, units.changed, keep, grown.table, grown.changed)
        units = grown
    if used + 2 * largest_block > len(units.enrolments):
        size = 2 * (used + largest_block)
        grown = units._replace(enrolments=np.zeros(size, ENROLMENT), totals=np.zeros((size, units.totals.shape[1])))
        grown.enrolments.view(np.int64)[: 2 * used] = units.enrolments[:used].view(np.int64)
        grown.totals[:used] = units.totals[:used]
        units = grown
    return units


@kernel
def _rehash(table: Array, changed: Array, keep: Array, new_table: Array, new_changed: Array) -> None:
    for old in range(len(table)):
        if keep[old]:
            new = find(new_table, table[old].key)
            new_table[new] = table[old]
            new_changed[new] = changed[old]


@inlined
def admit(units: Units, key: int) -> int:
    """The unit's slot in the table, made if it is new."""
    slot = find(units.table, key)
    unit = units.table[slot]
    if unit.key == 0:
        unit.key, unit.latest_ts, unit.newest_event = key, ALWAYS, -1
        units.usage[0].units += 1
    return slot


@inlined
def add_enrolment(units: Units, unit: Record) -> int:
    """Room for one more enrolment, with zero totals."""
    count = unit.enrolments
    if count & (count - 1) == 0:
        _double_block(units, unit)
    unit.enrolments += 1
    index: int = unit.block + count
    units.enrolments[index].contaminated = 0
    for slot in range(units.totals.shape[1]):
        units.totals[index, slot] = 0.0
    return index


@inlined
def _double_block(units: Units, unit: Record) -> None:
    count, usage, power = unit.enrolments, units.usage[0], 0
    while 1 << power <= count:
        power += 1
    block = units.free_blocks[power]
    if block >= 0:
        units.free_blocks[power] = units.enrolments[block].since
    else:
        block = usage.enrolments
        usage.enrolments += 1 << power
        usage.largest_block = max(usage.largest_block, 1 << power)
    for index in range(count):
        units.enrolments[block + index] = units.enrolments[unit.block + index]
        for slot in range(units.totals.shape[1]):
            units.totals[block + index, slot] = units.totals[unit.block + index, slot]
    if count:
        units.enrolments[unit.block].since = units.free_blocks[power - 1]
        units.free_blocks[power - 1] = unit.block
    unit.block = block
