"""The abort test: bets that the treated units hold more than their share of the harm.

Scores are arm-blind, so with no effect each unit is treated with the known probability whatever its score.
docs/statistics.md has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array, Record, inlined, unsigned
from monitor.layout import CONVERSION, COUNT, RETURNING, SETTLING, STRATA, Tables
from monitor.sample_ratio import fits_share, log_add
from monitor.tally import BUCKET_VALUES, BUCKETS_PER_SIGN, Tally, central_sums, grand_total

BET_SIZES = 2.0 ** np.arange(-9, 3)
BET_LOG_WEIGHTS = np.log(np.array([1, 1, 2, 4, 8, 8, 8, 8, 8, 8, 4, 4]) / 64)
_SCREEN_Z = 1.5
_CAP_QUANTILE = 0.9
_NEGLIGIBLE = 15.0

FINDING = np.dtype(
    [
        ("log_raw", "f8"),
        ("log_steady", "f8"),  # leaving out the units enrolled while the flag was settling
        ("log_capped", "f8"),
        ("control", "f8"),  # means, with the strata weighted by their treated units
        ("treated", "f8"),
    ]
)
_GROUP = np.dtype([("size", "i8"), ("share", "f8"), ("treated_score", "f8"), ("unit_stake", "f8")])


class Scores(NamedTuple):
    """Scratch space for one test: per stratum, a histogram of scores."""

    groups: Array  # [stratum]
    values: Array  # [stratum, bin]
    counts: Array  # [stratum, bin]


def empty_scores() -> Scores:
    shape = (STRATA, 2 * BUCKETS_PER_SIGN + 1)
    return Scores(np.zeros(STRATA, _GROUP), np.zeros(shape), np.zeros(shape))


@inlined
def weigh_harm(tables: Tables, tally: Tally, stage: Record, test: Record, scores: Scores, found: Record) -> None:
    control_total = treated_total = treated_units = 0.0
    for stratum in range(stage.strata):
        control = stage.first_cell + stratum * stage.arms
        treated = control + test.arm
        group = scores.groups[stratum]
        group.size, group.share = 0, _treated_share(tables, tally.units, control, treated, stratum)
        if group.share:
            _score_raw(tally, control, treated, test, scores, stratum)
            control_mean = grand_total(tally.sums[control, test.slot]) / tally.units[control]
            control_total += tally.units[treated] * control_mean
            treated_total += grand_total(tally.sums[treated, test.slot])
            treated_units += tally.units[treated]
    found.control, found.treated = control_total / treated_units, treated_total / treated_units
    found.log_raw = found.log_steady = _log_evidence(scores, stage.strata)
    if stage.strata > SETTLING:
        found.log_steady = _log_evidence(scores, SETTLING)

    found.log_capped = -math.inf
    if test.kind != CONVERSION:
        for stratum in range(stage.strata):
            control = stage.first_cell + stratum * stage.arms
            group = scores.groups[stratum]
            group.size = 0
            group.share = _treated_share(tables, tally.histogram_units, control, control + test.arm, stratum)
            if group.share:
                _score_capped(tables, tally, control, control + test.arm, test, scores, stratum)
        found.log_capped = _log_evidence(scores, stage.strata)


@inlined
def _treated_share(tables: Tables, units: Array, control: int, treated: int, stratum: int) -> float:
    """The chance of being treated to test against, or 0 if the stratum gives no evidence."""
    if units[control] == 0 or units[treated] == 0:
        return 0.0
    total = units[control] + units[treated]
    planned: float = tables.cells[treated].weight / (tables.cells[control].weight + tables.cells[treated].weight)
    if stratum != SETTLING and fits_share(units[treated], total, planned):
        return planned
    # Returning units off their split are the mark of SDKs that log each variant once: mostly switchers.
    if stratum == RETURNING:
        return 0.0
    # A wrong share misstates the variance, and would turn a sample ratio mismatch into a false abort.
    return float(units[treated] / total)


@inlined
def _score_raw(tally: Tally, control: int, treated: int, test: Record, scores: Scores, stratum: int) -> None:
    """Two bins with the scores' count, mean, variance and, where that is safe, skew. Exact for conversions."""
    first, second = tally.sums[control, test.slot], tally.sums[treated, test.slot]
    units = tally.units[control] + tally.units[treated]
    mean = (grand_total(first) + grand_total(second)) / units
    squares_0, cubes_0 = central_sums(first, tally.units[control], mean)
    squares_1, cubes_1 = central_sums(second, tally.units[treated], mean)
    variance = (squares_0 + squares_1) / units
    if not variance > 1e-24 * mean * mean:  # all equal, but for rounding
        return
    skew = test.side * (cubes_0 + cubes_1) / (squares_0 + squares_1)
    if skew < 0 and test.kind != CONVERSION:
        # Matching a negative skew overshoots alpha. Put the upper bin at the largest possible score.
        is_bounded = test.side < 0 and first.negative + second.negative == 0
        skew = min(0.0, mean - variance / mean) if is_bounded else 0.0
    span = math.sqrt(skew * skew + 4 * variance)
    low, high = (skew - span) / 2, (skew + span) / 2
    scores.values[stratum, 0], scores.counts[stratum, 0] = low, units * high / span
    scores.values[stratum, 1], scores.counts[stratum, 1] = high, units * -low / span
    scores.groups[stratum].size = 2
    scores.groups[stratum].treated_score = test.side * (grand_total(second) - tally.units[treated] * mean)


