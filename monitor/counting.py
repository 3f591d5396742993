"""Keep the tally equal to the enrolments' totals, as events change those and as enrolments come and go."""

from monitor.buckets import place_on_axis
from monitor.compiled import Array, Record, inlined, inner, kernel, outlined
from monitor.measures import TAIL, WEIGHTED
from monitor.moves import apply_moves, queue_move
from monitor.quantiles import add_value
from monitor.quantities import SECOND
from monitor.state import State
from monitor.tally import TIME_ORIGIN, add_pair
from monitor.units import EXCLUDED
from monitor.windows import amount_of, count_in_windows


@inner
def weighted_total(state: State, columns: Array, index: int, experiment: int, measure: Record) -> float:
    """An OEC, from its parts in `columns`: the totals or the priors."""
    total = 0.0
    for term in state.tables.terms[measure.first_term : measure.end_term]:
        part = columns[index, state.tables.slot_of[experiment, term.measure]]
        total += term.weight * min(part, state.tables.measures[term.measure].ceiling)
    return total


@inlined
def values_row(state: State, cell: Record, slot: int) -> int:
    """The control's histogram of values for a slot. Those of the other arms follow it."""
    stage = state.tables.stages[cell.stage]
    return int(stage.first_values + stage.arms * state.tables.slots[cell.experiment, slot].values)


@inner
def count_value(state: State, cell: Record, slot: int, value: float, q: float) -> float:
    arms = state.tables.stages[cell.stage].arms
    return add_value(state.tally.values, state.cuts, values_row(state, cell, slot), arms, cell.arm, value, q)


@outlined
def _derived_total(state: State, index: int, slot: int, number: int, value: float) -> float:
    """Of a quantile's tail or an OEC, once an event has been added."""
    cell, measure = state.tables.cells[state.units.enrolments[index].cell], state.tables.measures[number]
    if measure.kind == WEIGHTED:
        return weighted_total(state, state.units.totals, index, cell.experiment, measure)
    return float(state.units.totals[index, slot] + count_value(state, cell, slot, value, measure.q))


@inlined
def count_event(state: State, unit: Record, number: int, row: Record) -> bool:
    """Add an event to one measure's total in each of a unit's enrolments. True if it came before any of them."""
    tables, store, measure = state.tables, state.units, state.tables.measures[number]
    ts, key, amount, is_past = row.ts, unit.key, amount_of(measure.kind, row.value), False
    window, ceiling, is_derived = measure.window, measure.ceiling, measure.kind >= TAIL
    for at in range(unit.block, unit.block + unit.enrolments):
        place, age = store.enrolments[at].cell, ts - store.enrolments[at].since
        experiment = tables.cells[place].experiment
        slot = tables.slot_of[experiment, number]
        is_past |= age < 0
        if slot < 0 or not 0 <= age <= window or ts >= tables.cells[place].end:
            continue
        before = store.totals[at, slot]
        after = _derived_total(state, at, slot, number, row.value) if is_derived else before + amount
        store.totals[at, slot] = after
        old, new, prior = min(before, ceiling), min(after, ceiling), min(store.priors[at, slot], ceiling)
        _queue(state, place, slot, key, prior, old, new)
        if state.tally.pairs.shape[1] and old != new and tables.slots[experiment, slot].is_paired:
            _count_pairs(state, at, slot, old, -1)
            _count_pairs(state, at, slot, new, 1)
    return is_past


@inlined
def _queue(state: State, cell: int, slot: int, unit: int, prior: float, old: float, new: float) -> None:
    place = cell * state.tally.sums.shape[1] + slot
    queue_move(state.tables, state.tally, state.moves, place, unit, prior, old, new)


@inlined
def _ceiling(state: State, experiment: int, slot: int) -> float:
    return float(state.tables.measures[state.tables.slots[experiment, slot].measure].ceiling)


@outlined
def _count_pairs(state: State, index: int, slot: int, total: float, sign: int) -> None:
    """Count the ratios that use `slot` as if it held `total`, or every ratio as it stands if `slot` is -1."""
    place = state.units.enrolments[index].cell
    cell = state.tables.cells[place]
    experiment = state.tables.experiments[cell.experiment]
    for number in range(experiment.first_pair, experiment.end_pair):
        pair = state.tables.pairs[number]
        if slot < 0 or slot == pair.x or slot == pair.y:
            x = min(state.units.totals[index, pair.x], _ceiling(state, cell.experiment, pair.x))
            y = min(state.units.totals[index, pair.y], _ceiling(state, cell.experiment, pair.y))
            x, y = total if slot == pair.x else x, total if slot == pair.y else y
            add_pair(state.tally.pairs[place, number - experiment.first_pair], x, y, sign)
            if pair.histogram >= 0:
                bucket = place_on_axis(x, pair.x_size) * pair.y_size + place_on_axis(y, pair.y_size)
                state.tally.bins[cell.first_bin + pair.histogram + bucket] += sign


@inner
def count_slot(state: State, unit: Record, index: int, slot: int, sign: int) -> None:
    place = state.units.enrolments[index].cell
    cell, sums = state.tables.cells[place], state.tally.sums[place, slot]
    ceiling = _ceiling(state, cell.experiment, slot)
    total, prior = min(state.units.totals[index, slot], ceiling), min(state.units.priors[index, slot], ceiling)
    sums.p += sign * prior
    sums.pp += sign * prior * prior
    sums.ppp += sign * prior * prior * prior
    if total != 0:
        _queue(state, place, slot, unit.key, prior, total * (sign < 0), total * (sign > 0))


@inner
def count_enrolment(state: State, unit: Record, index: int, sign: int) -> None:
    """Add an enrolment to its cell's statistics, or take it out."""
    enrolment, tally = state.units.enrolments[index], state.tally
    if unit.burst == EXCLUDED:
        tally.excluded[enrolment.cell] += sign
        return
    tally.units[enrolment.cell] += sign
    tally.detail_units[enrolment.cell] += sign
    tally.contaminated[enrolment.cell] += sign * enrolment.contaminated
    seconds = (enrolment.since - TIME_ORIGIN) / SECOND
    tally.times[enrolment.cell, 0] += sign * seconds
    tally.times[enrolment.cell, 1] += sign * seconds * seconds
    experiment = state.tables.experiments[state.tables.cells[enrolment.cell].experiment]
    if unit.first_track >= 0:
        for slot in range(experiment.slots):
            count_slot(state, unit, index, slot, sign)
    if experiment.end_pair > experiment.first_pair:
        _count_pairs(state, index, -1, 0.0, sign)
    count_in_windows(state, unit, enrolment, sign)


@kernel
def count_units(state: State, units: Array) -> None:
    for unit in units:
        for index in range(unit.block, unit.block + unit.enrolments):
            count_enrolment(state, unit, index, 1)
    apply_moves(state.tables, state.tally, state.moves)
