"""Exact e-processes for shares: of units among arms, in a stage and in its windows. See docs/statistics.md."""

import math

import numpy as np

from monitor.compiled import Array, Record, inner
from monitor.findings import Findings, has_lasted
from monitor.lanes import LANES, any_positive, at_most, load
from monitor.scores import log_add
from monitor.tables import RETURNING, SETTLING, SETTLING_RETURNING, Tables
from monitor.tally import Tally
from monitor.window_budget import LOG_STAGE_SHARE, enclosing_lane, in_flight_share, log_window_share
from monitor.windows import first_row

_TILTS = 0.005 * 2.0 ** np.arange(10)
_LOG_WEIGHTS = np.log(np.array([4, 6, 6, 6, 4, 2, 1, 1, 1, 1]) / 64)  # for each sign
PLAUSIBLE_Z = 3.0
ENOUGH_NEWCOMERS = 30  # for a window to say anything about their pace or shares
STRAY_SHARE = 0.01


@inner
def _surplus_z(count: float, total: float, share: float) -> float:
    return (count - total * share) / math.sqrt(total * share * (1 - share)) if total > 0 else 0.0


@inner
def fits_share(count: float, total: float, share: float) -> bool:
    return abs(_surplus_z(count, total, share)) <= PLAUSIBLE_Z


@inner
def planned_share(tables: Tables, control: int, treated: int) -> float:
    return float(tables.cells[treated].weight / (tables.cells[control].weight + tables.cells[treated].weight))


@inner
def treated_share(tables: Tables, units: Array, control: int, treated: int) -> float:
    """The chance of being treated to test against, or 0 if the stratum gives no evidence."""
    if units[control] == 0 or units[treated] == 0:
        return 0.0
    total, planned = float(units[control] + units[treated]), planned_share(tables, control, treated)
    stratum, count = tables.cells[control].stratum, float(units[treated])
    if stratum < SETTLING and fits_share(count, total, planned):
        return planned
    # Returning units off their split are the mark of SDKs that log each variant once: mostly switchers.
    if stratum == RETURNING:
        return 0.0
    if stratum == SETTLING_RETURNING:
        old = tables.cells[treated].old_weight
        old /= old + tables.cells[control].old_weight or 1.0
        nearest = min(max(count / total, min(old, planned)), max(old, planned))
        if not fits_share(count, total, nearest):
            return 0.0
    # A wrong share misstates the variance, and would turn a sample ratio mismatch into a false abort.
    return count / total


@inner
def _log_evidence(count: int, total: int, share: float, sign: float) -> float:
    """That the count is above (sign 1) or below (sign -1) its share."""
    evidence = -math.inf
    for k in range(len(_TILTS) if count * sign > total * share * sign else 0):
        tilt = sign * _TILTS[k]
        log_bet = tilt * count - total * math.log1p(share * math.expm1(tilt))
        evidence = log_add(evidence, _LOG_WEIGHTS[k] + log_bet)
    return evidence


@inner
def _log_mismatch(tables: Tables, first: int, arms: int, units: Array, earlier_units: Array) -> float:
    """The mean over the arms from cell `first` on of the evidence that an arm is off its share.

    An arm is short only against the others' `earlier_units`, and in surplus only by its own. Exposures
    that are merely in flight then prove nothing, and the evidence can only be lower than the exact one.
    """
    weight, total, earlier_total, live_arms = 0.0, 0, 0, 0
    for cell in range(first, first + arms):
        if tables.cells[cell].weight:
            weight += tables.cells[cell].weight
            total += units[cell]
            earlier_total += min(units[cell], earlier_units[cell])
            live_arms += 1
    evidence = -math.inf
    for cell in range(first, first + arms):
        share = tables.cells[cell].weight / weight
        # Within 1.5 deviations the evidence is nowhere near any bar, so skip the logarithms.
        if 0 < share < 1 and abs(_surplus_z(float(units[cell]), float(total), share)) > 1.5:
            now, earlier = units[cell], min(units[cell], earlier_units[cell])
            evidence = log_add(evidence, _log_evidence(now, now + earlier_total - earlier, share, -1.0))
            evidence = log_add(evidence, _log_evidence(earlier, earlier + total - now, share, 1.0))
    return evidence - math.log(live_arms)


