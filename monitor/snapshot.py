"""Copy a fold's units out as flat arrays.

Statistics are recounted from the units, except for the few in `Counters`, which cannot be.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from monitor import units
from monitor.compiled import Array, kernel
from monitor.fold import Fold
from monitor.keys import find
from monitor.layout import Layout, StageShape
from monitor.recent import rows_between
from monitor.rows import ROW
from monitor.segments import Labels
from monitor.state import State

SAVED_ENROLMENT = np.dtype(
    [
        ("unit", "<i8"),
        ("since", "<i8"),
        ("stage", "<i4"),
        ("arm", "<i2"),
        ("contaminated", "i1"),
        ("flag", "i1"),
        ("joined", "<u4"),
        ("segments", "<u4"),
    ]
)
SAVED_UNIT = np.dtype([("unit", "<i8"), ("is_excluded", "<i8")])
SAVED_VALUES = np.dtype([("stage", "<i4"), ("arm", "<i2"), ("slot", "<i2"), ("bucket", "<i8"), ("count", "<i8")])

Kind = Literal["enrolments", "units", "values", "recent"]
UNIT_KINDS: tuple[Kind, Kind] = ("enrolments", "units")
Part = tuple[Kind, list[Array]]  # columns of one length
PART_BYTES = 1 << 20  # Redis serves nobody else while it copies one
_UNITS_PER_STEP = 1024


class Counters(msgspec.Struct, frozen=True):
    """With the names that give the arrays their meaning."""

    stages: list[StageShape]
    width: int
    tracks: list[str]
    labels: Labels
    clock: int
    opened: list[int]  # for each of `stages`
    unknown_variants: dict[str, int]
    duplicates: int
    traffic: tuple[int, int]
    feeds: dict[str, tuple[int, ...]]  # by selector
    began: dict[int, list[tuple[int, int]]]  # by stage and slot, where an edit added totals or windows
    displaced: list[float]  # by window

    def has_meaning_of(self, other: "Counters") -> bool:
        return (self.stages, self.tracks, self.labels) == (other.stages, other.tracks, other.labels)


def saved_columns(counters: Counters) -> dict[Kind, list[tuple[DTypeLike, tuple[int, ...]]]]:
    """The type and shape of one record's part in each column."""
    return {
        "enrolments": [(SAVED_ENROLMENT, ()), ("<f8", (counters.width,)), ("<f4", (counters.width,))],
        "units": [(SAVED_UNIT, ()), (units.TRACK, (len(counters.tracks),))],
        "values": [(SAVED_VALUES, ())],
        "recent": [(ROW, ())],
    }


def take_counters(fold: Fold) -> Counters:
    layout, tally = fold.layout, fold.tally
    unknown_variants = zip(layout.names, tally.unknown_variants.tolist(), strict=True)
    return Counters(
        stages=layout.shapes,
        width=layout.width,
        tracks=[measure.name for measure in layout.catalogue.tracks],
        labels=fold.segments.labels(),
        clock=int(tally.clock[0]),
        opened=tally.opened.tolist(),
        unknown_variants={name: count for name, count in unknown_variants if count},
        duplicates=int(tally.duplicates[0]),
        displaced=tally.displaced.tolist(),
        began={int(stage): tally.began[stage].tolist() for stage in np.flatnonzero(tally.began.any((1, 2)))},
        traffic=tuple(tally.traffic.tolist()),
        feeds={each.subject: feed for each, feed in zip(layout.catalogue.selectors, tally.feeds.tolist(), strict=True)},
    )


def value_places(layout: Layout) -> Array:
    """The stage, arm and slot of each row of values, after those of the plan as a whole."""
    places = []
    for stage in layout.stages:
        slots = layout.tables.slots[layout.index_of[stage.shape.experiment], : len(stage.shape.measures)]
        arms = range(len(stage.shape.arms))
        places += [(stage.index, arm, slot) for slot in np.flatnonzero(slots["values"] >= 0) for arm in arms]
    return np.array(places, np.int64).reshape(-1, 3)


def take_values(fold: Fold) -> Array:
    values = fold.tally.values[len(fold.layout.catalogue.tracked_tails) :]
    rows, buckets = np.nonzero(values)
    places = value_places(fold.layout)[rows].T if len(rows) else np.empty((3, 0))
    return np.rec.fromarrays([*places, buckets, values[rows, buckets]], dtype=SAVED_VALUES).view(np.ndarray)


