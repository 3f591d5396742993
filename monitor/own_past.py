"""Whether both arms have lately become much worse than they were, which no comparison of arms can show.

Time is not randomised, so this is a heuristic with a high bar, and it only ever asks for a person.
"""

import math

from monitor.compiled import Array, Record, inner
from monitor.findings import JOINED, POOLED_ROWS, UNITS, Findings
from monitor.lanes import LANES, at_most, load, store
from monitor.levels import can_compare, gap_variance, level_of
from monitor.quantities import SECOND
from monitor.sample_ratio import ENOUGH_NEWCOMERS
from monitor.tables import STRATA, UNCONTROLLED
from monitor.tally import WINDOWS_BEGAN, XX, YY, Tally, X, Y
from monitor.window_budget import JITTER, age_of
from monitor.windows import first_row

DEGRADED_Z = 5.0
_SHORTEST = 60  # seconds; below that, a scheduled job looks like an outage
_CONTROL, _TREATED, _BOTH = range(3)


@inner
def weigh_own_past(findings: Findings, tally: Tally, index: int, test: Record, found: Record) -> None:
    tables, stage, starts = findings.tables, findings.tables.stages[index], tally.window_starts[0]
    # Events that trail their exposures rise from nothing as a stage begins.
    earliest, found.past_z = tally.opened[index] + 2 * tables.rules[0].lateness // SECOND, 0.0
    if test.role == UNCONTROLLED:
        _weigh_last_stage(findings, tally, index, test, found)
    if not tally.opened[index] or test.trend < 0 or found.silent_feed >= 0 or tally.clock[0] < earliest:
        return
    _pool(findings, tally, stage, test)
    reading = tables.readings[test.plain]
    began = tally.began[index, reading.x, WINDOWS_BEGAN]
    if reading.y >= 0:
        began = max(began, tally.began[index, reading.y, WINDOWS_BEGAN])
    # Fewer events may only be late, and more per unit may be a batch.
    if test.tested_side < 0:
        shortest = max(_SHORTEST, 2 * found.longest_lull, test.maturity)
    else:
        shortest = max(_SHORTEST, 2 * found.longest_wait if reading.y < 0 else 0)
    for lane in range(LANES):
        if starts[lane] < earliest or age_of(tally, lane) < shortest or tally.displaced[lane] > JITTER:
            continue
        for longer in range(LANES):
            if age_of(tally, longer) < 2 * age_of(tally, lane) or starts[longer] <= began:
                continue
            z, ratio = _compare(findings, tally, index, test, lane, longer, _BOTH)
            if z > found.past_z:
                # An arm that degrades alone is for the comparison of arms to find.
                for arms in (_CONTROL, _TREATED):
                    own_ratio = _compare(findings, tally, index, test, lane, longer, arms)[1]
                    if own_ratio < math.sqrt(1 + tables.experiments[stage.experiment].degradation):
                        z = 0.0
            if z > found.past_z:
                found.past_z, found.past_ratio, found.past_since = z, ratio, starts[lane]


@inner
def _weigh_last_stage(findings: Findings, tally: Tally, index: int, test: Record, found: Record) -> None:
    """With no control, hold a rising ratio or quantile against the stage before. A mean would grow with time."""
    tables, stage, reading = findings.tables, findings.tables.stages[index], findings.tables.readings[test.plain]
    experiment, everyone = tables.experiments[stage.experiment], (1 << STRATA) - 1
    last = index - 1
    while last >= experiment.first_stage and tables.stages[last].start == stage.start:
        last -= 1  # it was skipped
    if last >= experiment.first_stage and reading.y >= 0 and test.side > 0:
        before = level_of(tally, tables.stages[last], reading, test.arm, everyone)
        now, factor = level_of(tally, stage, reading, test.arm, everyone), 1 + experiment.degradation
        if can_compare(before, now):
            found.past_z = max(0.0, (now.mean - factor * before.mean) / math.sqrt(gap_variance(before, now, factor)))
            found.past_ratio, found.past_since = now.mean / before.mean, stage.start // SECOND


