"""Copy a fold's units out as flat arrays, and back in, also under an edited plan.

Statistics are not part of a snapshot: they are recounted from the totals.
"""

import numpy as np

from monitor import recent, units
from monitor.compiled import Array, kernel
from monitor.fold import Fold, State, find_enrolment, needs_tidying
from monitor.layout import Layout, StageShape, Tables

SAVED = np.dtype([("unit", "<i8"), ("since", "<i8"), ("stage", "<i4"), ("arm", "<i2"), ("contaminated", "<i2")])


def count_changed(fold: Fold) -> int:
    store = fold.state.units
    return int(store.table["enrolments"][store.changed].sum())


def take_enrolments(fold: Fold, everyone: bool) -> tuple[Array, Array]:
    """The enrolments and totals of every unit, or of those that changed since the last call."""
    store = fold.state.units
    if everyone:
        store.changed.fill(True)
    count = count_changed(fold)
    saved, totals = np.empty(count, SAVED), np.empty((count, fold.layout.width))
    _copy_out(fold.layout.tables, store, saved, totals)
    store.changed.fill(False)
    return saved, totals


class Restorer:
    """Fills a new fold from snapshots taken under `shapes`, oldest first.

    A stage keeps its units if its experiment, start and split are unchanged, and a metric its totals if
    its kind and event are. Units enrolled after the start of a stage added since move to that stage.
    """

    def __init__(self, layout: Layout, shapes: list[StageShape]) -> None:
        self.fold = Fold(layout)
        self._stages = np.full(len(shapes), -1)
        self._arms = np.full((len(shapes), max(len(shape.arms) for shape in shapes)), -1)
        self._slots = np.full((len(shapes), layout.width), -1)
        for old, shape in enumerate(shapes):
            for stage in layout.stages_of.get(shape.experiment, []):
                if (stage.shape.start, stage.shape.split) == (shape.start, shape.split):
                    self._stages[old] = stage.index
                    self._arms[old, : len(shape.arms)] = _positions(shape.arms, stage.shape.arms)
                    measures = stage.shape.measures
                    self._slots[old, : len(measures)] = _positions(measures, shape.measures)

    def add_enrolments(self, saved: Array, totals: Array) -> None:
        position = 0
        while position < len(saved):
            self.fold.tidy()
            maps = (self._stages, self._arms, self._slots)
            position = _copy_in(self.fold.layout.tables, self.fold.state, *maps, saved, totals, position)

    def add_recent(self, rows: Array, arrived: int) -> None:
        position = 0
        while position < len(rows):
            self.fold.tidy()
            position = _remember_all(self.fold.state, rows, position)
        self.fold.mark_arrival(arrived)

    def finish(self) -> Fold:
        self.fold.recount()
        return self.fold


def _positions(items: list[str] | list[tuple[str, str]], among: list[str] | list[tuple[str, str]]) -> list[int]:
    position = {item: index for index, item in enumerate(among)}
    return [position.get(item, -1) for item in items]


@kernel
def _copy_out(tables: Tables, store: units.Units, saved: Array, totals: Array) -> None:
    count = 0
    for place in range(len(store.table)):
        if not store.changed[place]:
            continue
        unit = store.table[place]
        for index in range(unit.block, unit.block + unit.enrolments):
            enrolment, out = store.enrolments[index], saved[count]
            out.unit, out.since, out.contaminated = unit.key, enrolment.since, enrolment.contaminated
            out.stage, out.arm = tables.cells[enrolment.cell].stage, tables.cells[enrolment.cell].arm
            for slot in range(totals.shape[1]):
                totals[count, slot] = store.totals[index, slot]
            count += 1


@kernel
def _copy_in(
    tables: Tables, state: State, stages: Array, arms: Array, slots: Array, saved: Array, totals: Array, at: int
) -> int:
    store = state.units
    while at < len(saved) and not needs_tidying(state):
        old = saved[at]
        stage, arm = stages[old.stage], arms[old.stage, old.arm]
        if stage >= 0 and arm >= 0:
            while old.since >= tables.stages[stage].end:
                stage += 1
            unit = store.table[units.admit(store, old.unit)]
            index = find_enrolment(tables, store, unit, stage)
            if index < 0:
                index = units.add_enrolment(store, unit)
            enrolment = store.enrolments[index]
            enrolment.since, enrolment.contaminated = old.since, old.contaminated
            enrolment.cell = tables.stages[stage].first_cell + arm
            for slot in range(store.totals.shape[1]):
                source = slots[old.stage, slot]
                store.totals[index, slot] = totals[at, source] if source >= 0 else 0.0
        at += 1
    return at


@kernel
def _remember_all(state: State, rows: Array, position: int) -> int:
    while position < len(rows) and not needs_tidying(state):
        unit = state.units.table[units.admit(state.units, rows[position].unit)]
        recent.remember(state.recent, unit, rows[position])
        position += 1
    return position
