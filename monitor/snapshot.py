"""Copy a fold's units out as flat arrays.

Statistics are recounted from the units, except for the few in `Counters`, which cannot be.
"""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from monitor import units
from monitor.compiled import Array, kernel
from monitor.fold import Fold
from monitor.layout import Layout, StageShape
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
        began={int(stage): tally.began[stage].tolist() for stage in np.flatnonzero(tally.began.any((1, 2)))},
        traffic=tuple(tally.traffic.tolist()),
        feeds={each.subject: feed for each, feed in zip(layout.catalogue.selectors, tally.feeds.tolist(), strict=True)},
    )


def count_records(fold: Fold, everyone: bool) -> tuple[int, int]:
    """Enrolments, and units with tracks: all of them, or those that changed since they were last taken."""
    table, chosen = fold.state.units.table, slice(None) if everyone else fold.state.units.changed
    has_tracks = (table["key"][chosen] != 0) & (table["first_track"][chosen] >= 0)
    return int(table["enrolments"][chosen].sum()), int(np.count_nonzero(has_tracks))


def take_units(fold: Fold, everyone: bool) -> tuple[list[Array], list[Array]]:
    """Enrolments with their totals and priors, and units with their tracks."""
    store, columns = fold.state.units, saved_columns(take_counters(fold))
    if everyone:
        store.changed[:] = store.table["key"] != 0
    enrolments, tracked = count_records(fold, everyone=False)
    first = [np.empty((enrolments, *shape), kind) for kind, shape in columns["enrolments"]]
    second = [np.empty((tracked, *shape), kind) for kind, shape in columns["units"]]
    _copy_out(fold.state, *first, *second)
    store.changed.fill(False)
    return first, second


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


@kernel
def _copy_out(state: State, saved: Array, totals: Array, priors: Array, saved_units: Array, tracks: Array) -> None:
    store, count, unit_count = state.units, 0, 0
    for place in range(len(store.table)):
        if not store.changed[place]:
            continue
        unit = store.table[place]
        for index in range(unit.block, unit.block + unit.enrolments):
            enrolment, out = store.enrolments[index], saved[count]
            out.unit, out.since, out.contaminated = unit.key, enrolment.since, enrolment.contaminated
            out.stage, out.arm = state.tables.cells[enrolment.cell].stage, state.tables.cells[enrolment.cell].arm
            out.joined, out.segments, out.flag = enrolment.joined, enrolment.segments, enrolment.flag
            for slot in range(totals.shape[1]):
                totals[count, slot], priors[count, slot] = store.totals[index, slot], store.priors[index, slot]
            count += 1
        if unit.first_track >= 0:
            saved_units[unit_count].unit, saved_units[unit_count].is_excluded = unit.key, unit.burst == units.EXCLUDED
            for track in range(tracks.shape[1]):
                tracks[unit_count, track] = store.tracks[unit.first_track + track]
            unit_count += 1
