"""Whether both arms have lately become much worse than they were, which no comparison of arms can show.

Time is not randomised, so this is a heuristic with a high bar, and it only ever asks for a person.
"""

import math

from monitor.compiled import Record, inner
from monitor.findings import Findings
from monitor.lanes import LANES
from monitor.quantities import SECOND
from monitor.tally import XX, YY, Tally, X, Y
from monitor.window_budget import age_of
from monitor.windows import first_row

DEGRADED_Z = 5.0
_SHORTEST = 60  # seconds; below that, a scheduled job looks like an outage
_ENOUGH_NEWCOMERS = 30
_JOINED = 0  # the row that counts units


@inner
def weigh_own_past(findings: Findings, tally: Tally, index: int, test: Record, found: Record) -> None:
    tables, stage, starts = findings.tables, findings.tables.stages[index], tally.window_starts[0]
    # Events that trail their exposures rise from nothing as a stage begins.
    earliest, found.past_z = tally.opened[index] + 2 * tables.rules[0].lateness // SECOND, 0.0
    for lane in range(LANES if tally.opened[index] and test.trend >= 0 else 0):
        if starts[lane] < earliest or age_of(tally, lane) < _SHORTEST:
            continue
        for longer in range(LANES):
            if age_of(tally, longer) < 2 * age_of(tally, lane):
                continue
            z, ratio = _compare(findings, tally, index, test, lane, longer, 1 | 1 << test.arm)
            if z > found.past_z:
                # An arm that degrades alone is for the comparison of arms to find.
                for arms in (1, 1 << test.arm):
                    own_ratio = _compare(findings, tally, index, test, lane, longer, arms)[1]
                    if own_ratio < math.sqrt(1 + tables.experiments[stage.experiment].degradation):
                        z = 0.0
            if z > found.past_z:
                found.past_z, found.past_ratio, found.past_since = z, ratio, starts[lane]


@inner
def _pool(findings: Findings, tally: Tally, stage: Record, arms: int, row: int, lane: int) -> float:
    """One of the window sums, over all strata of the arms whose bits are set."""
    total = 0.0
    for cell in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms):
        if arms >> findings.tables.cells[cell].arm & 1:
            total += tally.windows[first_row(findings.tables, tally, cell) + row, lane]
    return total


@inner
def _compare(
    findings: Findings, tally: Tally, index: int, test: Record, lane: int, longer: int, arms: int
) -> tuple[float, float]:
    """A window against the rest of a longer one: a z for the plan's `degradation`, and how many times worse."""
    tables, stage, side = findings.tables, findings.tables.stages[index], test.tested_side
    reading, factor = tables.readings[test.plain], 1 + tables.experiments[stage.experiment].degradation
    recent = _pool(findings, tally, stage, arms, test.trend + X, lane)
    past = _pool(findings, tally, stage, arms, test.trend + X, longer) - recent
    clump = _pool(findings, tally, stage, arms, test.trend + XX, lane if side > 0 else longer)
    clump /= recent if side > 0 else recent + past  # what a typical event's unit adds up to

    if reading.pair >= 0:
        base = _pool(findings, tally, stage, arms, test.trend + Y, lane)
        past_base = _pool(findings, tally, stage, arms, test.trend + Y, longer) - base
        if not (base > 0 and past_base > 0):
            return 0.0, math.nan
        if reading.values >= 0:
            # A tail doubles long before its quantile does. Odds, since a median's tail cannot quadruple.
            base, past_base, factor = max(base - recent, 1.0), max(past_base - past, 1.0), factor * factor
        scale = base / past_base
        # A few heavy users in the denominator make it as uncertain as they do the numerator.
        heavy = _pool(findings, tally, stage, arms, test.trend + YY, longer if side > 0 else lane)
        clump += (recent + past) / (base + past_base) * heavy / (base + past_base if side > 0 else base)
    else:
        scale = _traffic_ratio(findings, tally, index, lane, longer, arms, side)
    if not (min(recent, past) >= 0 and recent + past > 0 and scale > 0):
        return 0.0, math.nan
    tolerated = scale * (factor if side > 0 else 1 / factor)
    share = tolerated / (1 + tolerated)
    # By the likelihood ratio, since a normal approximation makes an outage of one rare event.
    deviance = _log_ratio(recent, share * (recent + past)) + _log_ratio(past, (1 - share) * (recent + past))
    z = math.copysign(math.sqrt(2 * max(0.0, deviance) / clump), side * (recent - share * (recent + past)))
    ratio = recent / (scale * past)
    return z, ratio if side > 0 else 1 / ratio


@inner
def _log_ratio(seen: float, expected: float) -> float:
    return seen * math.log(seen / expected) if seen else 0.0


@inner
def _traffic_ratio(
    findings: Findings, tally: Tally, index: int, lane: int, longer: int, arms: int, side: float
) -> float:
    """Recent traffic over past traffic: by time, newcomers or enrolled units, whichever explains the most."""
    stage, starts = findings.tables.stages[index], tally.window_starts[0]
    joined = _pool(findings, tally, stage, arms, _JOINED, lane)
    past_joined, units = _pool(findings, tally, stage, arms, _JOINED, longer) - joined, 0.0
    if past_joined < _ENOUGH_NEWCOMERS:
        return math.nan
    for cell in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms):
        units += tally.detail_units[cell] * (arms >> findings.tables.cells[cell].arm & 1)
    by_time = age_of(tally, lane) / (starts[lane] - starts[longer])
    by_stage_time = age_of(tally, lane) / (starts[lane] - max(starts[longer], tally.opened[index]))
    by_units = by_stage_time * (units - joined / 2) / (units - joined - past_joined / 2)
    if side > 0:
        return float(max(by_units, joined / past_joined))
    return float(min(by_time, joined / past_joined))
