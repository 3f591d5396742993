"""The abort test in recent windows, for harm that starts late.

Every enrolled unit takes part, with a total of 0 if it was idle. Among so many windows one would soon
overstate a tolerated harm, so here the harm must be established *beyond* the tolerance.
"""

import math

from monitor.ages import age_margin
from monitor.compiled import Record, inner
from monitor.findings import Findings, has_lasted
from monitor.harm import worse_by
from monitor.lanes import LANES, any_positive, at_most, larger, load
from monitor.moments import score_ratio
from monitor.quantiles import quantile, share_below
from monitor.sample_ratio import fits_share, planned_share, treated_share
from monitor.scores import begin_group, bound_tail, dangerous_sign, put_two_bins, set_levels, settle_bets
from monitor.tables import SETTLING
from monitor.tally import MOMENTS, XX, XXX, XY, YY, Tally, X, Y
from monitor.window_budget import age_of, enclosing_lane, in_flight_share, is_swamped, log_window_share
from monitor.windows import first_row

_SCREEN_Z = 3.0  # no window's bar can be passed from below this


@inner
def weigh_late_harm(findings: Findings, tally: Tally, index: int, test: Record, found: Record) -> None:
    stage, reading = findings.tables.stages[index], findings.tables.readings[test.tested]
    found.log_evidence = found.log_steady = -math.inf
    for lane in range(LANES if tally.opened[index] and _is_suspect(findings, tally, index, test) else 0):
        if tally.window_starts[0, lane] <= tally.opened[index] or is_swamped(tally, lane):
            continue
        wider = enclosing_lane(tally, lane) if findings.look[0].patience else -1
        wider_score = _score_window(findings, tally, stage, test, wider) if wider >= 0 else math.inf
        if not 0 < _score_window(findings, tally, stage, test, lane) <= 2 * wider_score:
            continue
        margin = _tolerated_change(tally, stage, test, reading) + in_flight_share(findings, tally, lane)
        for group in findings.scores.groups[: stage.strata]:
            group.margin += margin
        evidence, steady, control, treated = settle_bets(findings.scores, stage.strata)
        share = log_window_share(tally, index, lane)
        found.log_steady = max(found.log_steady, steady + share)
        if evidence + share > found.log_evidence:
            found.log_evidence, found.since = evidence + share, tally.window_starts[0, lane]
            found.control, found.treated = control, treated
    found.is_established = has_lasted(findings, found, found.log_evidence >= test.bar)
    found.is_steady = found.log_steady >= test.bar
    found.worse_by = worse_by(test.side, found.control, found.treated)
    if found.is_established and reading.values >= 0:
        estimate = _quantile_worse_by(tally, stage, reading, found)
        found.worse_by = estimate if estimate > test.tolerance else test.tolerance + 1e-9  # as has been established


@inner
def _is_suspect(findings: Findings, tally: Tally, index: int, test: Record) -> bool:
    """A z-test of all the windows at once."""
    tables, stage, rows = findings.tables, findings.tables.stages[index], tally.windows
    score = variance = at_most(1, 0)
    for control in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms, stage.arms):
        treated = control + test.arm
        share = treated_share(tables, tally.detail_units, control, treated)
        if not share:
            continue
        first, second = first_row(tables, tally, control) + test.recent, first_row(tables, tally, treated) + test.recent
        x = load(rows, first + X) + load(rows, second + X)
        xx = x if test.is_binary else load(rows, first + XX) + load(rows, second + XX)
        if tables.readings[test.tested].pair < 0:
            mean = x * (1 / (tally.detail_units[control] + tally.detail_units[treated]))
            score += load(rows, second + X) - tally.detail_units[treated] * mean
            variance += share * (1 - share) * (xx - x * mean)
        else:
            ratio = x / larger(load(rows, first + Y) + load(rows, second + Y), 1e-300)
            xy, yy = load(rows, first + XY) + load(rows, second + XY), load(rows, first + YY) + load(rows, second + YY)
            score += load(rows, second + X) - ratio * load(rows, second + Y)
            variance += share * (1 - share) * (xx - ratio * (2 * xy - ratio * yy))
    harm = larger(test.tested_side * score, 0) * at_most(tally.opened[index] + 1, load(tally.window_starts, 0))
    return any_positive(harm * harm - _SCREEN_Z**2 * larger(variance, 0))


