"""Histograms of per-unit totals, two buckets an octave."""

import math

import numpy as np

from monitor.compiled import bits_of, inlined

# From 2^-20 to 2^47.5, for positive totals and then for negative ones. A histogram is an odd number of
# cache lines long, or the busy buckets of all would compete for the same few cache sets.
BUCKETS_PER_SIGN = 136
SIGNED_BUCKETS = 2 * BUCKETS_PER_SIGN
_BUCKET_OF_ONE = 40
BUCKET_VALUES = 2.0 ** ((np.arange(BUCKETS_PER_SIGN) - _BUCKET_OF_ONE) / 2)
_ROOT_TWO = math.sqrt(2)

# A ratio's histogram has two axes, each with a place for 0 first. Counts need only 1 to 2^20.
SIGNED_AXIS, COUNT_AXIS = 1 + SIGNED_BUCKETS, 42


@inlined
def bucket_of(total: float) -> int:
    # round(2 log2 |x|) is the binary exponent of x²√2.
    exponent = (bits_of(total * total * _ROOT_TWO) >> 52) - 1023
    bucket = min(max(exponent + _BUCKET_OF_ONE, 0), BUCKETS_PER_SIGN - 1)
    return bucket + BUCKETS_PER_SIGN * int(total < 0)


@inlined
def place_on_axis(total: float, size: int) -> int:
    if total == 0:
        return 0
    return 1 + bucket_of(total) if size == SIGNED_AXIS else min(1 + bucket_of(total) - _BUCKET_OF_ONE, size - 1)


@inlined
def value_on_axis(place: int, size: int) -> float:
    if place == 0:
        return 0.0
    if size != SIGNED_AXIS:
        return float(np.rint(BUCKET_VALUES[place - 1 + _BUCKET_OF_ONE]))
    return float(
        BUCKET_VALUES[place - 1] if place <= BUCKETS_PER_SIGN else -BUCKET_VALUES[place - 1 - BUCKETS_PER_SIGN]
    )
