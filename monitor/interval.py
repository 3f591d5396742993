"""Always-valid intervals for the ratio of two levels: the ratios that neither one-sided test rejects."""

import math

from monitor.compiled import Array, Record, inner, kernel, record_type
from monitor.levels import Level, can_compare, gap_variance, level_of, log_beyond, positive_levels
from monitor.sample_ratio import fits_share, planned_share
from monitor.scores import BET_LOG_WEIGHTS, BET_SIZES
from monitor.tables import STRATA, Tables
from monitor.tally import Tally

ESTIMATE = record_type("stage reading arm", "log_bar level lift low high")  # the first four are given
_OUTWARD_STEPS = 12
_HALVINGS = 12


@kernel
def fill_estimates(tables: Tables, tally: Tally, estimates: Array) -> None:
    """`low` and `high` are lifts. What cannot be known yet is NaN."""
    for each in estimates:
        stage, reading, everyone = tables.stages[each.stage], tables.readings[each.reading], (1 << STRATA) - 1
        each.level = level_of(tally, stage, reading, each.arm, everyone).mean
        each.lift = each.low = each.high = math.nan
        if not each.arm:
            continue
        strata = _alike_strata(tables, tally, stage, each.arm)
        control, treated, sign = positive_levels(tally, stage, reading, each.arm, strata)
        each.lift = sign * (treated.mean - control.mean) / control.mean
        if can_compare(control, treated) and control.mean > 0:
            high, low = _end(control, treated, each.log_bar, 1.0), _end(control, treated, each.log_bar, -1.0)
            if not math.isnan(high):
                low = low if low >= 0 else 0.0
                each.low, each.high = (low - 1, high - 1) if sign > 0 else (1 - high, 1 - low)


@inner
def _alike_strata(tables: Tables, tally: Tally, stage: Record, arm: int) -> int:
    """As bits: the new units, and the others that fit the split. Pooling the rest would fake a lift."""
    strata = 1
    for stratum in range(1, stage.strata):
        control = stage.first_cell + stratum * stage.arms
        units, share = tally.units[control] + tally.units[control + arm], planned_share(tables, control, control + arm)
        strata |= int(fits_share(float(tally.units[control + arm]), float(units), share)) << stratum
    return strata


@inner
def _end(control: Level, treated: Level, log_bar: float, side: float) -> float:
    """Step away from the estimate to the first rejected ratio, then halve the gap."""
    kept = estimate = treated.mean / control.mean
    rejected, step = math.nan, 1.5 * max(math.sqrt(gap_variance(control, treated, max(estimate, 0.1))), 1e-12)
    outward = halvings = 0
    while outward < _OUTWARD_STEPS and halvings < _HALVINGS:
        if math.isnan(rejected):
            step, outward = 1.5 * step, outward + 1
            ratio = max(0.0, estimate + side * step / control.mean)
        else:
            ratio, halvings = (kept + rejected) / 2, halvings + 1
        if log_beyond(control, treated, ratio, -side, 1.0, BET_SIZES, BET_LOG_WEIGHTS) >= log_bar:
            rejected, outward = ratio, 0
        else:
            kept = ratio
    return rejected
