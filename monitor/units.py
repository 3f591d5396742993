"""Where a shard keeps its units.

A unit's enrolments lie side by side in one block, because each metric event visits all of them. Blocks
double when full, and freed ones are reused by size. A unit gets its tracks with its first metric event.
"""

from dataclasses import dataclass, replace

import numpy as np

from monitor.bundle import Bundle
from monitor.compiled import CACHE_LINE, Array, Record, inlined, inner, kernel, record_type
from monitor.keys import find, table_size
from monitor.lanes import LANES
from monitor.memory import aligned_zeros, next_capacity
from monitor.quantities import ALWAYS

UNIT = np.dtype(
    [
        ("key", "i8"),
        ("latest_ts", "i8"),  # of its metric events
        ("newest_event", "i8"),  # its last entry among the recent events
        ("block", "i4"),
        ("enrolments", "i4"),
        ("first_track", "i4"),  # or -1
        ("burst", "i4"),  # its events in the rate limit's period of `latest_ts`, or EXCLUDED
    ]
)
EXCLUDED = -1
ENROLMENT = np.dtype(
    [("since", "i8"), ("cell", "i4"), ("contaminated", "i2"), ("flag", "i2"), ("joined", "u4"), ("segments", "u4")]
)  # `joined` is the clock at its arrival
UNDATED, FRESH, STALE = range(3)  # `flag`: what the exposure's `assigned_at` said about the split that assigned it
# One cache line: the unit's total in each window, its total over its history, and the clock at its last event.
TRACK = np.dtype([*((f"window{n}", "<f4") for n in range(LANES)), ("history", "<f8"), ("at", "<i8")])
USAGE = record_type("units enrolments largest_block tracks tracks_per_unit")
_BLOCK_SIZES = 32


@dataclass(frozen=True)
class Units(Bundle):
    table: Array
    changed: Array  # [slot of the table]: since the last snapshot began
    unsaved: Array  # [slot of the table]: the snapshot that is being taken still needs it
    enrolments: Array
    totals: Array  # [enrolment, slot], before any ceiling
    priors: Array  # [enrolment, slot]
    free_blocks: Array  # [log2 size] -> a free block, whose `since` names the next; or -1
    tracks: Array
    track_windows: Array  # the same memory, as [track, lane]
    usage: Array  # [1]


def empty_units(width: int, tracks_per_unit: int) -> Units:
    size = table_size(1000)
    return Units(
        **_empty_table(size),
        enrolments=np.zeros(size, ENROLMENT),
        totals=np.zeros((size, width)),
        priors=np.zeros((size, width), np.float32),
        free_blocks=np.full(_BLOCK_SIZES, -1, np.int64),
        usage=np.array([(0, 0, 1, 0, tracks_per_unit)], USAGE),
        **_empty_tracks(size + tracks_per_unit),
    )


def _empty_table(size: int) -> dict[str, Array]:
    return {"table": aligned_zeros((size,), UNIT), "changed": np.zeros(size, bool), "unsaved": np.zeros(size, bool)}


