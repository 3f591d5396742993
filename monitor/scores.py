"""The bet behind every comparison of arms: that treated units hold more than their share of the scores.

Scores are arm-blind, so with no effect each unit is treated with the known probability whatever its score.
docs/statistics.md has the formulas.
"""

import math
from dataclasses import dataclass

import numpy as np

from monitor.buckets import COUNT_AXIS, SIGNED_AXIS
from monitor.bundle import Bundle
from monitor.compiled import Array, Record, inner, record_type
from monitor.tables import SETTLING, STRATA

BET_SIZES = 2.0 ** np.arange(-9, 3)
BET_LOG_WEIGHTS = np.log(np.array([1, 1, 2, 4, 6, 8, 8, 8, 8, 8, 8, 2]) / 64)
_SCREEN_Z = 1.5
_NEGLIGIBLE = 15.0

# The treated arm's total is `treated`, and would be `expected` at the control's level, over `weight`.
# With a `tail`, the bins only set the stakes, and a bound stands in for the scores: see `bound_tail`.
# The bet is on harm beyond the relative `margin`.
_GROUP = record_type("size", "share treated_score unit_stake expected treated weight squares tail tail_cost margin")
_NO_TAIL = -1.0


@dataclass(frozen=True)
class Scores(Bundle):
    """Scratch space for one test: per stratum, a histogram of scores."""

    groups: Array  # [stratum]
    values: Array  # [stratum, bin]
    counts: Array  # [stratum, bin]
    x: Array  # [bin], like the next two: a ratio's totals, and how many of its units are treated
    y: Array
    treated: Array
    margins: Array  # [axis, place]


def empty_scores() -> Scores:
    bins = SIGNED_AXIS * COUNT_AXIS
    histograms, columns = np.zeros((2, STRATA, bins)), np.zeros((3, bins))
    return Scores(np.zeros(STRATA, _GROUP), *histograms, *columns, np.zeros((2, SIGNED_AXIS)))  # type: ignore[call-arg]


@inner
def log_add(first: float, second: float) -> float:
    if first == -math.inf:
        return second
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))


@inner
def put_two_bins(
    scores: Scores, stratum: int, units: float, variance: float, skew: float, room: float, is_binary: bool
) -> None:
    """Stand in for scores with two bins of the same count, mean, variance and, where that is safe, skew.

    `skew` is Σh³/Σh². If scores are bounded on their short side, `room` is that bound, with its sign.
    """
    group = scores.groups[stratum]
    # The danger is a long tail in the smaller arm. A tail the other way, if matched, overshoots alpha.
    danger = dangerous_sign(group)
    if danger * skew < 0 and not is_binary:
        skew = danger * min(0.0, danger * (room - variance / room)) if danger * room > 0 else 0.0
    span = math.sqrt(skew * skew + 4 * variance)
    low, high = (skew - span) / 2, (skew + span) / 2
    scores.values[stratum, 0], scores.counts[stratum, 0] = low, units * high / span
    scores.values[stratum, 1], scores.counts[stratum, 1] = high, units * -low / span
    group.size = 2


@inner
def dangerous_sign(group: Record) -> float:
    """Of the scores whose tail can fake evidence."""
    return 1.0 if group.share <= 0.5 else -1.0


@inner
def bound_tail(group: Record, cubes: float, squares: float) -> None:
    """Bet safely on any scores whose dangerous ones have at most this sum of cubes, which may be infinite.

    Two bins will not do where both tails are long, since they cancel in the skew, or where the units are few.
    """
    group.tail = max(0.0, cubes) / squares


@inner
def _tail_cost(share: float) -> float:
    """The least c for which the centred cumulant of a gain u stays below p(1 - p)u²/2 + cu³."""
    p, cost = min(share, 1 - share), 0.0
    for step in range(1, 30):
        u = step / 2
        cost = max(cost, (_cumulant(u, p) - p * u - p * (1 - p) * u * u / 2) / (u * u * u))
    return max(1.01 * cost, p * (1 - p) * (1 - 2 * p) / 6)


@inner
def _bounded_cumulants(group: Record, stake: float) -> float:
    p = group.share
    any_tail = (1 - 2 * p) / (4 * math.log(1 / p - 1)) if abs(p - 0.5) > 1e-6 else 0.125  # Kearns and Saul
    this_tail = p * (1 - p) / 2 + group.tail_cost * stake * group.tail
    return float(stake * stake * group.squares * (this_tail if this_tail < any_tail else any_tail))


@inner
def _cumulant(gain: float, share: float) -> float:
    """ln(1 - p + p e^gain), without overflow."""
    if gain > 0:
        return gain + math.log1p((1 - share) * math.expm1(-gain))
    return math.log1p(share * math.expm1(gain))


@inner
def _log_evidence(scores: Scores, strata: int) -> float:
    """Strata hold different units, so each bet's winnings multiply across them."""
    treated_score = variance = 0.0
    for stratum in range(strata):
        group, absolute, squares = scores.groups[stratum], 0.0, 0.0
        for index in range(group.size):
            size = abs(scores.values[stratum, index])
            absolute += scores.counts[stratum, index] * size
            squares += scores.counts[stratum, index] * size * size
        if group.size:
            group.unit_stake, group.squares = absolute / (2 * squares), squares
            treated_score += group.treated_score
            variance += group.share * (1 - group.share) * squares
    if not treated_score > _SCREEN_Z * math.sqrt(variance):
        return -math.inf

    for group in scores.groups[:strata]:
        group.tail_cost = _tail_cost(group.share) if group.size and group.tail != _NO_TAIL else 0.0

    evidence = -math.inf
    for k in range(len(BET_SIZES)):
        log_bet = BET_LOG_WEIGHTS[k]
        for stratum in range(strata):
            group = scores.groups[stratum]
            if group.size:
                stake = BET_SIZES[k] * group.unit_stake
                log_bet += stake * group.treated_score
                if group.tail != _NO_TAIL:
                    log_bet -= _bounded_cumulants(group, stake)
                    continue
                for index in range(group.size):
                    gain = stake * scores.values[stratum, index]
                    log_bet -= scores.counts[stratum, index] * _cumulant(gain, group.share)
        if log_bet < evidence - _NEGLIGIBLE:
            break  # winnings are concave in the stake, so the larger bets lose more still
        evidence = log_add(evidence, log_bet)
    return evidence


@inner
def settle_bets(scores: Scores, strata: int) -> tuple[float, float, float, float]:
    """The log evidence; that without the settling units; and the control's and the treatment's level."""
    expected = treated = weight = 0.0
    for stratum in range(strata):
        group = scores.groups[stratum]
        if group.margin == math.inf:
            begin_group(group, 0.0)
        group.treated_score -= group.margin * abs(group.expected) * (1 - group.share)
        expected, treated, weight = expected + group.expected, treated + group.treated, weight + group.weight
    evidence = _log_evidence(scores, strata)
    steady = _log_evidence(scores, min(strata, SETTLING)) if strata > SETTLING else evidence
    return evidence, steady, expected / weight, treated / weight


@inner
def begin_group(group: Record, share: float) -> None:
    group.size, group.share, group.tail, group.margin = 0, share, _NO_TAIL, 0.0
    group.expected = group.treated = group.weight = 0.0


@inner
def set_levels(group: Record, control_x: float, control_y: float, treated_x: float, treated_y: float) -> None:
    """From each arm's total and its denominator, which for a mean is the units."""
    if control_y > 0 and treated_y > 0:
        group.expected, group.treated, group.weight = treated_y * control_x / control_y, treated_x, treated_y
