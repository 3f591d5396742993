"""Scores from exact power sums: of totals, of ratios, of priors, and of totals adjusted by their priors."""

import math

from monitor.compiled import Array, Record, inner
from monitor.scores import Scores, bound_tail, dangerous_sign, put_two_bins, set_levels
from monitor.tally import XX, XXX, XXY, XY, XYY, YY, YYY, Tally, X, Y, central_sums, grand_total

_USEFUL_FIT = 0.1  # the least share of the variance that priors must explain


@inner
def score_totals(tally: Tally, control: int, slot: int, test: Record, scores: Scores, stratum: int) -> None:
    treated, group, side = control + test.arm, scores.groups[stratum], test.tested_side
    first, second = tally.sums[control, slot], tally.sums[treated, slot]
    n0, n1 = float(tally.units[control]), float(tally.units[treated])
    set_levels(group, grand_total(first), n0, grand_total(second), n1)
    mean, squares, cubes = _pooled(first, n0, second, n1)
    if squares > 1e-24 * (n0 + n1) * mean * mean:  # not all equal, but for rounding
        room = -side * mean if first.negative + second.negative == 0 else 0.0
        if first.negative + second.negative:
            # Refunds are a second tail, which must not cancel the first.
            refunds = first.negative_cubes + second.negative_cubes
            cubes = min(cubes, refunds) if side * dangerous_sign(group) < 0 else cubes - refunds
        put_two_bins(scores, stratum, n0 + n1, squares / (n0 + n1), side * cubes / squares, room, test.is_binary)
        group.treated_score = side * (grand_total(second) - n1 * mean)


@inner
def _pooled(first: Record, n0: float, second: Record, n1: float) -> tuple[float, float, float]:
    mean = (grand_total(first) + grand_total(second)) / (n0 + n1)
    squares_0, cubes_0 = central_sums(first, n0, mean)
    squares_1, cubes_1 = central_sums(second, n1, mean)
    return mean, squares_0 + squares_1, cubes_0 + cubes_1


@inner
def _pooled_priors(first: Record, second: Record, units: float) -> tuple[float, float, float]:
    mean, squares, cubes = (first.p + second.p) / units, first.pp + second.pp, first.ppp + second.ppp
    spread = squares - units * mean * mean
    return mean, spread if spread > 1e-9 * squares else 0.0, cubes - mean * (3 * squares - 2 * units * mean * mean)


@inner
def score_priors(
    tally: Tally, control: int, slot: int, test: Record, side: float, scores: Scores, stratum: int
) -> None:
    treated, group = control + test.arm, scores.groups[stratum]
    first, second = tally.sums[control, slot], tally.sums[treated, slot]
    n0, n1 = float(tally.units[control]), float(tally.units[treated])
    set_levels(group, first.p, n0, second.p, n1)
    mean, squares, cubes = _pooled_priors(first, second, n0 + n1)
    if squares:
        put_two_bins(scores, stratum, n0 + n1, squares / (n0 + n1), side * cubes / squares, 0.0, test.is_binary)
        group.treated_score = side * (second.p - n1 * mean)


@inner
def adjust_by_priors(tally: Tally, control: int, slot: int, test: Record, scores: Scores, stratum: int) -> bool:
    """CUPED: turn the scores of `score_totals` into residuals of an arm-blind fit, if that helps and is safe."""
    treated, group, side = control + test.arm, scores.groups[stratum], test.tested_side
    first, second = tally.sums[control, slot], tally.sums[treated, slot]
    n0, n1 = float(tally.units[control]), float(tally.units[treated])
    mean_x, xx, xxx = _pooled(first, n0, second, n1)
    mean_p, pp, ppp = _pooled_priors(first, second, n0 + n1)
    xp = first.xp + second.xp - (n0 + n1) * mean_x * mean_p
    if not (group.size and pp and xx > 1e-9 * (n0 + n1) * mean_x * mean_x and xp * xp > _USEFUL_FIT * xx * pp):
        return False
    slope, smaller_share = xp / pp, min(group.share, 1 - group.share)
    squares = max(xx - slope * xp, 1e-3 * xx)
    # Residuals have two long tails, which cancel in their third moment. Bound the dangerous one instead.
    danger = side * dangerous_sign(group)
    skew = (max(0.0, danger * xxx) + max(0.0, -danger * slope * slope * slope * ppp)) / squares
    if 10 * skew * skew > smaller_share * squares:
        return False
    put_two_bins(scores, stratum, n0 + n1, squares / (n0 + n1), danger * side * skew, 0.0, False)
    bound_tail(group, skew * squares, squares)
    group.treated_score = side * (grand_total(second) - n1 * mean_x - slope * (second.p - n1 * mean_p))
    group.expected += slope * (second.p - n1 * first.p / n0)
    return True


@inner
def residual_squares(moments: Array, ratio: float) -> float:
    """Σ(x - ratio y)², no smaller than its rounding error."""
    squares = moments[XX] - ratio * (2 * moments[XY] - ratio * moments[YY])
    return float(max(squares, 1e-12 * moments[XX]))


@inner
def _residual_cubes(moments: Array, ratio: float) -> float:
    return float(moments[XXX] - ratio * (3 * moments[XXY] - ratio * (3 * moments[XYY] - ratio * moments[YYY])))


@inner
def _tail_cubes(moments: Array, ratio: float, sign: float) -> float:
    """At least the cubes of the residuals of one sign: they lie between -ratio y and x, unless those are negative."""
    if sign > 0:
        return float(moments[XXX] - ratio * (2 * moments[XXY] - ratio * moments[XYY]))
    return float(ratio * (moments[XXY] - ratio * (2 * moments[XYY] - ratio * moments[YYY])))


@inner
def score_ratio(
    first: Array, second: Array, units: float, side: float, is_signed: bool, scores: Scores, stratum: int
) -> None:
    """From the control's and the treatment's power sums. `is_signed` if any total may be negative."""
    group = scores.groups[stratum]
    set_levels(group, first[X], first[Y], second[X], second[Y])
    ratio = (first[X] + second[X]) / (first[Y] + second[Y])
    squares = residual_squares(first, ratio) + residual_squares(second, ratio)
    if group.weight and 0 < squares < math.inf:
        cubes = _residual_cubes(first, ratio) + _residual_cubes(second, ratio)
        put_two_bins(scores, stratum, units, squares / units, side * cubes / squares, 0.0, False)
        sign = side * dangerous_sign(group)
        tail = math.inf if is_signed else _tail_cubes(first, ratio, sign) + _tail_cubes(second, ratio, sign)
        bound_tail(group, tail, squares)
        group.treated_score = side * (second[X] - ratio * second[Y])
