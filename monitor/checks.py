"""The checks beside a guardrail's test: its absolute limit, Twyman's law, imbalance and outsized units."""

import math

from monitor.compiled import Record, inner
from monitor.findings import Findings
from monitor.levels import MIN_UNITS, Level, can_compare, level_of, log_beyond, log_gaussian_bets
from monitor.moments import score_priors
from monitor.proof import comparable_strata
from monitor.sample_ratio import treated_share
from monitor.scores import BET_LOG_WEIGHTS, BET_SIZES, begin_group, settle_bets
from monitor.tables import CONTROL, GUARDRAIL, STRATA
from monitor.tally import Tally, central_sums, grand_total

OUTLIER_FACTOR = 100  # times the mean of the other non-zero totals
OUTLIER_SHARE = 0.2  # of the metric's whole total
_OTHERS_FOR_A_SCALE = 10


@inner
def weigh_checks(findings: Findings, tally: Tally, stage: Record, test: Record, harm: Record, found: Record) -> None:
    reading = findings.tables.readings[test.plain]
    if not math.isnan(test.limit):
        everyone = (1 << STRATA) - 1
        level = level_of(tally, stage, reading, test.arm, everyone)
        found.level, found.log_limit = level.mean, _log_past_limit(level, test, test.side)
        found.log_control_within = _log_past_limit(level_of(tally, stage, reading, CONTROL, everyone), test, -test.side)
    found.outlier_share = 0.0
    if reading.values < 0:
        _find_outlier(tally, stage, reading.x, test.is_whole, found)
    if reading.y >= 0:
        _find_outlier(tally, stage, reading.y, test.is_whole, found)
    if test.role == GUARDRAIL:
        _weigh_twyman(findings, tally, stage, test, harm, found)
        _weigh_imbalance(findings, tally, stage, test, found)


@inner
def _log_past_limit(level: Level, test: Record, side: float) -> float:
    if not (level.units >= MIN_UNITS and level.squares >= 0):
        return -math.inf
    variance = level.squares / (level.units - 1)
    if 0 <= level.mean < test.limit:
        # A rare or long-tailed metric that runs low shows too little variance as well.
        if level.mean == 0:
            variance = test.limit if test.is_whole else math.inf
        else:
            variance *= test.limit / level.mean if test.is_whole else (test.limit / level.mean) ** 2
            if variance > level.units * test.limit * test.limit / 10 and not test.is_whole:
                return -math.inf
    gap, scale = side * (level.mean - test.limit), abs(test.limit) or math.sqrt(variance)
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
