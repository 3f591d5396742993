"""Histograms of events' values, for quantiles, and the cut beyond which a value is in the tail.

A cut follows the values of all arms together, so it says nothing about who is treated.
"""

import math

from monitor.compiled import Array, bits_of, float_from_bits, inlined, inner, outlined, record_type

# 32 buckets an octave from 2^-16 to 2^50, on both sides of 0 and in the order of their values.
_SHIFT = 52 - 5
_SMALLEST = (1023 - 16) << 5
_PER_SIGN = 66 << 5
VALUE_BUCKETS = 2 * _PER_SIGN + 1
CUT = record_type("bucket events due")  # the tail is above `bucket`, or for a low quantile up to it
_NO_VALUE = -(2**63)  # the bits of -0.0


@inlined
def has_value(value: float) -> bool:
    return bits_of(value) != _NO_VALUE


@inlined
def value_bucket(value: float) -> int:
    nearest = (bits_of(abs(value)) + (1 << (_SHIFT - 1))) >> _SHIFT
    size = min(max(nearest - _SMALLEST + 1, 0), _PER_SIGN)
    return _PER_SIGN + (size if value > 0 else -size)


@inner
def _value_at(bucket: int, fraction: float) -> float:
    size = abs(bucket - _PER_SIGN)
    if size == 0:
        return 0.0
    sign = 1 if bucket > _PER_SIGN else -1
    return sign * float_from_bits(((size - 1 + _SMALLEST) << _SHIFT) + int(sign * (fraction - 0.5) * (1 << _SHIFT)))


@inner
def count_up_to(histogram: Array, end: int) -> int:
    count = 0
    for bucket in range(end):
        count += histogram[bucket]
    return count


@inner
def quantile(histogram: Array, q: float) -> float:
    wanted, seen = q * count_up_to(histogram, VALUE_BUCKETS), 0
    for bucket in range(VALUE_BUCKETS):
        if histogram[bucket] and seen + histogram[bucket] >= wanted:
            return _value_at(bucket, (wanted - seen) / histogram[bucket])
        seen += histogram[bucket]
    return math.nan


@inner
def share_below(histogram: Array, value: float) -> float:
    bucket = value_bucket(value)
    low, high = _value_at(bucket, 0.0), _value_at(bucket, 1.0)
    within = min(max((value - low) / (high - low), 0.0), 1.0) if high > low else 0.5
    return float((count_up_to(histogram, bucket) + within * histogram[bucket]) / count_up_to(histogram, VALUE_BUCKETS))


@outlined
def nearest_cut(values: Array, first_row: int, rows: int, q: float) -> tuple[int, int]:
    """The cut whose odds are nearest q's, and the count of values. With ties, the quantile may leave no tail."""
    total = 0
    for row in range(first_row, first_row + rows):
        total += count_up_to(values[row], VALUE_BUCKETS)
    cut, seen, nearest = 0, 0, math.inf
    for bucket in range(VALUE_BUCKETS):
        before = seen
        for row in range(first_row, first_row + rows):
            seen += values[row, bucket]
        if seen == total:
            if before == 0:
                cut = bucket - int(q < 0.5)
            break
        if seen > before:
            odds = seen * (1 - q) / ((total - seen) * q)
            if max(odds, 1 / odds) < nearest:
                cut, nearest = bucket, max(odds, 1 / odds)
    return cut, total


@inner
def add_value(values: Array, cuts: Array, first_row: int, rows: int, row: int, value: float, q: float) -> float:
    """Count a value in one of the rows that share a cut. Returns 1 if it is in their tail."""
    if not has_value(value):
        return 0.0
    bucket, cut = value_bucket(value), cuts[first_row]
    values[first_row + row, bucket] += 1
    cut.events += 1
    if cut.events >= cut.due:
        cut.bucket, cut.events = nearest_cut(values, first_row, rows, q)
        cut.due = cut.events + 1 + cut.events // 4
    return 1.0 if (bucket > cut.bucket) == (q >= 0.5) else 0.0
