"""Sufficient statistics of per-unit totals, per cell and slot.

Power sums cover the non-zero totals only and are taken around the first of them, so values near 1e9
with a spread of 1 keep their variance.
"""

import math
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array, Record, bits_of, inlined, kernel, unsigned
from monitor.layout import Layout

SUMS = np.dtype([(name, "<f8") for name in ("nonzero", "negative", "shift", "s1", "s2", "s3")])

# Two buckets an octave from 2^-20 to 2^47.5, for positive totals and then for negative ones. A histogram
# is an odd number of cache lines long, or the busy buckets of all would compete for the same few cache sets.
BUCKETS_PER_SIGN = 136
_BUCKET_OF_ONE = 40
BUCKET_VALUES = 2.0 ** ((np.arange(BUCKETS_PER_SIGN) - _BUCKET_OF_ONE) / 2)
_ROOT_TWO = math.sqrt(2)


class Tally(NamedTuple):
    units: Array  # [cell]
    contaminated: Array  # [cell]
    sums: Array  # [cell, slot]
    histograms: Array  # [row, bucket], of the non-zero totals
    histogram_units: Array  # [cell]: histograms travel less often than sums, with their own count
    unknown_variants: Array  # [experiment]
    duplicates: Array  # [1]


def empty_tally(layout: Layout) -> Tally:
    cells = len(layout.tables.cells)
    histograms = int(layout.tables.histogram_rows.max()) + 1
    return Tally(
        units=np.zeros(cells, np.int64),
        contaminated=np.zeros(cells, np.int64),
        sums=np.zeros((cells, layout.width), SUMS),
        histograms=np.zeros((histograms, 2 * BUCKETS_PER_SIGN), np.int32),
        histogram_units=np.zeros(cells, np.int64),
        unknown_variants=np.zeros(len(layout.names), np.int64),
        duplicates=np.zeros(1, np.int64),
    )


@inlined
def bucket_of(total: float) -> int:
    # round(2 log2 |x|) is the binary exponent of x²√2.
    exponent = (bits_of(total * total * _ROOT_TWO) >> 52) - 1023
    bucket = min(max(exponent + _BUCKET_OF_ONE, 0), BUCKETS_PER_SIGN - 1)
    return bucket + BUCKETS_PER_SIGN * int(total < 0)


@inlined
def move_total(tally: Tally, cell: int, slot: int, histogram: int, old: float, new: float) -> None:
    """Replace one unit's total. A unit that joins or leaves the cell moves from or to 0."""
    sums = tally.sums[unsigned(cell), unsigned(slot)]
    if sums.nonzero == 0:
        sums.shift = new
        sums.s1 = sums.s2 = sums.s3 = 0.0
    # Written without branches, since whether a total is 0 cannot be predicted.
    was_counted, is_counted = int(old != 0), int(new != 0)
    before, after = (old - sums.shift) * was_counted, (new - sums.shift) * is_counted
    sums.nonzero += is_counted - was_counted
    sums.negative += int(new < 0) - int(old < 0)
    sums.s1 += after - before
    sums.s2 += after * after - before * before
    sums.s3 += after * after * after - before * before * before
    if histogram >= 0:
        tally.histograms[unsigned(histogram), unsigned(bucket_of(old + (1 - was_counted)))] -= was_counted
        tally.histograms[unsigned(histogram), unsigned(bucket_of(new + (1 - is_counted)))] += is_counted


@inlined
def _around(sums: Record, centre: float) -> tuple[float, float, float]:
    """The power sums of the non-zero totals, moved to another centre."""
    if sums.nonzero == 0:
        return 0.0, 0.0, 0.0
    gap = sums.shift - centre
    return (
        sums.s1 + sums.nonzero * gap,
        sums.s2 + gap * (2 * sums.s1 + sums.nonzero * gap),
        sums.s3 + gap * (3 * sums.s2 + gap * (3 * sums.s1 + sums.nonzero * gap)),
    )


@inlined
def grand_total(sums: Record) -> float:
    return float(_around(sums, 0.0)[0])


@inlined
def central_sums(sums: Record, units: int, centre: float) -> tuple[float, float]:
    """Σ(x - centre)² and Σ(x - centre)³ over all the cell's units, zeros included."""
    _, squares, cubes = _around(sums, centre)
    zeros = units - sums.nonzero
    return squares + zeros * centre**2, cubes - zeros * centre**3


@kernel
def add_sums(merged: Array, targets: Array, added: Array) -> None:
    """Merge row i of `added` into row `targets[i]` of `merged`. They must describe different units."""
    for row in range(len(targets)):
        for slot in range(added.shape[1]):
            into, part = merged[targets[row], slot], added[row, slot]
            if into.nonzero == 0:
                into.shift = part.shift
            s1, s2, s3 = _around(part, into.shift)
            into.nonzero += part.nonzero
            into.negative += part.negative
            into.s1 += s1
            into.s2 += s2
            into.s3 += s3


@kernel
def means_and_squares(sums: Array, units: Array, means: Array, squares: Array) -> None:
    """Fill in the mean of each row and slot, and the sum of squares around it."""
    for row in range(len(units)):
        for slot in range(sums.shape[1]):
            means[row, slot] = mean = grand_total(sums[row, slot]) / units[row]
            squares[row, slot] = max(0.0, central_sums(sums[row, slot], units[row], mean)[0])
