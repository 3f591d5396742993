"""How much of a quantile's harm the movement of its cut could explain.

A value is put in the tail or not when it is counted. If one arm's exposures are read first, the arms meet different
cuts. Their histograms do not depend on that order, so harm that these do not show is discounted.
"""

from monitor.compiled import Record, inner
from monitor.quantiles import VALUE_BUCKETS, count_up_to, nearest_cut
from monitor.tally import Tally, X, Y


@inner
def _tail_by_units(tally: Tally, stage: Record, reading: Record, arm: int) -> float:
    tail = values = 0.0
    for cell in range(stage.first_cell + arm, stage.first_cell + stage.strata * stage.arms, stage.arms):
        tail, values = tail + tally.pairs[cell, reading.pair, X], values + tally.pairs[cell, reading.pair, Y]
    return tail / values


@inner
def _tail_by_histogram(tally: Tally, row: int, cut: int, q: float) -> float:
    below = count_up_to(tally.values[row], cut + 1) / count_up_to(tally.values[row], VALUE_BUCKETS)
    return 1 - below if q >= 0.5 else below


@inner
def cut_margin(tally: Tally, stage: Record, test: Record, reading: Record) -> float:
    """Relative to the control's tail."""
    row = stage.first_values + stage.arms * reading.values
    cut, _ = nearest_cut(tally.values, row, stage.arms, reading.q)
    shown = _tail_by_histogram(tally, row + test.arm, cut, reading.q) - _tail_by_histogram(tally, row, cut, reading.q)
    control = _tail_by_units(tally, stage, reading, 0)
    excess = test.tested_side * (_tail_by_units(tally, stage, reading, test.arm) - control - shown)
    return float(excess / control) if excess > 0 and control > 0 else 0.0