@inner
def weigh_shares(findings: Findings, tally: Tally, stage: Record, found: Record) -> None:
    tables, first, arms = findings.tables, stage.first_cell, stage.arms
    found.log_exact = found.log_sure = LOG_STAGE_SHARE + _log_mismatch(tables, first, arms, tally.units, tally.units)
    earlier = findings.earlier_units if findings.look[0].patience else tally.units
    if found.log_exact >= stage.mismatch_bar:
        found.log_sure = LOG_STAGE_SHARE + _log_mismatch(tables, first, arms, tally.units, earlier)
    if stage.strata > RETURNING:
        found.log_returning = _log_mismatch(tables, first + RETURNING * arms, arms, tally.units, earlier)
    found.log_excluded = _log_mismatch(tables, first, arms, tally.excluded, tally.excluded)

    experiment, units, contaminated = tables.experiments[stage.experiment], 0, 0
    for cell in range(first, first + arms * min(stage.strata, SETTLING)):
        units, contaminated = units + tally.units[cell], contaminated + tally.contaminated[cell]
    found.log_contaminated = _log_evidence(contaminated, units, experiment.contamination, 1.0)
    strays = units = tally.unknown_variants[stage.experiment]
    for cell in range(tables.stages[experiment.first_stage].first_cell, first + arms * stage.strata):
        units += tally.units[cell]
    found.log_unknown = _log_evidence(strays, units, STRAY_SHARE, 1.0)


@inner
def _deficit(tables: Tables, tally: Tally, stage: Record, arm: int, lane: int) -> tuple[float, float]:
    """How many new units an arm lacks in a window, or in the stage if `lane` is -1; and that as a z."""
    weight = total = count = 0.0
    for cell in range(stage.first_cell, stage.first_cell + stage.arms):
        joined = tally.windows[tables.cells[cell].first_window_row, lane] if lane >= 0 else tally.detail_units[cell]
        weight, total = weight + tables.cells[cell].weight, total + joined * int(tables.cells[cell].weight > 0)
        count = joined if cell == stage.first_cell + arm else count
    share = tables.cells[stage.first_cell + arm].weight / weight
    return (total * share - count, -_surplus_z(count, total, share)) if 0 < share < 1 else (0.0, 0.0)


@inner
def _is_any_suspect(tables: Tables, tally: Tally, stage: Record) -> bool:
    """A z-test of all the windows at once."""
    weight, total, is_suspect = 0.0, at_most(1, 0), False
    for cell in range(stage.first_cell, stage.first_cell + stage.arms):
        weight += tables.cells[cell].weight
        total += load(tally.windows, first_row(tables, tally, cell)) * int(tables.cells[cell].weight > 0)
    for cell in range(stage.first_cell, stage.first_cell + stage.arms):
        share = tables.cells[cell].weight / weight
        gap = load(tally.windows, tables.cells[cell].first_window_row) - total * share
        is_suspect |= share > 0 and any_positive(gap * gap - PLAUSIBLE_Z**2 * share * (1 - share) * total)
    return is_suspect


@inner
def weigh_recent_shares(findings: Findings, tally: Tally, index: int) -> None:
    tables, found = findings.tables, findings.stages[index]
    stage, evidence = tables.stages[index], -math.inf
    for lane in range(LANES if _is_any_suspect(tables, tally, stage) else 0):
        if not 0 < tally.opened[index] < tally.window_starts[0, lane]:
            continue
        is_suspect = False
        for arm in range(stage.arms):
            deficit, z = _deficit(tables, tally, stage, arm, lane)
            if abs(z) > PLAUSIBLE_Z:
                wider = _deficit(tables, tally, stage, arm, enclosing_lane(tally, lane))[0]
                is_suspect |= not findings.look[0].patience or wider / deficit >= 0.5
        if is_suspect:
            landed = 1 - in_flight_share(findings, tally, lane)
            for cell in range(stage.first_cell, stage.first_cell + stage.arms):
                findings.counts[0, cell] = joined = tally.windows[tables.cells[cell].first_window_row, lane]
                findings.counts[1, cell] = joined * landed
            in_window = _log_mismatch(tables, stage.first_cell, stage.arms, findings.counts[0], findings.counts[1])
            evidence = max(evidence, in_window + log_window_share(tally, index, lane))
    found.log_recent = evidence
    found.is_recent_mismatch = has_lasted(findings, found, evidence >= stage.mismatch_bar)
