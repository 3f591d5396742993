"""The non-inferiority test behind a ramp's gate, and how many more units it should take."""

import math

import numpy as np

from monitor.compiled import Array, Record, inner, kernel, record_type
from monitor.levels import MIN_UNITS, Level, can_compare, log_beyond, positive_levels
from monitor.sample_ratio import treated_share
from monitor.tables import SETTLING, Tables
from monitor.tally import Tally

# The first four are given. `growth` is the factor by which the units must grow: 1 once proven, NaN if unknown.
PROOF = record_type("stage test", "tolerance log_bar growth")
_GAPS = np.array([0.25, 0.5, 1, 2])
_GAP_LOG_WEIGHTS = np.log([0.1, 0.2, 0.6, 0.1])
_MOST_GROWTH = 1e6
_GROWTH_STEP = 1.03


@inner
def comparable_strata(tables: Tables, tally: Tally, stage: Record, arm: int) -> int:
    """As bits: the new units, and the returning ones if they fit the split."""
    strata = 0
    for stratum in range(min(stage.strata, SETTLING)):
        control = stage.first_cell + stratum * stage.arms
        strata |= int(treated_share(tables, tally.units, control, control + arm) > 0) << stratum
    return strata


@inner
def _is_proven(control: Level, treated: Level, side: float, proof: Record) -> bool:
    ratio = 1 + side * proof.tolerance
    if ratio <= 0 or not can_compare(control, treated):
        return can_compare(control, treated) and control.mean > 0  # nothing can fall by more than all of it
    return bool(log_beyond(control, treated, ratio, -side, proof.tolerance, _GAPS, _GAP_LOG_WEIGHTS) >= proof.log_bar)


@inner
def _grown(level: Level, pooled: Level, growth: float) -> Level:
    """The level once its units have grown by this factor, if the new ones are like the pooled ones."""
    added = level.units * (growth - 1)
    squares = level.squares + added * pooled.squares / pooled.units
    return Level(level.units + added, (level.mean + (growth - 1) * pooled.mean) / growth, squares)


@kernel
def fill_proofs(tables: Tables, tally: Tally, proofs: Array) -> None:
    for proof in proofs:
        stage, test = tables.stages[proof.stage], tables.tests[proof.test]
        reading, strata = tables.readings[test.plain], comparable_strata(tables, tally, stage, test.arm)
        control, treated, sign = positive_levels(tally, stage, reading, test.arm, strata)
        side = sign * test.side
        proof.growth = 1.0 if _is_proven(control, treated, side, proof) else math.nan
        units = control.units + treated.units
        mean = (control.units * control.mean + treated.units * treated.mean) / units
        pooled, low, high = Level(units, mean, control.squares + treated.squares), 1.0, _MOST_GROWTH
        while proof.growth != 1 and units >= MIN_UNITS and high > low * _GROWTH_STEP:
            growth = math.sqrt(low * high)
            if _is_proven(_grown(control, pooled, growth), _grown(treated, pooled, growth), side, proof):
                proof.growth = high = growth
            else:
                low = growth