@inner
def _pool(findings: Findings, tally: Tally, stage: Record, test: Record) -> None:
    """Add up the window sums over the strata, for each arm and for both."""
    is_ratio = findings.tables.readings[test.plain].pair >= 0
    for row in range(POOLED_ROWS):
        store(findings.pooled[_CONTROL], row, at_most(1, 0))
        store(findings.pooled[_TREATED], row, at_most(1, 0))
    for control in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms, stage.arms):
        for arms in (_CONTROL, _TREATED):
            cell, pooled = control + arms * test.arm, findings.pooled[arms]
            first = first_row(findings.tables, tally, cell)
            store(pooled, UNITS, load(pooled, UNITS) + tally.detail_units[cell])
            store(pooled, JOINED, load(pooled, JOINED) + load(tally.windows, first))
            for row in range(YY + 1 if is_ratio else XX + 1):
                store(pooled, row, load(pooled, row) + load(tally.windows, first + test.trend + row))
    for row in range(POOLED_ROWS):
        store(findings.pooled[_BOTH], row, load(findings.pooled[_CONTROL], row) + load(findings.pooled[_TREATED], row))


@inner
def _compare(
    findings: Findings, tally: Tally, index: int, test: Record, lane: int, longer: int, arms: int
) -> tuple[float, float]:
    """A window against the rest of a longer one: a z for the plan's `degradation`, and how many times worse."""
    tables, sums, side = findings.tables, findings.pooled[arms], test.tested_side
    reading, factor = tables.readings[test.plain], 1 + tables.experiments[tables.stages[index].experiment].degradation
    recent, past, clump = sums[X, lane], sums[X, longer] - sums[X, lane], 0.0
    if reading.pair >= 0:
        base, past_base = sums[Y, lane], sums[Y, longer] - sums[Y, lane]
        if not (base > 0 and past_base > 0):
            return 0.0, math.nan
        if reading.values >= 0:
            # A tail doubles long before its quantile does. Odds, since a median's tail cannot quadruple.
            base, past_base, factor = max(base - recent, 1.0), max(past_base - past, 1.0), factor * factor
        scale = base / past_base
        # A few heavy users in the denominator make it as uncertain as they do the numerator.
        heavy = sums[YY, longer] / (base + past_base) if side > 0 else sums[YY, lane] / base
        clump = (recent + past) / (base + past_base) * heavy
    else:
        scale = _traffic_ratio(sums, tally, index, lane, longer, side)
    if not (min(recent, past) >= 0 and recent + past > 0 and scale > 0):
        return 0.0, 1.0 if scale > 0 else math.nan
    ratio = recent / (scale * past) if side > 0 else scale * past / recent
    if ratio <= factor:
        return 0.0, ratio
    clump += sums[XX, lane] / recent if side > 0 else sums[XX, longer] / (recent + past)  # a typical event's unit
    tolerated = scale * (factor if side > 0 else 1 / factor)
    expected = (recent + past) * tolerated / (1 + tolerated)
    # By the likelihood ratio, since a normal approximation makes an outage of one rare event.
    deviance = _log_ratio(recent, expected) + _log_ratio(past, recent + past - expected)
    return math.sqrt(2 * max(0.0, deviance) / clump), ratio


@inner
def _log_ratio(seen: float, expected: float) -> float:
    return seen * math.log(seen / expected) if seen else 0.0


@inner
def _traffic_ratio(sums: Array, tally: Tally, index: int, lane: int, longer: int, side: float) -> float:
    """Recent traffic over past traffic: by time, newcomers or enrolled units, whichever explains the most."""
    starts, joined, units = tally.window_starts[0], sums[JOINED, lane], sums[UNITS, lane]
    past_joined = sums[JOINED, longer] - joined
    if past_joined < ENOUGH_NEWCOMERS:
        return math.nan
    if side < 0:
        return float(min(age_of(tally, lane) / (starts[lane] - starts[longer]), joined / past_joined))
    by_time = age_of(tally, lane) / (starts[lane] - max(starts[longer], tally.opened[index]))
    return float(max(by_time * (units - joined / 2) / (units - joined - past_joined / 2), joined / past_joined))
