"""Exclude a unit once it sends more events in one period than the plan allows, whatever its arm."""

from monitor.compiled import Record, inner
from monitor.counting import count_enrolment
from monitor.enrolling import recount_recent
from monitor.quantities import NEVER
from monitor.rows import IS_COPY
from monitor.state import State
from monitor.units import EXCLUDED


@inner
def count_burst(state: State, unit: Record, row: Record, latest_ts: int) -> int:
    """The unit's events in the period of `row`, which has just been remembered after one at `latest_ts`."""
    length = state.tables.rules[0].rate_period
    period = row.ts // length
    if period >= latest_ts // length:
        unit.burst = (unit.burst if period == latest_ts // length else 0) + int(not row.tag & IS_COPY)
        return int(unit.burst)
    count, number = 0, unit.newest_event
    while number >= state.recent.extent[0].oldest:
        position = number & (len(state.recent.rows) - 1)
        other, number = state.recent.rows[position], state.recent.previous[position]
        count += other.ts // length == period and not other.tag & IS_COPY
    return count


@inner
def exclude(state: State, unit: Record) -> None:
    for index in range(unit.block, unit.block + unit.enrolments):
        enrolment = state.units.enrolments[index]
        count_enrolment(state, unit, index, -1)
        recount_recent(state, unit, index, enrolment.since, enrolment.cell, NEVER)
        state.tally.excluded[enrolment.cell] += 1
    unit.burst = EXCLUDED