class Snapshot:
    """A fold as it is now, copied out a little at a time so that folding need not stop.

    A row changes no unit but its own, so it is enough to `preserve` the units of rows before folding them. The fold
    must not forget events meanwhile.
    """

    def __init__(self, fold: Fold, everyone: bool, first_event: int) -> None:
        self.counters, self._fold, self._stages = take_counters(fold), fold, fold.layout.tables.stages
        self._values, self._events = take_values(fold), range(first_event, fold.recent_extent()[1])
        store = fold.state.units
        store.unsaved[:] = store.table["key"] != 0 if everyone else store.changed
        store.changed.fill(False)
        self._keys = store.table["key"][store.unsaved]
        self._columns = saved_columns(self.counters)
        self._full: deque[Part] = deque()
        self._filled = np.zeros(2, np.int64)
        self._filling = [self._empty(kind) for kind in UNIT_KINDS]

    def preserve(self, keys: Array) -> None:
        keys, position = np.ascontiguousarray(keys), 0
        while position < len(keys):
            arrays = (*self._filling[0], *self._filling[1], self._filled)
            position, full = _copy_out(self._fold.state, self._stages, keys, position, *arrays)
            if full >= 0:
                self._set_aside(full)

    def parts(self) -> Iterator[Part]:
        """In the order in which they must be restored."""
        for first in range(0, len(self._keys), _UNITS_PER_STEP):
            self.preserve(self._keys[first : first + _UNITS_PER_STEP])
            while self._full:
                yield self._full.popleft()
        self._set_aside(0)
        self._set_aside(1)
        yield from self._full
        for first in range(0, len(self._values), step := self._capacity("values")):
            yield "values", [self._values[first : first + step]]
        for first in self._events[:: (step := self._capacity("recent"))]:
            yield "recent", [rows_between(self._fold.state.recent, first, min(first + step, self._events.stop))]

    def _capacity(self, kind: Kind) -> int:
        return PART_BYTES // sum(np.dtype(each).itemsize * math.prod(shape) for each, shape in self._columns[kind])

    def _empty(self, kind: Kind) -> list[Array]:
        length = max(self._capacity(kind), self._fold.state.units.usage[0]["largest_block"])
        return [np.empty((length, *shape), each) for each, shape in self._columns[kind]]

    def _set_aside(self, which: int) -> None:
        if count := self._filled[which]:
            self._full.append((UNIT_KINDS[which], [column[:count] for column in self._filling[which]]))
        self._filled[which], self._filling[which] = 0, self._empty(UNIT_KINDS[which])


def count_records(fold: Fold) -> tuple[int, int]:
    """How many a snapshot of all the units would have, and one of those that changed."""
    return _count_records(fold.state.units)


@kernel
def _count_records(store: units.Units) -> tuple[int, int]:
    everyone = changed = 0
    for place in range(len(store.table)):
        unit = store.table[place]
        records = unit.enrolments + int((unit.key != 0) & (unit.first_track >= 0))
        everyone, changed = everyone + records, changed + records * store.changed[place]
    return everyone, changed


@kernel
def _copy_out(
    state: State,
    stages: Array,
    keys: Array,
    at: int,
    saved: Array,
    totals: Array,
    priors: Array,
    saved_units: Array,
    tracks: Array,
    filled: Array,
) -> tuple[int, int]:
    """How far it came in `keys`, and which of the two kinds has no more room, or -1."""
    store = state.units
    for position in range(at, len(keys)):
        place = find(store.table, keys[position])
        if not store.unsaved[place]:
            continue
        unit = store.table[place]
        if filled[0] + unit.enrolments > len(saved) or filled[1] == len(saved_units):
            return position, int(filled[1] == len(saved_units))
        store.unsaved[place] = False
        for index in range(unit.block, unit.block + unit.enrolments):
            enrolment, count = store.enrolments[index], filled[0]
            out, cell = saved[count], state.tables.cells[enrolment.cell]
            out.unit, out.since, out.contaminated = unit.key, enrolment.since, enrolment.contaminated
            out.joined, out.segments, out.flag = enrolment.joined, enrolment.segments, enrolment.flag
            out.stage, out.arm = cell.stage, cell.arm
            while enrolment.since < stages[out.stage].start:  # it has moved to a stage that began after the snapshot
                out.stage -= 1
            for slot in range(totals.shape[1]):
                totals[count, slot], priors[count, slot] = store.totals[index, slot], store.priors[index, slot]
            filled[0] += 1
        if unit.first_track >= 0:
            saved_units[filled[1]].unit, saved_units[filled[1]].is_excluded = unit.key, unit.burst == units.EXCLUDED
            for track in range(tracks.shape[1]):
                tracks[filled[1], track] = store.tracks[unit.first_track + track]
            filled[1] += 1
    return len(keys), -1