@inlined
def _score_capped(
    tables: Tables, tally: Tally, control: int, treated: int, test: Record, scores: Scores, stratum: int
) -> None:
    """The pooled histogram, with sizes capped at the 90th percentile of the non-zero ones."""
    first = tally.histograms[tables.histogram_rows[control, test.slot]]
    second = tally.histograms[tables.histogram_rows[treated, test.slot]]
    nonzero = 0
    for bucket in range(2 * BUCKETS_PER_SIGN):
        nonzero += first[bucket] + second[bucket]
    size, seen, step, magnitude, total, treated_total = 0, 0, 0, 0.0, 0.0, 0.0
    while seen < nonzero:
        is_below_cap = seen < _CAP_QUANTILE * nonzero
        for sign in range(2):
            bucket = unsigned(step + sign * BUCKETS_PER_SIGN)
            count = first[bucket] + second[bucket]
            if count:
                if is_below_cap:
                    magnitude = np.rint(BUCKET_VALUES[step]) if test.kind == COUNT else BUCKET_VALUES[step]
                value = -magnitude if sign else magnitude
                scores.values[stratum, size], scores.counts[stratum, size] = value, count
                total += count * value
                treated_total += second[bucket] * value
                size, seen = size + 1, seen + count
        step += 1
    units = tally.histogram_units[control] + tally.histogram_units[treated]
    scores.values[stratum, size], scores.counts[stratum, size] = 0.0, units - nonzero
    mean, spread = total / units, 0.0
    for index in range(size + 1):
        scores.values[stratum, index] = test.side * (scores.values[stratum, index] - mean)
        spread += scores.counts[stratum, index] * abs(scores.values[stratum, index])
    if spread > 1e-12 * units * abs(mean):
        scores.groups[stratum].size = size + 1
        scores.groups[stratum].treated_score = test.side * (treated_total - tally.histogram_units[treated] * mean)


@inlined
def _score_sums(scores: Scores, stratum: int) -> tuple[float, float]:
    absolute = squares = 0.0
    for index in range(scores.groups[stratum].size):
        absolute += scores.counts[stratum, index] * abs(scores.values[stratum, index])
        squares += scores.counts[stratum, index] * scores.values[stratum, index] ** 2
    return absolute, squares


@inlined
def _log_evidence(scores: Scores, strata: int) -> float:
    """Strata hold different units, so each bet's winnings multiply across them."""
    treated_score = variance = 0.0
    for stratum in range(strata):
        group = scores.groups[stratum]
        if group.size:
            absolute, squares = _score_sums(scores, stratum)
            group.unit_stake = absolute / (2 * squares)
            treated_score += group.treated_score
            variance += group.share * (1 - group.share) * squares
    if not treated_score > _SCREEN_Z * math.sqrt(variance):
        return -math.inf

    evidence = -math.inf
    for k in range(len(BET_SIZES)):
        log_bet = BET_LOG_WEIGHTS[k]
        for stratum in range(strata):
            group = scores.groups[stratum]
            if group.size == 0:
                continue
            stake = BET_SIZES[k] * group.unit_stake
            log_bet += stake * group.treated_score
            for index in range(group.size):
                log_bet -= scores.counts[stratum, index] * _cumulant(stake * scores.values[stratum, index], group)
        if log_bet < evidence - _NEGLIGIBLE:
            break  # winnings are concave in the stake, so the larger bets lose more still
        evidence = log_add(evidence, log_bet)
    return evidence


@inlined
def _cumulant(gain: float, group: Record) -> float:
    """ln(1 - p + p e^gain), without overflow."""
    if gain > 0:
        return gain + math.log1p((1 - group.share) * math.expm1(-gain))
    return math.log1p(group.share * math.expm1(gain))
