"""An arm's level on a metric, with its uncertainty, and the evidence about the ratio of two levels."""

import math
from typing import NamedTuple

from monitor.compiled import Array, Record, inner
from monitor.moments import residual_squares
from monitor.quantiles import quantile
from monitor.scores import log_add
from monitor.tables import CONTROL
from monitor.tally import YY, Tally, central_sums, grand_total

MIN_UNITS = 30  # per arm, since the variances are estimated
_QUANTILE_Z = 3.0
_QUANTILE_RESOLUTION = 0.002


class Level(NamedTuple):
    units: float
    mean: float  # or the ratio, or the quantile
    squares: float  # as if it were a mean: the units' squared deviations from it


@inner
def level_of(tally: Tally, stage: Record, reading: Record, arm: int, strata: int) -> Level:
    """Over the strata whose bits are set."""
    units = x = y = yy = squares = with_y = 0.0
    for stratum in range(stage.strata):
        cell = stage.first_cell + stratum * stage.arms + arm
        if strata >> stratum & 1:
            units += tally.units[cell]
            x += grand_total(tally.sums[cell, reading.x])
            y += tally.units[cell] if reading.pair < 0 else grand_total(tally.sums[cell, reading.y])
            with_y += tally.units[cell] if reading.pair < 0 else tally.sums[cell, reading.y].nonzero
            yy += 0.0 if reading.pair < 0 else tally.pairs[cell, reading.pair, YY]
    mean = x / y if y else math.nan
    for stratum in range(stage.strata):
        cell = stage.first_cell + stratum * stage.arms + arm
        if strata >> stratum & 1 and reading.pair < 0:
            squares += max(0.0, central_sums(tally.sums[cell, reading.x], float(tally.units[cell]), mean)[0])
        elif strata >> stratum & 1:
            squares += residual_squares(tally.pairs[cell, reading.pair], mean)
    if reading.values < 0:
        # Only the units with a denominator tell how a ratio varies.
        is_known = reading.pair < 0 or with_y >= MIN_UNITS
        return Level(units, mean, squares * (units / y) * (units / y) if is_known else math.nan)

    # Woodruff's method: the tail share's error, widened for clustering by unit, read off the histogram.
    values, q = tally.values[stage.first_values + stage.arms * reading.values + arm], reading.q
    clustering = max(1.0, squares / (y * mean * (1 - mean))) if 0 < mean < 1 else yy / y
    reach, estimate = _QUANTILE_Z * math.sqrt(clustering * q * (1 - q) / y), quantile(values, q)
    if not reach < min(q, 1 - q) or with_y < MIN_UNITS:
        return Level(units, estimate, math.nan)
    # The longer side, since a quantile of tied values can jump one way only.
    error = max(quantile(values, q + reach) - estimate, estimate - quantile(values, q - reach)) / _QUANTILE_Z
    error = max(error, _QUANTILE_RESOLUTION * abs(estimate))
    return Level(units, estimate, error * error * units * (units - 1))


@inner
def positive_levels(tally: Tally, stage: Record, reading: Record, arm: int, strata: int) -> tuple[Level, Level, float]:
    """The control's and the arm's level, both times the sign that makes the control's positive, and that sign."""
    control, treated = level_of(tally, stage, reading, CONTROL, strata), level_of(tally, stage, reading, arm, strata)
    sign = -1.0 if control.mean < 0 else 1.0
    control = Level(control.units, sign * control.mean, control.squares)
    return control, Level(treated.units, sign * treated.mean, treated.squares), sign


@inner
def can_compare(control: Level, treated: Level) -> bool:
    is_known = control.squares + treated.squares >= 0 and control.mean >= 0 and treated.mean >= 0
    return is_known and min(control.units, treated.units) >= MIN_UNITS


@inner
def gap_variance(control: Level, treated: Level, ratio: float) -> float:
    """Of treated - ratio * control: the observed one, or the one that `ratio` implies if that is larger."""
    n0, n1, gap = control.units, treated.units, treated.mean - control.mean
    observed = treated.squares / (n1 - 1) / n1 + ratio * ratio * control.squares / (n0 - 1) / n0
    pooled = (control.squares + treated.squares + gap * gap * n0 * n1 / (n0 + n1)) / (n0 + n1 - 1)
    return max(observed, (n0 + n1) / (n0 + ratio * n1) * pooled * (ratio / n1 + ratio * ratio / n0))


@inner
def log_gaussian_bets(gap: float, variance: float, scale: float, sizes: Array, log_weights: Array) -> float:
    """That the mean of `gap` is above 0, betting on effects of `scale` times each size."""
    evidence = -math.inf
    for k in range(len(sizes) if variance > 0 else 0):
        effect = scale * sizes[k]
        evidence = log_add(evidence, log_weights[k] + effect * (gap - effect / 2) / variance)
    return evidence


@inner
def log_beyond(
    control: Level, treated: Level, ratio: float, side: float, scale: float, sizes: Array, log_weights: Array
) -> float:
    """That the true ratio is above (side 1) or below (side -1) `ratio`. Effects are relative to the control."""
    total = control.units * control.mean + treated.units * treated.mean
    baseline, gap = total / (control.units + ratio * treated.units), side * (treated.mean - ratio * control.mean)
    return log_gaussian_bets(gap, gap_variance(control, treated, ratio), scale * baseline, sizes, log_weights)
