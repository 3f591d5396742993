"""The fold: rows in, per-unit totals and their statistics out, in any order of arrival."""

from collections import deque
from dataclasses import replace

import numpy as np

from monitor import recent, units
from monitor.compiled import CACHE_LINE, Array, Record, inlined, inner, kernel, prefetch
from monitor.counting import count_event, count_units
from monitor.enrolling import add_to_priors, fold_exposure
from monitor.feeds import note_delay, note_event, note_exposure
from monitor.keys import find
from monitor.layout import Layout
from monitor.moves import apply_moves
from monitor.quantities import SECOND, micros
from monitor.rate_limit import count_burst, exclude
from monitor.rows import IS_COPY
from monitor.segments import Segments
from monitor.state import State, empty_state, make_due, needs_tidying
from monitor.tally import Tally
from monitor.windows import set_clock, track_event

_LOOKAHEAD = 3  # rows


class Fold:
    def __init__(self, layout: Layout, may_stall: bool = False) -> None:
        """With `may_stall`, it saves time overall by pausing now and then for as long as a large copy takes."""
        self.layout, self._may_stall = layout, may_stall
        self.state = empty_state(layout)
        self.segments = Segments(layout.plan.segments)
        self._arrivals: deque[tuple[int, int]] = deque()  # events below this number came by this time

    @property
    def tally(self) -> Tally:
        return self.state.tally

    def add(self, rows: Array, arrived: int, arrivals: Array | None = None) -> None:
        """The clock follows each row's arrival, in seconds, and ends at the time by which all had `arrived`."""
        times = np.full(len(rows), arrived) if arrivals is None else arrivals.astype(np.int64) * SECOND
        self.state.signals[["next_second", "clock_limit"]] = (0, arrived)
        position = 0
        while position < len(rows):
            self.tidy()
            position = _fold_rows_for_python(self.state, rows, times, position)
        self.tidy()
        set_clock(self.tally, arrived // SECOND)
        self.mark_arrival(arrived)

    def tidy(self) -> None:
        """Do what a kernel stopped for and cannot do itself."""
        state = self.state
        roomy = units.with_room(state.units, *self._oldest_needed()), recent.with_room(state.recent, self._may_stall)
        if roomy[0] is not state.units or roomy[1] is not state.recent:
            self.state = replace(state, units=roomy[0], recent=roomy[1])
        if state.moves.has_spoiled_sums[0]:
            self.recount()

    def shed_idle_units(self) -> None:
        """Takes time in proportion to all the units."""
        self.state = replace(self.state, units=units.without_idle(self.state.units, *self._oldest_needed()))

    def _oldest_needed(self) -> tuple[int, int]:
        """The number of an event, and the second of a track's last event."""
        return self.recent_extent()[0], int(self.tally.clock[0]) - self.layout.history_seconds

    def recount(self) -> None:
        """Rebuild the statistics from the units' totals."""
        tally = self.tally
        counts = (tally.units, tally.detail_units, tally.contaminated, tally.excluded)
        for each in (*counts, tally.times, tally.sums, tally.pairs, tally.bins, tally.windows):
            each.view(np.uint8).fill(0)
        count_units(self.state, self.state.units.table)
        self.state.moves.has_spoiled_sums[0] = False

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
            recent.forget_before(self.state.recent, self._arrivals.popleft()[0])


@kernel
def mark_wanted(subjects: Array, rows: Array, wanted: Array) -> None:
    for index in range(len(rows)):
        wanted[index] = subjects[find(subjects, rows[index].subject)].key != 0


def is_wanted(layout: Layout, rows: Array) -> Array:
    """Which rows concern an experiment or a metric of the plan."""
    wanted = np.empty(len(rows), bool)
    mark_wanted(layout.tables.subjects, rows, wanted)
    return wanted


@kernel
def _fold_rows_for_python(state: State, rows: Array, times: Array, position: int) -> int:
    """Apart from `fold_rows`, so that a replay does not compile it twice."""
    return fold_rows(state, rows, times, position)


@inner
def fold_rows(state: State, rows: Array, times: Array, position: int) -> int:
    """Fold from `position` until the rows end, memory must grow, or a look is due. Returns how far."""
    signals, subjects = state.signals[0], state.tables.subjects
    while position < len(rows) and not needs_tidying(state):
        row = rows[position]
        # A look never splits the events of one instant, whose order is arbitrary.
        if signals.due_stages and position and row.ts != rows[position - 1].ts:
            break
        if times[position] >= signals.next_second:
            set_clock(state.tally, min(times[position], signals.clock_limit) // SECOND)
            signals.next_second = (times[position] // SECOND + 1) * SECOND
        _prefetch_ahead(state, rows, position)
        subject = subjects[find(subjects, row.subject)]
        if subject.experiment >= 0:
            note_exposure(state.tally, subject.experiment)
            fold_exposure(state, row, subject.experiment)
        elif subject.selector >= 0:
            _fold_event(state, row, subject.selector)
        position += 1
    apply_moves(state.tables, state.tally, state.moves)
    return position


@inlined
def _prefetch_rows(array: Array, first: int, count: int) -> None:
    start = first * array.strides[0]
    for offset in range(start & -CACHE_LINE, start + min(count * array.strides[0], 1024), CACHE_LINE):
        prefetch(array, offset)


@inlined
def _prefetch_ahead(state: State, rows: Array, position: int) -> None:
    """Units come in random order, so without this the fold mostly waits for memory."""
    if position + 2 * _LOOKAHEAD >= len(rows):
        return
    store, subjects, row = state.units, state.tables.subjects, rows[position + 2 * _LOOKAHEAD]
    prefetch(rows, (position + 8 * _LOOKAHEAD) * rows.itemsize)
    prefetch(state.recent.ids, recent.place_of_id(state.recent, row.tag) * state.recent.ids.itemsize)
    place = row.unit & (len(store.table) - 1)
    prefetch(store.table, place * store.table.itemsize)
    prefetch(store.table, place * store.table.itemsize + CACHE_LINE)
    row = rows[position + _LOOKAHEAD]
    unit = store.table[find(store.table, row.unit)]
    # An exposure reads all of a unit's enrolments, but only the totals of one more, unless its block must move.
    is_adding = subjects[find(subjects, row.subject)].experiment >= 0 and not units.is_full(unit)
    first, count = (unit.block + unit.enrolments, 1) if is_adding else (unit.block, unit.enrolments)
    _prefetch_rows(store.enrolments, unit.block, unit.enrolments + 1)
    _prefetch_rows(store.totals, first, count)
    _prefetch_rows(store.priors, first, count)
    _prefetch_rows(store.tracks, unit.first_track, store.usage[0].tracks_per_unit)


@inlined
def _fold_event(state: State, row: Record, feed: int) -> None:
    tables, store, selector = state.tables, state.units, state.tables.selectors[feed]
    place = units.admit(store, row.unit)
    unit = store.table[place]
    latest_ts = unit.latest_ts
    if not recent.remember(state.recent, unit, row):
        state.tally.duplicates[0] += not row.tag & IS_COPY
        return
    if unit.burst == units.EXCLUDED:
        return
    store.changed[place] = True
    note_event(state.tally, feed)
    if unit.enrolments:
        note_delay(state.tally, feed, row.ts - store.enrolments[unit.block + unit.enrolments - 1].since)
    track_event(state, unit, selector, row.value)

    for step in range(selector.first_step, selector.end_step):
        if count_event(state, unit, tables.steps[step], row):
            add_to_priors(state, unit, tables.steps[step], row)
    if state.signals[0].is_paced:
        _note_pace(state, unit, row.ts)
    if tables.rules[0].rate_limit and count_burst(state, unit, row, latest_ts) > tables.rules[0].rate_limit:
        exclude(state, unit)


@inlined
def _note_pace(state: State, unit: Record, ts: int) -> None:
    for at in range(unit.block, unit.block + unit.enrolments):
        cell = state.tables.cells[state.units.enrolments[at].cell]
        pace = state.pace[cell.stage]
        pace.events += ts < cell.end
        if pace.events == pace.events_due:
            make_due(state, cell.stage)
