"""Scores from histograms, with every unit capped at the pooled 90th percentile of the non-zero totals."""

import math

import numpy as np

from monitor.buckets import BUCKET_VALUES, BUCKETS_PER_SIGN, SIGNED_AXIS, bucket_of, value_on_axis
from monitor.compiled import Record, inner
from monitor.scores import Scores, set_levels
from monitor.tables import Tables
from monitor.tally import Tally

_CAP_QUANTILE = 0.9


@inner
def score_capped(tables: Tables, tally: Tally, control: int, test: Record, scores: Scores, stratum: int) -> None:
    reading, treated = tables.readings[test.tested], control + test.arm
    experiment = tables.cells[control].experiment
    first, second = tables.cells[control].first_bin, tables.cells[treated].first_bin
    if reading.pair < 0:
        offset = tables.slots[experiment, reading.x].histogram
        own, other = tally.sums[control, reading.x], tally.sums[treated, reading.x]
        steps = range(bucket_of(1.0) if test.is_whole else 0, bucket_of(max(own.largest, other.largest)) + 1)
        signs = 2 if own.negative + other.negative else 1
        size = _bin_totals(tally, first + offset, second + offset, steps, signs, test.is_whole, scores, stratum)
        scores.x[size], scores.y[size] = 0.0, 1.0
        scores.counts[stratum, size] = tally.detail_units[control] + tally.detail_units[treated]
        scores.treated[size] = tally.detail_units[treated]
        for index in range(size):
            scores.counts[stratum, size] -= scores.counts[stratum, index]
            scores.treated[size] -= scores.treated[index]
        size += 1
    else:
        pair = tables.pairs[tables.experiments[experiment].first_pair + reading.pair]
        size = _bin_ratios(tally, first + pair.histogram, second + pair.histogram, pair, scores, stratum)

    x = y = treated_x = treated_y = spread = 0.0
    for index in range(size):
        x += scores.counts[stratum, index] * scores.x[index]
        y += scores.counts[stratum, index] * scores.y[index]
        treated_x += scores.treated[index] * scores.x[index]
        treated_y += scores.treated[index] * scores.y[index]
    for index in range(size):
        scores.values[stratum, index] = test.tested_side * (scores.x[index] - x / y * scores.y[index])
        spread += scores.counts[stratum, index] * abs(scores.values[stratum, index])
    group = scores.groups[stratum]
    set_levels(group, x - treated_x, y - treated_y, treated_x, treated_y)
    if group.weight and spread > 1e-12 * abs(x):
        group.size, group.treated_score = size, test.tested_side * (treated_x - x / y * treated_y)


@inner
def _bin_totals(
    tally: Tally, control: int, treated: int, steps: range, signs: int, is_whole: bool, scores: Scores, stratum: int
) -> int:
    """Only the buckets that can be in use are read, since most of the cost is in fetching them."""
    nonzero = 0
    for sign in range(signs):
        for step in steps:
            bucket = step + sign * BUCKETS_PER_SIGN
            nonzero += tally.bins[control + bucket] + tally.bins[treated + bucket]
    size, seen, magnitude = 0, 0, 0.0
    for step in steps:
        is_below_cap = seen < _CAP_QUANTILE * nonzero
        for sign in range(signs):
            bucket = step + sign * BUCKETS_PER_SIGN
            count = tally.bins[control + bucket] + tally.bins[treated + bucket]
            if count:
                if is_below_cap:
                    magnitude = np.rint(BUCKET_VALUES[step]) if is_whole else BUCKET_VALUES[step]
                scores.x[size], scores.y[size] = -magnitude if sign else magnitude, 1.0
                scores.counts[stratum, size], scores.treated[size] = count, tally.bins[treated + bucket]
                size, seen = size + 1, seen + count
    return size


@inner
def _bin_ratios(tally: Tally, control: int, treated: int, pair: Record, scores: Scores, stratum: int) -> int:
    """A unit past the denominator's cap is scaled down to it, which keeps its own ratio."""
    for place in range(SIGNED_AXIS):
        scores.margins[0, place] = scores.margins[1, place] = 0.0
    size = 0
    for row in range(pair.x_size):
        first, in_row = row * pair.y_size, 0
        for bucket in range(first, first + pair.y_size):
            in_row += tally.bins[control + bucket] + tally.bins[treated + bucket]
        scores.margins[0, row if row <= BUCKETS_PER_SIGN else row - BUCKETS_PER_SIGN] += in_row
        for column in range(pair.y_size if in_row else 0):
            count = tally.bins[control + first + column] + tally.bins[treated + first + column]
            if count:
                scores.x[size], scores.y[size] = value_on_axis(row, pair.x_size), value_on_axis(column, pair.y_size)
                scores.counts[stratum, size], scores.treated[size] = count, tally.bins[treated + first + column]
                scores.margins[1, column] += count
                size += 1
    x_cap, y_cap = _cap(scores, 0, pair.x_size), _cap(scores, 1, pair.y_size)
    for index in range(size):
        shrink = y_cap / scores.y[index] if scores.y[index] > y_cap else 1.0
        scores.x[index] = math.copysign(min(abs(scores.x[index]) * shrink, x_cap), scores.x[index])
        scores.y[index] *= shrink
    return size


@inner
def _cap(scores: Scores, axis: int, size: int) -> float:
    nonzero = seen = 0.0
    for place in range(1, size):
        nonzero += scores.margins[axis, place]
    for place in range(1, size):
        seen += scores.margins[axis, place]
        if seen >= _CAP_QUANTILE * nonzero:
            return value_on_axis(place, size)
    return 0.0
