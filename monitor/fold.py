"""The fold: rows in, per-unit totals and their statistics out, in any order of arrival."""

from collections import deque
from typing import NamedTuple

import numpy as np

from monitor import recent, units
from monitor.compiled import Array, Record, inlined, kernel, prefetch, unsigned
from monitor.keys import find, mix
from monitor.layout import CONVERSION, COUNT, KINDS, NEW, RETURNING, SETTLING, SUM, Layout, Tables
from monitor.quantities import SECOND, micros
from monitor.tally import Tally, central_sums, empty_tally, move_total

# A stage is due for a look once it has had `units_due` enrolments or `events_due` counted events.
PACE = np.dtype([(name, "i8") for name in ("units", "events", "units_due", "events_due", "due")])
SIGNALS = np.dtype([("due_stages", "i8"), ("sums_spoiled", "i8")])
_KIND_COUNT = len(KINDS)
_LOOKAHEAD = 8
_CACHE_LINE = 64


class State(NamedTuple):
    units: units.Units
    recent: recent.Recent
    tally: Tally
    pace: Array  # [stage]
    due_stages: Array
    signals: Array  # [1]


class Fold:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        stages = len(layout.stages)
        self.state = State(
            units.empty_units(layout.width),
            recent.empty_recent(),
            empty_tally(layout),
            np.zeros(stages, PACE),
            np.zeros(stages, np.int64),
            np.zeros(1, SIGNALS),
        )
        self._arrivals: deque[tuple[int, int]] = deque()  # events below this number came by this time

    @property
    def tally(self) -> Tally:
        return self.state.tally

    def add(self, rows: Array, arrived: int) -> None:
        position = 0
        while position < len(rows):
            self.tidy()
            position = fold_rows(self.layout.tables, self.state, rows, position)
        self.tidy()
        self.mark_arrival(arrived)

    def tidy(self) -> None:
        """Do what a kernel stopped for and cannot do itself."""
        state = self.state
        roomy_units = units.with_room(state.units, self.recent_extent()[0])
        self.state = state._replace(units=roomy_units, recent=recent.with_room(state.recent))
        if state.signals["sums_spoiled"][0]:
            self.recount()

    def recount(self) -> None:
        """Rebuild the statistics from the units' totals."""
        tally = self.tally
        for counts in (tally.units, tally.histogram_units, tally.contaminated, tally.sums, tally.histograms):
            counts.view(np.uint8).fill(0)
        _count_everyone(self.layout.tables, self.state)
        self.state.signals["sums_spoiled"] = 0

    def recent_extent(self) -> tuple[int, int]:
        oldest, following, _ = self.state.recent.extent[0].item()
        return oldest, following

    def mark_arrival(self, arrived: int) -> None:
        """Note that the events folded since the last mark reached their source by `arrived`."""
        next_second = -(-arrived // SECOND) * SECOND
        if self._arrivals and self._arrivals[-1][1] >= next_second:
            next_second = self._arrivals.pop()[1]
        self._arrivals.append((self.recent_extent()[1], next_second))

    def latest_arrival(self) -> int:
        return self._arrivals[-1][1] if self._arrivals else 0

    def forget(self, read_until: int) -> None:
        """Drop the events that no exposure can claim once every source has been read this far."""
        while self._arrivals and self._arrivals[0][1] < read_until - micros(self.layout.plan.lateness):
            self.state.recent.extent["oldest"] = self._arrivals.popleft()[0]


@kernel
def mark_wanted(subjects: Array, rows: Array, wanted: Array) -> None:
    for index in range(len(rows)):
        wanted[index] = subjects[find(subjects, rows[index].subject)].key != 0


def is_wanted(layout: Layout, rows: Array) -> Array:
    """Which rows concern an experiment or a metric of the plan."""
    wanted = np.empty(len(rows), bool)
    mark_wanted(layout.tables.subjects, rows, wanted)
    return wanted


@inlined
def needs_tidying(state: State) -> bool:
    return not (units.has_room(state.units) and recent.has_room(state.recent))


@kernel
def fold_rows(tables: Tables, state: State, rows: Array, position: int) -> int:
    """Fold from `position` until the rows end, memory must grow, or a look is due. Returns how far."""
    while position < len(rows) and not needs_tidying(state):
        row = rows[position]
        # A look never splits the events of one instant, whose order is arbitrary.
        if state.signals[0].due_stages and position and row.ts != rows[position - 1].ts:
            break
        _prefetch_ahead(state.units, rows, position)
        subject = tables.subjects[find(tables.subjects, row.subject)]
        if subject.experiment >= 0:
            _fold_exposure(tables, state, row, subject.experiment)
        elif subject.event >= 0:
            _fold_event(tables, state, row, subject.event)
        position += 1
    return position


@inlined
def _prefetch_ahead(store: units.Units, rows: Array, position: int) -> None:
    """Units come in random order, so without this the fold mostly waits for memory."""
    if position + 2 * _LOOKAHEAD >= len(rows):
        return
    slot = rows[position + 2 * _LOOKAHEAD].unit & (len(store.table) - 1)
    prefetch(store.table, slot * store.table.itemsize)
    unit = store.table[find(store.table, rows[position + _LOOKAHEAD].unit)]
    first, end = unit.block, unit.block + min(unit.enrolments + 1, 32)
    size = store.enrolments.itemsize
    for offset in range(first * size, end * size + _CACHE_LINE - 1, _CACHE_LINE):
        prefetch(store.enrolments, offset)
    size = store.totals.strides[0]
    for offset in range(first * size, min(end * size, first * size + 1024), _CACHE_LINE):
        prefetch(store.totals, offset)


@inlined
def _fold_event(tables: Tables, state: State, row: Record, event: int) -> None:
    slot = units.admit(state.units, row.unit)
    unit = state.units.table[slot]
    if not recent.remember(state.recent, unit, row):
        state.tally.duplicates[0] += 1
        return
    state.units.changed[slot] = True
    ts, value = row.ts, row.value
    for index in range(unit.block, unit.block + unit.enrolments):
        enrolment = state.units.enrolments[unsigned(index)]
        if enrolment.since <= ts < tables.cells[unsigned(enrolment.cell)].end:
            _apply(tables, state, unsigned(index), unsigned(event), value)


@inlined
def _apply(tables: Tables, state: State, index: int, event: int, value: float) -> None:
    """Count one event in one enrolment."""
    cell = unsigned(state.units.enrolments[index].cell)
    experiment, stage = unsigned(tables.cells[cell].experiment), tables.cells[cell].stage
    for kind in range(_KIND_COUNT):
        slot = tables.slots[experiment, event, kind]
        if slot >= 0:
            old = state.units.totals[index, unsigned(slot)]
            new = 1.0 if kind == CONVERSION else old + (1.0 if kind == COUNT else value)
            state.units.totals[index, unsigned(slot)] = new
            move_total(state.tally, cell, slot, tables.histogram_rows[cell, unsigned(slot)], old, new)
            if kind == SUM and abs(new) < abs(old):
                _check_precision(state, cell, slot, old)
    pace = state.pace[unsigned(stage)]
    pace.events += 1
    if pace.events == pace.events_due:
        _make_due(state, stage)


@inlined
def _check_precision(state: State, cell: int, slot: int, removed: float) -> None:
    """A total that dwarfed all the others leaves a rounding error that does too."""
    sums = state.tally.sums[cell, slot]
    if sums.nonzero and removed**2 > 1e6 * central_sums(sums, sums.nonzero, 0.0)[0]:
        state.signals[0].sums_spoiled = 1


@inlined
def _make_due(state: State, stage: int) -> None:
    if not state.pace[stage].due:
        state.pace[stage].due = 1
        state.due_stages[state.signals[0].due_stages] = stage
        state.signals[0].due_stages += 1


@inlined
def _fold_exposure(tables: Tables, state: State, row: Record, experiment: int) -> None:
    first_stage = tables.experiments[experiment].first_stage
    stage = first_stage + tables.experiments[experiment].stages - 1
    while stage >= first_stage and row.ts < tables.stages[stage].start:
        stage -= 1
    if stage < first_stage:
        return
    first_cell, arm = tables.stages[stage].first_cell, tables.stages[stage].arms - 1
    while arm >= 0 and tables.cells[first_cell + arm].variant != row.tag:
        arm -= 1
    if arm < 0:
        state.tally.unknown_variants[experiment] += 1
        return

    slot = units.admit(state.units, row.unit)
    unit = state.units.table[slot]
    index = find_enrolment(tables, state.units, unit, stage)
    if index < 0:
        index = units.add_enrolment(state.units, unit)
        unclaimed_until = tables.stages[stage].end
        pace = state.pace[stage]
        pace.units += 1
        if pace.units == pace.units_due:
            _make_due(state, stage)
        is_first = True
    else:
        enrolment = state.units.enrolments[index]
        unclaimed_until, variant = enrolment.since, tables.cells[enrolment.cell].variant
        if variant == row.tag and row.ts >= enrolment.since:
            return
        # Two arms at one instant: a coin that depends on neither arrival order nor the arms' roles.
        wins_tie = mix(row.unit ^ row.tag) < mix(row.unit ^ variant)
        is_first = row.ts < enrolment.since or (row.ts == enrolment.since and wins_tie)
        _count_enrolment(tables, state, index, -1)
        if variant != row.tag:
            enrolment.contaminated = 1

    state.units.changed[slot] = True
    enrolment = state.units.enrolments[index]
    if is_first:
        enrolment.since, enrolment.cell = row.ts, first_cell + arm
        enrolment.cell = _stratified_cell(tables, state.units, unit, index)
    _count_enrolment(tables, state, index, 1)
    if is_first and unit.latest_ts >= row.ts:
        _claim_recent_events(tables, state, unit, index, unclaimed_until)
    if stage + 1 < first_stage + tables.experiments[experiment].stages:
        _restratify(tables, state, unit, experiment)


@inlined
def find_enrolment(tables: Tables, store: units.Units, unit: Record, stage: int) -> int:
    first_cell = tables.stages[stage].first_cell
    end_cell = first_cell + tables.stages[stage].arms * tables.stages[stage].strata
    for index in range(unit.block, unit.block + unit.enrolments):
        if first_cell <= store.enrolments[index].cell < end_cell:
            return index
    return -1


@inlined
def _stratified_cell(tables: Tables, store: units.Units, unit: Record, index: int) -> int:
    """The cell of this enrolment's stage and arm that its time and the unit's past put it in."""
    cell = tables.cells[store.enrolments[index].cell]
    stage, stratum = tables.stages[cell.stage], NEW
    if store.enrolments[index].since < stage.settled:
        stratum = SETTLING
    elif stage.strata > 1:
        earliest_cell = tables.stages[tables.experiments[cell.experiment].first_stage].first_cell
        for other in range(unit.block, unit.block + unit.enrolments):
            if earliest_cell <= store.enrolments[other].cell < stage.first_cell:
                stratum = RETURNING
    return int(stage.first_cell + stratum * stage.arms + cell.arm)


@inlined
def _restratify(tables: Tables, state: State, unit: Record, experiment: int) -> None:
    """A late exposure from an earlier stage shows that the unit was not new in the later ones."""
    for index in range(unit.block, unit.block + unit.enrolments):
        enrolment = state.units.enrolments[index]
        if tables.cells[enrolment.cell].experiment == experiment:
            cell = _stratified_cell(tables, state.units, unit, index)
            if cell != enrolment.cell:
                _count_enrolment(tables, state, index, -1)
                enrolment.cell = cell
                _count_enrolment(tables, state, index, 1)


@inlined
def _claim_recent_events(tables: Tables, state: State, unit: Record, index: int, until: int) -> None:
    number = unit.newest_event
    while number >= state.recent.extent[0].oldest:
        position = number & (len(state.recent.rows) - 1)
        row = state.recent.rows[position]
        event = tables.subjects[find(tables.subjects, row.subject)].event
        if event >= 0 and state.units.enrolments[index].since <= row.ts < until:
            _apply(tables, state, unsigned(index), unsigned(event), row.value)
        number = state.recent.previous[position]


@inlined
def _count_enrolment(tables: Tables, state: State, index: int, sign: int) -> None:
    enrolment, tally = state.units.enrolments[index], state.tally
    cell = enrolment.cell
    tally.units[cell] += sign
    tally.histogram_units[cell] += sign
    tally.contaminated[cell] += sign * enrolment.contaminated
    for slot in range(state.units.totals.shape[1]):
        total = state.units.totals[index, slot]
        if total != 0:
            old, new = (0.0, total) if sign > 0 else (total, 0.0)
            move_total(tally, cell, slot, tables.histogram_rows[cell, slot], old, new)
            if sign < 0:
                _check_precision(state, cell, slot, total)


@kernel
def _count_everyone(tables: Tables, state: State) -> None:
    for slot in range(len(state.units.table)):
        unit = state.units.table[slot]
        for index in range(unit.block, unit.block + unit.enrolments):
            state.units.enrolments[index].cell = _stratified_cell(tables, state.units, unit, index)
            _count_enrolment(tables, state, index, 1)
