"""The checks beside a guardrail's test: its absolute limit, Twyman's law, imbalance and outsized units."""

import math

from monitor.compiled import Record, inner
from monitor.feeds import is_heard
from monitor.findings import Findings
from monitor.lanes import LANES
from monitor.levels import MIN_UNITS, Level, can_compare, level_of, log_beyond, log_gaussian_bets
from monitor.moments import score_priors
from monitor.proof import comparable_strata
from monitor.quantiles import count_up_to
from monitor.sample_ratio import treated_share
from monitor.scores import BET_LOG_WEIGHTS, BET_SIZES, begin_group, settle_bets
from monitor.tables import CONTROL, GUARDRAIL, STRATA
from monitor.tally import TOTAL_BEGAN, Tally, central_sums, grand_total
from monitor.window_budget import age_of
from monitor.windows import first_row

OUTLIER_FACTOR = 100  # times the mean of the other non-zero totals
OUTLIER_SHARE = 0.2  # of the metric's whole total
_OTHERS_FOR_A_SCALE = 10
_HALF_A_BUCKET = 1 / 64  # by which a quantile may be off
_UNITS_TO_EXPECT_AN_EVENT = 10_000


@inner
def weigh_checks(findings: Findings, tally: Tally, index: int, number: int) -> None:
    stage, test = findings.tables.stages[index], findings.tables.tests[number]
    harm, found = findings.harms[number], findings.checks[number]
    reading = findings.tables.readings[test.plain]
    # A total that an edit added lacks what units did before, which only a ratio's other side can make up for.
    lacks_x = tally.began[index, reading.x, TOTAL_BEGAN] > 0
    lacks_y = reading.y >= 0 and tally.began[index, reading.y, TOTAL_BEGAN] > 0
    if not math.isnan(test.limit) and (lacks_x == lacks_y or lacks_x == (test.side > 0)):
        everyone = (1 << STRATA) - 1
        level = level_of(tally, stage, reading, test.arm, everyone)
        # A floor is for units that have had their time, and the others may still be at 0.
        is_of_one_event = reading.y >= 0 and test.end_need == test.first_need + 1
        is_floor = test.side < 0 and test.limit > 0 and not is_of_one_event
        limit = test.limit * (_mature_share(findings, tally, stage, test) if is_floor else 1.0)
        if reading.values >= 0:
            limit += test.side * _HALF_A_BUCKET * abs(limit)
        found.level, found.log_limit = level.mean, _log_past_limit(level, test, limit, test.side)
        control = level_of(tally, stage, reading, CONTROL, everyone)
        found.log_control_within = _log_past_limit(control, test, limit, -test.side)
    found.is_unheard = False
    if not (lacks_x or lacks_y or is_heard(findings.tables, tally, index, number)):
        units = count_up_to(tally.units[stage.first_cell :], stage.strata * stage.arms)
        found.is_unheard = units * _mature_share(findings, tally, stage, test) >= _UNITS_TO_EXPECT_AN_EVENT
    found.outlier_share = 0.0
    if reading.values < 0:
        _find_outlier(tally, stage, reading.x, test.is_whole, found)
    if reading.y >= 0:
        _find_outlier(tally, stage, reading.y, test.is_whole, found)
    if test.role == GUARDRAIL:
        _weigh_twyman(findings, tally, stage, test, harm, found)
        _weigh_imbalance(findings, tally, stage, test, found)


@inner
def _mature_share(findings: Findings, tally: Tally, stage: Record, test: Record) -> float:
    """At most the share of the stage's units that enrolled over `maturity` ago."""
    share = 0.0
    for lane in range(LANES):
        units = young = 0.0
        for cell in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms):
            units += tally.detail_units[cell]
            young += tally.windows[first_row(findings.tables, tally, cell), lane]
        if units and age_of(tally, lane) > test.maturity:
            share = max(share, 1 - young / units)
    return share