def _empty_tracks(count: int) -> dict[str, Array]:
    windows = aligned_zeros((count, CACHE_LINE // 4), np.float32)
    return {"tracks": windows.view(TRACK).reshape(count), "track_windows": windows}


@inlined
def has_room(units: Units) -> bool:
    usage = units.usage[0]
    return bool(
        2 * usage.units < len(units.table)
        and usage.enrolments + 2 * usage.largest_block <= len(units.enrolments)
        and usage.tracks + usage.tracks_per_unit <= len(units.tracks)
    )


def without_idle(units: Units, oldest_event: int, oldest_track: int) -> Units:
    """Forget units with no enrolment, exclusion, recent event or live track, if many are so or the table is full."""
    count, keep = int(units.usage["units"][0]), np.zeros(len(units.table), bool)
    kept = _mark_live(units, oldest_event, oldest_track, keep)
    if 2 * count < len(units.table) and 4 * kept >= 3 * count:
        return units
    fresh = replace(units, **_empty_table(table_size(kept * 3 // 2 + 500)))
    if kept < count:
        fresh = replace(fresh, **_empty_tracks(len(units.tracks)))
    _rehash(units, keep, fresh, kept < count)
    return fresh


def with_room(units: Units, oldest_event: int, oldest_track: int) -> Units:
    """Grow whatever `has_room` finds full."""
    if 2 * units.usage["units"][0] >= len(units.table):
        units = without_idle(units, oldest_event, oldest_track)
    _, used, largest_block, tracks, tracks_per_unit = units.usage[0].item()
    if used + 2 * largest_block > len(units.enrolments):
        size = next_capacity(used + largest_block, ENROLMENT.itemsize + 12 * units.totals.shape[1])
        columns = {name: _grown(getattr(units, name), used, size) for name in ("enrolments", "totals", "priors")}
        units = replace(units, **columns)
    if tracks + tracks_per_unit > len(units.tracks):
        grown = replace(units, **_empty_tracks(next_capacity(tracks + tracks_per_unit, TRACK.itemsize)))
        grown.track_windows[:tracks] = units.track_windows[:tracks]
        units = grown
    return units


def _grown(array: Array, used: int, size: int) -> Array:
    grown = aligned_zeros((size, *array.shape[1:]), array.dtype)
    grown[:used].view(np.uint8)[:] = array[:used].view(np.uint8)
    return grown


@kernel
def _mark_live(units: Units, oldest_event: int, oldest_track: int, keep: Array) -> int:
    count = 0
    for place in range(len(units.table)):
        unit = units.table[place]
        is_live = unit.enrolments > 0 or unit.burst == EXCLUDED or (unit.key != 0 and unit.newest_event >= oldest_event)
        if unit.key != 0 and not is_live and unit.first_track >= 0:
            for track in range(unit.first_track, unit.first_track + units.usage[0].tracks_per_unit):
                is_live |= units.tracks[track].at >= oldest_track
        keep[place] = is_live
        count += is_live
    return count


@kernel
def _rehash(units: Units, keep: Array, grown: Units, moves_tracks: bool) -> None:
    usage = units.usage[0]
    usage.units = 0
    if moves_tracks:
        usage.tracks = 0
    for old in range(len(units.table)):
        if keep[old]:
            new, first_track = find(grown.table, units.table[old].key), units.table[old].first_track
            grown.table[new] = units.table[old]
            grown.changed[new], grown.unsaved[new] = units.changed[old], units.unsaved[old]
            usage.units += 1
            if moves_tracks and first_track >= 0:
                grown.table[new].first_track = usage.tracks
                for track in range(first_track, first_track + usage.tracks_per_unit):
                    grown.tracks[usage.tracks] = units.tracks[track]
                    usage.tracks += 1


@inlined
def admit(units: Units, key: int) -> int:
    """The unit's slot in the table, made if it is new."""
    slot = find(units.table, key)
    unit = units.table[slot]
    if unit.key == 0:
        unit.key, unit.latest_ts, unit.newest_event, unit.first_track = key, ALWAYS, -1, -1
        units.usage[0].units += 1
    return slot


@inlined
def ensure_tracks(units: Units, unit: Record) -> None:
    if unit.first_track < 0:
        unit.first_track = units.usage[0].tracks
        units.usage[0].tracks += units.usage[0].tracks_per_unit


@inlined
def is_full(unit: Record) -> bool:
    return bool(unit.enrolments & (unit.enrolments - 1) == 0)


@inner
def add_enrolment(units: Units, unit: Record) -> int:
    """Room for one more enrolment, with zero totals."""
    count = unit.enrolments
    if is_full(unit):
        _double_block(units, unit)
    unit.enrolments += 1
    index: int = unit.block + count
    units.enrolments[index].contaminated = 0
    for slot in range(units.totals.shape[1]):
        units.totals[index, slot] = units.priors[index, slot] = 0.0
    return index


@inner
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
            units.priors[block + index, slot] = units.priors[unit.block + index, slot]
    if count:
        units.enrolments[unit.block].since = units.free_blocks[power - 1]
        units.free_blocks[power - 1] = unit.block
    unit.block = block


def enrolments_in(units: Units, cells: Array) -> Array:
    """The enrolments in some cells, without those of excluded units."""
    table = units.table[(units.table["enrolments"] > 0) & (units.table["burst"] != EXCLUDED)]
    counts = table["enrolments"]
    indices = np.repeat(table["block"] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    chosen: Array = indices[np.isin(units.enrolments["cell"][indices], cells)]
    return units.enrolments.take(chosen)
