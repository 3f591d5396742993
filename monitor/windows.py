"""Tumbling windows on the clock, in twelve lengths at once.

A unit's total in a window is the same for all its experiments, so it is kept once, in the unit's tracks,
and an event's effect on the power sums is worked out once. It includes what the unit did in that window
before it enrolled, which dilutes harm a little and cannot fake it.
"""

import numpy as np

from monitor.compiled import Array, Record, inlined, inner, kernel, outlined
from monitor.lanes import LANES, Lanes, at_most, load, smaller, store
from monitor.measures import SUM, TAIL, VALUED
from monitor.quantiles import add_value, has_value
from monitor.quantities import SECOND
from monitor.state import State
from monitor.tables import Tables
from monitor.tally import LAST_CLOSED, MOMENTS, XX, XXX, XXY, XY, XYY, YY, YYY, Tally, X, Y
from monitor.units import ensure_tracks

# Seconds. They are primes, so that windows of different lengths start at different times.
LENGTHS = np.array([2, 7, 23, 79, 269, 911, 3089, 10_501, 35_677, 121_309, 412_457, 1_402_361])
LAST_SECOND = 2**32 - 1


@kernel
def set_clock(tally: Tally, second: int) -> None:
    """The clock never goes back."""
    if second > tally.clock[0]:
        tally.clock[0] = now = min(second, LAST_SECOND)
        for lane in range(LANES):
            if now - tally.window_starts[0, lane] >= LENGTHS[lane]:
                tally.window_starts[0, lane] = start = now - now % LENGTHS[lane]
                tally.clock[LAST_CLOSED], tally.displaced[lane] = max(tally.clock[LAST_CLOSED], start), 0


def note_displaced(tally: Tally, second: int) -> None:
    """Events that arrived from `second` on are about to count in the open windows, since the clock has passed them."""
    np.maximum(tally.displaced, tally.window_starts[0] - second, out=tally.displaced)


@inlined
def still_open(tally: Tally, second: int) -> Lanes:
    """1 for the windows that had begun by then."""
    return at_most(load(tally.window_starts, 0), second)


@outlined
def _clear_closed(tables: Tables, tally: Tally, cell: int) -> None:
    first, kept = tables.cells[cell].first_window_row, still_open(tally, tally.windows_at[cell])
    for row in range(first, first + tables.experiments[tables.cells[cell].experiment].window_rows):
        store(tally.windows, row, load(tally.windows, row) * kept)
    tally.windows_at[cell] = tally.clock[0]


@inlined
def first_row(tables: Tables, tally: Tally, cell: int) -> int:
    """Of the cell's window sums, which are cleared of closed windows only when they are used."""
    if tally.windows_at[cell] < tally.clock[LAST_CLOSED]:
        _clear_closed(tables, tally, cell)
    return int(tables.cells[cell].first_window_row)


@kernel
def clear_all_closed(tables: Tables, tally: Tally) -> None:
    for cell in range(len(tables.cells)):
        first_row(tables, tally, cell)


@inlined
def amount_of(kind: int, value: float) -> float:
    """What an event adds to a count, a sum or a count of values."""
    return value if kind == SUM else 0.0 if kind == VALUED and not has_value(value) else 1.0


@inlined
def _tracked(state: State, unit: Record, measure: Record) -> Lanes:
    track = unit.first_track + measure.track
    totals = load(state.units.track_windows, track) * still_open(state.tally, state.units.tracks[track].at)
    return smaller(totals, measure.ceiling)


@inlined
def _unit_totals(state: State, unit: Record, index: int) -> Lanes:
    measure = state.tables.measures[index]
    if measure.track >= 0:
        return _tracked(state, unit, measure)
    totals = at_most(1, 0)
    for term in state.tables.terms[measure.first_term : measure.end_term]:
        totals += term.weight * _tracked(state, unit, state.tables.measures[term.measure])
    return totals


@inlined
def _add(rows: Array, row: int, lanes: Lanes) -> None:
    store(rows, row, load(rows, row) + lanes)


@inner
def add_unit(state: State, unit: Record, index: int, rows: Array, row: int, sign: float) -> None:
    """Add the powers of a unit's window totals of one series to `rows`, from `row` on."""
    series = state.tables.series[index]
    x = _unit_totals(state, unit, series.x)
    signed = sign * x
    _add(rows, row + X, signed)
    if series.rows > XX:
        _add(rows, row + XX, signed * x)
    if series.rows > XXX:
        _add(rows, row + XXX, signed * x * x)
    if series.rows == MOMENTS:
        y = _unit_totals(state, unit, series.y)
        _add(rows, row + Y, sign * y)
        _add(rows, row + YY, sign * y * y)
        _add(rows, row + YYY, sign * y * y * y)
        _add(rows, row + XY, signed * y)
        _add(rows, row + XXY, signed * x * y)
        _add(rows, row + XYY, signed * y * y)


@inlined
def count_in_windows(state: State, unit: Record, enrolment: Record, sign: int) -> None:
    tables, tally = state.tables, state.tally
    row, experiment = first_row(tables, tally, enrolment.cell), tables.cells[enrolment.cell].experiment
    _add(tally.windows, row, sign * still_open(tally, enrolment.joined))
    if unit.first_track >= 0:
        for at in range(tables.experiments[experiment].first_series, tables.experiments[experiment].end_series):
            series = tables.followed[at]
            add_unit(state, unit, series, tally.windows, row + tables.window_row_of[experiment, series], float(sign))


@inlined
def history_of(state: State, track: Record) -> float:
    """A track that has been idle for longer than the plan's `history` starts afresh."""
    is_live = (state.tally.clock[0] - track.at) * SECOND <= state.tables.rules[0].history
    return float(track.history) if is_live else 0.0


@inlined
def track_event(state: State, unit: Record, selector: Record, value: float) -> None:
    """Add an event to the unit's tracks, and to the window sums of every cell that it is in."""
    tables, tally, changes = state.tables, state.tally, state.window_changes
    ensure_tracks(state.units, unit)
    for at in range(selector.first_update, selector.end_update):
        series = tables.updates[at]
        for row in range(MOMENTS * series, MOMENTS * series + tables.series[series].rows):
            store(changes, row, at_most(1, 0))
        add_unit(state, unit, series, changes, MOMENTS * series, -1.0)

    for step in range(selector.first_step, selector.end_step):
        measure = tables.measures[tables.steps[step]]
        if measure.feeds_track:
            index, amount = unit.first_track + measure.track, amount_of(measure.kind, value)
            track = state.units.tracks[index]
            if measure.kind == TAIL:
                amount = add_value(tally.values, state.cuts, measure.values, 1, 0, value, measure.q)
            totals = load(state.units.track_windows, index) * still_open(tally, track.at)
            store(state.units.track_windows, index, totals + amount)
            track.history, track.at = history_of(state, track) + amount, tally.clock[0]

    for at in range(selector.first_update, selector.end_update):
        series = tables.updates[at]
        add_unit(state, unit, series, changes, MOMENTS * series, 1.0)
        rows = tables.series[series].rows
        for index in range(unit.block, unit.block + unit.enrolments):
            cell = state.units.enrolments[index].cell
            offset = tables.window_row_of[tables.cells[cell].experiment, series]
            if offset >= 0:
                first = first_row(tables, tally, cell) + offset
                for row in range(rows):
                    _add(tally.windows, first + row, load(changes, MOMENTS * series + row))