@inner
def _log_past_limit(level: Level, test: Record, limit: float, side: float) -> float:
    if not (level.units >= MIN_UNITS and level.squares >= 0):
        return -math.inf
    variance = level.squares / (level.units - 1)
    if 0 <= level.mean < limit:
        # A rare or long-tailed metric that runs low shows too little variance as well.
        if level.mean == 0:
            variance = limit if test.is_whole else math.inf
        else:
            variance *= limit / level.mean if test.is_whole else (limit / level.mean) ** 2
            if variance > level.units * limit * limit / 10 and not test.is_whole:
                return -math.inf
    gap, scale = side * (level.mean - limit), abs(limit) or math.sqrt(variance)
    variance = max(variance, 1e-12 * level.mean * level.mean) / level.units
    return log_gaussian_bets(gap, variance, scale, BET_SIZES, BET_LOG_WEIGHTS)


@inner
def _find_outlier(tally: Tally, stage: Record, slot: int, is_whole: bool, found: Record) -> None:
    total, nonzero, top = 0.0, 0.0, stage.first_cell
    for cell in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms):
        total, nonzero = total + abs(grand_total(tally.sums[cell, slot])), nonzero + tally.sums[cell, slot].nonzero
        top = cell if tally.sums[cell, slot].largest > tally.sums[top, slot].largest else top
    sums = tally.sums[top, slot]
    # `largest` is a record, which outlives a refund.
    is_current = sums.largest * sums.largest <= 1.001 * central_sums(sums, sums.nonzero, 0.0)[0]
    if is_current and sums.largest >= max(OUTLIER_SHARE, found.outlier_share) * total:
        typical = (total - sums.largest) / (nonzero - 1) if nonzero > _OTHERS_FOR_A_SCALE else math.nan
        if sums.largest >= OUTLIER_FACTOR * (10.0 if is_whole and math.isnan(typical) else typical) > 0:
            found.outlier_unit, found.outlier_arm = sums.largest_unit, (top - stage.first_cell) % stage.arms
            found.outlier_total, found.outlier_share = sums.largest, sums.largest / total


@inner
def _weigh_twyman(findings: Findings, tally: Tally, stage: Record, test: Record, harm: Record, found: Record) -> None:
    """That the treatment is better by more than the plan finds believable."""
    factor, found.log_twyman = 1 + findings.tables.experiments[stage.experiment].twyman, -math.inf
    if harm.plain_ratio > factor if test.tested_side < 0 else harm.plain_ratio < 1 / factor:
        reading, strata = (
            findings.tables.readings[test.plain],
            comparable_strata(findings.tables, tally, stage, test.arm),
        )
        control = level_of(tally, stage, reading, CONTROL, strata)
        treated = level_of(tally, stage, reading, test.arm, strata)
        if can_compare(control, treated):
            ratio, found.improved_ratio = factor if test.side < 0 else 1 / factor, treated.mean / control.mean
            found.log_twyman = log_beyond(control, treated, ratio, -test.side, 1.0, BET_SIZES, BET_LOG_WEIGHTS)


@inner
def _weigh_imbalance(findings: Findings, tally: Tally, stage: Record, test: Record, found: Record) -> None:
    tables, scores, reading = findings.tables, findings.scores, findings.tables.readings[test.tested]
    found.log_imbalance = -math.inf
    for side in (-1.0, 1.0):
        if reading.pair < 0 and tables.slots[stage.experiment, reading.x].has_prior:
            for stratum in range(stage.strata):
                control = stage.first_cell + stratum * stage.arms
                begin_group(scores.groups[stratum], treated_share(tables, tally.units, control, control + test.arm))
                if scores.groups[stratum].share:
                    score_priors(tally, control, reading.x, test, side, scores, stratum)
            _, evidence, control_level, treated_level = settle_bets(scores, stage.strata)
            found.log_imbalance, found.prior_ratio = max(found.log_imbalance, evidence), treated_level / control_level