@inner
def _score_window(findings: Findings, tally: Tally, stage: Record, test: Record, lane: int) -> float:
    """Fill in the scores of one window. Returns the treated units' total."""
    tables, scores, total = findings.tables, findings.scores, 0.0
    is_ratio = tables.readings[test.tested].pair >= 0
    for stratum in range(stage.strata):
        control, group = stage.first_cell + stratum * stage.arms, scores.groups[stratum]
        begin_group(group, treated_share(tables, tally.detail_units, control, control + test.arm))
        if not group.share:
            continue
        group.margin = age_margin(findings, tally, stage, test, control, age_of(tally, lane))
        for arm in range(2):
            first = tables.cells[control + arm * test.arm].first_window_row + test.recent
            for moment in range(MOMENTS if is_ratio else XXX + 1 if _has_cubes(test) else XX + 1):
                findings.moments[arm, moment] = tally.windows[first + (X if test.is_binary else moment), lane]
        units = float(tally.detail_units[control] + tally.detail_units[control + test.arm])
        share = _cautious_share(findings, tally, control, test, lane)
        if share != tally.detail_units[control + test.arm] / units:
            group.share = share
        if not 0 < share < 1:
            continue
        if is_ratio:
            is_signed = not test.is_whole and tables.readings[test.tested].values < 0
            score_ratio(findings.moments[0], findings.moments[1], units, test.tested_side, is_signed, scores, stratum)
        else:
            _score_totals(findings, test, units, share * units, stratum)
        total += group.treated_score if group.size else 0.0
    return total


@inner
def _has_cubes(test: Record) -> bool:
    return bool(test.is_whole and test.tested_side > 0)


@inner
def _cautious_share(findings: Findings, tally: Tally, control: int, test: Record, lane: int) -> float:
    """The treated share of the window's traffic. Where units went missing, the one that shows least harm."""
    tables, treated = findings.tables, control + test.arm
    units = float(tally.detail_units[control] + tally.detail_units[treated])
    share, planned = tally.detail_units[treated] / units, planned_share(tables, control, treated)
    joined = tally.windows[tables.cells[treated].first_window_row, lane]
    all_joined = joined + tally.windows[tables.cells[control].first_window_row, lane]
    cautious, side = share, test.tested_side
    if not fits_share(joined, all_joined, share):
        cautious = side * max(side * cautious, side * joined / all_joined)
    if tables.cells[control].stratum < SETTLING and not fits_share(share * units, units, planned):
        cautious = side * max(side * cautious, side * planned)
    return float(cautious)


@inner
def _score_totals(findings: Findings, test: Record, units: float, treated_units: float, stratum: int) -> None:
    first, second, group = findings.moments[0], findings.moments[1], findings.scores.groups[stratum]
    set_levels(group, first[X], units - treated_units, second[X], treated_units)
    total, squares, side = first[X] + second[X], first[XX] + second[XX], test.tested_side
    mean = total / units
    spread = max(squares - total * mean, 1e-6 * squares)  # tracks have seven digits
    if spread > 0:
        skew = 1 - 2 * mean if test.is_binary else min(spread / abs(total), math.sqrt(spread))
        put_two_bins(findings.scores, stratum, units, spread / units, side * skew, 0.0, True)
        if not test.is_binary:
            tail = math.inf  # a sum may hold refunds of any size
            if test.is_whole and side * dangerous_sign(group) < 0:
                tail = mean * min(spread, total * mean)  # a count is at most its mean below it
            elif _has_cubes(test):
                tail = first[XXX] + second[XXX] - mean * (2 * squares - total * mean)
            bound_tail(group, tail, spread)
        group.treated_score = side * (second[X] - treated_units * mean)


@inner
def _tolerated_change(tally: Tally, stage: Record, test: Record, reading: Record) -> float:
    """The tolerance; for a quantile, what scaling every value by that much does to its tail."""
    if reading.values < 0 or not test.tolerance:
        return float(test.tolerance)
    values = tally.values[stage.first_values + stage.arms * reading.values]
    below = share_below(values, quantile(values, reading.q) / max(1 + test.side * test.tolerance, 1e-9))
    return float(abs(below - reading.q) / min(reading.q, 1 - reading.q))


@inner
def _quantile_worse_by(tally: Tally, stage: Record, reading: Record, found: Record) -> float:
    """From two shares in the tail, as if the treatment scaled every value. It can only understate."""
    values = tally.values[stage.first_values + stage.arms * reading.values]
    control, treated = min(max(found.control, 1e-4), 1 - 1e-4), min(max(found.treated, 1e-4), 1 - 1e-4)
    if reading.q >= 0.5:
        control, treated = 1 - control, 1 - treated
    return abs(quantile(values, control) / quantile(values, treated) - 1)
