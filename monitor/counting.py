"""Keep the tally equal to the enrolments' totals, as events change those and as enrolments come and go."""

from monitor.buckets import bucket_of, place_on_axis
from monitor.compiled import Array, Record, inlined, inner, kernel, unsigned
from monitor.measures import TAIL, WEIGHTED
from monitor.quantiles import add_value
from monitor.quantities import SECOND
from monitor.state import State
from monitor.tally import TIME_ORIGIN, add_pair, central_sums, move_total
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


@inlined
def count_event(state: State, unit: Record, index: int, slot: int, measure: Record, value: float) -> None:
    """Add an event to one total of one enrolment."""
    at, column = unsigned(index), unsigned(slot)
    place = unsigned(state.units.enrolments[at].cell)
    cell, before = state.tables.cells[place], state.units.totals[at, column]
    if measure.kind < TAIL:
        after = before + amount_of(measure.kind, value)
    elif measure.kind == WEIGHTED:
        after = weighted_total(state, state.units.totals, index, cell.experiment, measure)
    else:
        after = before + count_value(state, cell, slot, value, measure.q)
    state.units.totals[at, column] = after
    old, new = min(before, measure.ceiling), min(after, measure.ceiling)
    if old == new:
        return
    about, prior = state.tables.slots[unsigned(cell.experiment), column], state.units.priors[at, column]
    move_total(state.tally.sums[place, column], unit.key, min(prior, measure.ceiling), old, new)
    _move_in_histogram(state, cell, about, old, new)
    if about.is_paired:
        _count_pairs(state, index, slot, old, -1)
        _count_pairs(state, index, slot, new, 1)
    if abs(new) < abs(old):
        _check_precision(state, state.tally.sums[place, column], old)


@inlined
def _move_in_histogram(state: State, cell: Record, slot: Record, old: float, new: float) -> None:
    if slot.histogram >= 0:
        first, was_counted, is_counted = cell.first_bin + slot.histogram, int(old != 0), int(new != 0)
        state.tally.bins[unsigned(first + bucket_of(old + (1 - was_counted)))] -= was_counted
        state.tally.bins[unsigned(first + bucket_of(new + (1 - is_counted)))] += is_counted


@inner
def _check_precision(state: State, sums: Record, removed: float) -> None:
    """A total that dwarfed all the others leaves a rounding error that does too."""
    if sums.nonzero and removed * removed > 1e6 * central_sums(sums, sums.nonzero, 0.0)[0]:
        state.signals[0].sums_spoiled = 1


@inlined
def _ceiling(state: State, experiment: int, slot: int) -> float:
    return float(state.tables.measures[state.tables.slots[experiment, slot].measure].ceiling)


@inner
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
        old, new = (0.0, total) if sign > 0 else (total, 0.0)
        move_total(sums, unit.key, prior, old, new)
        _move_in_histogram(state, cell, state.tables.slots[cell.experiment, slot], old, new)
        if sign < 0:
            _check_precision(state, sums, total)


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
def count_everyone(state: State) -> None:
    for unit in state.units.table:
        for index in range(unit.block, unit.block + unit.enrolments):
            count_enrolment(state, unit, index, 1)
