"""What an exposure does: enrol a unit, or correct an enrolment that a later exposure made first."""

from monitor.compiled import Array, Record, inlined, inner, kernel, outlined
from monitor.counting import count_enrolment, count_slot, count_value, values_row, weighted_total
from monitor.keys import find, mix
from monitor.measures import TAIL, WEIGHTED
from monitor.quantiles import has_value, value_bucket
from monitor.quantities import NEVER, SECOND
from monitor.rows import FLAG_AGE_SHIFT
from monitor.state import State, make_due
from monitor.tables import NEW, RETURNING, SETTLING
from monitor.units import EXCLUDED, FRESH, STALE, UNDATED, add_enrolment, admit
from monitor.windows import amount_of, history_of

_LONGEST_DELAY = 86_400  # seconds, so that one wrong clock does not sway the mean
_UNITS_TO_OPEN = 5  # so that one wrong clock in a file does not date the stage


@inlined
def fold_exposure(state: State, row: Record, experiment: int) -> None:
    tables = state.tables
    first_stage, stages = tables.experiments[experiment].first_stage, tables.experiments[experiment].stages
    stage = first_stage + stages - 1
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
    state.tally.exposures[first_cell + arm, 0] += 1
    state.tally.exposures[first_cell + arm, 1] += min(max(state.tally.clock[0] - row.ts // SECOND, 0), _LONGEST_DELAY)

    slot = admit(state.units, row.unit)
    unit = state.units.table[slot]
    index, is_first, old_since, old_cell = find_enrolment(state, unit, stage), True, NEVER, -1
    if index < 0:
        index = add_enrolment(state.units, unit)
        state.units.enrolments[index].joined = state.tally.clock[0]
        _note_enrolment(state, stage)
    else:
        enrolment = state.units.enrolments[index]
        old_since, old_cell, variant = enrolment.since, enrolment.cell, tables.cells[enrolment.cell].variant
        if variant == row.tag and row.ts >= old_since:
            return
        # Two arms at one instant: a coin that depends on neither arrival order nor the arms' roles.
        wins_tie = mix(row.unit ^ row.tag) < mix(row.unit ^ variant)
        is_first = row.ts < old_since or (row.ts == old_since and wins_tie)
        count_enrolment(state, unit, index, -1)
        if variant != row.tag:
            enrolment.contaminated = 1

    state.units.changed[slot] = True
    if is_first:
        enrolment = state.units.enrolments[index]
        enrolment.since, enrolment.cell, enrolment.segments = row.ts, first_cell + arm, int(row.value)
        flag_age = int(row.value) >> FLAG_AGE_SHIFT
        is_stale = row.ts - (flag_age - 1) * SECOND < tables.stages[stage].fresh_from
        enrolment.flag = UNDATED if not flag_age else STALE if is_stale else FRESH
        if unit.first_track >= 0 and unit.burst != EXCLUDED:
            _take_past(state, unit, index, old_since, old_cell)
    count_enrolment(state, unit, index, 1)
    if tables.stages[stage].strata > 1 and is_first:
        relate_stages(state, unit, experiment)


@inlined
def _note_enrolment(state: State, stage: int) -> None:
    pace = state.pace[stage]
    pace.units += 1
    if pace.units == pace.units_due:
        make_due(state, stage)
    if pace.units == _UNITS_TO_OPEN and not state.tally.opened[stage]:
        state.tally.opened[stage] = max(1, state.tally.clock[0])


@inlined
def find_enrolment(state: State, unit: Record, index: int) -> int:
    stage = state.tables.stages[index]
    for each in range(unit.block, unit.block + unit.enrolments):
        if stage.first_cell <= state.units.enrolments[each].cell < stage.first_cell + stage.arms * stage.strata:
            return each
    return -1


@inner
def _take_past(state: State, unit: Record, index: int, old_since: int, old_cell: int) -> None:
    """Divide the unit's past at an enrolment's new start. The enrolment must be out of the tally."""
    tables, store = state.tables, state.units
    experiment = tables.cells[store.enrolments[index].cell].experiment
    slots = tables.experiments[experiment].slots
    for slot in range(slots if old_cell < 0 else 0):
        track = tables.measures[tables.slots[experiment, slot].measure].track
        if tables.slots[experiment, slot].has_prior and track >= 0:
            store.priors[index, slot] = history_of(state, store.tracks[unit.first_track + track])
    if unit.latest_ts >= store.enrolments[index].since:
        recount_recent(state, unit, index, old_since, old_cell, store.enrolments[index].since)
    for slot in range(slots if len(tables.terms) else 0):
        measure = tables.measures[tables.slots[experiment, slot].measure]
        if measure.kind == WEIGHTED:
            store.totals[index, slot] = weighted_total(state, store.totals, index, experiment, measure)
            if tables.slots[experiment, slot].has_prior:
                store.priors[index, slot] = weighted_total(state, store.priors, index, experiment, measure)


@inlined
def _without(total: float, amount: float) -> float:
    """Taking back all that was added must leave exactly 0."""
    return total - amount if abs(total - amount) > 1e-6 * abs(amount) else 0.0


@outlined
def recount_recent(state: State, unit: Record, index: int, old_since: int, old_cell: int, since: int) -> None:
    """Count the remembered events from `since` in the enrolment's cell, not from `old_since` in `old_cell`."""
    tables, store = state.tables, state.units
    cell, number = tables.cells[store.enrolments[index].cell], unit.newest_event
    while number >= state.recent.extent[0].oldest:
        position = number & (len(state.recent.rows) - 1)
        row, number = state.recent.rows[position], state.recent.previous[position]
        selector = tables.subjects[find(tables.subjects, row.subject)].selector
        if selector < 0:
            continue
        for step in tables.steps[tables.selectors[selector].first_step : tables.selectors[selector].end_step]:
            measure, slot = tables.measures[step], tables.slot_of[cell.experiment, step]
            if slot < 0 or measure.kind == WEIGHTED:
                continue
            counted = old_since <= row.ts < cell.end and row.ts - old_since <= measure.window
            counts = since <= row.ts < cell.end and row.ts - since <= measure.window
            amount = amount_of(measure.kind, row.value)
            if measure.kind == TAIL:
                if counted and has_value(row.value):
                    old_row = values_row(state, cell, slot) + tables.cells[old_cell].arm
                    state.tally.values[old_row, value_bucket(row.value)] -= 1
                amount = count_value(state, cell, slot, row.value, measure.q) if counts else 0.0
            if counts and not counted:
                store.totals[index, slot] += amount
            elif counted and not counts:
                store.totals[index, slot] = _without(store.totals[index, slot], amount)
            if since <= row.ts < old_since and tables.slots[cell.experiment, slot].has_prior:
                store.priors[index, slot] = _without(store.priors[index, slot], amount)


@inner
def earliest_enrolment(state: State, unit: Record, experiment: int) -> int:
    earliest = -1
    for index in range(unit.block, unit.block + unit.enrolments):
        cell = state.units.enrolments[index].cell
        is_earlier = earliest < 0 or cell < state.units.enrolments[earliest].cell
        if state.tables.cells[cell].experiment == experiment and is_earlier:
            earliest = index
    return earliest


@outlined
def add_to_priors(state: State, unit: Record, number: int, row: Record) -> None:
    """An event from before an enrolment is history, if it is also from before the experiment."""
    tables, store, measure = state.tables, state.units, state.tables.measures[number]
    for index in range(unit.block, unit.block + unit.enrolments):
        experiment = tables.cells[store.enrolments[index].cell].experiment
        slot = tables.slot_of[experiment, number]
        if slot < 0 or row.ts >= store.enrolments[index].since or not tables.slots[experiment, slot].has_prior:
            continue
        if row.ts < store.enrolments[earliest_enrolment(state, unit, experiment)].since:
            count_slot(state, unit, index, slot, -1)
            if measure.kind == WEIGHTED:
                store.priors[index, slot] = weighted_total(state, store.priors, index, experiment, measure)
            else:
                store.priors[index, slot] += amount_of(measure.kind, row.value)
            count_slot(state, unit, index, slot, 1)


@inner
def _stratified_cell(state: State, index: int, earliest: int) -> int:
    """The cell of this enrolment's stage and arm that its time and the unit's past put it in."""
    enrolment = state.units.enrolments[index]
    cell = state.tables.cells[enrolment.cell]
    stage = state.tables.stages[cell.stage]
    is_settling = enrolment.since < stage.settled if enrolment.flag == UNDATED else enrolment.flag == STALE
    stratum = (SETTLING if is_settling or enrolment.since >= stage.closing else NEW) + RETURNING * int(
        index != earliest
    )
    return int(stage.first_cell + stratum * stage.arms + cell.arm)


@outlined
def relate_stages(state: State, unit: Record, experiment: int) -> None:
    """The unit's earliest stage tells whether it is new in the others, and ends its history for all."""
    store, earliest = state.units, earliest_enrolment(state, unit, experiment)
    for index in range(unit.block, unit.block + unit.enrolments):
        if state.tables.cells[store.enrolments[index].cell].experiment != experiment:
            continue
        cell = _stratified_cell(state, index, earliest)
        differs = cell != store.enrolments[index].cell
        for slot in range(store.priors.shape[1]):
            differs |= store.priors[index, slot] != store.priors[earliest, slot]
        if differs:
            count_enrolment(state, unit, index, -1)
            store.enrolments[index].cell = cell
            for slot in range(store.priors.shape[1]):
                store.priors[index, slot] = store.priors[earliest, slot]
            count_enrolment(state, unit, index, 1)


@kernel
def stratify_units(state: State, units: Array) -> None:
    """For enrolments that are not in the tally yet."""
    for unit in units:
        for index in range(unit.block, unit.block + unit.enrolments):
            cell = state.tables.cells[state.units.enrolments[index].cell]
            if state.tables.stages[cell.stage].strata > 1:
                earliest = earliest_enrolment(state, unit, cell.experiment)
                state.units.enrolments[index].cell = _stratified_cell(state, index, earliest)
