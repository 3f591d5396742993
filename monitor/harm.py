"""The abort test over a whole stage: which scores a metric bets on, and how their evidence combines."""

import math

from monitor.ages import age_margin
from monitor.capped import score_capped
from monitor.compiled import Array, Record, inner
from monitor.cut_margin import cut_margin
from monitor.findings import ADJUSTED, CAPPED, PLAIN, Findings, has_lasted
from monitor.moments import adjust_by_priors, score_ratio, score_totals
from monitor.quantiles import quantile
from monitor.sample_ratio import fits_share, planned_share, treated_share
from monitor.scores import begin_group, log_add, settle_bets
from monitor.tables import CAP_ABORTS, NO_CAP
from monitor.tally import Tally
from monitor.window_budget import LOG_STAGE_SHARE

# The plain test keeps a share, so that history which was treated after all can delay an abort but not hide harm.
_ADJUSTED_SHARE = 0.9


@inner
def worse_by(side: float, control: float, treated: float) -> float:
    """Relative to the control; negative when the treatment is better."""
    return side * (treated - control) / abs(control) if treated != control else 0.0


@inner
def _mix(found: Record, method: int, share: float, bets: tuple[float, float, float, float]) -> None:
    """Give `share` of the stake to other bets. The estimate comes from those that won most."""
    evidence, steady, control, treated = bets
    kept, given = math.log(1 - share), math.log(share)
    if evidence + given > found.log_evidence + kept:
        found.method, found.control, found.treated = method, control, treated
    found.log_evidence = log_add(found.log_evidence + kept, evidence + given)
    found.log_steady = log_add(found.log_steady + kept, steady + given)


@inner
def _begin_stratum(
    findings: Findings, tally: Tally, units: Array, stage: Record, test: Record, stratum: int, margin: float
) -> None:
    control, group = stage.first_cell + stratum * stage.arms, findings.scores.groups[stratum]
    begin_group(group, treated_share(findings.tables, units, control, control + test.arm))
    if group.share:
        group.margin = margin + age_margin(findings, tally, stage, test, control, math.inf)


@inner
def _place_bets(findings: Findings, tally: Tally, stage: Record, test: Record, margin: float, found: Record) -> None:
    tables, scores, reading = findings.tables, findings.scores, findings.tables.readings[test.tested]
    for stratum in range(stage.strata):
        control = stage.first_cell + stratum * stage.arms
        _begin_stratum(findings, tally, tally.units, stage, test, stratum, margin)
        if scores.groups[stratum].share and reading.pair < 0:
            score_totals(tally, control, reading.x, test, scores, stratum)
        elif scores.groups[stratum].share:
            first, second = tally.pairs[control, reading.pair], tally.pairs[control + test.arm, reading.pair]
            units = float(tally.units[control] + tally.units[control + test.arm])
            negative = 0.0
            for cell in (control, control + test.arm):
                negative += tally.sums[cell, reading.x].negative + tally.sums[cell, reading.y].negative
            score_ratio(first, second, units, test.tested_side, negative > 0, scores, stratum)
    found.log_evidence, found.log_steady, found.control, found.treated = settle_bets(scores, stage.strata)
    found.method, found.log_typical, found.plain_ratio = PLAIN, -math.inf, found.treated / found.control

    is_adjusted = False
    if reading.pair < 0 and tables.slots[stage.experiment, reading.x].has_prior:
        for stratum in range(stage.strata):
            control = stage.first_cell + stratum * stage.arms
            is_adjusted |= adjust_by_priors(tally, control, reading.x, test, scores, stratum)
    if is_adjusted:
        _mix(found, ADJUSTED, _ADJUSTED_SHARE, settle_bets(scores, stage.strata))

    if test.capping != NO_CAP:
        for stratum in range(stage.strata):
            control = stage.first_cell + stratum * stage.arms
            _begin_stratum(findings, tally, tally.detail_units, stage, test, stratum, margin)
            if scores.groups[stratum].share:
                score_capped(tables, tally, control, test, scores, stratum)
        bets = settle_bets(scores, stage.strata)
        if test.capping == CAP_ABORTS:
            _mix(found, CAPPED, 0.5, bets)
        else:
            found.log_typical, found.typical_worse_by = bets[0], worse_by(test.side, bets[2], bets[3])
    if test.recent >= 0:
        found.log_evidence += LOG_STAGE_SHARE
        found.log_steady += LOG_STAGE_SHARE


@inner
def weigh_harm(findings: Findings, tally: Tally, stage: Record, test: Record, found: Record) -> None:
    reading = findings.tables.readings[test.tested]
    _place_bets(findings, tally, stage, test, 0.0, found)
    if reading.values >= 0 and found.log_evidence > 0:
        _place_bets(findings, tally, stage, test, cut_margin(tally, stage, test, reading), found)
    is_seen = max(found.log_evidence, found.log_typical) >= test.bar
    if not has_lasted(findings, found, is_seen) and is_seen and _arrives_unevenly(findings, tally, stage, test):
        found.log_evidence = found.log_steady = found.log_typical = 0.0
    found.is_established, found.is_steady = found.log_evidence >= test.bar, found.log_steady >= test.bar
    if reading.values >= 0 and is_seen:
        row = stage.first_values + stage.arms * reading.values
        found.control = quantile(tally.values[row], reading.q)
        found.treated = quantile(tally.values[row + test.arm], reading.q)
    found.worse_by = worse_by(test.side, found.control, found.treated)


@inner
def _arrives_unevenly(findings: Findings, tally: Tally, stage: Record, test: Record) -> bool:
    """An arm whose exposures are read first has units whose events have not been, and looks harmed."""
    for stratum in range(stage.strata):
        control = stage.first_cell + stratum * stage.arms
        treated = control + test.arm
        fresh = float(max(0, tally.units[treated] - findings.earlier_units[treated]))
        all_fresh = fresh + max(0, tally.units[control] - findings.earlier_units[control])
        if not fits_share(fresh, all_fresh, planned_share(findings.tables, control, treated)):
            return True
    return False
